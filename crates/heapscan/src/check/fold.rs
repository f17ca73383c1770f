//! The fold that reads a table's pages and builds its [`RowMap`].

use std::sync::Arc;

use pagefile::{BlockNumber, Fold, Fork, Page, ProblemKind, Tid};

use super::chains::Chains;
use super::{PlainPage, RowError, RowMap, RowState, TupleRules};
use crate::page::max_line_pointers;
use crate::{HeapPage, HeapTuple, Transactions, Visibility};

/// Receives the live rows of every page that passed the checks.
pub trait RowVisitor: Send {
    /// Receives one live row. `root` is the TID that index entries hold for it. Returns whether to
    /// record the row as [`RowState::Marked`].
    fn visit(&mut self, root: Tid, tuple: HeapTuple<'_>) -> bool;

    /// Receives all rows of a page at once, and marks none of them. If this returns `false`, it must
    /// have changed nothing, and [`visit`](Self::visit) receives the rows one by one.
    fn visit_all(&mut self, plain: &PlainPage<'_>) -> bool {
        let _ = plain;
        false
    }

    /// Merges in the visitor of the blocks that follow this visitor's blocks.
    fn merge(&mut self, next: Self);
}

/// A visitor that does nothing, for a scan that only builds the map.
impl RowVisitor for () {
    fn visit(&mut self, _: Tid, _: HeapTuple<'_>) -> bool {
        false
    }

    fn merge(&mut self, (): ()) {}
}

/// Folds a table's pages into a [`RowMap`]. A row is live if `pgstattuple` would count it as live.
#[derive(Clone, Debug)]
pub struct RowFold<V> {
    visibility: Visibility,
    may_have_changed: bool,
    rules: Option<Arc<TupleRules>>,
    chains: Chains,
    visitor: V,
    map: RowMap,
    unknown_pages: u64,
}

impl<V: RowVisitor> RowFold<V> {
    /// Creates an empty fold for the pages of `fork`.
    pub fn new(transactions: &Arc<Transactions>, fork: &Fork, visitor: V) -> Self {
        Self {
            visibility: Visibility::new(transactions),
            may_have_changed: fork.may_have_changed(),
            rules: None,
            chains: Chains::default(),
            visitor,
            map: RowMap::default(),
            unknown_pages: 0,
        }
    }

    /// Also checks each tuple against `rules`.
    #[must_use]
    pub fn checking(self, rules: &Arc<TupleRules>) -> Self {
        Self { rules: Some(Arc::clone(rules)), ..self }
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
    pub fn finish(self) -> (RowMap, V) {
        (self.map, self.visitor)
    }

    #[inline]
    fn try_add(&mut self, block: BlockNumber, page: Page<'_>) -> Result<(), RowError> {
        let (heap, pointer_count) = (HeapPage::parse(page)?, page.line_pointers().len());
        let max = max_line_pointers(page);
        if pointer_count > max {
            return Err(RowError::TooManyPointers { found: pointer_count, max });
        }
        if self.rules.is_none()
            && let Some(plain) = PlainPage::of(page)
        {
            self.add_plain(block, &plain);
            return Ok(());
        }
        self.rules.as_ref().map_or(Ok(()), |rules| rules.check_headers(page))?;
        self.chains.find(block, page, &mut self.visibility)?;
        let Chains { live, states, .. } = &mut self.chains;
        let rows = live
            .iter()
            .filter_map(|&(root, number)| Some((root, number, heap.tuple(number).ok().flatten()?)));
        if let Some(rules) = &self.rules {
            rows.clone().try_for_each(|(_, number, tuple)| rules.check_values(number, tuple))?;
        }
        for (root, _, tuple) in rows {
            if self.visitor.visit(Tid { block, offset: root }, tuple) {
                states[usize::from(root) - 1] = RowState::Marked;
            }
        }
        self.map.push(block, Some(states));
        Ok(())
    }

    /// Adds a page that needs no walk along chains. Its tuples are not checked against any rules.
    #[inline]
    pub fn add_plain(&mut self, block: BlockNumber, plain: &PlainPage<'_>) {
        let states = &mut self.chains.states;
        states.clear();
        states.resize(plain.count(), RowState::Live);
        if !self.visitor.visit_all(plain) {
            for (offset, tuple) in plain.heap.tuples().flatten() {
                if self.visitor.visit(Tid { block, offset }, tuple) {
                    states[usize::from(offset) - 1] = RowState::Marked;
                }
            }
        }
        self.map.push(block, Some(states));
    }
}

impl<V: RowVisitor> Fold for RowFold<V> {
    type Error = RowError;

    #[inline]
    fn add(&mut self, block: BlockNumber, page: Page<'_>) -> Result<(), RowError> {
        match self.try_add(block, page) {
            Err(error) if self.may_have_changed && error.depends_on_transactions() => {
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

    fn problem_kind(error: &RowError) -> ProblemKind {
        error.kind()
    }
}
