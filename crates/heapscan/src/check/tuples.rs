//! What a tuple must satisfy by itself. These are the checks of amcheck's `check_tuple_header`,
//! `get_xid_status` and `check_tuple_attribute`.

use pagefile::{Column, ItemState, Page};

use super::RowError;
use crate::{HeapPage, HeapTuple, Xid};

const HEADER_SIZE: usize = 23;
const ALIGNMENT: usize = 8;
const COLUMN_COUNT_MASK: u16 = 0x07FF;
const FIRST_NORMAL_XID: Xid = 3;

const HAS_NULLS: u16 = 0x0001;
const XMAX_LOCK_ONLY: u16 = 0x0080;
const XMIN_FROZEN: u16 = 0x0300;
const XMAX_COMMITTED: u16 = 0x0400;
const XMAX_INVALID: u16 = 0x0800;
const XMAX_IS_MULTI: u16 = 0x1000;
const UPDATED: u16 = 0x2000;

/// What the catalogs and the control file say about a table's tuples.
#[derive(Clone, Debug, Default)]
pub struct TupleRules {
    /// All of its columns. `None` if they are not known.
    pub columns: Option<Vec<Column>>,
    /// The first transaction id that has not been given out. `None` if the copy may be ahead of its
    /// control file.
    pub next_xid: Option<Xid>,
    /// `relfrozenxid`. `None` if the copy's catalogs may be ahead of the table.
    pub frozen_xid: Option<Xid>,
}

impl TupleRules {
    /// Checks the header of every tuple, dead or alive.
    #[inline]
    pub(super) fn check_headers(&self, page: Page<'_>) -> Result<(), RowError> {
        let heap = HeapPage::parse(page)?;
        for (pointer, number) in page.line_pointers().zip(1..) {
            if pointer.state() == ItemState::Normal {
                let tuple = heap.tuple_at(number, pointer)?;
                let fault = match pointer.offset() % ALIGNMENT {
                    0 => self.header_fault(tuple),
                    _ => Some("is not aligned".to_owned()),
                };
                fault.map_or(Ok(()), |why| Err(RowError::Tuple(number, why)))?;
            }
        }
        Ok(())
    }

    #[inline]
    fn header_fault(&self, tuple: HeapTuple<'_>) -> Option<String> {
        let (flags, header_size) = (tuple.infomask(), tuple.bytes().len() - tuple.data().len());
        let bitmap_size = if flags & HAS_NULLS == 0 { 0 } else { column_count(tuple).div_ceil(8) };
        let expected = (HEADER_SIZE + bitmap_size).next_multiple_of(ALIGNMENT);
        if header_size != expected {
            return Some(format!(
                "has a header of {header_size} bytes, and should have {expected}"
            ));
        } else if flags & (XMAX_COMMITTED | XMAX_IS_MULTI) == XMAX_COMMITTED | XMAX_IS_MULTI {
            return Some("has a multixact that is marked as committed".to_owned());
        } else if tuple.is_heap_only() && flags & UPDATED == 0 {
            return Some("is heap-only, but is not the result of an update".to_owned());
        } else if tuple.is_hot_updated() && flags & XMAX_INVALID == 0 && tuple.xmax() == 0 {
            return Some("is marked as HOT-updated, but has no xmax".to_owned());
        }
        if flags & XMIN_FROZEN != XMIN_FROZEN
            && let Some(fault) = self.xid_fault("xmin", tuple.xmin())
        {
            return Some(fault);
        }
        let has_deleter = flags & (XMAX_INVALID | XMAX_LOCK_ONLY | XMAX_IS_MULTI) == 0;
        if has_deleter { self.xid_fault("xmax", tuple.xmax()) } else { None }
    }

    #[inline]
    fn xid_fault(&self, field: &str, xid: Xid) -> Option<String> {
        let precedes = |limit: Xid| (xid.wrapping_sub(limit) as i32) < 0;
        match (self.next_xid, self.frozen_xid) {
            _ if xid < FIRST_NORMAL_XID => None,
            (Some(next), _) if !precedes(next) => {
                Some(format!("has {field} {xid}, but the next transaction is only {next}"))
            }
            (_, Some(frozen @ FIRST_NORMAL_XID..)) if precedes(frozen) => Some(format!(
                "has {field} {xid}, which is before the table's relfrozenxid {frozen}"
            )),
            _ => None,
        }
    }

    /// Checks that a live tuple holds the table's columns. A dead one may have been written for
    /// columns that were rolled back.
    #[inline]
    pub(super) fn check_values(&self, number: u16, tuple: HeapTuple<'_>) -> Result<(), RowError> {
        let Some(columns) = &self.columns else { return Ok(()) };
        let (stored, known) = (column_count(tuple), columns.len());
        let why = if stored > known {
            format!("has {stored} columns, but the table has {known}")
        } else if let Some(column) =
            Iterator::position(&mut tuple.values(columns), |it| it.is_err())
        {
            format!("has a malformed value in column {}", column + 1)
        } else {
            return Ok(());
        };
        Err(RowError::Tuple(number, why))
    }
}

#[inline]
fn column_count(tuple: HeapTuple<'_>) -> usize {
    (tuple.infomask2() & COLUMN_COUNT_MASK).into()
}
