//! B-tree indexes.

mod page;
mod stats;

pub(crate) use self::page::{MAGIC, MAX_CYCLE_ID};
pub use self::stats::{BtreeFold, BtreeStats};
