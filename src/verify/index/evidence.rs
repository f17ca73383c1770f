//! What the checks of all access methods produce: sums of links, entries, and problems.

use std::borrow::Cow;
use std::fmt;
use std::hash::{BuildHasher, Hash};

use btree_stats::{Inconsistency, IndexPageError};
use foldhash::quality::FixedState;
use pagefile::format::index_tuple::TID_SIZE;
use pagefile::{BlockNumber, Findings, Fork, ProblemKind, Tid};

/// A checksum that compares two collections of facts without storing them, in any order.
///
/// A link is recorded in the pages at both of its ends. One page says what it expects of the other
/// page, and the other page says what it really is. The hash of each expected fact is added, and
/// the hash of each fact found is subtracted. The sum is zero if every expectation is met.
/// Otherwise, the probability that it is zero is about 2⁻⁶⁴.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct LinkSum(u64);

impl LinkSum {
    #[inline]
    pub fn expect(&mut self, fact: impl Hash) {
        self.0 = self.0.wrapping_add(hash(fact));
    }

    #[inline]
    pub fn find(&mut self, fact: impl Hash) {
        self.0 = self.0.wrapping_sub(hash(fact));
    }

    pub fn merge(&mut self, other: Self) {
        self.0 = self.0.wrapping_add(other.0);
    }

    pub fn is_zero(self) -> bool {
        self.0 == 0
    }
}

/// The hash function that all checks use. It gives the same result in every run.
#[inline]
pub fn hash(value: impl Hash) -> u64 {
    FixedState::default().hash_one(value)
}

/// Returns the kind of problem for an error that is found while the entries of a page are read.
pub(crate) fn kind_of(error: &IndexPageError) -> ProblemKind {
    match error {
        IndexPageError::Tuple(_) => ProblemKind::Tuple,
        _ => ProblemKind::InvalidPage,
    }
}

/// The bytes of a value, decompressed and without a length header. `None` means NULL.
pub type Datum<'a> = Option<Cow<'a, [u8]>>;

/// An index entry that a search can find.
#[derive(Clone, Copy, Debug)]
pub struct IndexEntry<'a> {
    /// The block and item number of the entry in the index.
    pub place: Tid,
    /// The value of each column, for a B-tree. It is empty for other indexes, which do not store
    /// the row's own values.
    pub values: &'a [Datum<'a>],
    /// Whether another entry or a second row of this one may have an equal key.
    pub(super) may_repeat: bool,
    pub(super) rows: &'a [[u8; TID_SIZE]],
}

impl IndexEntry<'_> {
    /// Returns the TIDs of the rows that the entry points to.
    #[inline]
    pub fn rows(&self) -> impl Iterator<Item = Tid> {
        self.rows.iter().copied().map(Tid::from_bytes)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum OrderProblemKind {
    #[error("is out of order: it does not sort after the item before it")]
    NotAfterPrevious,
    #[error("is out of order: it sorts after the page's high key")]
    AboveHighKey,
    #[error("is out of order: it does not sort after the high key of the left sibling")]
    BelowLeftSibling,
    #[error("is the first key of an internal page, but is not marked as minus infinity")]
    NotMinusInfinity,
    #[error("has a hash code that belongs in another bucket")]
    WrongBucket,
}

/// An item that is out of order.
#[derive(Clone, Copy, Debug)]
pub(super) struct OrderProblem {
    pub place: Tid,
    pub row: Option<Tid>,
    pub kind: OrderProblemKind,
    /// Whether this is a problem only in B-tree version 4 and later. The version is in the
    /// metapage, which only the first chunk sees, so these are filtered at the end.
    pub is_tie: bool,
    /// Whether a change of a collation library can explain it.
    pub is_by_library: bool,
}

impl fmt::Display for OrderProblem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let row = self.row.map(|row| format!(", for the row at {row},")).unwrap_or_default();
        write!(f, "item {}{row} {}", self.place.offset, self.kind)
    }
}

/// Adds problems to the findings. It reports each block at most once, because one damaged page
/// disagrees with several others.
pub(super) struct ProblemSink<'a> {
    fork: &'a Fork,
    findings: &'a mut Findings,
    reported: Vec<bool>,
}

impl<'a> ProblemSink<'a> {
    pub fn new(fork: &'a Fork, findings: &'a mut Findings, block_count: BlockNumber) -> Self {
        Self { fork, findings, reported: vec![false; block_count as usize] }
    }

    pub fn report(&mut self, block: BlockNumber, message: impl fmt::Display) {
        if let Some(reported @ false) = self.reported.get_mut(block as usize) {
            *reported = true;
            let problem = self.fork.problem(block, message).with_kind(ProblemKind::Structure);
            self.findings.problems.push(problem.if_exact());
        }
    }

    pub fn zero_page(&mut self, block: BlockNumber, from: BlockNumber) {
        self.report(block, format_args!("the page is all zeros, but block {from} links to it"));
    }

    pub fn past_end(&mut self, referred: BlockNumber, from: BlockNumber) {
        let block_count = self.fork.block_count();
        self.report(from, Inconsistency::ReferencePastEnd { from, referred, block_count });
    }

    pub fn is_empty(&self) -> bool {
        self.findings.problems.is_empty()
    }
}
