//! The pages and tuples of a B-tree of versions 2 to 4, as in `access/nbtree.h`.
//!
//! A leaf holds [`LeafTuple`]s, which point to rows. High keys and the items of internal pages are
//! [`Pivot`] tuples, which only divide the key space. Both kinds use `t_tid` for other information
//! if `t_info` has [`INDEX_ALT_TID_MASK`].

use std::ops::Range;

use zerocopy::little_endian::{F64, U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::index_page::{AccessMethod, IndexPageError, check_magic, metadata, special};
use super::index_tuple::{
    HEADER_SIZE, INDEX_AM_RESERVED_BIT, INDEX_SIZE_MASK, IndexTuple, TID_SIZE, decode_header,
    encode_header,
};
use super::page::align;
use crate::{BlockNumber, Column, Page, Tid, Values};

/// The first word of the metapage's data.
pub const MAGIC: u32 = 0x05_3162;
/// `MAX_BT_CYCLE_ID`. Other access methods store their page IDs, which are higher, in the same
/// place.
const MAX_CYCLE_ID: u16 = 0xFF7F;
/// `BTREE_VERSION`. Since this version, the heap TID is part of the key, so no two keys are equal.
pub const HEAP_KEY_SPACE_VERSION: u32 = 4;
/// The link of a page that has no sibling.
pub const P_NONE: BlockNumber = 0;

/// The page is a leaf.
pub const BTP_LEAF: u16 = 0x01;
/// The page has no parent.
pub const BTP_ROOT: u16 = 0x02;
/// The page has been removed from the tree.
pub const BTP_DELETED: u16 = 0x04;
/// The page is the metapage.
pub const BTP_META: u16 = 0x08;
/// The page is empty and has no downlink, but its siblings still link to it.
pub const BTP_HALF_DEAD: u16 = 0x10;
/// The page may have items that are marked dead.
pub const BTP_HAS_GARBAGE: u16 = 0x40;
/// The page's right sibling has no downlink yet.
pub const BTP_INCOMPLETE_SPLIT: u16 = 0x80;
/// The page is deleted, and has a 64-bit transaction ID in place of its items.
pub const BTP_HAS_FULLXID: u16 = 0x100;
const KNOWN_FLAGS: u16 = 0x1FF;

/// A bit of `t_info`. The offset in `t_tid` then holds a count and flags.
pub const INDEX_ALT_TID_MASK: u16 = INDEX_AM_RESERVED_BIT;
/// A flag in that offset. The count is then the length of a posting list, and the block in `t_tid`
/// is the list's position in the tuple.
const BT_IS_POSTING: u16 = 0x2000;
const BT_PIVOT_HEAP_TID_ATTR: u16 = 0x1000;
const BT_OFFSET_MASK: u16 = 0x0FFF;

/// `BTPageOpaqueData`. Before PostgreSQL 14, a deleted page has a transaction ID in `btpo_level`.
#[derive(
    Clone, Copy, Debug, PartialEq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned,
)]
#[repr(C)]
#[expect(missing_docs, reason = "the fields have PostgreSQL's names")]
pub struct BtreeOpaque {
    pub btpo_prev: U32,
    pub btpo_next: U32,
    pub btpo_level: U32,
    pub btpo_flags: U16,
    pub btpo_cycleid: U16,
}

/// `BTMetaPageData`. In version 2 it ends after `btm_fastlevel`, and the rest of the page is zeros.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
#[expect(missing_docs, reason = "the fields have PostgreSQL's names")]
pub struct BtreeMetaData {
    pub btm_magic: U32,
    pub btm_version: U32,
    pub btm_root: U32,
    pub btm_level: U32,
    pub btm_fastroot: U32,
    pub btm_fastlevel: U32,
    pub btm_last_cleanup_num_delpages: U32,
    padding: U32,
    pub btm_last_cleanup_num_heap_tuples: F64,
    pub btm_allequalimage: u8,
}

const _: () = assert!(size_of::<BtreeOpaque>() == 16 && size_of::<BtreeMetaData>() == 41);

