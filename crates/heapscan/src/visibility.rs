//! Whether a tuple is a row.
//!
//! No transaction runs in a copy, so a snapshot has nothing to record. One that has not ended was
//! either prepared, and can still commit, or lost in a crash.

use std::sync::Arc;

use crate::xact::{Fate, LogReader};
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

/// Judges tuples. It remembers what it looked up last, so each thread wants its own.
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
    ///
    /// # Errors
    /// If the fate of one of its transactions is needed and cannot be read.
    #[inline]
    pub fn is_visible(&mut self, tuple: HeapTuple<'_>) -> Result<bool, StatusError> {
        self.judge(tuple, false)
    }

    /// Whether `pgstattuple` would count the tuple as live. Unlike a query, it counts all that a
    /// prepared transaction has inserted.
    ///
    /// # Errors
    /// As for [`is_visible`](Self::is_visible).
    #[inline]
    pub fn is_live(&mut self, tuple: HeapTuple<'_>) -> Result<bool, StatusError> {
        self.judge(tuple, true)
    }

    /// The transaction that wrote the next version of a tuple that has been updated.
    pub(crate) fn updater(&self, tuple: HeapTuple<'_>) -> Result<Option<Xid>, StatusError> {
        match tuple.infomask() {
            hints if hints & (XMAX_INVALID | XMAX_LOCK_ONLY) != 0 => Ok(None),
            hints if hints & XMAX_IS_MULTI != 0 => self.log.updater(tuple.xmax()),
            _ => Ok(Some(tuple.xmax())),
        }
    }

    #[inline]
    fn judge(&mut self, tuple: HeapTuple<'_>, if_prepared: bool) -> Result<bool, StatusError> {
        let hints = tuple.infomask();
        if hints & XMIN_COMMITTED == 0 {
            match if hints & XMIN_INVALID == 0 {
                self.log.fate(tuple.xmin())?
            } else {
                Fate::Aborted
            } {
                Fate::Committed => {}
                Fate::Aborted => return Ok(false),
                Fate::Prepared => return Ok(if_prepared),
            }
        }
        Ok(hints & XMAX_INVALID != 0 || !self.is_deleted(hints, tuple.xmax())?)
    }

    fn is_deleted(&mut self, hints: u16, xmax: Xid) -> Result<bool, StatusError> {
        // Before 9.3, whose tuples pg_upgrade carries along, a lock was the exclusive bit alone.
        let is_old_lock =
            hints & (XMAX_IS_MULTI | XMAX_EXCL_LOCK | XMAX_KEYSHR_LOCK) == XMAX_EXCL_LOCK;
        let deleter = match hints {
            _ if hints & XMAX_LOCK_ONLY != 0 || is_old_lock => return Ok(false),
            _ if hints & XMAX_COMMITTED != 0 => return Ok(true),
            _ if hints & XMAX_IS_MULTI != 0 => self.log.updater(xmax)?,
            _ => Some(xmax),
        };
        deleter.map_or(Ok(false), |xid| Ok(self.log.fate(xid)? == Fate::Committed))
    }
}
