//! What the model of each access method receives and returns, including the map that shows where
//! in a file the bloat is.

use std::fmt;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::ops::Range;
use std::panic::RefUnwindSafe;
use std::sync::Arc;

use pagefile::format::btree::BtreeOpaque;
use pagefile::{BlockNumber, IndexDescriptor, MajorVersion, PAGE_HEADER_SIZE, Page, Tid};

/// Returns the number of bytes between the header and the special space of a B-tree or hash page.
pub(super) fn item_space(block_size: usize) -> usize {
    block_size - PAGE_HEADER_SIZE - size_of::<BtreeOpaque>()
}

/// The set of dead rows in an index's table.
pub trait DeadRows: fmt::Debug + Send + Sync + RefUnwindSafe {
    /// Whether it is certain that an entry with this TID points to no live row.
    fn contains(&self, tid: Tid) -> bool;
}

/// The dead rows, or `None` if no row is dead or the table was not read.
pub(super) type OptionalDeadRows = Option<Arc<dyn DeadRows>>;

pub(super) fn is_dead(dead: &OptionalDeadRows, tid: Tid) -> bool {
    dead.as_ref().is_some_and(|rows| rows.contains(tid))
}

/// The facts that affect a rebuild and are not stored in the index's pages. Start from the default
/// and set the fields that you know.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct RebuildOptions {
    /// The definition of the index. Without it, the index is assumed not to be unique and to have
    /// the default storage parameters, and the result may be approximate.
    pub descriptor: Option<IndexDescriptor>,
    /// Whether the index is on a system catalog. Such indexes are not deduplicated before
    /// PostgreSQL 15.
    pub system_catalog: bool,
    /// The number of rows that the planner expects in the table. It determines the number of
    /// buckets in a hash index.
    pub table_rows: Option<u64>,
    /// The number of live rows in the table. A hash index is then sized for this number, as it
    /// would be after `ANALYZE`.
    pub live_rows: Option<u64>,
    /// The result of `_bt_allequalimage`: whether the types and collations of a B-tree's keys allow
    /// deduplication. The `datadir` crate can read it from the catalogs.
    ///
    /// Without this, the flag in the metapage decides. An index that PostgreSQL 12 or earlier wrote
    /// never has that flag, although such indexes shrink the most when they are rebuilt. So if the
    /// flag is not set and deduplication would save pages, the result is approximate.
    pub equal_images: Option<bool>,
    /// The rows whose entries are left out of the rebuilt index.
    pub dead_rows: Option<Arc<dyn DeadRows>>,
    /// A lower limit than 24 MiB for the memory of a B-tree's model. The estimate of an index that
    /// needs more is a little less accurate.
    pub max_bytes: Option<u64>,
    /// The maximum number of cells in the [`BlockMap`]. With 0, no map is built.
    pub map_cells: u32,
}

impl RebuildOptions {
    pub(super) fn fillfactor(&self) -> Option<u8> {
        self.descriptor.as_ref()?.fillfactor.filter(|percent| (10..=100).contains(percent))
    }
}

/// The bloat of an index in bytes, by cause. The sum of the fields is the space that a rebuild
/// reclaims. Its division among the causes is only a rough estimate.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Waste {
    /// Pages that are no longer in use.
    pub deleted_pages: u64,
    /// Entries that are marked dead.
    pub dead_entries: u64,
    /// Equal keys that a build would merge into posting lists.
    pub duplicates: u64,
    /// Free space in excess of what the fillfactor reserves.
    pub sparse_leaves: u64,
}

impl Waste {
    /// Limits the causes so that their sum does not exceed `reclaimable`, and attributes the rest
    /// to sparse leaves.
    pub(super) fn limit_to(mut self, mut reclaimable: u64) -> Self {
        for part in [&mut self.deleted_pages, &mut self.dead_entries, &mut self.duplicates] {
            *part = reclaimable.min(*part);
            reclaimable -= *part;
        }
        Self { sparse_leaves: reclaimable, ..self }
    }
}

/// The basic facts about the index that a model describes.
#[derive(Clone, Copy, Debug)]
pub(super) struct IndexInfo {
    pub version: MajorVersion,
    pub block_size: usize,
    pub block_count: BlockNumber,
}

/// The result of a model.
pub(super) struct ModelResult {
    pub pages: u64,
    pub entries: u64,
    pub is_exact: bool,
    pub needs_analyze: bool,
    /// The causes of bloat, before they are limited to the reclaimable size.
    pub waste: Waste,
}

/// Returns a hash that is the same in every run.
pub(super) fn hash_of(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(value)
}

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