impl BtreeOpaque {
    /// Returns the special space of a page.
    ///
    /// # Errors
    /// If the page is not a B-tree page.
    #[inline]
    pub fn of(page: Page<'_>) -> Result<&Self, IndexPageError> {
        special(page, AccessMethod::Btree, |it: &Self| it.btpo_cycleid.get() <= MAX_CYCLE_ID)
    }

    /// Whether the page has [`BTP_META`].
    #[inline]
    pub fn is_metapage(&self) -> bool {
        self.btpo_flags.get() & BTP_META != 0
    }

    /// `P_FIRSTDATAKEY`. Every page except the rightmost of its level begins with a high key.
    #[inline]
    pub fn first_data_item(&self) -> u16 {
        1 + u16::from(self.btpo_next != P_NONE)
    }
}

/// A B-tree's metapage, as `bt_metap` shows it.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct BtreeMeta {
    /// The magic number of a B-tree.
    pub magic: u32,
    /// The B-tree version.
    pub version: u32,
    /// The block of the root, or 0 if there is no root yet.
    pub root: BlockNumber,
    /// The level of the root.
    pub level: u32,
    /// The block of the fast root: the lowest page that is alone on its level. Searches start
    /// there.
    pub fastroot: BlockNumber,
    /// The level of the fast root.
    pub fastlevel: u32,
    /// The number of deleted pages that the last `VACUUM` could not yet recycle. In PostgreSQL 13
    /// and earlier, this field is `oldest_xact`, the oldest transaction ID in any deleted page.
    pub last_cleanup_num_delpages: u32,
    /// The number of rows in the table at the last cleanup, or -1.
    pub last_cleanup_num_tuples: f64,
    /// Whether equal keys are always identical bit for bit, so that they can be deduplicated.
    pub allequalimage: bool,
}

impl BtreeMeta {
    /// Decodes block 0.
    ///
    /// # Errors
    /// If the page is not the metapage of a B-tree of a supported version.
    pub fn parse(page: Page<'_>) -> Result<Self, IndexPageError> {
        let raw: &BtreeMetaData =
            metadata(page, !page.is_new() && BtreeOpaque::of(page)?.is_metapage())?;
        check_magic(raw.btm_magic.get(), MAGIC)?;
        let version = raw.btm_version.get();
        if !(2..=4).contains(&version) {
            return Err(IndexPageError::Version(version));
        }
        let heap_tuples = raw.btm_last_cleanup_num_heap_tuples.get();
        Ok(Self {
            magic: MAGIC,
            version,
            root: raw.btm_root.get(),
            level: raw.btm_level.get(),
            fastroot: raw.btm_fastroot.get(),
            fastlevel: raw.btm_fastlevel.get(),
            last_cleanup_num_delpages: raw.btm_last_cleanup_num_delpages.get(),
            last_cleanup_num_tuples: if version > 2 { heap_tuples } else { -1.0 },
            allequalimage: raw.btm_allequalimage != 0,
        })
    }
}

/// The part that a page has in its tree.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BtreeRole {
    /// The page has been removed from the tree.
    Deleted,
    /// The page's downlink has been removed, but its siblings still link to it.
    HalfDead,
    /// The page holds [`LeafTuple`]s.
    Leaf,
    /// The page holds [`Pivot`]s.
    Internal,
}

/// Any B-tree page except the metapage and a page that is all zeros.
#[derive(Clone, Copy, Debug)]
pub struct BtreePage<'a> {
    page: Page<'a>,
    opaque: &'a BtreeOpaque,
    /// The page's part in the tree.
    pub role: BtreeRole,
}

