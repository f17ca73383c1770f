//! The pages of a GIN index, as in `access/ginblock.h`.
//!
//! The *entry tree* has a tuple for each key. The key's rows are in a *posting list* in that tuple,
//! or in a *posting tree* of their own. New rows may first wait in the *pending list*.

use zerocopy::little_endian::{I64, U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::index_page::{AccessMethod, IndexPageError, NO_BLOCK, metadata, special};
use super::index_tuple::{IndexTuple, TID_SIZE};
use crate::{BlockNumber, PAGE_HEADER_SIZE, Page, Tid};

/// The root of the entry tree.
const ROOT: BlockNumber = 1;
/// `GIN_CURRENT_VERSION`.
pub const VERSION: u32 = 2;
/// The flag of the metapage.
pub const GIN_META: u16 = 0x08;
/// All flags that a server sets.
const KNOWN_FLAGS: u16 = 0xFF;
/// The page belongs to a posting tree.
pub const GIN_DATA: u16 = 0x01;
/// The page is a leaf.
pub const GIN_LEAF: u16 = 0x02;
/// The page is not in use.
pub const GIN_DELETED: u16 = 0x04;
/// The page belongs to the pending list.
pub const GIN_LIST: u16 = 0x10;
/// The last row on this page of the pending list does not continue on the next page.
pub const GIN_LIST_FULLROW: u16 = 0x20;
/// The page was split, and its parent has no downlink to the right half yet.
pub const GIN_INCOMPLETE_SPLIT: u16 = 0x40;
/// The leaf of a posting tree holds segments, and not the plain TIDs from before PostgreSQL 9.4.
pub const GIN_COMPRESSED: u16 = 0x80;

/// The size of the right bound with which a page of a posting tree begins.
pub const RIGHT_BOUND_SIZE: usize = 8;
/// The size of a `PostingItem`, which is a downlink in a posting tree: a block and a TID.
pub const POSTING_ITEM_SIZE: usize = 10;
/// The header of a segment of a compressed list (`GinPostingList`): its first TID and its length.
pub const SEGMENT_HEADER_SIZE: usize = 8;
/// If the offset in an entry's `t_tid` has this value, the block is the root of a posting tree.
const GIN_TREE_POSTING: u16 = 0xFFFF;
/// A flag in the block number of an entry's `t_tid`. Posting lists from before PostgreSQL 9.4 do
/// not have it.
const GIN_ITUP_COMPRESSED: u32 = 1 << 31;
/// The bits of an encoded TID that hold the offset (`MaxHeapTuplesPerPageBits`).
const OFFSET_BITS: u32 = 11;
/// The maximum size of an encoded delta (`MaxBytesPerInteger`).
const MAX_BYTES_PER_DELTA: usize = 7;

/// `GinPageOpaqueData`.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
#[expect(missing_docs, reason = "the fields have PostgreSQL's names")]
pub struct GinOpaque {
    pub rightlink: U32,
    pub maxoff: U16,
    pub flags: U16,
}

/// `GinMetaPageData`. `head` and `tail` are the ends of the pending list.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
#[expect(missing_docs, reason = "the fields have PostgreSQL's names")]
pub struct GinMetaData {
    pub head: U32,
    pub tail: U32,
    pub tail_free_size: U32,
    pub n_pending_pages: U32,
    pub n_pending_heap_tuples: I64,
    n_total_pages: U32,
    pub n_entry_pages: U32,
    pub n_data_pages: U32,
    padding_and_n_entries: [u8; 12],
    pub gin_version: U32,
    padding: U32,
}

const _: () = assert!(size_of::<GinOpaque>() == 8 && size_of::<GinMetaData>() == 56);

/// The kind of any page except the metapage.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GinRole {
    /// The page is not in use.
    Deleted,
    /// A page of the pending list. Each tuple has one key of one row.
    Pending,
    /// An internal page of the entry tree. Each tuple has a downlink in `t_tid`.
    EntryInternal,
    /// A leaf of the entry tree. See [`PostingList::of_entry`] and [`posting_tree`].
    EntryLeaf,
    /// An internal page of a posting tree. See [`tree_children`].
    TreeInternal,
    /// A leaf of a posting tree. See [`PostingList::of_tree_leaf`].
    TreeLeaf,
}

impl GinOpaque {
    /// Returns the special space of a page. GIN has no page ID, so only the size is checked.
    ///
    /// # Errors
    /// If the page is not a GIN page.
    #[inline]
    pub fn of(page: Page<'_>) -> Result<&Self, IndexPageError> {
        special(page, AccessMethod::Gin, |_| true)
    }

