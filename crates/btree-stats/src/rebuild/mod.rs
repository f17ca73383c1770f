//! Estimates the size that `REINDEX` would give an index, from the index's own entries.

mod btree;
mod gin;
mod hash;
mod model;

use pagefile::{BlockNumber, Findings, Fold, Fork, MajorVersion, Page};

use self::btree::BtreeModel;
use self::gin::GinModel;
use self::hash::HashModel;
use self::model::IndexInfo;
pub use self::model::{BlockKind, BlockMap, MapCell};
pub use self::model::{DeadRows, RebuildOptions, Waste};
use crate::{AccessMethod, IndexFold, IndexPageError, IndexStats};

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
    pub needs_analyze: bool,
    /// The reclaimable space, divided by cause.
    pub waste: Waste,
    /// The map of the index's blocks, if [`RebuildOptions::map_cells`] asked for one.
    pub map: Option<BlockMap>,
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
/// let (fork, options) = (index.fork(), RebuildOptions::default());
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
