//! Estimates the size that `REINDEX` would give an index, from the index's own entries.

mod btree;
mod build;
mod gin;
mod hash;
mod keys;
mod leaves;
mod map;
mod packer;
mod runs;

use std::fmt;
use std::panic::RefUnwindSafe;
use std::sync::Arc;

use pagefile::{
    BlockNumber, Findings, Fold, Fork, IndexDescriptor, LINE_POINTER_SIZE, MajorVersion,
    PAGE_HEADER_SIZE, Page, Tid,
};

use self::btree::BtreeModel;
use self::gin::GinModel;
use self::hash::HashModel;
pub use self::map::{BlockKind, BlockMap, MapCell};
use crate::{AccessMethod, IndexFold, IndexPageError, IndexStats};

/// `MAXIMUM_ALIGNOF`.
const ALIGNMENT: usize = 8;

/// Returns the number of bytes between the header and the special space of a B-tree or hash page.
fn item_space(block_size: usize) -> usize {
    const SPECIAL_SIZE: usize = 16;
    block_size - PAGE_HEADER_SIZE - SPECIAL_SIZE
}

/// The set of dead rows in an index's table.
pub trait DeadRows: fmt::Debug + Send + Sync + RefUnwindSafe {
    /// Whether it is certain that an entry with this TID points to no live row.
    fn contains(&self, tid: Tid) -> bool;
}

/// The dead rows, or `None` if no row is dead or the table was not read.
type OptionalDeadRows = Option<Arc<dyn DeadRows>>;

fn is_dead(dead: &OptionalDeadRows, tid: Tid) -> bool {
    dead.as_ref().is_some_and(|rows| rows.contains(tid))
}

/// The facts that affect a rebuild and are not stored in the index's pages.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct RebuildOptions {
    descriptor: Option<IndexDescriptor>,
    system_catalog: bool,
    table_rows: Option<u64>,
    live_rows: Option<u64>,
    equal_images: Option<bool>,
    dead_rows: OptionalDeadRows,
    map_cells: u32,
}

impl RebuildOptions {
    /// Creates options with no facts. The index is then assumed not to be unique and to have the
    /// default storage parameters, and the result may be approximate.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the definition of the index.
    pub fn descriptor(self, descriptor: IndexDescriptor) -> Self {
        Self { descriptor: Some(descriptor), ..self }
    }

    /// Sets whether the index is on a system catalog. Such indexes are not deduplicated before
    /// PostgreSQL 15.
    pub fn system_catalog(self, system_catalog: bool) -> Self {
        Self { system_catalog, ..self }
    }

    /// Sets the number of rows that the planner expects in the table. It determines the number of
    /// buckets in a hash index.
    pub fn table_rows(self, rows: u64) -> Self {
        Self { table_rows: Some(rows), ..self }
    }

    /// Sets the number of live rows in the table. A hash index is then sized for this number, as it
    /// would be after `ANALYZE`.
    #[doc(hidden)]
    pub fn live_rows(self, rows: u64) -> Self {
        Self { live_rows: Some(rows), ..self }
    }

    /// Sets the result of `_bt_allequalimage`: whether the types and collations of a B-tree's keys
    /// allow deduplication. Without this, the metapage and a list of common types decide.
    #[doc(hidden)]
    pub fn equal_images(self, equal_images: bool) -> Self {
        Self { equal_images: Some(equal_images), ..self }
    }

    /// Leaves the entries of these rows out of the rebuilt index.
    #[doc(hidden)]
    pub fn dead_rows(self, rows: Arc<dyn DeadRows>) -> Self {
        Self { dead_rows: Some(rows), ..self }
    }

    /// Also builds a [`BlockMap`] of at most `cells` cells. The default is 0, which builds no map.
    pub fn map_cells(self, cells: u32) -> Self {
        Self { map_cells: cells, ..self }
    }

    fn fillfactor(&self) -> Option<u8> {
        self.descriptor.as_ref()?.fillfactor.filter(|percent| (10..=100).contains(percent))
    }
}

/// The estimated result of running `REINDEX` on an index.
///
/// An entry whose row is dead counts as live until an index scan marks it or `VACUUM` removes it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Rebuild {
    /// The current statistics of the index.
    pub stats: IndexStats,
    /// The size of the rebuilt index in bytes. It can be larger than the current size.
    pub rebuilt_size: u64,
    /// The number of rows that the index points to, without the entries that are marked dead. In a
    /// GIN index, a row is counted once for each of its keys.
    pub entries: u64,
    /// Whether the estimate rests on an assumption. That is so if the definition is missing, the
    /// links between leaves are broken, pages could not be read, or the size depends on the
    /// server's memory or statistics.
    pub approximate: bool,
    /// Whether a hash index reaches this size only if `ANALYZE` runs first, so that the planner
    /// knows the number of rows in the table.
    #[doc(hidden)]
    pub needs_analyze: bool,
    /// The reclaimable space, divided by cause.
    pub waste: Waste,
    /// The map of the index's blocks, if [`RebuildOptions::map_cells`] asked for one.
    pub map: Option<BlockMap>,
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
    fn limit_to(mut self, mut reclaimable: u64) -> Self {
        for part in [&mut self.deleted_pages, &mut self.dead_entries, &mut self.duplicates] {
            *part = reclaimable.min(*part);
            reclaimable -= *part;
        }
        Self { sparse_leaves: reclaimable, ..self }
    }
}

