//! Checks every tuple in an index, and passes the entries to the caller.

use std::sync::Arc;

use btree_stats::{AccessMethod, CollationLibraries, IndexPageError};
use pagefile::format::btree::{BtreeMeta, BtreePage, HEAP_KEY_SPACE_VERSION};
use pagefile::{BlockNumber, Findings, Fork, IndexDescriptor, Page, ProblemKind, Tid};

use super::boundaries::Boundaries;
use super::btree_order::{KeyRules, Question};
use super::evidence::{IndexEntry, OrderProblem, OrderProblemKind};
use super::hash_buckets;
use super::hash_buckets::Splits;
use super::other_methods::for_each_row;
use crate::plan::scratch::Scratch;

/// Checks the tuples of a B-tree, hash, GiST or SP-GiST index, and passes its entries to a visitor.
///
/// It is used like a [`Fold`](pagefile::Fold): call [`start`](Self::start) to get one for each
/// chunk.
#[derive(Debug)]
pub struct EntryCheck {
    method: MethodCheck,
    /// Whether equal keys can be anywhere in a B-tree, because its order is unknown or wrong.
    is_unordered: bool,
    /// Whether an earlier pass has reported the problems.
    is_recount: bool,
    problems: Vec<OrderProblem>,
}

#[derive(Debug)]
enum MethodCheck {
    Btree { rules: Arc<KeyRules>, version: Option<u32>, boundaries: Boundaries },
    Hash { seen: Splits, known: Option<Arc<Splits>> },
    Unordered(AccessMethod),
}

/// The work that remains after a pass of [`EntryCheck`].
#[derive(Debug, Default)]
pub struct EntryOutcome {
    /// Some keys appear to be out of order, but a running server may have changed their pages
    /// during the copy. The order is therefore not verified.
    pub is_not_verified: bool,
    /// The first key that is out of order under a collation library that may differ from the
    /// server's, and the number of pages with such keys. They are not among the problems.
    pub by_library: Option<(String, u64)>,
    /// Whether some neighbouring leaves were not compared, as when a page is lost or half-dead.
    pub has_gaps: bool,
    /// If this is set, a hash index may have visited some entries twice, or a unique index may have
    /// equal keys that are not neighbours. Run this pass to visit the entries again.
    pub recount: Option<EntryCheck>,
}

impl EntryCheck {
    /// Creates a check, or returns `None` if the entries of `method` cannot be read. If the
    /// descriptor has no columns, a B-tree's entries are visited without their values, and no keys
    /// are compared.
    pub fn new(
        method: AccessMethod,
        index: &IndexDescriptor,
        scratch: &Arc<Scratch>,
    ) -> Option<Self> {
        Some(Self::of(match method {
            AccessMethod::Btree => {
                let rules = KeyRules::new(index, &CollationLibraries::new(), Question::IsDamaged);
                return Some(Self::of_btree(&Arc::new(rules), scratch));
            }
            AccessMethod::Hash => MethodCheck::Hash { seen: Splits::default(), known: None },
            AccessMethod::Gist | AccessMethod::Spgist => MethodCheck::Unordered(method),
            _ => return None,
        }))
    }

    pub(crate) fn of_btree(rules: &Arc<KeyRules>, scratch: &Arc<Scratch>) -> Self {
        let (is_unordered, boundaries) =
            (rules.unknown_order().is_some(), Boundaries::new(scratch));
        let method = MethodCheck::Btree { rules: Arc::clone(rules), version: None, boundaries };
        Self { is_unordered, ..Self::of(method) }
    }

    fn of(method: MethodCheck) -> Self {
        Self { method, is_unordered: false, is_recount: false, problems: Vec::new() }
    }

    /// Returns a check that only visits the entries again, and expects equal keys anywhere.
    #[must_use]
    pub(crate) fn recount(&self) -> Self {
        Self { is_unordered: true, is_recount: true, ..self.start() }
    }

    /// Returns an empty check with the same settings.
    #[must_use]
    pub fn start(&self) -> Self {
        let method = match &self.method {
            MethodCheck::Btree { rules, boundaries, .. } => MethodCheck::Btree {
                rules: Arc::clone(rules),
                version: None,
                boundaries: Boundaries::new(&boundaries.scratch),
            },
            MethodCheck::Hash { known, .. } => {
                MethodCheck::Hash { seen: Splits::default(), known: known.clone() }
            }
            MethodCheck::Unordered(method) => MethodCheck::Unordered(*method),
        };
        Self { method, problems: Vec::new(), ..*self }
    }

