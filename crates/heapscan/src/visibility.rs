//! Decides whether a tuple is visible. The rules are those of `heapam_visibility.c`.
//!
//! No transaction is running in a copy of the files, so no snapshot is needed. In a cluster that
//! was shut down, a transaction without a recorded end was either prepared, and can still commit,
//! or was aborted by a crash. In a copy of a running server, it may also have committed later. Only
//! the WAL can show that.
//!
//! Unlike the server, this code never sets hint bits. It also ignores `HEAP_MOVED_OFF` and
//! `HEAP_MOVED_IN`, which only `VACUUM FULL` before PostgreSQL 9.0 set.

use std::ops::AddAssign;
use std::sync::Arc;

use pagefile::format::heap::{
    HEAP_XMAX_COMMITTED, HEAP_XMAX_INVALID, HEAP_XMAX_IS_MULTI, HEAP_XMAX_LOCK_ONLY,
    HEAP_XMIN_COMMITTED, HEAP_XMIN_INVALID, is_locked_only,
};

use crate::xact::{StatusReader, XactStatus};
use crate::{HeapTuple, StatusError, Transactions, Xid};

/// The visibility of a tuple, as far as the files show it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Verdict {
    /// The tuple's insertion committed, and no deletion or update of it has committed.
    Live,
    /// The tuple's insertion was rolled back, or its deletion or update committed.
    Dead,
    /// A prepared transaction inserted the tuple.
    Prepared,
    /// The copy does not show whether the tuple's insertion committed. The tuple counts as dead.
    InsertionUnknown,
    /// The tuple's insertion committed, but the copy does not show whether its deletion or update
    /// did. The tuple counts as live.
    DeletionUnknown,
}

impl Verdict {
    /// Whether a query would see the tuple: its insertion committed, and no deletion or update of
    /// it has. Follows `HeapTupleSatisfiesMVCC`.
    #[inline]
    pub fn is_visible(self) -> bool {
        matches!(self, Self::Live | Self::DeletionUnknown)
    }

    /// Whether `pgstattuple` would count the tuple as live. Unlike a query, it also counts tuples
    /// that a prepared transaction has inserted. Follows `HeapTupleSatisfiesDirty`.
    #[inline]
    pub fn is_live(self) -> bool {
        self.is_visible() || self == Self::Prepared
    }
}

/// The number of tuples that may be live or dead, because a copy of a running server does not show
/// whether their transaction committed. A cluster that was shut down has no such tuples.
///
/// All other figures treat such a transaction as rolled back.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct UnknownRows {
    /// The tuples that such a transaction deleted or updated. They are counted as live.
    pub counted_live: u64,
    /// The tuples that such a transaction inserted. They are counted as dead.
    pub counted_dead: u64,
}

impl UnknownRows {
    /// Returns the sum of both kinds.
    pub fn total(self) -> u64 {
        self.counted_live + self.counted_dead
    }

    #[inline]
    pub(crate) fn count(&mut self, verdict: Verdict) {
        match verdict {
            Verdict::DeletionUnknown => self.counted_live += 1,
            Verdict::InsertionUnknown => self.counted_dead += 1,
            _ => {}
        }
    }
}

impl AddAssign for UnknownRows {
    fn add_assign(&mut self, other: Self) {
        self.counted_live += other.counted_live;
        self.counted_dead += other.counted_dead;
    }
}

/// Determines the visibility of tuples. It caches its latest lookups, so each thread should have
/// its own.
#[derive(Clone, Debug)]
pub struct Visibility {
    log: StatusReader,
}

impl Visibility {
    /// Creates a checker that looks up transaction status in `transactions`.
    pub fn new(transactions: &Arc<Transactions>) -> Self {
        Self { log: StatusReader::new(transactions) }
    }

