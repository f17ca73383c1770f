#![doc = include_str!("../README.md")]

mod cursor;
mod inspect;
mod order;
mod rebuild;
mod scan;
mod stats;

pub use pagefile;
pub use pagefile::format::index_page::{AccessMethod, IndexPageError};

pub use crate::cursor::{Btree, Cursor, End, Key, KeyError, PageAccesses, Probe};
pub use crate::inspect::{BtreeLeaf, LeafEntry};
pub use crate::inspect::{IndexItem, IndexPage, PageItems};
pub use crate::order::{CollationLibraries, SortOrder};
pub use crate::rebuild::{
    BlockKind, BlockMap, DeadRows, MapCell, Rebuild, RebuildFold, RebuildOptions, Waste,
};
pub use crate::scan::{Error, IndexReport, PageOwner, index_stats, scan_index};
pub use crate::stats::{BtreeStats, GinStats, HashStats, Inconsistency, IndexFold, IndexStats};
