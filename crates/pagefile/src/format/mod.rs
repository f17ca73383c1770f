//! PostgreSQL's on-disk layouts. Each is defined here once, and statistics, checks and WAL replay
//! all use these definitions.
//!
//! Nothing here does I/O. Raw layouts keep the names that they have in PostgreSQL's headers.

pub mod array;
pub mod brin;
pub mod btree;
pub mod gin;
pub mod gist;
pub mod hash;
pub mod heap;
pub mod index_page;
pub mod index_tuple;
pub mod numeric;
pub mod page;
pub mod pglz;
pub mod spgist;
pub mod state_files;
pub mod toast;
pub mod two_phase;
pub mod varlena;
pub mod visibility_map;
pub mod xact;

use self::index_page::{AccessMethod, IndexPageError};
use crate::Page;

/// Identifies an index from its block 0, which must not be all zeros. Returns `None` for a table or
/// a sequence.
// Access methods end their special space with a page ID so that tools can identify them. The magic
// number is accepted too. A metapage that has lost only one of the two is therefore still
// identified, and is then reported as damaged.
pub fn access_method_of(first: Page<'_>) -> Option<AccessMethod> {
    use AccessMethod::{Brin, Btree, Gin, Gist, Hash, Other, Spgist};
    Some(match first.contents().first_chunk().copied().map(u32::from_le_bytes) {
        Some(btree::MAGIC) => Btree,
        Some(hash::MAGIC) => Hash,
        _ if first.special().is_empty() || heap::is_sequence(first.special()) => return None,
        _ if hash::HashOpaque::of(first) != Err(IndexPageError::Foreign(Hash)) => Hash,
        _ if gist::GistOpaque::of(first).is_ok() => Gist,
        _ if btree::BtreeOpaque::of(first).is_ok() => Btree,
        _ if spgist::SpgistOpaque::of(first).is_ok() => Spgist,
        _ if brin::BrinOpaque::of(first)
            .is_ok_and(|it| it.page_type == brin::BRIN_PAGETYPE_META) =>
        {
            Brin
        }
        _ if gin::GinOpaque::of(first).is_ok_and(|it| it.flags == gin::GIN_META) => Gin,
        _ => Other,
    })
}
