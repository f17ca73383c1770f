//! The fold that compares all keys of a B-tree under this machine's collation libraries.

use std::sync::Arc;

use btree_stats::{AccessMethod, IndexFold, IndexPageError};
use datadir::Index;
use pagefile::{BlockNumber, Findings, Fold, Fork, IndexDescriptor, Page, ProblemKind};

use crate::Duplicates;
use crate::plan::Plan;
use crate::verify::index::{EntryCheck, EntryOutcome, KeyRules, Question, UniqueCheck, kind_of};

pub(crate) struct OrderCheck {
    rules: Arc<KeyRules>,
    nulls_are_equal: bool,
    /// Whether to look for duplicates even if the keys are in order.
    needs_duplicates: bool,
}

impl OrderCheck {
    /// Returns `None` if no library decides the order of any key.
    pub fn new(plan: &Plan<'_>, index: &IndexDescriptor) -> Option<Self> {
        index.keys.iter().find(|key| !key.order.collations().is_empty())?;
        let rules = Arc::new(KeyRules::new(index, plan.libraries, Question::FitsLibraries));
        Some(Self { rules, nulls_are_equal: false, needs_duplicates: false })
    }

    pub(super) fn with_duplicates(self, index: &Index, even_if_ordered: bool) -> Self {
        let needs_duplicates =
            even_if_ordered && self.rules.is_unique && self.unknown_order().is_none();
        Self { nulls_are_equal: index.nulls_not_distinct, needs_duplicates, ..self }
    }

    pub fn unknown_order(&self) -> Option<&str> {
        self.rules.unknown_order()
    }

    pub fn fold(&self, plan: &Plan<'_>) -> OrderFold {
        OrderFold {
            stats: IndexFold::new(AccessMethod::Btree, plan.input.version()),
            check: EntryCheck::of_btree(&self.rules, &plan.scratch),
            unique: self.needs_duplicates.then(|| self.unique_check(plan)),
        }
    }

    /// Returns a fold that collects the keys of all entries.
    pub(super) fn recount(&self, plan: &Plan<'_>) -> OrderFold {
        let check = EntryCheck::of_btree(&self.rules, &plan.scratch).recount();
        OrderFold { stats: None, check, unique: Some(self.unique_check(plan)) }
    }

    fn unique_check(&self, plan: &Plan<'_>) -> UniqueCheck {
        UniqueCheck::new(&self.rules, self.nulls_are_equal, &plan.scratch)
    }
}

pub(crate) struct OrderFold {
    /// This notices lost pages, whose keys would otherwise go unchecked.
    stats: Option<IndexFold>,
    check: EntryCheck,
    unique: Option<UniqueCheck>,
}

pub(crate) struct OrderResult {
    pub outcome: EntryOutcome,
    /// The keys of a unique index, if some entries have equal ones. Their rows may be dead.
    pub(super) equal_keys: Option<UniqueCheck>,
    /// It is `None` as long as there may be duplicates that are not known.
    pub(super) duplicates: Option<Duplicates>,
}

impl OrderFold {
    pub fn finish(self, fork: &Fork, findings: &mut Findings) -> OrderResult {
        self.stats.into_iter().for_each(|stats| _ = stats.finish(fork, findings));
        let outcome = self.check.finish(fork, findings);
        let equal_keys =
            self.unique.and_then(|mut it| (it.duplicates(|_| true).count > 0).then_some(it));
        let duplicates =
            (equal_keys.is_none() && outcome.recount.is_none()).then(Duplicates::default);
        OrderResult { outcome, equal_keys, duplicates }
    }
}

impl Fold for OrderFold {
    type Error = IndexPageError;

    #[inline]
    fn add(&mut self, block: BlockNumber, page: Page<'_>) -> Result<(), IndexPageError> {
        self.check.add(block, page, |entry| {
            if let Some(unique) = &mut self.unique {
                entry.rows().for_each(|row| unique.add(&entry, row));
            }
        })?;
        self.stats.as_mut().map_or(Ok(()), |stats| stats.add(block, page))
    }

    fn skip(&mut self, block: BlockNumber) {
        self.stats.iter_mut().for_each(|stats| stats.skip(block));
    }

    fn merge(&mut self, next: Self) {
        self.stats.iter_mut().zip(next.stats).for_each(|(own, next)| own.merge(next));
        self.check.merge(next.check);
        self.unique.iter_mut().zip(next.unique).for_each(|(own, next)| own.merge(next));
    }

    fn problem_kind(error: &IndexPageError) -> ProblemKind {
        kind_of(error)
    }
}