    /// Checks the next page, and calls `visit` for each of its entries.
    ///
    /// # Errors
    /// If the page or one of its tuples is malformed. Some of its entries may already have been
    /// visited.
    #[inline]
    pub fn add(
        &mut self,
        block: BlockNumber,
        page: Page<'_>,
        mut visit: impl FnMut(IndexEntry<'_>),
    ) -> Result<(), IndexPageError> {
        match &mut self.method {
            _ if page.is_new() => {}
            MethodCheck::Btree { version, .. } if block == 0 => {
                *version = Some(BtreeMeta::parse(page)?.version);
            }
            MethodCheck::Btree { rules, boundaries, .. } => {
                let mut visit = |entry: IndexEntry<'_>| {
                    visit(IndexEntry { may_repeat: entry.may_repeat | self.is_unordered, ..entry });
                };
                self.problems.extend(rules.check_page(block, page, &mut visit)?);
                if rules.key_count() > 0 && !self.is_recount {
                    boundaries.add(rules, block, BtreePage::parse(page)?)?;
                }
            }
            MethodCheck::Hash { seen, known } => {
                let problem =
                    hash_buckets::check_page(block, page, seen, known.as_deref(), &mut visit)?;
                self.problems.extend(problem);
            }
            MethodCheck::Unordered(method) => for_each_row(*method, page, |offset, row| {
                let (place, rows) = (Tid { block, offset }, std::slice::from_ref(row));
                visit(IndexEntry { place, values: &[], may_repeat: false, rows });
            })?,
        }
        Ok(())
    }

    /// Merges in the check of the blocks that follow this check's blocks.
    pub fn merge(&mut self, next: Self) {
        self.problems.extend(next.problems);
        match (&mut self.method, next.method) {
            (
                MethodCheck::Btree { rules, version, boundaries },
                MethodCheck::Btree { version: next_version, boundaries: next, .. },
            ) => {
                *version = version.or(next_version);
                boundaries.merge(rules, next);
            }
            (MethodCheck::Hash { seen, .. }, MethodCheck::Hash { seen: next, .. }) => {
                seen.merge(next)
            }
            _ => {}
        }
    }

    /// Adds a problem to `findings` for each key that is out of order, and returns the remaining
    /// work.
    pub fn finish(self, fork: &Fork, findings: &mut Findings) -> EntryOutcome {
        let mut outcome = EntryOutcome::default();
        if self.is_recount {
            return outcome;
        }
        let (mut recount, mut problems, mut is_self_contained) =
            (self.recount(), self.problems, true);
        match self.method {
            MethodCheck::Btree { rules, version, boundaries } => {
                let (at_boundaries, is_complete) = boundaries.finish(&rules);
                problems.extend(at_boundaries);
                problems.retain(|it| !it.is_tie || version >= Some(HEAP_KEY_SPACE_VERSION));
                let may_hide_duplicates =
                    rules.is_unique && !self.is_unordered && !problems.is_empty();
                outcome.recount =
                    (may_hide_duplicates && fork.trust().is_exact()).then_some(recount);
                (outcome.has_gaps, is_self_contained) = (!is_complete, !rules.has_enum());
            }
            MethodCheck::Hash { seen, .. } if seen.any_unfinished => {
                recount.method =
                    MethodCheck::Hash { seen: Splits::default(), known: Some(Arc::new(seen)) };
                outcome.recount = Some(recount);
            }
            _ => {}
        }
        problems.sort_by_key(|it| it.place);
        for found in problems {
            // In a copy of a running server, a problem is certain only if it lies within one page
            // and a checksum shows that the page is not torn.
            let is_on_one_page =
                is_self_contained && found.kind != OrderProblemKind::BelowLeftSibling;
            let is_certain = is_on_one_page && fork.verifies_checksums();
            if found.is_by_library && (is_certain || fork.trust().is_exact()) {
                let first = || (format!("block {}: {found}", found.place.block), 0);
                outcome.by_library.get_or_insert_with(first).1 += 1;
                continue;
            }
            let problem = fork.problem(found.place.block, found).with_kind(ProblemKind::KeyOrder);
            if is_certain {
                findings.problems.push(problem);
            } else if fork.trust().is_exact() {
                findings.problems.push(problem.if_exact());
            } else {
                outcome.is_not_verified = true;
            }
        }
        outcome
    }
}
