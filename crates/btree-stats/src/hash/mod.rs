//! Hash indexes.

pub(crate) mod page;
mod stats;

pub(crate) use self::page::{MAGIC, PAGE_ID, inspect, inspect_metapage};
pub(crate) use self::stats::HashFold;
pub use self::stats::HashStats;