impl<'a> BtreePage<'a> {
    /// Interprets a page.
    ///
    /// # Errors
    /// If the page is not a B-tree page, or has invalid flags.
    #[inline]
    pub fn parse(page: Page<'a>) -> Result<Self, IndexPageError> {
        let opaque = BtreeOpaque::of(page)?;
        let flags = opaque.btpo_flags.get();
        let role = match (flags & BTP_LEAF != 0, opaque.btpo_level.get()) {
            _ if flags & (BTP_META | !KNOWN_FLAGS) != 0 => {
                return Err(IndexPageError::Flags(flags));
            }
            _ if flags & BTP_DELETED != 0 => BtreeRole::Deleted,
            _ if flags & BTP_HALF_DEAD != 0 => BtreeRole::HalfDead,
            (true, 0) => BtreeRole::Leaf,
            (false, 1..) => BtreeRole::Internal,
            _ => return Err(IndexPageError::Flags(flags)),
        };
        Ok(Self { page, opaque, role })
    }

    /// Returns the page's height above the leaves, or `None` if the page is deleted.
    #[inline]
    pub fn level(&self) -> Option<u32> {
        (self.role != BtreeRole::Deleted).then(|| self.opaque.btpo_level.get())
    }

    /// Returns the page's level if the page is marked as the root.
    #[inline]
    pub fn root_level(&self) -> Option<u32> {
        let is_root =
            self.opaque.btpo_flags.get() & BTP_ROOT != 0 && self.role != BtreeRole::Deleted;
        is_root.then(|| self.opaque.btpo_level.get())
    }

    /// Returns the `BTP_*` flags.
    #[inline]
    pub fn flags(&self) -> u16 {
        self.opaque.btpo_flags.get()
    }

    /// Whether the page has been split and its right sibling has no downlink yet
    /// (`P_INCOMPLETE_SPLIT`).
    #[inline]
    pub fn has_unfinished_split(&self) -> bool {
        self.flags() & BTP_INCOMPLETE_SPLIT != 0
    }

    /// Returns the previous page of the level, if there is one.
    #[inline]
    pub fn left_sibling(&self) -> Option<BlockNumber> {
        Some(self.opaque.btpo_prev.get()).filter(|&block| block != P_NONE)
    }

    /// Returns the next page of the level, if there is one.
    #[inline]
    pub fn right_sibling(&self) -> Option<BlockNumber> {
        Some(self.opaque.btpo_next.get()).filter(|&block| block != P_NONE)
    }

    /// Returns the upper bound of the page's keys. The rightmost page of a level has none, and
    /// neither has a deleted page.
    ///
    /// # Errors
    /// If the high key is malformed.
    #[inline]
    pub fn high_key(&self) -> Result<Option<Pivot<'a>>, IndexPageError> {
        let has_one = self.right_sibling().is_some() && self.role != BtreeRole::Deleted;
        has_one.then(|| self.pivot(1)).transpose()
    }

    /// Returns the numbers of the line pointers from `P_FIRSTDATAKEY` on, which leaves out the high
    /// key. They hold a leaf's entries, or an internal page's pivots.
    #[inline]
    pub fn data_items(&self) -> Range<u16> {
        let first = self.opaque.first_data_item();
        let count =
            if self.role == BtreeRole::Deleted { 0 } else { self.page.line_pointers().len() };
        first..first.max(count as u16 + 1)
    }

    /// Returns item `number` of a leaf.
    ///
    /// # Errors
    /// If the item is malformed.
    #[inline]
    pub fn entry(&self, number: u16) -> Result<LeafTuple<'a>, IndexPageError> {
        LeafTuple::parse(IndexTuple::at(self.page, number)?).ok_or(IndexPageError::Tuple(number))
    }

    /// Calls `visit` with the table's block of each row that a leaf points to. Consecutive rows in
    /// the same block give only one call.
    ///
    /// # Errors
    /// If an item is malformed.
    #[inline]
    pub fn for_each_row_block(
        &self,
        mut visit: impl FnMut(BlockNumber),
    ) -> Result<(), IndexPageError> {
        // No block has this number (`InvalidBlockNumber`).
        let mut last = BlockNumber::MAX;
        let mut note = |block| {
            if block != last {
                last = block;
                visit(block);
            }
        };
        let numbers = self.data_items();
        let pointers = self.page.line_pointers().skip(usize::from(numbers.start) - 1);
        for (number, pointer) in numbers.zip(pointers) {
            let header = self.page.item_at(pointer).and_then(|it| it.first_chunk());
            match header.copied().map(decode_header) {
                // Nearly all tuples are plain, and their header is all that needs to be read.
                Some((tid, info)) if info & INDEX_ALT_TID_MASK == 0 => note(tid.block),
                _ => self.entry(number)?.tids().for_each(|tid| note(tid.block)),
            }
        }
        Ok(())
    }

    /// Whether item `number` is marked `LP_DEAD`, which means that no transaction can see any of
    /// its rows.
    #[inline]
    pub fn is_dead(&self, number: u16) -> bool {
        self.page.line_pointer(number).is_some_and(|pointer| pointer.is_dead())
    }

    /// Returns item `number` as a pivot. The first data item of an internal page is minus infinity.
    ///
    /// # Errors
    /// If the item is malformed.
    #[inline]
    pub fn pivot(&self, number: u16) -> Result<Pivot<'a>, IndexPageError> {
        Pivot::parse(IndexTuple::at(self.page, number)?).ok_or(IndexPageError::Tuple(number))
    }
}

