//! Checking an index for damage that no single page shows.
//!
//! Everything here is a fold, because a compressed archive can only be read from start to end, and
//! chunks of a fork arrive in any order. No check follows a link to read another page.
//!
//! - [`StructureCheck`] tells in constant memory whether the links between pages agree. Only if they
//!   do not, [`StructureSearch`] reads the index again to name the blocks.
//! - [`EntryCheck`] looks at every tuple. It checks the order of keys, and hands the entries to a
//!   caller who compares them with the table.

mod boundaries;
mod btree_links;
mod btree_order;
mod btree_search;
mod entries;
mod hash_entries;
mod hash_links;
mod more_orders;
mod other_methods;
mod structure;

use std::hash::{BuildHasher, Hash};

use foldhash::quality::FixedState;

pub use self::boundaries::MemoryBudget;
pub use self::entries::{Datum, EntryCheck, EntryOutcome, IndexEntry};
pub use self::structure::{StructureCheck, StructureOutcome, StructureSearch};
pub use crate::cursor::decompress;

/// Compares two collections of facts without storing them, in whatever order they come.
///
/// A link is known to the pages at both of its ends. One page says what it expects of the other, and
/// the other says what it is. The hash of the first is added and that of the second is subtracted, so
/// the sum is zero if every expectation is met. Otherwise it is zero only by a chance of about 2⁻⁶⁴.
#[derive(Clone, Copy, Debug, Default)]
struct Balance(u64);

impl Balance {
    #[inline]
    fn expect(&mut self, fact: impl Hash) {
        self.0 = self.0.wrapping_add(hash(fact));
    }

    #[inline]
    fn find(&mut self, fact: impl Hash) {
        self.0 = self.0.wrapping_sub(hash(fact));
    }

    fn merge(&mut self, other: Self) {
        self.0 = self.0.wrapping_add(other.0);
    }

    fn is_even(self) -> bool {
        self.0 == 0
    }
}

/// The hash function of all checks. It is the same in every run.
#[inline]
pub fn hash(value: impl Hash) -> u64 {
    FixedState::default().hash_one(value)
}
