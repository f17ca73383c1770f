//! One fold for the statistics of every supported access method.

use std::sync::Arc;

use pagefile::{BlockNumber, Findings, Fold, Fork, MajorVersion, Page};

use crate::error::Inconsistency;
use crate::gin::GinFold;
use crate::hash::HashFold;
use crate::nbtree::BtreeFold;
use crate::{AccessMethod, BtreeStats, GinStats, HashStats, IndexPageError};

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
    /// Creates an empty fold that counts as a server of `version` does. Returns `None` if there are
    /// no statistics for `method`.
    pub fn new(method: AccessMethod, version: MajorVersion) -> Option<Self> {
        Some(Self(match method {
            AccessMethod::Btree => Method::Btree(BtreeFold::new(version)),
            AccessMethod::Hash => Method::Hash(HashFold::default()),
            AccessMethod::Gin => Method::Gin(GinFold::default()),
            _ => return None,
        }))
    }

    /// Returns the part of the index that the statistics need. That is the metapage of a GIN index,
    /// and all of any other index.
    pub fn part_to_read(&self, fork: &Arc<Fork>) -> Arc<Fork> {
        match self.0 {
            Method::Gin(_) => Arc::new(fork.first_blocks(1)),
            _ => Arc::clone(fork),
        }
    }

    /// Returns the statistics. Call this after every block from 0 on has been added, skipped or
    /// merged in.
    ///
    /// Contradictions between pages are added to `findings`. Returns `None` if `findings` has a
    /// problem. It also returns `None` if the index was copied from a running server before its
    /// metapage or its root had been written. The last entry of `findings.doubts` then says so.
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
                let may_be_unwritten = match error {
                    Inconsistency::Metapage(IndexPageError::NoMetapage) => true,
                    Inconsistency::RootPastEnd { root, block_count } => {
                        root - block_count < MAX_GROWTH_BLOCKS
                    }
                    _ => false,
                };
                findings.push(
                    fork.problem(0, error).with_kind(error.kind()),
                    may_be_unwritten && fork.may_have_changed(),
                );
            }
            Ok(_) => {
                if let Some((block, error)) = contradiction {
                    findings.push(
                        fork.problem(block, error).with_kind(error.kind()),
                        fork.may_have_changed(),
                    );
                }
                if let Some(sign) = lost_pages.filter(|_| findings.problems.is_empty()) {
                    findings.doubts.push(fork.problem(None, sign).with_kind(sign.kind()));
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
            // An all-zero metapage may not have been written yet. `finish` decides whether it is
            // damage.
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
