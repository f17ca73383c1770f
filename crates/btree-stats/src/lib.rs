#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

mod error;
mod fold;
mod hash;
mod identify;
mod nbtree;
mod scan;

pub use pagefile;

pub use crate::error::{Error, IndexPageError};
pub use crate::fold::IndexFold;
pub use crate::hash::{HashFold, HashStats};
pub use crate::identify::AccessMethod;
pub use crate::nbtree::{BtreeFold, BtreeStats};
pub use crate::scan::{IndexScan, IndexStats, index_stats, scan_index};
