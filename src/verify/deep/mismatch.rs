//! Names the rows in which an index differs from its table.
//!
//! The sums show which ranges of the table's blocks differ. Both relations are then read again, and
//! the rows and entries in the first few of those ranges are listed and compared.

use std::ops::Range;

use pagefile::{BlockNumber, Fork, Problem, ProblemKind, Problems, Tid};

use super::sums::KeyedRow;

/// The number of table blocks whose rows are listed for one index. At least one whole range is
/// listed, even if it is larger.
const LISTED_BLOCKS: usize = 256;

/// The ranges of a table's blocks in which an index has other sums.
pub(super) struct Mismatch {
    /// The ranges whose rows are compared one by one.
    pub listed: Vec<Range<BlockNumber>>,
    /// If more ranges differ: the first block of the next one, and the number of such ranges.
    rest: Option<(BlockNumber, usize)>,
}

impl Mismatch {
    /// Returns `None` if `ranges` is empty.
    pub fn new(mut ranges: Vec<Range<BlockNumber>>) -> Option<Self> {
        let count = (LISTED_BLOCKS / ranges.first()?.len()).max(1);
        let rest = ranges.get(count).map(|next| (next.start, ranges.len() - count));
        ranges.truncate(count);
        Some(Self { listed: ranges, rest })
    }

    /// Compares `rows` with `entries`. Both are sorted by row, and every entry points to a live
    /// row.
    pub fn problems(&self, index: &Fork, rows: &[KeyedRow], entries: &[KeyedRow]) -> Problems {
        let mut problems = Problems::default();
        let mut entries = entries.iter().peekable();
        let mut next_entry =
            |is_due: &dyn Fn(&KeyedRow) -> bool| entries.next_if(|it| is_due(it)).copied();
        for row in rows.iter().map(Some).chain([None]) {
            let mut has_entry = false;
            while let Some(entry) = next_entry(&|entry| row.is_none_or(|it| entry.row <= it.row)) {
                let problem = match row.filter(|row| row.row == entry.row) {
                    None => "whose key is NULL",
                    Some(_) if std::mem::replace(&mut has_entry, true) => "which has another entry",
                    Some(row) if row.key != entry.key => "which has a different key",
                    Some(_) => continue,
                };
                let (item, row) = (entry.place.offset, entry.row);
                let message = format!("item {item} points to the row at {row}, {problem}");
                problems.push(of_entries(index, Some(entry.place.block), message));
            }
            if let Some(KeyedRow { row, .. }) = row.filter(|_| !has_entry) {
                problems.push(missing_entry(index, *row));
            }
        }
        if let Some((block, ranges)) = self.rest {
            let rest = format!("{ranges} more ranges of blocks, starting at table block {block}");
            let message = format!("the index also differs from its table in {rest}");
            problems.push(of_entries(index, None, message));
        }
        if problems.is_empty() {
            let message =
                "the index differed from its table on the first read, but not on the second";
            problems.push(of_entries(index, None, message.to_owned()));
        }
        problems
    }
}

pub(super) fn missing_entry(index: &Fork, row: Tid) -> Problem {
    of_entries(index, None, format!("the table's row at {row} has no entry in the index"))
}

pub(super) fn of_entries(index: &Fork, block: Option<BlockNumber>, message: String) -> Problem {
    index.problem(block, message).with_kind(ProblemKind::IndexEntries).if_exact()
}
