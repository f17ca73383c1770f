//! The lowest or highest value, at a bounded cost.

use pagefile::{Direction, ReadError, Tid};

use super::span::Span;
use super::{Btree, Cursor};

/// One end of the first column's values, whichever way it is sorted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum End {
    /// As `min` would give.
    Lowest,
    /// As `max` would give.
    Highest,
}

/// What [`Btree::probe`] found.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Probe {
    /// The outermost live entry.
    #[non_exhaustive]
    Found {
        /// Its TID.
        tid: Tid,
        /// Its first column, in the form of a [`Key`](super::Key)'s values.
        value: Vec<u8>,
    },
    /// No live entry has a value there.
    Empty,
    /// The leaves of the budget had no live entry. Those beyond may have.
    GaveUp,
}

impl Btree {
    /// Looks for the lowest or highest live entry in no more than `leaves` leaves. NULLs are passed
    /// over. It compares no values, so it works on any type.
    ///
    /// A queue's index can have thousands of leaves of dead entries at one end, and a planner does
    /// better to guess than to read them: give it 1. `is_live` is asked about each entry that is not
    /// marked `LP_DEAD`, and usually looks in the table.
    ///
    /// # Errors
    /// If a page is damaged, or `is_live` fails.
    ///
    /// # Panics
    /// If the tree was opened without a description of its first column.
    pub fn probe(
        &mut self,
        end: End,
        mut leaves: u32,
        mut is_live: impl FnMut(Tid) -> Result<bool, ReadError>,
    ) -> Result<Probe, ReadError> {
        let is_at_start = (end == End::Lowest) != self.order.keys()[0].descending;
        let direction = if is_at_start { Direction::Forward } else { Direction::Backward };
        let span = Span::not_null(&self.order);
        let mut cursor = Cursor::new(self, span, direction);
        while !cursor.is_on_last_leaf() {
            if leaves == 0 {
                return Ok(Probe::GaveUp);
            } else if !cursor.advance()? {
                break;
            }
            leaves -= u32::from(!cursor.is_beside_span());
            let mut candidates = Vec::new();
            cursor.for_each_entry(|entry, order| {
                let Ok(Some(value)) = order.first_value(entry) else { return false };
                candidates.push((value.into_owned(), entry.tids().collect::<Vec<_>>()));
                true
            })?;
            for (value, tids) in candidates {
                for tid in tids {
                    if is_live(tid)? {
                        return Ok(Probe::Found { tid, value });
                    }
                }
            }
        }
        Ok(Probe::Empty)
    }
}
