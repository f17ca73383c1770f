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
//! - [`UniqueCheck`] looks for equal keys among those entries.

mod boundaries;
mod btree_links;
mod btree_order;
mod entries;
mod evidence;
mod hash_buckets;
mod other_methods;
mod structure;
#[cfg(test)]
mod tests;
mod unique;

pub(crate) use self::btree_order::{KeyRules, Question};
pub use self::entries::EntryCheck;
pub(crate) use self::entries::EntryOutcome;
pub(crate) use self::evidence::kind_of;
pub use self::evidence::{Datum, hash};
pub use self::structure::{StructureCheck, StructureOutcome, StructureSearch};
pub use self::unique::Duplicates;
pub(crate) use self::unique::UniqueCheck;
