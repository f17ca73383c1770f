//! The check of every tuple in an index.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use pagefile::{BlockNumber, Findings, Fork, IndexDescriptor, Page, ProblemKind, Tid};

use super::boundaries::{Boundaries, MemoryBudget, Share};
use super::btree_order::KeyRules;
use super::hash_entries::{self, Splits};
use super::other_methods::for_each_row;
use crate::nbtree::inspect_metapage;
use crate::nbtree::page::BtreePage;
use crate::nbtree::tuple::TID_SIZE;
use crate::{AccessMethod, IndexPageError};

/// The contents of a value, decompressed and without a length header. `None` is NULL.
pub type Datum<'a> = Option<Cow<'a, [u8]>>;

/// An entry that a search can find.
#[derive(Clone, Copy, Debug)]
pub struct IndexEntry<'a> {
    /// Its block and item in the index.
    pub place: Tid,
    /// The value of each column in a B-tree. Other indexes do not store the row's own values.
    pub values: &'a [Datum<'a>],
    pub(super) rows: &'a [[u8; TID_SIZE]],
}

impl IndexEntry<'_> {
    /// The rows that it leads to.
    #[inline]
    pub fn rows(&self) -> impl Iterator<Item = Tid> {
        self.rows.iter().copied().map(Tid::from_bytes)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fault {
    NotAfterPrevious,
    AboveHighKey,
    BelowLeftSibling,
    NotMinusInfinity,
    WrongBucket,
}

/// An item that is out of order.
#[derive(Clone, Copy, Debug)]
pub(super) struct OrderFault {
    pub place: Tid,
    pub row: Option<Tid>,
    pub fault: Fault,
    /// Whether it is a fault only from B-tree version 4 on. The version is in the metapage, which a
    /// later chunk has not seen.
    pub is_tie: bool,
}

impl fmt::Display for OrderFault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "item {}", self.place.offset)?;
        if let Some(row) = self.row {
            write!(f, ", for the row at {row},")?;
        }
        f.write_str(match self.fault {
            Fault::NotAfterPrevious => {
                " is out of order: it does not sort after the item before it"
            }
            Fault::AboveHighKey => " is out of order: it sorts after the page's high key",
            Fault::BelowLeftSibling => " is out of order: it belongs on a page further left",
            Fault::NotMinusInfinity => " should be marked as minus infinity",
            Fault::WrongBucket => " has a hash code that belongs in another bucket",
        })
    }
}

/// Checks the tuples of a B-tree, hash, GiST or SP-GiST index, and passes its entries on.
///
/// It is used like a [`Fold`](pagefile::Fold): each chunk gets one from [`start`](Self::start).
#[derive(Debug)]
pub struct EntryCheck {
    method: Method,
    faults: Vec<OrderFault>,
}

#[derive(Debug)]
enum Method {
    Btree { rules: Arc<KeyRules>, version: Option<u32>, boundaries: Boundaries },
    Hash { seen: Splits, known: Option<Arc<Splits>> },
    Unordered(AccessMethod),
}

/// What is left to do after a pass of [`EntryCheck`].
#[derive(Debug, Default)]
pub struct EntryOutcome {
    /// Keys seem out of order between pages that a running server may have written at different times.
    pub is_unsettled: bool,
    /// Passes that must be made, one after another, to finish the check of the order.
    pub more_passes: Vec<EntryCheck>,
    /// Some entries were visited twice. This pass visits each of them once.
    pub recount: Option<EntryCheck>,
}

impl EntryCheck {
    /// `None` if the entries of `method` cannot be read. With a descriptor that has no columns, a
    /// B-tree's entries are visited without their values, and nothing is compared.
    pub fn new(
        method: AccessMethod,
        index: &IndexDescriptor,
        budget: &Arc<MemoryBudget>,
    ) -> Option<Self> {
        Some(Self::of(match method {
            AccessMethod::Btree => Method::Btree {
                rules: Arc::new(KeyRules::new(index)),
                version: None,
                boundaries: Boundaries::new(Share::ALL, Some(Arc::clone(budget))),
            },
            AccessMethod::Hash => Method::Hash { seen: Splits::default(), known: None },
            AccessMethod::Gist | AccessMethod::Spgist => Method::Unordered(method),
            _ => return None,
        }))
    }

    fn of(method: Method) -> Self {
        Self { method, faults: Vec::new() }
    }

