//! The pass over a table.

use std::sync::Arc;

use pagefile::{BlockNumber, Fold, Fork, PAGE_HEADER_SIZE, Page, ProblemKind, Tid};

use super::chains::Chains;
use super::{RowError, RowMap, RowState, TupleRules};
use crate::{HeapPage, HeapTuple, Transactions, Visibility};

/// A header and its line pointer, as in `MaxHeapTuplesPerPage`.
const SMALLEST_TUPLE: usize = 28;

/// Receives the live rows of the pages that are sound.
pub trait RowVisitor: Send {
    /// `root` is the TID that index entries have for the row. Returns whether to record the row as
    /// [`RowState::Marked`].
    fn visit(&mut self, root: Tid, tuple: HeapTuple<'_>) -> bool;

    /// Takes in the visitor of the blocks that follow its own.
    fn merge(&mut self, next: Self);
}

/// For a pass that only makes the map.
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
    /// A fold of none of the pages of `fork`.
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

    /// Takes a row for live if the copy does not know whether its insertion committed.
    #[must_use]
    pub fn keeping_unknown_rows(mut self) -> Self {
        self.chains.keeps_unknown_rows = true;
        self
    }

    /// The visitor, with the rows so far.
    pub fn visitor(&self) -> &V {
        &self.visitor
    }

    /// The pages that were damaged, torn, or had rows that could not be judged.
    pub fn unknown_pages(&self) -> u64 {
        self.unknown_pages
    }

    /// The result, once every block has been added or skipped.
    pub fn finish(self) -> (RowMap, V) {
        (self.map, self.visitor)
    }

    #[inline]
    fn try_add(&mut self, block: BlockNumber, page: Page<'_>) -> Result<(), RowError> {
        let (heap, pointer_count) = (HeapPage::parse(page)?, page.line_pointers().len());
        if pointer_count > (page.bytes().len() - PAGE_HEADER_SIZE) / SMALLEST_TUPLE {
            return Err(RowError::TooManyPointers(pointer_count));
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
