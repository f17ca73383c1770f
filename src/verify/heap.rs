//! The checks of tables and sequences. Those of a tuple follow amcheck's `check_tuple_header`,
//! `get_xid_status` and `check_tuple_attribute`.

use std::ops::Range;

use heapscan::{HeapPage, HeapPageError, HeapTuple};
use pagefile::format::heap::{
    HEAP_HASNULL, HEAP_UPDATED, HEAP_XMAX_COMMITTED, HEAP_XMAX_EXCL_LOCK, HEAP_XMAX_INVALID,
    HEAP_XMAX_IS_MULTI, HEAP_XMAX_KEYSHR_LOCK, HEAP_XMAX_LOCK_ONLY, HEAP_XMIN_FROZEN, header_size,
    is_sequence,
};
use pagefile::format::page::ALIGNMENT;
use pagefile::format::xact::{FIRST_NORMAL_XID, Xid, precedes};
use pagefile::{Column, ItemState, Page};

const LOCKING_MULTIXACT: u16 = HEAP_XMAX_IS_MULTI | HEAP_XMAX_LOCK_ONLY;

/// Checks the page of a sequence for what `read_seq_tuple` relies on: the magic number, and a tuple
/// at the first line pointer.
pub(crate) fn check_sequence(page: Page<'_>) -> Result<(), String> {
    if !is_sequence(page.special()) {
        return Err("not a sequence page: it does not have the magic number of a sequence".into());
    }
    match HeapPage::parse(page).and_then(|heap| heap.tuple(1)) {
        Ok(Some(_)) => Ok(()),
        _ => Err(HeapPageError::Tuple(1).to_string()),
    }
}

/// The facts from the catalogs and the control file that a table's tuples are checked against.
#[derive(Clone, Debug, Default)]
pub(crate) struct TupleRules {
    /// All columns of the table, or `None` if they are not known.
    pub columns: Option<Vec<Column>>,
    /// The next transaction ID that the server would assign. It is `None` if the table's file may
    /// be newer than the control file.
    pub next_xid: Option<Xid>,
    /// The table's `relfrozenxid`. It is `None` if the catalogs may be newer than the table's file.
    pub frozen_xid: Option<Xid>,
    /// The multixact IDs that the table can contain, unless its file may be newer or older than the
    /// control file and the catalogs.
    pub multixacts: Option<Range<u32>>,
}

impl TupleRules {
    /// Checks the header of every tuple, live or dead.
    #[inline]
    pub fn check_headers(&self, page: Page<'_>) -> Result<(), HeapPageError> {
        let heap = HeapPage::parse(page)?;
        for (pointer, number) in page.line_pointers().zip(1..) {
            if pointer.state() == ItemState::Normal {
                let tuple = heap.tuple_at(number, pointer)?;
                let problem = match pointer.offset() % ALIGNMENT {
                    0 => self.header_problem(tuple),
                    _ => Some(format!(
                        "begins at byte {}, which is not a multiple of {ALIGNMENT}",
                        pointer.offset()
                    )),
                };
                problem.map_or(Ok(()), |why| Err(HeapPageError::InvalidTuple(number, why)))?;
            }
        }
        Ok(())
    }

