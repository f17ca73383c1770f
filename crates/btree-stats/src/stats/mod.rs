//! One fold for the statistics of every supported access method.

mod btree;
mod hash;
mod inconsistency;

use std::sync::Arc;

use pagefile::format::gin::{self, GIN_META, GinMetaData, GinOpaque};
use pagefile::{BlockNumber, Findings, Fold, Fork, MajorVersion, Page, ProblemKind};

use self::btree::BtreeFold;
pub use self::btree::BtreeStats;
use self::hash::HashFold;
pub use self::hash::HashStats;
pub use self::inconsistency::Inconsistency;
use crate::{AccessMethod, IndexPageError};

/// The number of blocks by which an index may grow during a copy, between the moment when its size
/// is taken and the moment when its metapage is read. A root that is further past the end is
/// reported as damage.
const MAX_GROWTH_BLOCKS: BlockNumber = 64;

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

/// The columns of `pgstatginindex`, under the server's names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GinStats {
    /// The GIN version.
    pub version: u32,
    /// The number of pages in the pending list.
    pub pending_pages: u32,
    /// The number of table rows in the pending list.
    pub pending_tuples: i64,
}

impl GinStats {
    pub(crate) fn parse(page: Page<'_>) -> Result<Self, IndexPageError> {
        if !GinOpaque::of(page).is_ok_and(|it| it.flags == GIN_META) {
            return Err(IndexPageError::NoMetapage);
        }
        let raw = GinMetaData::of(page)?;
        match raw.gin_version.get() {
            version @ ..=gin::VERSION => Ok(Self {
                version,
                pending_pages: raw.n_pending_pages.get(),
                pending_tuples: raw.n_pending_heap_tuples.get(),
            }),
            version => Err(IndexPageError::Version(version)),
        }
    }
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
    /// Like `pgstatginindex_internal`, these statistics need only the metapage.
    Gin(Option<GinStats>),
}

impl IndexFold {
    /// Creates an empty fold that counts as a server of `version` does. Returns `None` if there are
    /// no statistics for `method`.
    pub fn new(method: AccessMethod, version: MajorVersion) -> Option<Self> {
        let method = match method {
            AccessMethod::Btree => MethodFold::Btree(BtreeFold::default()),
            AccessMethod::Hash => MethodFold::Hash(HashFold::default()),
            AccessMethod::Gin => MethodFold::Gin(None),
            _ => return None,
        };
        Some(Self { method, version, added: 0, skipped: 0 })
    }

    fn block_count(&self) -> BlockNumber {
        (1 + self.added + self.skipped).try_into().unwrap_or(BlockNumber::MAX)
    }

    /// Returns the part of the index that the statistics need. That is the metapage of a GIN index,
    /// and all of any other index.
    pub fn part_to_read(&self, fork: &Arc<Fork>) -> Arc<Fork> {
        match self.method {
            MethodFold::Gin(_) => Arc::new(fork.first_blocks(1)),
            _ => Arc::clone(fork),
        }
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
            MethodFold::Gin(_) => {}
        }
        Ok(stats)
    }

    /// Like [`stats`](Self::stats), for the pages of `fork`. Contradictions between pages are added
    /// to `findings`, and so are signs of lost pages.
    ///
    /// Returns `None` if `findings` has a problem. It also returns `None` if the index was copied
    /// from a running server before its metapage or its root had been written. The last entry of
    /// `findings.doubts` then says so.
    pub fn finish(&self, fork: &Fork, findings: &mut Findings) -> Option<IndexStats> {
        if !findings.problems.is_empty() {
            return None;
        }
        let stats = self.stats().map(Some).unwrap_or_else(|error| {
            let may_be_unwritten = match error {
                Inconsistency::RootPastEnd { root, block_count } => {
                    root - block_count < MAX_GROWTH_BLOCKS
                }
                Inconsistency::Metapage(error) => error == IndexPageError::NoMetapage,
                _ => true,
            };
            match may_be_unwritten {
                true => findings.push(error.in_fork(fork), fork.trust()),
                false => findings.problems.push(error.in_fork(fork)),
            }
            self.figures().ok().filter(|_| findings.problems.is_empty())
        })?;
        let sign = match &self.method {
            MethodFold::Btree(fold) => fold.sign_of_lost_pages(),
            MethodFold::Hash(fold) => fold.sign_of_lost_pages(self.skipped),
            MethodFold::Gin(_) => None,
        };
        if let Some(sign) = sign {
            findings.doubts.push(fork.problem(None, sign).with_kind(ProblemKind::Structure));
        }
        Some(stats)
    }

    fn figures(&self) -> Result<IndexStats, Inconsistency> {
        Ok(match &self.method {
            MethodFold::Btree(fold) => IndexStats::Btree(fold.figures(self.block_count())?),
            MethodFold::Hash(fold) => IndexStats::Hash(fold.figures()?),
            MethodFold::Gin(stats) => IndexStats::Gin(stats.ok_or(IndexPageError::NoMetapage)?),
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
            MethodFold::Gin(stats) if block == 0 => {
                GinStats::parse(page).map(|it| *stats = Some(it))
            }
            MethodFold::Gin(_) => Ok(()),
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
            (MethodFold::Gin(stats), MethodFold::Gin(next)) => *stats = stats.or(next),
            _ => panic!("folds of different access methods cannot be merged"),
        }
    }
}
