//! Finds the visible tuples of a page, and counts those of a table.

use std::sync::Arc;

use pagefile::{BlockNumber, Fold, ItemState, Page, ProblemKind};

use crate::{HeapPage, HeapPageError, Transactions, UnknownRows, Visibility};

/// Calls `visit` with the number of each line pointer that has a visible tuple, and returns the
/// page's unknown rows. Like `page_collect_tuples`, it skips the visibility checks on an
/// all-visible page.
#[inline]
pub(super) fn for_each_visible(
    page: Page<'_>,
    visibility: &mut Visibility,
    mut visit: impl FnMut(u16),
) -> Result<UnknownRows, HeapPageError> {
    let heap = HeapPage::parse(page)?;
    let is_all_visible = heap.is_all_visible();
    let mut unknown = UnknownRows::default();
    for (index, pointer) in page.line_pointers().enumerate() {
        if pointer.state() == ItemState::Normal {
            let number = index as u16 + 1;
            let tuple = heap.tuple_at(number, pointer)?;
            if !is_all_visible {
                let verdict = visibility.verdict(tuple).map_err(|it| it.at(number))?;
                unknown.count(verdict);
                if !verdict.is_visible() {
                    continue;
                }
            }
            visit(number);
        }
    }
    Ok(unknown)
}

/// Folds a table's pages into the result of `count(*)`.
#[derive(Clone, Debug)]
pub struct RowCount {
    visibility: Visibility,
    rows: u64,
    unknown: UnknownRows,
}

impl RowCount {
    /// Creates an empty fold.
    pub fn new(transactions: &Arc<Transactions>) -> Self {
        Self { visibility: Visibility::new(transactions), rows: 0, unknown: UnknownRows::default() }
    }

    /// Returns the number of visible rows in the pages added so far.
    pub fn rows(&self) -> u64 {
        self.rows
    }

    /// Returns the number of tuples so far whose visibility the copy does not show.
    pub fn unknown(&self) -> UnknownRows {
        self.unknown
    }
}

impl Fold for RowCount {
    type Error = HeapPageError;

    fn problem_kind(error: &HeapPageError) -> ProblemKind {
        error.kind()
    }

    #[inline]
    fn add(&mut self, _: BlockNumber, page: Page<'_>) -> Result<(), HeapPageError> {
        let mut rows = 0;
        self.unknown += for_each_visible(page, &mut self.visibility, |_| rows += 1)?;
        self.rows += rows;
        Ok(())
    }

    fn merge(&mut self, next: Self) {
        self.rows += next.rows;
        self.unknown += next.unknown;
    }
}
