//! The size that `REINDEX` would give an index, worked out from its own entries.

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

const ALIGNMENT: usize = 8;

/// The bytes between the header and the special space, in a B-tree or a hash index.
fn item_space(block_size: usize) -> usize {
    block_size - PAGE_HEADER_SIZE - 16
}

/// Tells which rows of an index's table are dead.
pub trait DeadRows: fmt::Debug + Send + Sync + RefUnwindSafe {
    /// Whether an entry with this TID is certain to lead to no live row.
    fn contains(&self, tid: Tid) -> bool;
}

/// `None` if no row is dead, or the table was not read.
type Dead = Option<Arc<dyn DeadRows>>;

fn is_dead(dead: &Dead, tid: Tid) -> bool {
    dead.as_ref().is_some_and(|rows| rows.contains(tid))
}

/// What a rebuild depends on that the index's pages do not say.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct RebuildOptions {
    descriptor: Option<IndexDescriptor>,
    system_catalog: bool,
    table_rows: Option<u64>,
    live_rows: Option<u64>,
    equal_images: Option<bool>,
    dead_rows: Dead,
    map_cells: u32,
}

impl RebuildOptions {
    /// Nothing is known: the index is taken not to be unique and to have the default options, and
    /// the result is approximate.
    pub fn new() -> Self {
        Self::default()
    }

    /// The index's definition.
    pub fn descriptor(self, descriptor: IndexDescriptor) -> Self {
        Self { descriptor: Some(descriptor), ..self }
    }

    /// Whether it is on a system catalog. Those are not deduplicated before PostgreSQL 15.
    pub fn system_catalog(self, system_catalog: bool) -> Self {
        Self { system_catalog, ..self }
    }

    /// The rows that the planner expects in its table. They decide a hash index's buckets.
    pub fn table_rows(self, rows: u64) -> Self {
        Self { table_rows: Some(rows), ..self }
    }

    /// The live rows of its table. A hash index is then sized for these, as it is after `ANALYZE`.
    #[doc(hidden)]
    pub fn live_rows(self, rows: u64) -> Self {
        Self { live_rows: Some(rows), ..self }
    }

    /// What `_bt_allequalimage` would say: whether the types and collations of a B-tree's keys allow
    /// deduplication. Without this, the metapage and a list of common types decide.
    #[doc(hidden)]
    pub fn equal_images(self, equal_images: bool) -> Self {
        Self { equal_images: Some(equal_images), ..self }
    }

    /// Leaves out the entries of these rows.
    #[doc(hidden)]
    pub fn dead_rows(self, rows: Arc<dyn DeadRows>) -> Self {
        Self { dead_rows: Some(rows), ..self }
    }

    /// Also makes a [`BlockMap`] of at most `cells` cells. Default: 0, for none.
    pub fn map_cells(self, cells: u32) -> Self {
        Self { map_cells: cells, ..self }
    }

    fn fillfactor(&self) -> Option<u8> {
        self.descriptor.as_ref()?.fillfactor.filter(|percent| (10..=100).contains(percent))
    }
}

/// What `REINDEX` would make of an index.
///
/// Entries whose rows are dead count as live until a scan marks them or `VACUUM` removes them.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Rebuild {
    /// The index's statistics as it is.
    pub stats: IndexStats,
    /// Its size afterwards, in bytes. That can be more than it has now.
    pub rebuilt_size: u64,
    /// The rows that it leads to, without those of entries that are marked dead. A GIN index has
    /// a row once for each of its keys.
    pub entries: u64,
    /// Something had to be assumed: the definition is missing, the leaves' links are broken,
    /// pages could not be read, or the size depends on the server's memory or statistics.
    pub approximate: bool,
    /// A hash index gets this size only once the planner knows how many rows its table has.
    #[doc(hidden)]
    pub needs_analyze: bool,
    /// Where the gain comes from.
    pub waste: Waste,
    /// `None` unless [`RebuildOptions::map_cells`] asked for it.
    pub map: Option<BlockMap>,
}

