//! A map that shows where in a relation's file the bloat is.

use std::ops::Range;

use pagefile::{BlockNumber, Page};

const HISTOGRAM_BINS: usize = 20;

/// What a block is used for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum BlockKind {
    /// A page that holds entries or rows: a B-tree or GIN leaf, a page of a hash bucket or of GIN's
    /// pending list, or a table page.
    Leaf,
    /// An internal page, a metapage or a bitmap page.
    Internal,
    /// A page that is deleted, half-dead, freed or all zeros, or a table page without a live row.
    Unused,
}

const KINDS: [BlockKind; 3] = [BlockKind::Leaf, BlockKind::Internal, BlockKind::Unused];

#[derive(Clone, Copy, Debug)]
pub(super) struct BlockUse {
    kind: BlockKind,
    percent: u8,
}

impl BlockUse {
    pub const INTERNAL: Self = Self { kind: BlockKind::Internal, percent: 0 };
    pub const UNUSED: Self = Self { kind: BlockKind::Unused, percent: 0 };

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
    /// The number of blocks of each kind, in the order of `KINDS`.
    blocks: [u32; 3],
    percent_sum: u64,
}

impl MapCell {
    /// Returns the number of blocks of this kind in the cell.
    pub fn blocks(&self, kind: BlockKind) -> u32 {
        self.blocks[kind as usize]
    }

    /// Returns the most common kind of block in the cell, or `None` if none of its blocks could be
    /// read.
    pub fn kind(&self) -> Option<BlockKind> {
        KINDS.into_iter().rev().filter(|&it| self.blocks(it) > 0).max_by_key(|&it| self.blocks(it))
    }

    /// Returns the percentage of space in the cell's leaves and unused blocks that is neither free
    /// nor taken by dead entries.
    pub fn density(&self) -> u8 {
        let blocks = self.blocks(BlockKind::Leaf) + self.blocks(BlockKind::Unused);
        (self.percent_sum / u64::from(blocks.max(1))) as u8
    }
}

/// A summary of a relation's blocks in a limited number of cells, with a histogram of the density
/// of its leaves.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BlockMap {
    blocks_per_cell: BlockNumber,
    /// The number of the first cell in `cells`. The map of one chunk has only the cells of that
    /// chunk.
    first_cell: usize,
    cells: Vec<MapCell>,
    histogram: [u64; HISTOGRAM_BINS],
}

impl BlockMap {
    /// Creates an empty map with at most `max_cells` cells, or with one cell if that is 0. Its
    /// blocks must then be added in ascending order.
    pub fn new(block_count: BlockNumber, max_cells: u32) -> Self {
        let blocks_per_cell = block_count.div_ceil(max_cells.max(1)).max(1);
        Self { blocks_per_cell, first_cell: 0, cells: Vec::new(), histogram: [0; HISTOGRAM_BINS] }
    }

    /// Returns the number of blocks in each cell. The last cell may have fewer.
    pub fn blocks_per_cell(&self) -> BlockNumber {
        self.blocks_per_cell
    }

    /// Returns the cells, beginning with the one for block 0.
    pub fn cells(&self) -> &[MapCell] {
        &self.cells
    }

    /// Returns ranges of density in percent, each with the number of leaves in it. The last range
    /// includes 100.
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

    /// Adds a table page on which live rows take `live_bytes` bytes.
    pub fn add_table_page(&mut self, block: BlockNumber, page: Page<'_>, live_bytes: usize) {
        let usage = match live_bytes {
            0 => BlockUse::UNUSED,
            _ => BlockUse::filled(live_bytes, page.contents().len()),
        };
        self.add(block, usage);
    }

    /// Adds a block that could not be read.
    pub fn skip(&mut self, block: BlockNumber) {
        self.cell((block / self.blocks_per_cell) as usize);
    }

    /// Merges in the map of the blocks that follow this map's blocks.
    pub fn merge(&mut self, next: Self) {
        for (number, theirs) in (next.first_cell..).zip(next.cells) {
            let ours = self.cell(number);
            ours.blocks.iter_mut().zip(theirs.blocks).for_each(|(sum, count)| *sum += count);
            ours.percent_sum += theirs.percent_sum;
        }
        self.histogram.iter_mut().zip(next.histogram).for_each(|(sum, count)| *sum += count);
    }

    /// Returns a cell, and creates it if necessary. Calls must have ascending numbers.
    fn cell(&mut self, number: usize) -> &mut MapCell {
        if self.cells.is_empty() {
            self.first_cell = number;
        }
        let at = number - self.first_cell;
        self.cells.resize(self.cells.len().max(at + 1), MapCell::default());
        &mut self.cells[at]
    }
}
