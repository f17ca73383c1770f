//! B-tree indexes.

pub(crate) mod page;
mod stats;
pub(crate) mod tuple;

pub(crate) use self::page::{MAGIC, MAX_CYCLE_ID, inspect, inspect_metapage};
pub(crate) use self::stats::BtreeFold;
pub use self::stats::BtreeStats;
