//! The statistics of any access method, as one fold.

use std::sync::Arc;

use pagefile::{BlockNumber, Findings, Fold, Fork, MajorVersion, Page};

use crate::error::Inconsistency;
use crate::gin::GinFold;
use crate::hash::HashFold;
use crate::nbtree::BtreeFold;
use crate::{AccessMethod, BtreeStats, GinStats, HashStats, IndexPageError};

/// The blocks that an index may gain between being measured and having its first block copied.
const MOST_GROWTH: BlockNumber = 64;

/// The statistics of an index.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum IndexStats {
    /// What `pgstatindex` gives.
    Btree(BtreeStats),
    /// What `pgstathashindex` gives.
    Hash(HashStats),
    /// What `pgstatginindex` gives.
    Gin(GinStats),
}

/// Folds an index's pages into [`IndexStats`].
#[derive(Clone, Debug)]
pub struct IndexFold(Method);

#[derive(Clone, Debug)]
enum Method {
    Btree(BtreeFold),
    Hash(HashFold),
    Gin(GinFold),
}

impl IndexFold {
    /// A fold of no pages, which counts as `version` does. `None` if `method` has no statistics.
    pub fn new(method: AccessMethod, version: MajorVersion) -> Option<Self> {
        Some(Self(match method {
            AccessMethod::Btree => Method::Btree(BtreeFold::new(version)),
            AccessMethod::Hash => Method::Hash(HashFold::default()),
            AccessMethod::Gin => Method::Gin(GinFold::default()),
            _ => return None,
        }))
    }

    /// As much of the index as its statistics need: of a GIN index, only the metapage.
    pub fn part_to_read(&self, fork: &Arc<Fork>) -> Arc<Fork> {
        match self.0 {
            Method::Gin(_) => Arc::new(fork.first_blocks(1)),
            _ => Arc::clone(fork),
        }
    }

    /// The statistics, once every block from 0 on has been added, skipped or merged in.
    ///
    /// What the pages say against each other is added to `findings`. There are no statistics if
    /// those hold a problem, or if a copy of a running server has caught the index unwritten; the
    /// last doubt then says so.
    pub fn finish(&self, fork: &Fork, findings: &mut Findings) -> Option<IndexStats> {
        if !findings.problems.is_empty() {
            return None;
        }
        let (stats, contradiction, lost_pages) = match &self.0 {
            Method::Btree(it) => {
                (it.finish().map(IndexStats::Btree), it.contradiction(), it.sign_of_lost_pages())
            }
            Method::Hash(it) => {
                (it.finish().map(IndexStats::Hash), it.contradiction(), it.sign_of_lost_pages())
            }
            Method::Gin(it) => (it.finish().map(IndexStats::Gin), None, None),
        };
        match stats {
            Err(error) => {
                let lags = match error {
                    Inconsistency::Metapage(IndexPageError::NoMetapage) => true,
                    Inconsistency::RootPastEnd { root, block_count } => {
                        root - block_count < MOST_GROWTH
                    }
                    _ => false,
                };
                findings.push(
                    fork.problem(0, error).of_kind(error.kind()),
                    lags && fork.may_have_changed(),
                );
            }
            Ok(_) => {
                if let Some((block, error)) = contradiction {
                    findings.push(
                        fork.problem(block, error).of_kind(error.kind()),
                        fork.may_have_changed(),
                    );
                }
                if let Some(sign) = lost_pages.filter(|_| findings.problems.is_empty()) {
                    findings.doubts.push(fork.problem(None, sign).of_kind(sign.kind()));
                }
            }
        }
        stats.ok().filter(|_| findings.problems.is_empty())
    }
}

impl Fold for IndexFold {
    type Error = IndexPageError;

    #[inline]
    fn add(&mut self, block: BlockNumber, page: Page<'_>) -> Result<(), IndexPageError> {
        match &mut self.0 {
            // Whether a metapage that was never written is damage is for `finish` to say.
            _ if block == 0 && page.is_new() => Ok(()),
            Method::Btree(fold) => fold.add(block, page),
            Method::Hash(fold) => fold.add(block, page),
            Method::Gin(fold) => fold.add(block, page),
        }
    }

    fn skip(&mut self, block: BlockNumber) {
        match &mut self.0 {
            Method::Btree(fold) => fold.skip(block),
            Method::Hash(fold) => fold.skip(block),
            Method::Gin(_) => {}
        }
    }

    /// # Panics
    /// If the folds are of different access methods.
    fn merge(&mut self, next: Self) {
        match (&mut self.0, next.0) {
            (Method::Btree(fold), Method::Btree(next)) => fold.merge(next),
            (Method::Hash(fold), Method::Hash(next)) => fold.merge(next),
            (Method::Gin(fold), Method::Gin(next)) => fold.merge(next),
            _ => panic!("folds of different access methods cannot be merged"),
        }
    }
}
