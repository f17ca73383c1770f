//! Hash indexes.

mod page;
mod stats;

pub(crate) use self::page::{MAGIC, PAGE_ID};
pub use self::stats::{HashFold, HashStats};
