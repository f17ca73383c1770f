//! The pages and tuples of an SP-GiST index, as in `access/spgist_private.h`.

use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::index_page::{AccessMethod, IndexPageError, check_magic, metadata, special};
use super::index_tuple::{INDEX_SIZE_MASK, TID_SIZE, decode_header};
use crate::{BlockNumber, Page, Tid};

/// The first word of the metapage's data.
pub const MAGIC: u32 = 0xBA0B_ABEE;
/// The last two bytes of every page.
pub const PAGE_ID: u16 = 0xFF82;
/// The root of the tree of values, and the root of the tree of NULLs.
pub const ROOTS: [BlockNumber; 2] = [1, 2];
/// The page is the metapage.
pub const SPGIST_META: u16 = 0x01;
/// The page has leaf tuples, and not inner tuples.
pub const SPGIST_LEAF: u16 = 0x04;
/// The offset of `heapPtr` in `SpGistLeafTupleData`.
const HEAP_TID_OFFSET: usize = 6;

/// `SpGistPageOpaqueData`.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
#[expect(missing_docs, reason = "the fields have PostgreSQL's names")]
pub struct SpgistOpaque {
    pub flags: U16,
    pub n_redirection: U16,
    pub n_placeholder: U16,
    pub spgist_page_id: U16,
}

const _: () = assert!(size_of::<SpgistOpaque>() == 8);

impl SpgistOpaque {
    /// Returns the special space of a page.
    ///
    /// # Errors
    /// If the page is not an SP-GiST page.
    #[inline]
    pub fn of(page: Page<'_>) -> Result<&Self, IndexPageError> {
        special(page, AccessMethod::Spgist, |it: &Self| it.spgist_page_id == PAGE_ID)
    }
}

/// Checks block 0.
///
/// # Errors
/// If the page is not the metapage of an SP-GiST index.
pub fn check_metapage(page: Page<'_>) -> Result<(), IndexPageError> {
    let magic: &U32 = metadata(page, SpgistOpaque::of(page)?.flags.get() & SPGIST_META != 0)?;
    check_magic(magic.get(), MAGIC)
}

/// Whether a tuple's state is `SPGIST_LIVE`. The other states are redirect, dead and placeholder.
#[inline]
pub fn is_live(tuple: &[u8]) -> bool {
    tuple.first().is_some_and(|state| state & 3 == 0)
}

/// Returns the stored TID of a leaf tuple's row, or `None` if the tuple is too short.
#[inline]
pub fn heap_tid(leaf: &[u8]) -> Option<&[u8; TID_SIZE]> {
    leaf.get(HEAP_TID_OFFSET..)?.first_chunk()
}

/// Visits the children of an inner tuple, which consists of a header, a prefix, and an index tuple
/// for each node. A tuple that is not live has none. Returns `None` if the tuple is malformed.
pub fn for_each_child(inner: &[u8], mut visit: impl FnMut(Tid)) -> Option<()> {
    let (&[a, b, c, d, ..], rest) = inner.split_first_chunk::<8>()?;
    if !is_live(inner) {
        return Some(());
    }
    let (node_count, prefix_size) = (u16::from_le_bytes([a, b]) >> 3, u16::from_le_bytes([c, d]));
    let mut nodes = rest.get(prefix_size.into()..)?;
    for _ in 0..node_count {
        // `IndexTuple` cannot parse a node: `spgFormNodeTuple` marks a node without a label as
        // NULL, but gives it no NULL bitmap.
        let (child, info) = decode_header(*nodes.first_chunk()?);
        if child.offset != 0 {
            visit(child);
        }
        nodes = nodes.get(usize::from(info & INDEX_SIZE_MASK)..)?;
    }
    Some(())
}
