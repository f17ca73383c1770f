#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

#[doc(hidden)]
pub mod check;
mod cursor;
mod error;
mod fold;
mod gin;
mod hash;
mod identify;
mod inspect;
mod nbtree;
mod rebuild;
mod scan;
mod tuple;

pub use pagefile;

pub use crate::cursor::{Btree, Cursor, End, Key, KeyError, PageAccesses, Probe};
pub use crate::error::{Error, IndexPageError};
pub use crate::fold::{IndexFold, IndexStats};
pub use crate::gin::GinStats;
pub use crate::hash::HashStats;
pub use crate::identify::{AccessMethod, PageOwner};
pub use crate::inspect::{
    BtreeLinks, BtreeMeta, HashLinks, HashMeta, IndexItem, IndexPage, PageItems,
};
pub use crate::nbtree::{BtreeLeaf, BtreeStats, HighKey, LeafEntry};
#[doc(hidden)]
pub use crate::rebuild::DeadRows;
pub use crate::rebuild::{
    BlockKind, BlockMap, MapCell, Rebuild, RebuildFold, RebuildOptions, Waste,
};
pub use crate::scan::{IndexReport, index_stats, scan_index};

/// `InvalidBlockNumber`, which ends a chain of pages in every access method except B-tree.
const NO_BLOCK: pagefile::BlockNumber = pagefile::BlockNumber::MAX;