/// Whether `tuple` lacks [`INDEX_ALT_TID_MASK`]. On a leaf, this means that it has no posting list.
#[inline]
pub fn is_plain(tuple: IndexTuple<'_>) -> bool {
    tuple.info() & INDEX_ALT_TID_MASK == 0
}

/// A key with the rows that have it: either a plain tuple or a posting list tuple.
#[derive(Clone, Copy, Debug)]
pub struct LeafTuple<'a> {
    /// The tuple without its posting list.
    base: IndexTuple<'a>,
    tids: &'a [[u8; TID_SIZE]],
}

impl<'a> LeafTuple<'a> {
    /// Returns `None` if the tuple is a pivot, or if its posting list does not lie within it.
    #[inline]
    pub fn parse(tuple: IndexTuple<'a>) -> Option<Self> {
        if is_plain(tuple) {
            return Some(Self { base: tuple, tids: tuple.raw_tid() });
        }
        let Tid { block: base_size, offset } = tuple.tid();
        let (tids, _) = tuple.bytes().get(base_size as usize..)?.as_chunks();
        let tids = tids.get(..usize::from(offset & BT_OFFSET_MASK))?;
        let base = tuple.prefix(base_size as usize)?;
        (offset & BT_IS_POSTING != 0 && !tids.is_empty()).then_some(Self { base, tids })
    }

    /// Encodes a tuple with this key and other TIDs: a plain tuple for one TID, and a posting list
    /// otherwise. Returns `None` if there are no TIDs, or too many. Follows `_bt_form_posting`.
    #[inline]
    pub fn encode_with(&self, tids: &[[u8; TID_SIZE]]) -> Option<Vec<u8>> {
        let mut tuple = self.base.bytes().to_vec();
        let (tid, kind) = match *tids {
            [] => return None,
            [only] => (Tid::from_bytes(only), 0),
            _ => {
                let (block, offset) = (tuple.len() as u32, tids.len() as u16 | BT_IS_POSTING);
                tuple.extend(tids.as_flattened());
                (Tid { block, offset }, INDEX_ALT_TID_MASK)
            }
        };
        let size = Some(align(tuple.len())).filter(|&size| size <= INDEX_SIZE_MASK.into())?;
        tuple.resize(size, 0);
        let flags = self.base.info() & !(INDEX_SIZE_MASK | INDEX_ALT_TID_MASK);
        tuple[..HEADER_SIZE].copy_from_slice(&encode_header(tid, flags | kind | size as u16));
        Some(tuple)
    }