    /// Returns the kind of page that the flags describe.
    #[inline]
    pub fn role(&self) -> GinRole {
        let has = |flag| self.flags.get() & flag != 0;
        match (has(GIN_DATA), has(GIN_LEAF)) {
            _ if has(GIN_DELETED) => GinRole::Deleted,
            (true, false) => GinRole::TreeInternal,
            (true, true) => GinRole::TreeLeaf,
            _ if has(GIN_LIST) => GinRole::Pending,
            (false, false) => GinRole::EntryInternal,
            (false, true) => GinRole::EntryLeaf,
        }
    }
}

impl GinMetaData {
    /// Returns the data of block 0.
    ///
    /// # Errors
    /// If the page is not the metapage of a GIN index.
    pub fn of(page: Page<'_>) -> Result<&Self, IndexPageError> {
        metadata(page, GinOpaque::of(page)?.flags.get() & GIN_META != 0)
    }
}

/// Returns the first `count` downlinks of an internal page of a posting tree, or `None` if they do
/// not fit on the page. The page's `maxoff` is the number of its downlinks.
pub fn tree_children(page: Page<'_>, count: u16) -> Option<impl Iterator<Item = BlockNumber>> {
    let (items, _) = page.contents().get(RIGHT_BOUND_SIZE..)?.as_chunks::<POSTING_ITEM_SIZE>();
    // A `BlockIdData` stores its high half first.
    Some(
        items.get(..count.into())?.iter().map(|&[a, b, c, d, ..]| u32::from_le_bytes([c, d, a, b])),
    )
}

/// Returns the root of the posting tree of a tuple in a leaf of the entry tree, if it has one.
#[inline]
pub fn posting_tree(entry: IndexTuple<'_>) -> Option<BlockNumber> {
    Some(entry.tid()).filter(|tid| tid.offset == GIN_TREE_POSTING).map(|tid| tid.block)
}

/// Calls `visit` with each block that a page links to. The page must not be all zeros.
///
/// # Errors
/// If the page is malformed, or is not a page of a GIN index.
#[inline]
pub fn for_each_link(
    block: BlockNumber,
    page: Page<'_>,
    mut visit: impl FnMut(BlockNumber),
) -> Result<(), IndexPageError> {
    let mut visit = |link| {
        if link != NO_BLOCK {
            visit(link);
        }
    };
    let opaque = GinOpaque::of(page)?;
    let (flags, count) = (opaque.flags.get(), opaque.maxoff.get());
    if flags > KNOWN_FLAGS {
        return Err(IndexPageError::Foreign(AccessMethod::Gin));
    } else if block == 0 {
        let meta = GinMetaData::of(page)?;
        [ROOT, meta.head.get(), meta.tail.get()].into_iter().for_each(visit);
        return Ok(());
    } else if flags & GIN_META != 0 {
        return Err(IndexPageError::Flags(flags));
    } else if opaque.role() != GinRole::Deleted {
        visit(opaque.rightlink.get());
    }
    match opaque.role() {
        GinRole::TreeInternal => {
            tree_children(page, count).ok_or(IndexPageError::Tuple(count))?.for_each(visit);
        }
        role @ (GinRole::EntryInternal | GinRole::EntryLeaf) => {
            for number in 1..=page.line_pointers().len() as u16 {
                let entry = IndexTuple::at(page, number)?;
                if role == GinRole::EntryInternal || posting_tree(entry).is_some() {
                    visit(entry.tid().block);
                }
            }
        }
        GinRole::Deleted | GinRole::Pending | GinRole::TreeLeaf => {}
    }
    Ok(())
}

/// Returns a TID as the number whose differences a compressed list stores.
#[inline]
pub fn tid_number(tid: Tid) -> u64 {
    u64::from(tid.block) << OFFSET_BITS | u64::from(tid.offset)
}

