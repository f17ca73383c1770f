//! The visible tuples of one page, and their number over many.

use std::sync::Arc;

use pagefile::{BlockNumber, Fold, ItemState, Page};

use crate::{HeapPage, HeapPageError, Transactions, Visibility};

/// Calls `visit` with the number of each line pointer that has a visible tuple.
#[inline]
pub(super) fn for_each_visible(
    page: Page<'_>,
    visibility: &mut Visibility,
    mut visit: impl FnMut(u16),
) -> Result<(), HeapPageError> {
    let heap = HeapPage::parse(page)?;
    let is_all_visible = heap.is_all_visible();
    for (index, pointer) in page.line_pointers().enumerate() {
        if pointer.state() == ItemState::Normal {
            let number = index as u16 + 1;
            let tuple = heap.tuple_at(number, pointer)?;
            if is_all_visible || visibility.is_visible(tuple).map_err(|it| it.at(number))? {
                visit(number);
            }
        }
    }
    Ok(())
}

/// Folds a table's pages into what `count(*)` would give.
#[derive(Clone, Debug)]
pub struct RowCount {
    visibility: Visibility,
    rows: u64,
}

impl RowCount {
    /// A fold of no pages.
    pub fn new(transactions: &Arc<Transactions>) -> Self {
        Self { visibility: Visibility::new(transactions), rows: 0 }
    }

    /// The rows so far.
    pub fn rows(&self) -> u64 {
        self.rows
    }
}

impl Fold for RowCount {
    type Error = HeapPageError;

    #[inline]
    fn add(&mut self, _: BlockNumber, page: Page<'_>) -> Result<(), HeapPageError> {
        let mut rows = 0;
        for_each_visible(page, &mut self.visibility, |_| rows += 1)?;
        self.rows += rows;
        Ok(())
    }

    fn merge(&mut self, next: Self) {
        self.rows += next.rows;
    }
}
