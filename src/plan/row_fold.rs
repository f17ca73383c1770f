//! The fold that reads a table's pages and builds its [`RowMap`].

use std::sync::Arc;

use heapscan::rewrite::Rewrite;
use heapscan::{
    Chains, HeapPage, HeapPageError, HeapTuple, PlainPage, RowState, Transactions, Visibility,
};
use pagefile::format::heap::max_line_pointers;
use pagefile::{BlockNumber, Fold, Fork, Page, ProblemKind, Tid, Trust};

use super::row_map::RowMap;
use super::scratch::Scratch;

/// Receives the live rows of every page that passed the checks.
pub(crate) trait RowVisitor: Send {
    /// Whether to call [`check_page`](Self::check_page) and [`check_row`](Self::check_row).
    fn checks_tuples(&self) -> bool {
        false
    }

    /// Checks a page before its chains are followed.
    fn check_page(&self, _: Page<'_>) -> Result<(), HeapPageError> {
        Ok(())
    }

    /// Checks the live tuple of a line pointer. All rows of a page are checked before the first is
    /// visited.
    fn check_row(&self, _: u16, _: HeapTuple<'_>) -> Result<(), HeapPageError> {
        Ok(())
    }

    /// Receives one live row. `root` is the TID that index entries hold for it. Returns whether to
    /// record the row as [`RowState::Marked`].
    fn visit(&mut self, root: Tid, tuple: HeapTuple<'_>) -> bool;

    /// Receives all rows of a page at once, and marks none of them. If this returns `false`, it
    /// must have changed nothing, and [`visit`](Self::visit) receives the rows one by one.
    fn visit_all(&mut self, plain: &PlainPage<'_>) -> bool {
        let _ = plain;
        false
    }

    /// Merges in the visitor of the blocks that follow this visitor's blocks.
    fn merge(&mut self, next: Self);
}

impl RowVisitor for Rewrite {
    #[inline]
    fn visit(&mut self, _: Tid, tuple: HeapTuple<'_>) -> bool {
        self.add(tuple);
        false
    }

    #[inline]
    fn visit_all(&mut self, plain: &PlainPage<'_>) -> bool {
        self.add_plain(plain);
        true
    }

    fn merge(&mut self, next: Self) {
        Rewrite::merge(self, next);
    }
}

/// Folds a table's pages into a [`RowMap`]. A row is live if `pgstattuple` would count it as live.
pub(crate) struct RowFold<V> {
    visibility: Visibility,
    trust: Trust,
    chains: Chains,
    visitor: V,
    map: RowMap,
    unknown_pages: u64,
}

impl<V: RowVisitor> RowFold<V> {
    /// Creates an empty fold for the pages of `fork`.
    pub fn new(
        transactions: &Arc<Transactions>,
        fork: &Fork,
        scratch: &Arc<Scratch>,
        visitor: V,
    ) -> Self {
        Self {
            visibility: Visibility::new(transactions),
            trust: fork.trust(),
            chains: Chains::default(),
            visitor,
            map: RowMap::new(scratch),
            unknown_pages: 0,
        }
    }

    /// Counts a row as live when the copy does not show whether its insertion committed.
    #[must_use]
    pub fn keeping_unknown_rows(mut self) -> Self {
        self.chains.keeps_unknown_rows = true;
        self
    }

    /// Returns the visitor, which has seen the rows of all pages added so far.
    pub fn visitor(&self) -> &V {
        &self.visitor
    }

    /// Returns the number of pages that were damaged or torn, or that had a row whose visibility
    /// could not be determined.
    pub fn unknown_pages(&self) -> u64 {
        self.unknown_pages
    }

    /// Returns the map and the visitor. Call this after every block has been added or skipped.
    pub fn finish(self) -> (Arc<RowMap>, V) {
        (self.map.finish(), self.visitor)
    }

    #[inline]
    fn try_add(&mut self, block: BlockNumber, page: Page<'_>) -> Result<(), HeapPageError> {
        let (heap, pointer_count) = (HeapPage::parse(page)?, page.line_pointers().len());
        let max = max_line_pointers(page.bytes().len());
        if pointer_count > max {
            return Err(HeapPageError::TooManyPointers(pointer_count, max));
        }
        let checks_tuples = self.visitor.checks_tuples();
        if checks_tuples {
            self.visitor.check_page(page)?;
        } else if let Some(plain) = PlainPage::of(page) {
            self.add_plain(block, &plain);
            return Ok(());
        }
        self.chains.find(block, page, &mut self.visibility)?;
        let Chains { live, states, .. } = &mut self.chains;
        let rows = live
            .iter()
            .filter_map(|&(root, number)| Some((root, number, heap.tuple(number).ok().flatten()?)));
        if checks_tuples {
            rows.clone()
                .try_for_each(|(_, number, tuple)| self.visitor.check_row(number, tuple))?;
        }
        for (root, _, tuple) in rows {
            if self.visitor.visit(Tid { block, offset: root }, tuple) {
                states[usize::from(root) - 1] = RowState::Marked;
            }
        }
        self.map.push(block, Some(states));
        Ok(())
    }

    /// Adds a page that needs no walk along chains. Its tuples are not checked.
    #[inline]
    pub fn add_plain(&mut self, block: BlockNumber, plain: &PlainPage<'_>) {
        let states = &mut self.chains.states;
        states.clear();
        states.resize(plain.count(), RowState::Live);
        if !self.visitor.visit_all(plain) {
            for (offset, tuple) in plain.tuples() {
                if self.visitor.visit(Tid { block, offset }, tuple) {
                    states[usize::from(offset) - 1] = RowState::Marked;
                }
            }
        }
        self.map.push(block, Some(states));
    }
}

impl<V: RowVisitor> Fold for RowFold<V> {
    type Error = HeapPageError;

    #[inline]
    fn add(&mut self, block: BlockNumber, page: Page<'_>) -> Result<(), HeapPageError> {
        match self.try_add(block, page) {
            Err(error) if !self.trust.is_exact() && error.depends_on_transactions() => {
                self.skip(block);
                Ok(())
            }
            outcome => outcome,
        }
    }

    fn skip(&mut self, block: BlockNumber) {
        self.unknown_pages += 1;
        self.map.push(block, None);
    }

    fn merge(&mut self, next: Self) {
        self.unknown_pages += next.unknown_pages;
        self.visitor.merge(next.visitor);
        self.map.append(next.map);
    }

    fn problem_kind(error: &HeapPageError) -> ProblemKind {
        error.kind()
    }
}