    /// Returns the header and the columns, which is all that a plain tuple with this key would
    /// have.
    #[inline]
    pub fn base(&self) -> IndexTuple<'a> {
        self.base
    }

    /// Returns the TIDs of the rows in ascending order. There is at least one.
    #[inline]
    pub fn tids(&self) -> impl DoubleEndedIterator<Item = Tid> + ExactSizeIterator + use<'a> {
        self.tids.iter().copied().map(Tid::from_bytes)
    }

    /// Returns the TIDs as they are stored.
    #[inline]
    pub fn raw_tids(&self) -> &'a [[u8; TID_SIZE]] {
        self.tids
    }

    /// Returns the values of `columns`, which must be the index's first columns.
    #[inline]
    pub fn values<'c>(&self, columns: &'c [Column]) -> Values<'a, 'c> {
        self.base.values(columns)
    }
}

/// Returns the bytes of a pivot that hold its downlink, or `None` if it is too short.
#[inline]
pub fn downlink_mut(pivot: &mut [u8]) -> Option<&mut [u8; size_of::<BlockNumber>()]> {
    pivot.first_chunk_mut()
}

/// A high key, or a downlink together with the lower bound of its child.
#[derive(Clone, Copy, Debug)]
pub struct Pivot<'a> {
    /// The tuple without its heap TID.
    base: IndexTuple<'a>,
    /// The number of key columns. It is `None` for an untruncated pivot from before version 4,
    /// which has all of them.
    key_count: Option<usize>,
    heap_tid: Option<Tid>,
}

impl<'a> Pivot<'a> {
    /// Returns `None` if the tuple is a posting list, or is too short for the heap TID that its
    /// flags announce.
    #[inline]
    pub fn parse(tuple: IndexTuple<'a>) -> Option<Self> {
        let whole = Self { base: tuple, key_count: None, heap_tid: None };
        if is_plain(tuple) {
            // Version 2 truncates the first key of an internal page without setting a flag.
            let is_cut = tuple.data().is_empty() && !tuple.has_nulls();
            return Some(Self { key_count: is_cut.then_some(0), ..whole });
        }
        let offset = tuple.tid().offset;
        let key_count = Some(usize::from(offset & BT_OFFSET_MASK));
        if offset & BT_IS_POSTING != 0 {
            return None;
        } else if offset & BT_PIVOT_HEAP_TID_ATTR == 0 {
            return Some(Self { key_count, ..whole });
        }
        let base_size = tuple.bytes().len().checked_sub(align(TID_SIZE))?;
        let heap_tid = Some(Tid::from_bytes(*tuple.bytes().last_chunk()?));
        Some(Self { base: tuple.prefix(base_size)?, key_count, heap_tid })
    }

    /// Returns the header and the columns that truncation has left.
    #[inline]
    pub fn base(&self) -> IndexTuple<'a> {
        self.base
    }

    /// Returns the bytes of [`base`](Self::base) that are the same in a page's high key and in its
    /// parent's copy. That leaves out `t_tid`, except for an offset that counts the columns.
    #[inline]
    pub fn key_bytes(&self) -> &'a [u8] {
        &self.base.bytes()[if is_plain(self.base) { TID_SIZE } else { size_of::<BlockNumber>() }..]
    }

    /// Returns the number of columns that truncation has left, or `None` if the pivot has all of
    /// them. Compare `BTreeTupleGetNAtts`.
    #[inline]
    pub fn key_count(&self) -> Option<usize> {
        self.key_count
    }

    /// Returns the block that the pivot points to, if it is a data item of an internal page
    /// (`BTreeTupleGetDownLink`).
    #[inline]
    pub fn child(&self) -> BlockNumber {
        self.base.tid().block
    }

    /// Returns the heap TID that separates equal keys on the two sides of the pivot, if it has one
    /// (`BTreeTupleGetHeapTID`).
    #[inline]
    pub fn heap_tid(&self) -> Option<Tid> {
        self.heap_tid
    }

    /// Returns the values that truncation has left of `keys`, the index's key columns. Truncated
    /// columns, like a missing heap TID, stand for minus infinity.
    #[inline]
    pub fn values<'c>(&self, keys: &'c [Column]) -> Values<'a, 'c> {
        self.base.values(self.key_count.and_then(|count| keys.get(..count)).unwrap_or(keys))
    }
}
