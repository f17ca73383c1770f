//! Checks every tuple in an index, and passes the entries to the caller.

use std::sync::Arc;

use btree_stats::{AccessMethod, IndexPageError};
use pagefile::format::btree::{BtreeMeta, BtreePage, HEAP_KEY_SPACE_VERSION};
use pagefile::{BlockNumber, Findings, Fork, IndexDescriptor, Page, ProblemKind, Tid};

use super::boundaries::Boundaries;
use super::btree_order::KeyRules;
use super::evidence::{IndexEntry, OrderProblem, OrderProblemKind};
use super::hash_buckets::{self, Splits};
use super::other_methods::for_each_row;
use crate::plan::scratch::Scratch;

/// Checks the tuples of a B-tree, hash, GiST or SP-GiST index, and passes its entries to a visitor.
///
/// It is used like a [`Fold`](pagefile::Fold): call [`start`](Self::start) to get one for each
/// chunk.
#[derive(Debug)]
pub struct EntryCheck {
    method: MethodCheck,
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
    /// If this is set, some entries may have been visited twice. Run this pass to visit each of
    /// them exactly once.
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
            AccessMethod::Btree => MethodCheck::Btree {
                rules: Arc::new(KeyRules::new(index)),
                version: None,
                boundaries: Boundaries::new(scratch),
            },
            AccessMethod::Hash => MethodCheck::Hash { seen: Splits::default(), known: None },
            AccessMethod::Gist | AccessMethod::Spgist => MethodCheck::Unordered(method),
            _ => return None,
        }))
    }

    fn of(method: MethodCheck) -> Self {
        Self { method, problems: Vec::new() }
    }

    /// If the order of a B-tree's keys cannot be checked completely, returns the reason.
    pub fn unknown_order(&self) -> Option<String> {
        match &self.method {
            MethodCheck::Btree { rules, .. } => rules.unknown_order(),
            _ => None,
        }
    }

    /// Returns an empty check with the same settings.
    #[must_use]
    pub fn start(&self) -> Self {
        Self::of(match &self.method {
            MethodCheck::Btree { rules, boundaries, .. } => MethodCheck::Btree {
                rules: Arc::clone(rules),
                version: None,
                boundaries: boundaries.start(),
            },
            MethodCheck::Hash { known, .. } => {
                MethodCheck::Hash { seen: Splits::default(), known: known.clone() }
            }
            MethodCheck::Unordered(method) => MethodCheck::Unordered(*method),
        })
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
                self.problems.extend(rules.check_page(block, page, &mut visit)?);
                if rules.key_count() > 0 {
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
                visit(IndexEntry { place, values: &[], rows });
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
        let (mut problems, mut outcome, mut orders_ties) =
            (self.problems, EntryOutcome::default(), false);
        match self.method {
            MethodCheck::Btree { rules, version, boundaries } => {
                orders_ties = version.is_some_and(|version| version >= HEAP_KEY_SPACE_VERSION);
                problems.extend(boundaries.finish(&rules));
            }
            MethodCheck::Hash { known: Some(_), .. } => problems.clear(),
            MethodCheck::Hash { seen, known: None } if seen.any_unfinished => {
                let method =
                    MethodCheck::Hash { seen: Splits::default(), known: Some(Arc::new(seen)) };
                outcome.recount = Some(Self::of(method));
            }
            _ => {}
        }
        problems.retain(|it| orders_ties || !it.is_tie);
        problems.sort_by_key(|it| it.place);
        for found in problems {
            // In a copy of a running server, a problem is certain only if it lies within one page
            // and a checksum shows that the page is not torn.
            let is_certain =
                found.kind != OrderProblemKind::BelowLeftSibling && fork.verifies_checksums();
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
