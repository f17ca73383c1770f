//! B-tree indexes.

#[allow(dead_code)]
pub(crate) mod page;
mod stats;
#[allow(dead_code)]
pub(crate) mod tuple;

pub(crate) use self::page::{MAGIC, MAX_CYCLE_ID, inspect, inspect_metapage};
pub(crate) use self::stats::BtreeFold;
pub use self::stats::BtreeStats;
