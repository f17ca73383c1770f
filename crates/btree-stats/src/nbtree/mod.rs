//! B-tree indexes.

mod leaf;
pub(crate) mod page;
mod stats;
pub(crate) mod tuple;

pub use self::leaf::{BtreeLeaf, HighKey, LeafEntry};
pub(crate) use self::page::{MAGIC, MAX_CYCLE_ID, inspect, inspect_metapage};
pub(crate) use self::stats::BtreeFold;
pub use self::stats::BtreeStats;