    /// Determines whether a query and `pgstattuple` would see the tuple, and whether that is certain.
    ///
    /// # Errors
    /// If the status of one of the tuple's transactions is needed and should be in the copy, but
    /// cannot be read.
    #[inline(always)]
    pub fn verdict(&mut self, tuple: HeapTuple<'_>) -> Result<Verdict, StatusError> {
        if is_hinted_live(tuple) { Ok(Verdict::Live) } else { self.look_up(tuple) }
    }

    #[inline]
    fn look_up(&mut self, tuple: HeapTuple<'_>) -> Result<Verdict, StatusError> {
        let infomask = tuple.infomask();
        // A frozen tuple has both xmin bits, so it counts as committed here.
        if infomask & HEAP_XMIN_COMMITTED == 0 {
            if infomask & HEAP_XMIN_INVALID != 0 {
                return Ok(Verdict::Dead);
            }
            match self.log.outcome(tuple.xmin())? {
                XactStatus::Committed => {}
                XactStatus::Aborted => return Ok(Verdict::Dead),
                XactStatus::Prepared => return Ok(Verdict::Prepared),
                XactStatus::Unknown if is_dead_either_way(tuple) => return Ok(Verdict::Dead),
                XactStatus::Unknown => return Ok(Verdict::InsertionUnknown),
            }
        }
        if infomask & HEAP_XMAX_INVALID != 0 {
            Ok(Verdict::Live)
        } else {
            self.verdict_from_xmax(infomask, tuple.xmax())
        }
    }

    /// Returns the transaction that wrote the next version of an updated tuple. Returns `None` if
    /// there is none, or if the copy has no record of it. Follows `HeapTupleHeaderGetUpdateXid`.
    pub(crate) fn updater(&self, tuple: HeapTuple<'_>) -> Result<Option<Xid>, StatusError> {
        match tuple.infomask() {
            infomask if infomask & (HEAP_XMAX_INVALID | HEAP_XMAX_LOCK_ONLY) != 0 => Ok(None),
            infomask if infomask & HEAP_XMAX_IS_MULTI != 0 => self.log.updater(tuple.xmax()),
            _ => Ok(Some(tuple.xmax())),
        }
    }

    /// Decides the visibility of a tuple whose insertion committed, from its xmax.
    fn verdict_from_xmax(&mut self, infomask: u16, xmax: Xid) -> Result<Verdict, StatusError> {
        let deleter = match infomask {
            _ if is_locked_only(infomask) => return Ok(Verdict::Live),
            _ if infomask & HEAP_XMAX_COMMITTED != 0 => return Ok(Verdict::Dead),
            _ if infomask & HEAP_XMAX_IS_MULTI != 0 => self.log.updater(xmax)?,
            _ => Some(xmax),
        };
        Ok(match deleter.map_or(Ok(XactStatus::Unknown), |xid| self.log.outcome(xid))? {
            XactStatus::Committed => Verdict::Dead,
            XactStatus::Aborted | XactStatus::Prepared => Verdict::Live,
            XactStatus::Unknown => Verdict::DeletionUnknown,
        })
    }
}

/// A tuple that has both of these hint bits is live.
pub(crate) const HINTED_LIVE: u16 = HEAP_XMIN_COMMITTED | HEAP_XMAX_INVALID;

/// Whether the tuple's hint bits alone show that it is [`Verdict::Live`].
#[inline]
pub(crate) fn is_hinted_live(tuple: HeapTuple<'_>) -> bool {
    tuple.infomask() & HINTED_LIVE == HINTED_LIVE
}

/// Whether a tuple is dead regardless of whether its insertion committed. That is so if the
/// inserting transaction also deleted it, or if a hint bit says that its deletion committed.
#[inline]
fn is_dead_either_way(tuple: HeapTuple<'_>) -> bool {
    let infomask = tuple.infomask();
    infomask & (HEAP_XMAX_INVALID | HEAP_XMAX_IS_MULTI) == 0
        && !is_locked_only(infomask)
        && (infomask & HEAP_XMAX_COMMITTED != 0 || tuple.xmax() == tuple.xmin())
}
