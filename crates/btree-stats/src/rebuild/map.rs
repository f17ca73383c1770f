//! Where in a relation's file the bloat is.

use std::ops::Range;

use pagefile::{BlockNumber, Page};

const HISTOGRAM_BINS: usize = 20;

/// What a block is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum BlockKind {
    /// It holds entries: a leaf, a page of a hash bucket or of GIN's pending list, or a table's page.
    Leaf,
    /// An internal page, a metapage or a bitmap.
    Internal,
    /// It is deleted, half dead, freed or all zeros, or it is a table's page without a live row.
    Unused,
}

const KINDS: [BlockKind; 3] = [BlockKind::Leaf, BlockKind::Internal, BlockKind::Unused];

#[derive(Clone, Copy, Debug)]
pub(super) struct BlockUse {
    kind: BlockKind,
    percent: u8,
}

impl BlockUse {
    /// For a kind whose density does not matter.
    pub fn whole(kind: BlockKind) -> Self {
        Self { kind, percent: 0 }
    }

    pub fn leaf(page: Page<'_>, dead_bytes: u64) -> Self {
        let space = page.contents().len();
        Self::filled(space.saturating_sub(page.gap() + dead_bytes as usize), space)
    }

    fn filled(used: usize, space: usize) -> Self {
        let used = used.min(space);
        Self { kind: BlockKind::Leaf, percent: ((used * 100 + space / 2) / space.max(1)) as u8 }
    }
}

/// A range of blocks in a [`BlockMap`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MapCell {
    /// In the order of `KINDS`.
    blocks: [u32; 3],
    percent_sum: u64,
}

impl MapCell {
    /// How many of its blocks are of this kind.
    pub fn blocks(&self, kind: BlockKind) -> u32 {
        self.blocks[kind as usize]
    }

    /// The kind that most of its blocks are of; `None` if none could be read.
    pub fn kind(&self) -> Option<BlockKind> {
        KINDS.into_iter().rev().filter(|&it| self.blocks(it) > 0).max_by_key(|&it| self.blocks(it))
    }

    /// The percentage of its leaves and unused blocks that is neither free nor marked dead.
    pub fn density(&self) -> u8 {
        let blocks = self.blocks(BlockKind::Leaf) + self.blocks(BlockKind::Unused);
        (self.percent_sum / u64::from(blocks.max(1))) as u8
    }
}

/// A relation's blocks in a bounded number of cells, and a histogram of its leaves' density.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BlockMap {
    blocks_per_cell: BlockNumber,
    /// A part of a scan has only the cells that it has met.
    first_cell: usize,
    cells: Vec<MapCell>,
    histogram: [u64; HISTOGRAM_BINS],
}

impl BlockMap {
    /// A map of none of the blocks yet. `most_cells` must not be 0.
    #[doc(hidden)]
    pub fn new(block_count: BlockNumber, most_cells: u32) -> Self {
        let blocks_per_cell = block_count.div_ceil(most_cells).max(1);
        Self { blocks_per_cell, first_cell: 0, cells: Vec::new(), histogram: [0; HISTOGRAM_BINS] }
    }

    /// The blocks in each cell but the last.
    pub fn blocks_per_cell(&self) -> BlockNumber {
        self.blocks_per_cell
    }

    /// The cells, from block 0 on.
    pub fn cells(&self) -> &[MapCell] {
        &self.cells
    }

    /// Ranges of density in percent, and the leaves in each. The last range includes 100.
    pub fn histogram(&self) -> impl ExactSizeIterator<Item = (Range<u8>, u64)> {
        let width = (100 / HISTOGRAM_BINS) as u8;
        let range = move |bin: usize| bin as u8 * width..(bin as u8 + 1) * width;
        self.histogram.iter().enumerate().map(move |(bin, &leaves)| (range(bin), leaves))
    }

    pub(super) fn add(&mut self, block: BlockNumber, BlockUse { kind, percent }: BlockUse) {
        let cell = self.cell((block / self.blocks_per_cell) as usize);
        cell.blocks[kind as usize] += 1;
        cell.percent_sum += u64::from(percent);
        if kind == BlockKind::Leaf {
            let bin = usize::from(percent) * HISTOGRAM_BINS / 100;
            self.histogram[bin.min(HISTOGRAM_BINS - 1)] += 1;
        }
    }

    /// Adds a table's page, on which live rows take `live_bytes`.
    #[doc(hidden)]
    pub fn add_table_page(&mut self, block: BlockNumber, page: Page<'_>, live_bytes: usize) {
        let usage = match live_bytes {
            0 => BlockUse::whole(BlockKind::Unused),
            _ => BlockUse::filled(live_bytes, page.contents().len()),
        };
        self.add(block, usage);
    }

    /// Adds a block that could not be read.
    #[doc(hidden)]
    pub fn skip(&mut self, block: BlockNumber) {
        self.cell((block / self.blocks_per_cell) as usize);
    }

    /// Adds the map of the blocks that follow.
    #[doc(hidden)]
    pub fn merge(&mut self, next: Self) {
        for (number, theirs) in (next.first_cell..).zip(next.cells) {
            let ours = self.cell(number);
            ours.blocks.iter_mut().zip(theirs.blocks).for_each(|(sum, count)| *sum += count);
            ours.percent_sum += theirs.percent_sum;
        }
        self.histogram.iter_mut().zip(next.histogram).for_each(|(sum, count)| *sum += count);
    }

    /// Numbers come in ascending order.
    fn cell(&mut self, number: usize) -> &mut MapCell {
        if self.cells.is_empty() {
            self.first_cell = number;
        }
        let at = number - self.first_cell;
        self.cells.resize(self.cells.len().max(at + 1), MapCell::default());
        &mut self.cells[at]
    }
}