    /// Why the order of a B-tree's keys cannot be checked in full, if that is so.
    pub fn unknown_order(&self) -> Option<String> {
        match &self.method {
            Method::Btree { rules, .. } => rules.unknown_order(),
            _ => None,
        }
    }

    /// The same check, of no pages yet.
    #[must_use]
    pub fn start(&self) -> Self {
        Self::of(match &self.method {
            Method::Btree { rules, boundaries, .. } => Method::Btree {
                rules: Arc::clone(rules),
                version: None,
                boundaries: boundaries.start(),
            },
            Method::Hash { known, .. } => {
                Method::Hash { seen: Splits::default(), known: known.clone() }
            }
            Method::Unordered(method) => Method::Unordered(*method),
        })
    }

    /// Takes in the next page.
    ///
    /// # Errors
    /// If the page or one of its tuples is malformed. Some of its entries may have been visited.
    #[inline]
    pub fn add(
        &mut self,
        block: BlockNumber,
        page: Page<'_>,
        mut visit: impl FnMut(IndexEntry<'_>),
    ) -> Result<(), IndexPageError> {
        match &mut self.method {
            _ if page.is_new() => {}
            Method::Btree { version, .. } if block == 0 => {
                *version = Some(inspect_metapage(page)?.version);
            }
            Method::Btree { rules, boundaries, .. } => {
                self.faults.extend(rules.check_page(block, page, &mut visit)?);
                if rules.key_count() > 0 {
                    boundaries.add(rules, block, BtreePage::parse(page)?)?;
                }
            }
            Method::Hash { seen, known } => {
                let fault =
                    hash_entries::check_page(block, page, seen, known.as_deref(), &mut visit)?;
                self.faults.extend(fault);
            }
            Method::Unordered(method) => for_each_row(*method, page, |offset, row| {
                let (place, rows) = (Tid { block, offset }, std::slice::from_ref(row));
                visit(IndexEntry { place, values: &[], rows });
            })?,
        }
        Ok(())
    }

    /// Takes in the check of the blocks that follow its own.
    pub fn merge(&mut self, next: Self) {
        self.faults.extend(next.faults);
        match (&mut self.method, next.method) {
            (
                Method::Btree { rules, version, boundaries },
                Method::Btree { version: next_version, boundaries: next, .. },
            ) => {
                *version = version.or(next_version);
                boundaries.merge(rules, next);
            }
            (Method::Hash { seen, .. }, Method::Hash { seen: next, .. }) => seen.merge(next),
            _ => {}
        }
    }

    /// Adds the keys that are out of order to `findings`.
    pub fn finish(self, fork: &Fork, findings: &mut Findings) -> EntryOutcome {
        let (mut faults, mut outcome, mut orders_ties) =
            (self.faults, EntryOutcome::default(), false);
        match self.method {
            Method::Btree { rules, version, boundaries } => {
                orders_ties = version.is_some_and(|version| version >= 4);
                // The first pass has reported the faults within pages.
                if boundaries.is_further_pass() {
                    faults.clear();
                }
                match boundaries.finish() {
                    Ok(between_pages) => faults.extend(between_pages),
                    Err(shares) => outcome.more_passes.extend(shares.into_iter().map(|share| {
                        let (rules, boundaries) =
                            (Arc::clone(&rules), Boundaries::new(share, None));
                        Self::of(Method::Btree { rules, version: None, boundaries })
                    })),
                }
            }
            Method::Hash { known: Some(_), .. } => faults.clear(),
            Method::Hash { seen, known: None } if seen.any_unfinished => {
                let method = Method::Hash { seen: Splits::default(), known: Some(Arc::new(seen)) };
                outcome.recount = Some(Self::of(method));
            }
            _ => {}
        }
        faults.retain(|it| orders_ties || !it.is_tie);
        faults.sort_by_key(|it| it.place);
        for fault in faults {
            // Only a checksum shows that a page of a running server was copied in one piece.
            let is_in_one_piece =
                fault.fault != Fault::BelowLeftSibling && fork.verifies_checksums();
            if fork.may_have_changed() && !is_in_one_piece {
                outcome.is_unsettled = true;
            } else {
                let problem = fork.problem(fault.place.block, fault);
                findings.problems.push(problem.of_kind(ProblemKind::KeyOrder));
            }
        }
        outcome
    }
}
