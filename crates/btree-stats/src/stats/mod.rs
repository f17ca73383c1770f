//! The statistics of `pgstatindex`, `pgstathashindex` and `pgstatginindex`, and one fold for them.

mod btree;
mod gin;
mod hash;
mod inconsistency;
mod links;

use pagefile::{BlockNumber, Findings, Fold, Fork, MajorVersion, Page};

use self::btree::BtreeFold;
pub use self::btree::BtreeStats;
use self::gin::GinFold;
pub use self::gin::GinStats;
use self::hash::HashFold;
pub use self::hash::HashStats;
pub use self::inconsistency::Inconsistency;
use crate::{AccessMethod, IndexPageError};

/// The statistics of an index.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum IndexStats {
    /// The result of `pgstatindex`.
    Btree(BtreeStats),
    /// The result of `pgstathashindex`.
    Hash(HashStats),
    /// The result of `pgstatginindex`.
    Gin(GinStats),
}

/// Folds an index's pages into [`IndexStats`]. The pages can come from anywhere:
///
/// ```
/// use btree_stats::pagefile::{Fold, MajorVersion, Page};
/// use btree_stats::{AccessMethod, IndexFold, IndexStats};
///
/// # let bytes = std::fs::read(testkit::fixtures::for_major(18).path("ordered"))?;
/// let mut fold = IndexFold::new(AccessMethod::Btree, MajorVersion(18)).unwrap();
/// for (block, page) in (0..).zip(bytes.chunks(8192)) {
///     fold.add(block, Page::parse(page)?)?;
/// }
/// let IndexStats::Btree(stats) = fold.stats()? else { unreachable!() };
/// assert_eq!(stats.index_size, bytes.len() as u64);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct IndexFold {
    method: MethodFold,
    version: MajorVersion,
    /// The numbers of blocks after the metapage.
    added: u64,
    skipped: u64,
}

#[derive(Clone, Debug)]
enum MethodFold {
    Btree(BtreeFold),
    Hash(HashFold),
    Gin(GinFold),
}

impl IndexFold {
    /// Creates an empty fold that counts as a server of `version` does. Returns `None` if there are
    /// no statistics for `method`.
    pub fn new(method: AccessMethod, version: MajorVersion) -> Option<Self> {
        let method = match method {
            AccessMethod::Btree => MethodFold::Btree(BtreeFold::default()),
            AccessMethod::Hash => MethodFold::Hash(HashFold::default()),
            AccessMethod::Gin => MethodFold::Gin(GinFold::default()),
            _ => return None,
        };
        Some(Self { method, version, added: 0, skipped: 0 })
    }

    fn block_count(&self) -> BlockNumber {
        (1 + self.added + self.skipped).try_into().unwrap_or(BlockNumber::MAX)
    }

    /// Returns the statistics. Call this after every block from 0 on has been added, skipped or
    /// merged in. The figures leave out the blocks that were skipped.
    ///
    /// # Errors
    /// If the metapage is missing, or the pages contradict each other.
    pub fn stats(&self) -> Result<IndexStats, Inconsistency> {
        let stats = self.figures()?;
        match &self.method {
            MethodFold::Btree(fold) => fold.check_links(self.block_count())?,
            MethodFold::Hash(fold) => fold.check_length(self.block_count())?,
            MethodFold::Gin(fold) => fold.check_length(self.block_count())?,
        }
        let (is_complete, zero_pages) = match &self.method {
            MethodFold::Btree(fold) => (fold.is_complete(), fold.zero_pages()),
            MethodFold::Hash(fold) => (fold.is_complete(), fold.zero_pages()),
            MethodFold::Gin(_) => (true, 0),
        };
        match is_complete || self.skipped > 0 {
            true => Ok(stats),
            false => Err(Inconsistency::BrokenLinks { zero_pages }),
        }
    }

    /// Like [`stats`](Self::stats), for the pages of `fork`. Contradictions between pages are added
    /// to `findings`.
    ///
    /// Returns `None` if `findings` has a problem. It also returns `None` if the index was copied
    /// from a running server before its metapage or its root had been written. The last entry of
    /// `findings.doubts` then says so.
    pub fn finish(&self, fork: &Fork, findings: &mut Findings) -> Option<IndexStats> {
        if !findings.problems.is_empty() {
            return None;
        }
        match self.stats() {
            Ok(stats) => return Some(stats),
            // Any page split during a copy gives this.
            Err(Inconsistency::BrokenLinks { .. }) if !fork.trust().is_exact() => {}
            Err(error @ Inconsistency::Metapage(why)) if why != IndexPageError::NoMetapage => {
                findings.problems.push(error.in_fork(fork));
            }
            Err(error) => findings.push(error.in_fork(fork), fork.trust()),
        }
        self.figures().ok().filter(|_| findings.problems.is_empty())
    }

    fn figures(&self) -> Result<IndexStats, Inconsistency> {
        Ok(match &self.method {
            MethodFold::Btree(fold) => IndexStats::Btree(fold.figures(self.block_count())?),
            MethodFold::Hash(fold) => IndexStats::Hash(fold.figures()?),
            MethodFold::Gin(fold) => IndexStats::Gin(fold.figures()?),
        })
    }
}

impl Fold for IndexFold {
    type Error = IndexPageError;

    #[inline]
    fn add(&mut self, block: BlockNumber, page: Page<'_>) -> Result<(), IndexPageError> {
        match &mut self.method {
            // An all-zero metapage may not have been written yet. `finish` decides whether it is
            // damage.
            _ if block == 0 && page.is_new() => Ok(()),
            MethodFold::Btree(fold) => fold.add(block, page, self.version),
            MethodFold::Hash(fold) => fold.add(block, page),
            MethodFold::Gin(fold) => fold.add(block, page),
        }?;
        self.added += u64::from(block > 0);
        Ok(())
    }

    fn skip(&mut self, block: BlockNumber) {
        self.skipped += u64::from(block > 0);
    }

    /// # Panics
    /// If the folds are of different access methods.
    fn merge(&mut self, next: Self) {
        self.added += next.added;
        self.skipped += next.skipped;
        match (&mut self.method, next.method) {
            (MethodFold::Btree(fold), MethodFold::Btree(next)) => fold.merge(next),
            (MethodFold::Hash(fold), MethodFold::Hash(next)) => fold.merge(next),
            (MethodFold::Gin(fold), MethodFold::Gin(next)) => fold.merge(next),
            _ => panic!("folds of different access methods cannot be merged"),
        }
    }
}