/// The stored TIDs of one key, or of one leaf of its posting tree.
#[derive(Clone, Copy, Debug)]
pub enum PostingList<'a> {
    /// The format from before PostgreSQL 9.4.
    Plain(&'a [[u8; TID_SIZE]]),
    /// One segment, which may be followed by padding.
    Segment(&'a [u8]),
    /// Any number of segments, and nothing else.
    Segments(&'a [u8]),
}

impl<'a> PostingList<'a> {
    /// Splits a tuple that has no [`posting_tree`] into its key and its list. Returns `None` if it
    /// is malformed.
    #[inline]
    pub fn of_entry(entry: IndexTuple<'a>) -> Option<(IndexTuple<'a>, Self)> {
        let Tid { block, offset: count } = entry.tid();
        let start = (block & !GIN_ITUP_COMPRESSED) as usize;
        let (key, list) = (entry.prefix(start)?, &entry.bytes()[start..]);
        let is_compressed = block & GIN_ITUP_COMPRESSED != 0 && count > 0;
        Some((key, if is_compressed { Self::Segment(list) } else { Self::plain(list, count)? }))
    }

    /// Returns the list of a leaf of a posting tree, or `None` if the page is malformed.
    pub fn of_tree_leaf(page: Page<'a>, opaque: &GinOpaque) -> Option<Self> {
        if opaque.flags.get() & GIN_COMPRESSED == 0 {
            return Self::plain(page.contents().get(RIGHT_BOUND_SIZE..)?, opaque.maxoff.get());
        }
        // The segments end at `pd_lower`, as in `GinDataLeafPageGetPostingListSize`.
        let end = usize::from(page.header().lower).checked_sub(PAGE_HEADER_SIZE)?;
        page.contents().get(RIGHT_BOUND_SIZE..end).map(Self::Segments)
    }

    fn plain(bytes: &'a [u8], count: u16) -> Option<Self> {
        bytes.as_chunks().0.get(..count.into()).map(Self::Plain)
    }

    /// Calls `visit` with each TID and the number of bytes that it takes. The first TID of a
    /// segment counts as one byte. Returns `None` if the list is malformed.
    #[inline]
    pub fn decode(self, mut visit: impl FnMut(Tid, usize)) -> Option<()> {
        match self {
            Self::Plain(tids) => tids.iter().for_each(|&tid| visit(Tid::from_bytes(tid), TID_SIZE)),
            Self::Segment(bytes) => _ = decode_segment(bytes, &mut visit)?,
            Self::Segments(mut rest) => {
                while !rest.is_empty() {
                    rest = decode_segment(rest, &mut visit)?;
                }
            }
        }
        Some(())
    }
}

/// Splits `bytes` into the segment with which they begin, including its padding, and the rest.
#[inline]
pub fn split_segment(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let &[.., low, high] = bytes.first_chunk::<SEGMENT_HEADER_SIZE>()?;
    let length = usize::from(u16::from_le_bytes([low, high])).next_multiple_of(2);
    bytes.split_at_checked(SEGMENT_HEADER_SIZE + length)
}

/// Encodes TIDs as one segment, as `ginCompressPostingList` does. Returns `None` unless there are
/// some, they are in ascending order, and they fit in a segment.
pub fn encode_segment(tids: &[Tid]) -> Option<Vec<u8>> {
    let mut segment = [&tids.first()?.to_bytes()[..], &[0; 2]].concat();
    for pair in tids.windows(2) {
        let mut delta = tid_number(pair[1]).checked_sub(tid_number(pair[0]))?;
        while delta > 0x7F {
            segment.push(delta as u8 | 0x80);
            delta >>= 7;
        }
        segment.push(delta as u8);
    }
    let length = u16::try_from(segment.len() - SEGMENT_HEADER_SIZE).ok()?;
    segment[TID_SIZE..SEGMENT_HEADER_SIZE].copy_from_slice(&length.to_le_bytes());
    segment.resize(segment.len().next_multiple_of(2), 0);
    Some(segment)
}

/// Decodes one segment as `ginPostingListDecode` does, and returns the bytes that follow it.
#[inline]
fn decode_segment<'a>(bytes: &'a [u8], visit: &mut impl FnMut(Tid, usize)) -> Option<&'a [u8]> {
    let (&[first @ .., low, high], rest) = bytes.split_first_chunk::<SEGMENT_HEADER_SIZE>()?;
    let (first, length) = (Tid::from_bytes(first), usize::from(u16::from_le_bytes([low, high])));
    visit(first, 1);
    // Each byte has seven bits of the delta, and its high bit is set if more bytes follow (see
    // `decode_varbyte`).
    let (mut number, mut taken) = (tid_number(first), 0);
    for &byte in rest.get(..length)? {
        number += u64::from(byte & 0x7F) << (7 * taken);
        taken += 1;
        if byte & 0x80 == 0 {
            let block = (number >> OFFSET_BITS).try_into().ok()?;
            visit(Tid { block, offset: (number % (1 << OFFSET_BITS)) as u16 }, taken);
            taken = 0;
        } else if taken == MAX_BYTES_PER_DELTA {
            return None;
        }
    }
    rest.get(length.next_multiple_of(2)..).filter(|_| taken == 0)
}
