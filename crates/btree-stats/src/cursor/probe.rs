//! Finds the lowest or highest value in an index while reading a limited number of leaves. The
//! planner's `get_actual_variable_endpoint` does the same job.

use pagefile::{Direction, ReadError, Tid};

use super::key_range::KeyRange;
use super::{Btree, Cursor};

/// One end of the range of values in the first column, regardless of whether the column is sorted
/// `ASC` or `DESC`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum End {
    /// The value that `min` would return.
    Lowest,
    /// The value that `max` would return.
    Highest,
}

/// The result of [`Btree::probe`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Probe {
    /// The lowest or highest live entry.
    #[non_exhaustive]
    Found {
        /// The TID of the entry's row.
        tid: Tid,
        /// The entry's first column, in the same form as the values of a [`Key`](super::Key).
        value: Vec<u8>,
    },
    /// The index has no live entry whose first column is not NULL.
    Empty,
    /// The allowed number of leaves had no live entry. Later leaves may have one.
    GaveUp,
}

impl Btree {
    /// Looks for the lowest or highest live entry, and examines at most `leaves` leaves. NULLs are
    /// skipped. No values are compared, so this works for any type.
    ///
    /// The index of a queue table can have thousands of leaves of dead entries at one end. For a
    /// planner, a guess is better than reading them all, so it should pass 1. `is_live` is called
    /// for each entry that is not marked `LP_DEAD`, and usually looks the row up in the table.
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
        let range = KeyRange::not_null(&self.order);
        let mut cursor = Cursor::new(self, range, direction);
        while !cursor.is_on_last_leaf() {
            if leaves == 0 {
                return Ok(Probe::GaveUp);
            } else if !cursor.advance()? {
                break;
            }
            leaves -= u32::from(!cursor.is_outside_range());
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
