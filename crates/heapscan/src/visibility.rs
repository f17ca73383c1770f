//! Whether a tuple is a row.
//!
//! No transaction runs in a copy, so no snapshot is needed. In a cluster that was shut down, a
//! transaction that has not ended was either prepared, and can still commit, or lost in a crash. In
//! a copy of a running server it may also have committed later, which only the WAL would tell.

use std::ops::AddAssign;
use std::sync::Arc;

use crate::xact::{LogReader, Outcome};
use crate::{HeapTuple, StatusError, Transactions, Xid};

const XMAX_KEYSHR_LOCK: u16 = 0x0010;
const XMAX_EXCL_LOCK: u16 = 0x0040;
const XMAX_LOCK_ONLY: u16 = 0x0080;
/// Frozen tuples have this bit too.
const XMIN_COMMITTED: u16 = 0x0100;
const XMIN_INVALID: u16 = 0x0200;
const XMAX_COMMITTED: u16 = 0x0400;
const XMAX_INVALID: u16 = 0x0800;
const XMAX_IS_MULTI: u16 = 0x1000;

/// What a copy knows about a tuple.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Verdict {
    /// Its insertion is committed, and no deletion is.
    Live,
    /// Its insertion was rolled back, or its deletion is committed.
    Dead,
    /// A prepared transaction has inserted it.
    Prepared,
    /// The copy does not know whether its insertion committed. It counts as dead.
    InsertionUnknown,
    /// Its insertion is committed, and the copy does not know whether its deletion or update did.
    /// It counts as live.
    DeletionUnknown,
}

impl Verdict {
    /// As [`Visibility::is_visible`].
    #[inline]
    pub fn is_visible(self) -> bool {
        matches!(self, Self::Live | Self::DeletionUnknown)
    }

    /// As [`Visibility::is_live`].
    #[inline]
    pub fn is_live(self) -> bool {
        self.is_visible() || self == Self::Prepared
    }
}

/// The tuples that may be live or dead, because a copy of a running server does not know whether
/// their transaction committed. There are none in a cluster that was shut down.
///
/// Other figures count such a transaction as rolled back.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct UnknownRows {
    /// Those that such a transaction deleted or updated. They are among the live rows.
    pub counted_live: u64,
    /// Those that such a transaction inserted. They are not among the live rows.
    pub counted_dead: u64,
}

impl UnknownRows {
    /// Both kinds together.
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

/// Judges tuples. It remembers what it looked up last, so each thread should have its own.
#[derive(Clone, Debug)]
pub struct Visibility {
    log: LogReader,
}

impl Visibility {
    /// Judges by this cluster's transactions.
    pub fn new(transactions: &Arc<Transactions>) -> Self {
        Self { log: LogReader::new(transactions) }
    }

    /// Whether a query would see the tuple: its insertion is committed, and no deletion is.
    /// Follows `HeapTupleSatisfiesMVCC`.
    ///
    /// # Errors
    /// If the status of one of its transactions is needed, and should be in the copy but cannot be
    /// read.
    #[inline]
    pub fn is_visible(&mut self, tuple: HeapTuple<'_>) -> Result<bool, StatusError> {
        self.verdict(tuple).map(Verdict::is_visible)
    }

    /// Whether `pgstattuple` would count the tuple as live. Unlike a query, it counts all that a
    /// prepared transaction has inserted. Follows `HeapTupleSatisfiesDirty`.
    ///
    /// # Errors
    /// As for [`is_visible`](Self::is_visible).
    #[inline]
    pub fn is_live(&mut self, tuple: HeapTuple<'_>) -> Result<bool, StatusError> {
        self.verdict(tuple).map(Verdict::is_live)
    }

    /// Like those two, but also tells what the copy does not know.
    ///
    /// # Errors
    /// As for [`is_visible`](Self::is_visible).
    #[inline]
    pub fn verdict(&mut self, tuple: HeapTuple<'_>) -> Result<Verdict, StatusError> {
        let hints = tuple.infomask();
        if hints & XMIN_COMMITTED == 0 {
            if hints & XMIN_INVALID != 0 {
                return Ok(Verdict::Dead);
            }
            match self.log.outcome(tuple.xmin())? {
                Outcome::Committed => {}
                Outcome::Aborted => return Ok(Verdict::Dead),
                Outcome::Prepared => return Ok(Verdict::Prepared),
                Outcome::Unknown if is_dead_either_way(tuple) => return Ok(Verdict::Dead),
                Outcome::Unknown => return Ok(Verdict::InsertionUnknown),
            }
        }
        if hints & XMAX_INVALID != 0 {
            Ok(Verdict::Live)
        } else {
            self.by_xmax(hints, tuple.xmax())
        }
    }

    /// The transaction that wrote the next version of a tuple that has been updated. `None` if
    /// there is none, or the copy does not know it.
    pub(crate) fn updater(&self, tuple: HeapTuple<'_>) -> Result<Option<Xid>, StatusError> {
        match tuple.infomask() {
            hints if hints & (XMAX_INVALID | XMAX_LOCK_ONLY) != 0 => Ok(None),
            hints if hints & XMAX_IS_MULTI != 0 => self.log.updater(tuple.xmax()),
            _ => Ok(Some(tuple.xmax())),
        }
    }

    /// For a tuple whose insertion is committed.
    fn by_xmax(&mut self, hints: u16, xmax: Xid) -> Result<Verdict, StatusError> {
        let deleter = match hints {
            _ if is_only_locked(hints) => return Ok(Verdict::Live),
            _ if hints & XMAX_COMMITTED != 0 => return Ok(Verdict::Dead),
            _ if hints & XMAX_IS_MULTI != 0 => self.log.updater(xmax)?,
            _ => Some(xmax),
        };
        Ok(match deleter.map_or(Ok(Outcome::Unknown), |xid| self.log.outcome(xid))? {
            Outcome::Committed => Verdict::Dead,
            Outcome::Aborted | Outcome::Prepared => Verdict::Live,
            Outcome::Unknown => Verdict::DeletionUnknown,
        })
    }
}

/// Whether its hint bits alone give [`Verdict::Live`].
#[inline]
pub(crate) fn is_hinted_live(tuple: HeapTuple<'_>) -> bool {
    const BOTH: u16 = XMIN_COMMITTED | XMAX_INVALID;
    tuple.infomask() & BOTH == BOTH
}

/// Follows `HEAP_XMAX_IS_LOCKED_ONLY`.
#[inline]
fn is_only_locked(hints: u16) -> bool {
    // Before 9.3, whose tuples pg_upgrade carries along, a lock was the exclusive bit alone.
    let is_old_lock = hints & (XMAX_IS_MULTI | XMAX_EXCL_LOCK | XMAX_KEYSHR_LOCK) == XMAX_EXCL_LOCK;
    hints & XMAX_LOCK_ONLY != 0 || is_old_lock
}

/// Whether a tuple is dead whether or not its insertion committed: the same transaction deleted
/// it, or a hint says that its deletion committed.
#[inline]
fn is_dead_either_way(tuple: HeapTuple<'_>) -> bool {
    let hints = tuple.infomask();
    hints & (XMAX_INVALID | XMAX_IS_MULTI) == 0
        && !is_only_locked(hints)
        && (hints & XMAX_COMMITTED != 0 || tuple.xmax() == tuple.xmin())
}
