//! Checks an index for damage that cannot be seen by looking at one page at a time.
//!
//! Every check is a fold, because a compressed archive can only be read from start to end, and the
//! chunks of a fork arrive in any order. Unlike amcheck, no check follows a link to read another
//! page.
//!
//! - [`StructureCheck`] determines in constant memory whether the links between pages agree. If
//!   they do not, [`StructureSearch`] reads the index again to find the blocks that disagree.
//! - [`EntryCheck`] examines every tuple. It checks the order of the keys, and passes the entries
//!   to a caller that compares them with the table.

mod boundaries;
mod btree_graph;
mod btree_links;
mod btree_order;
mod entries;
mod extra_orders;
mod hash_entries;
mod hash_links;
mod other_methods;
mod structure;

use std::hash::{BuildHasher, Hash};

use foldhash::quality::FixedState;

pub use self::boundaries::MemoryBudget;
pub use self::entries::{Datum, EntryCheck, EntryOutcome, IndexEntry};
pub use self::structure::{StructureCheck, StructureOutcome, StructureSearch};
pub use crate::cursor::decompress;

/// A checksum that compares two collections of facts without storing them, in any order.
///
/// A link is recorded in the pages at both of its ends. One page says what it expects of the other
/// page, and the other page says what it really is. The hash of each expected fact is added, and
/// the hash of each fact found is subtracted. The sum is zero if every expectation is met.
/// Otherwise, the probability that it is zero is about 2⁻⁶⁴.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct LinkSum(u64);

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
