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
/// The page belongs to the tree of NULLs.
pub const SPGIST_NULLS: u16 = 0x08;
/// The size of the header of an inner tuple.
const INNER_HEADER_SIZE: usize = 8;
/// The bits of `t_info` that hold the number of the next tuple in a leaf's chain.
const NEXT_OFFSET_MASK: u16 = 0x3FFF;

/// The state of a tuple, which is in its two lowest bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TupleState {
    /// A normal inner or leaf tuple.
    Live,
    /// It links to the place to which the tuple has moved.
    Redirect,
    /// It has no row, but its parent links to it.
    Dead,
    /// It only keeps the numbers of the later tuples as they are.
    Placeholder,
}

/// The start of `SpGistLeafTupleData`. A tuple that is not live begins in the same way.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct LeafHeader {
    state_and_size: U32,
    t_info: U16,
    /// The row of a live tuple, or the target of a redirect.
    pub pointer: [u8; TID_SIZE],
}

/// `SpGistDeadTupleData`, which is any tuple that is not live.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct DeadTuple {
    header: LeafHeader,
    xid: U32,
}

impl LeafHeader {
    /// Returns the size of the whole tuple.
    pub fn size(&self) -> usize {
        (self.state_and_size.get() >> 2) as usize
    }

    /// Changes the state, and keeps the size.
    pub fn set_state(&mut self, state: TupleState) {
        self.state_and_size.set(self.state_and_size.get() & !3 | state as u32);
    }

    /// Sets the number of the next tuple of the same parent node, or 0 if there is none.
    pub fn set_next(&mut self, number: u16) {
        self.t_info.set(self.t_info.get() & !NEXT_OFFSET_MASK | number & NEXT_OFFSET_MASK);
    }
}

impl DeadTuple {
    /// Only a redirect has a valid `target`, and the `xid` of the transaction that made it.
    pub fn new(state: TupleState, target: Tid, xid: u32) -> Self {
        let state_and_size = ((size_of::<Self>() as u32) << 2 | state as u32).into();
        let header = LeafHeader { state_and_size, t_info: U16::ZERO, pointer: target.to_bytes() };
        Self { header, xid: xid.into() }
    }
}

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

const _: () = assert!(size_of::<SpgistOpaque>() == 8 && size_of::<DeadTuple>() == 16);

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

/// Returns the state of an inner or leaf tuple, or `None` if it is empty.
#[inline]
pub fn state(tuple: &[u8]) -> Option<TupleState> {
    use TupleState::{Dead, Live, Placeholder, Redirect};
    tuple.first().map(|first| [Live, Redirect, Dead, Placeholder][usize::from(first & 3)])
}

/// Whether a tuple's state is [`TupleState::Live`].
#[inline]
pub fn is_live(tuple: &[u8]) -> bool {
    state(tuple) == Some(TupleState::Live)
}

/// Returns the stored TID of a leaf tuple's row, or `None` if the tuple is too short.
#[inline]
pub fn heap_tid(leaf: &[u8]) -> Option<&[u8; TID_SIZE]> {
    Some(&LeafHeader::ref_from_prefix(leaf).ok()?.0.pointer)
}

/// Returns the size of the live inner tuple with which `bytes` begin.
pub fn inner_size(bytes: &[u8]) -> Option<usize> {
    let &[.., low, high, _, _] = bytes.first_chunk::<INNER_HEADER_SIZE>()?;
    Some(u16::from_le_bytes([low, high]).into())
}

/// Visits the nodes of an inner tuple, which consists of a header, a prefix, and an index tuple for
/// each node. `visit` gets the position of the node's link within the tuple, and that link. A tuple
/// that is not live has no nodes. Returns `None` if the tuple is malformed.
pub fn for_each_node(inner: &[u8], mut visit: impl FnMut(usize, Tid)) -> Option<()> {
    let (&[a, b, c, d, ..], rest) = inner.split_first_chunk::<INNER_HEADER_SIZE>()?;
    if !is_live(inner) {
        return Some(());
    }
    let (node_count, prefix_size) = (u16::from_le_bytes([a, b]) >> 3, u16::from_le_bytes([c, d]));
    let mut nodes = rest.get(prefix_size.into()..)?;
    for _ in 0..node_count {
        // `IndexTuple` cannot parse a node: `spgFormNodeTuple` marks a node without a label as
        // NULL, but gives it no NULL bitmap.
        let (child, info) = decode_header(*nodes.first_chunk()?);
        visit(inner.len() - nodes.len(), child);
        nodes = nodes.get(usize::from(info & INDEX_SIZE_MASK)..)?;
    }
    Some(())
}

/// Like [`for_each_node`], but visits only the links of the nodes that have a child.
pub fn for_each_child(inner: &[u8], mut visit: impl FnMut(Tid)) -> Option<()> {
    for_each_node(inner, |_, child| {
        if child.offset != 0 {
            visit(child);
        }
    })
}