/// The bytes that a rebuild gives back, by cause. Their sum is the gain; its division is a guide.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Waste {
    /// Pages that are out of use.
    pub deleted_pages: u64,
    /// Entries that are marked dead.
    pub dead_entries: u64,
    /// Equal keys that a build would merge into posting lists.
    pub duplicates: u64,
    /// Free space beyond what the fillfactor asks for.
    pub sparse_leaves: u64,
}

impl Waste {
    /// Cuts the causes down to `gain`, and puts what they do not explain down to sparse leaves.
    fn fit(mut self, mut gain: u64) -> Self {
        for part in [&mut self.deleted_pages, &mut self.dead_entries, &mut self.duplicates] {
            *part = gain.min(*part);
            gain -= *part;
        }
        Self { sparse_leaves: gain, ..self }
    }
}

/// Folds an index's pages into a [`Rebuild`], in at most some tens of megabytes. A GIN index takes
/// up to 0.5% of its size on top of that.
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

/// The index that a model is of.
#[derive(Clone, Copy, Debug)]
struct Subject {
    version: MajorVersion,
    block_size: usize,
    block_count: BlockNumber,
}

/// A model's answer.
struct Estimate {
    pages: u64,
    entries: u64,
    is_exact: bool,
    needs_analyze: bool,
    /// Not yet fitted to the gain.
    waste: Waste,
}

impl RebuildFold {
    /// A fold of none of `fork`'s pages, for a rebuild by a server of `version`. `None` unless
    /// `method` is B-tree, hash or GIN.
    pub fn new(
        method: AccessMethod,
        fork: &Fork,
        version: MajorVersion,
        options: &RebuildOptions,
    ) -> Option<Self> {
        let (block_size, block_count) = (fork.layout().block_size(), fork.block_count());
        let subject = Subject { version, block_size, block_count };
        let model = match method {
            AccessMethod::Btree => Model::Btree(Box::new(BtreeModel::new(subject, options))),
            AccessMethod::Hash => Model::Hash(HashModel::new(subject, options)),
            AccessMethod::Gin => Model::Gin(Box::new(GinModel::new(subject, options))),
            _ => return None,
        };
        let map = (options.map_cells > 0).then(|| BlockMap::new(block_count, options.map_cells));
        Some(Self { stats: IndexFold::new(method, version)?, model, map, skipped: 0 })
    }

    /// The result, once every block has been added, skipped or merged in. There is one whenever
    /// [`IndexFold::finish`] has statistics, and `findings` gains the same.
    pub fn finish(self, fork: &Fork, findings: &mut Findings) -> Option<Rebuild> {
        let stats = self.stats.finish(fork, findings)?;
        let estimate = match self.model {
            Model::Btree(model) => model.finish(),
            Model::Hash(model) => model.finish(),
            Model::Gin(model) => model.finish(),
        };
        // No gain is promised from a page that was not seen.
        let rebuilt_size = (estimate.pages + self.skipped) * fork.layout().block_size() as u64;
        Some(Rebuild {
            stats,
            rebuilt_size,
            entries: estimate.entries,
            approximate: !estimate.is_exact || self.skipped > 0,
            needs_analyze: estimate.needs_analyze,
            waste: estimate.waste.fit(fork.size().saturating_sub(rebuilt_size)),
            map: self.map,
        })
    }
}

impl Fold for RebuildFold {
    type Error = IndexPageError;

    /// # Panics
    /// It may, if a map was asked for and blocks do not come in ascending order.
    fn add(&mut self, block: BlockNumber, page: Page<'_>) -> Result<(), IndexPageError> {
        // Either may refuse the page, and only the statistics are cheap to put back.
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
            _ => unreachable!("the statistics have refused it"),
        }
        if let (Some(map), Some(next)) = (&mut self.map, next.map) {
            map.merge(next);
        }
        self.skipped += next.skipped;
    }
}