    /// Describes the first problem in a tuple's header. The text continues "tuple N".
    #[inline]
    fn header_problem(&self, tuple: HeapTuple<'_>) -> Option<String> {
        let (flags, found) = (tuple.infomask(), tuple.bytes().len() - tuple.data().len());
        let expected =
            header_size(if flags & HEAP_HASNULL == 0 { 0 } else { tuple.column_count() });
        if found != expected {
            return Some(format!(
                "has a header of {found} bytes, but {expected} bytes were expected"
            ));
        } else if flags & (HEAP_XMAX_COMMITTED | HEAP_XMAX_IS_MULTI)
            == HEAP_XMAX_COMMITTED | HEAP_XMAX_IS_MULTI
        {
            return Some(
                "has a multixact as xmax, which must not be marked as committed".to_owned(),
            );
        } else if tuple.is_heap_only() && flags & HEAP_UPDATED == 0 {
            return Some("is heap-only, but is not the result of an update".to_owned());
        } else if tuple.is_hot_updated() && flags & HEAP_XMAX_INVALID == 0 && tuple.xmax() == 0 {
            return Some("is marked as HOT-updated, but has no xmax".to_owned());
        }
        if flags & HEAP_XMIN_FROZEN != HEAP_XMIN_FROZEN
            && let Some(problem) = self.xid_problem("xmin", tuple.xmin())
        {
            return Some(problem);
        }
        match flags & (HEAP_XMAX_INVALID | HEAP_XMAX_LOCK_ONLY | HEAP_XMAX_IS_MULTI) {
            0 => self.xid_problem("xmax", tuple.xmax()),
            // `pg_upgrade` keeps the shared locks from before PostgreSQL 9.3, which have neither of
            // these bits and no valid ID (`HEAP_LOCKED_UPGRADED`).
            LOCKING_MULTIXACT if flags & (HEAP_XMAX_EXCL_LOCK | HEAP_XMAX_KEYSHR_LOCK) != 0 => {
                self.multixact_problem(tuple.xmax())
            }
            _ => None,
        }
    }

    /// Follows `check_mxid_valid_in_rel`. A multixact that has updated a row is checked when its
    /// members are read.
    #[cold]
    fn multixact_problem(&self, multi: u32) -> Option<String> {
        let &Range { start: oldest, end: next } = self.multixacts.as_ref()?;
        let why = match multi {
            0 => "which is not a valid ID".to_owned(),
            _ if !precedes(multi, next) => format!("but the next multixact ID is only {next}"),
            _ if precedes(multi, oldest) => {
                format!("but the table's oldest multixact ID is {oldest}")
            }
            _ => return None,
        };
        Some(format!("is locked by multixact {multi}, {why}"))
    }

    /// Describes why `xid` is outside the range that the table can contain, if it is.
    #[inline]
    fn xid_problem(&self, field: &str, xid: Xid) -> Option<String> {
        match (self.next_xid, self.frozen_xid) {
            _ if xid < FIRST_NORMAL_XID => None,
            (Some(next), _) if !precedes(xid, next) => {
                Some(format!("has {field} {xid}, but the next transaction ID is only {next}"))
            }
            (_, Some(frozen @ FIRST_NORMAL_XID..)) if precedes(xid, frozen) => Some(format!(
                "has {field} {xid}, which is older than the table's relfrozenxid {frozen}"
            )),
            _ => None,
        }
    }

    /// Checks that a live tuple has no more columns than the table. `is_prepared` tells whether a
    /// prepared transaction wrote it, which may also have added columns that no other can see yet.
    #[inline]
    pub fn check_column_count(
        &self,
        number: u16,
        tuple: HeapTuple<'_>,
        is_prepared: impl FnOnce() -> bool,
    ) -> Result<(), HeapPageError> {
        let stored = tuple.column_count();
        match self.columns.as_ref().map(Vec::len) {
            Some(known) if stored > known && !is_prepared() => {
                let why = format!("has {stored} columns, but the table has only {known}");
                Err(HeapPageError::InvalidTuple(number, why))
            }
            _ => Ok(()),
        }
    }

    /// Checks that a live tuple holds valid values for the table's columns. Dead tuples are not
    /// checked, because they may have been written under an `ALTER TABLE` that was rolled back.
    #[inline]
    pub fn check_values(&self, number: u16, tuple: HeapTuple<'_>) -> Result<(), HeapPageError> {
        let Some(columns) = &self.columns else { return Ok(()) };
        let Some(column) = Iterator::position(&mut tuple.values(columns), |it| it.is_err()) else {
            return Ok(());
        };
        let why = format!("has a malformed value in column {}", column + 1);
        Err(HeapPageError::InvalidTuple(number, why))
    }
}