/// Folds an index's pages into a [`Rebuild`]. It needs at most a few tens of megabytes of memory.
/// For a GIN index, it also needs up to 0.5% of the size of the index.
///
/// ```
/// use btree_stats::pagefile::{Folded, Relation, ScanOptions};
/// use btree_stats::{AccessMethod, RebuildFold, RebuildOptions};
///
/// # let path = testkit::fixtures::for_major(18).path("random");
/// let index = Relation::open(path)?;
/// let (fork, options) = (index.fork(), RebuildOptions::new());
/// let empty = RebuildFold::new(AccessMethod::Btree, fork, index.version(), &options).unwrap();
/// let (Folded { fold, mut findings, .. }, _) = fork.scan(&ScanOptions::new(), || empty.clone())?;
/// if let Some(rebuild) = fold.finish(fork, &mut findings) {
///     println!("{} bytes would become {}", fork.size(), rebuild.rebuilt_size);
/// }
/// # Ok::<(), btree_stats::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct RebuildFold {
    stats: IndexFold,
    model: Model,
    map: Option<BlockMap>,
    skipped: u64,
}

#[derive(Clone, Debug)]
enum Model {
    Btree(Box<BtreeModel>),
    Hash(HashModel),
    Gin(Box<GinModel>),
}

/// The basic facts about the index that a model describes.
#[derive(Clone, Copy, Debug)]
struct IndexInfo {
    version: MajorVersion,
    block_size: usize,
    block_count: BlockNumber,
}

/// The result of a model.
struct Estimate {
    pages: u64,
    entries: u64,
    is_exact: bool,
    needs_analyze: bool,
    /// The causes of bloat, before they are limited to the reclaimable size.
    waste: Waste,
}

impl RebuildFold {
    /// Creates an empty fold for the pages of `fork`, which models a rebuild by a server of
    /// `version`. Returns `None` unless `method` is B-tree, hash or GIN.
    pub fn new(
        method: AccessMethod,
        fork: &Fork,
        version: MajorVersion,
        options: &RebuildOptions,
    ) -> Option<Self> {
        let (block_size, block_count) = (fork.layout().block_size(), fork.block_count());
        let info = IndexInfo { version, block_size, block_count };
        let model = match method {
            AccessMethod::Btree => Model::Btree(Box::new(BtreeModel::new(info, options))),
            AccessMethod::Hash => Model::Hash(HashModel::new(info, options)),
            AccessMethod::Gin => Model::Gin(Box::new(GinModel::new(info, options))),
            _ => return None,
        };
        let map = (options.map_cells > 0).then(|| BlockMap::new(block_count, options.map_cells));
        Some(Self { stats: IndexFold::new(method, version)?, model, map, skipped: 0 })
    }

    /// Returns the estimate. Call this after every block has been added, skipped or merged in. It
    /// returns `None` in the same cases as [`IndexFold::finish`], and adds the same findings.
    pub fn finish(self, fork: &Fork, findings: &mut Findings) -> Option<Rebuild> {
        let stats = self.stats.finish(fork, findings)?;
        let estimate = match self.model {
            Model::Btree(model) => model.finish(),
            Model::Hash(model) => model.finish(),
            Model::Gin(model) => model.finish(),
        };
        // A page that could not be read is not counted as reclaimable.
        let rebuilt_size = (estimate.pages + self.skipped) * fork.layout().block_size() as u64;
        Some(Rebuild {
            stats,
            rebuilt_size,
            entries: estimate.entries,
            approximate: !estimate.is_exact || self.skipped > 0,
            needs_analyze: estimate.needs_analyze,
            waste: estimate.waste.limit_to(fork.size().saturating_sub(rebuilt_size)),
            map: self.map,
        })
    }
}

impl Fold for RebuildFold {
    type Error = IndexPageError;

    /// # Panics
    /// May panic if a map was requested and the blocks are not added in ascending order.
    fn add(&mut self, block: BlockNumber, page: Page<'_>) -> Result<(), IndexPageError> {
        // Both the statistics and the model can reject the page, and then neither may count it. The
        // statistics go first, because only they are cheap to restore.
        let before = self.stats.clone();
        self.stats.add(block, page)?;
        let usage = match &mut self.model {
            Model::Btree(model) => model.add(block, page),
            Model::Hash(model) => model.add(block, page),
            Model::Gin(model) => model.add(block, page),
        };
        let usage = usage.inspect_err(|_| self.stats = before)?;
        if let Some(map) = &mut self.map {
            map.add(block, usage);
        }
        Ok(())
    }

    fn skip(&mut self, block: BlockNumber) {
        self.stats.skip(block);
        self.skipped += 1;
        if let Some(map) = &mut self.map {
            map.skip(block);
        }
    }

    /// # Panics
    /// If the folds are of different access methods.
    fn merge(&mut self, next: Self) {
        self.stats.merge(next.stats);
        match (&mut self.model, next.model) {
            (Model::Btree(model), Model::Btree(next)) => model.merge(*next),
            (Model::Hash(model), Model::Hash(next)) => model.merge(next),
            (Model::Gin(model), Model::Gin(next)) => model.merge(*next),
            _ => unreachable!("merging the statistics has already panicked"),
        }
        if let (Some(map), Some(next)) = (&mut self.map, next.map) {
            map.merge(next);
        }
        self.skipped += next.skipped;
    }
}
