//! The tuples of a B-tree of versions 2 to 4. The layouts are those of `access/nbtree.h`.
//!
//! A leaf holds [`Entry`] tuples, which point to rows. High keys and the items of internal pages
//! are [`Pivot`] tuples, which only divide the key space. Both kinds use `t_tid` for other
//! information if `t_info` has `INDEX_ALT_TID_MASK`.

use pagefile::{BlockNumber, Column, Tid, Values};

use crate::tuple::IndexTuple;

pub(crate) const TID_SIZE: usize = 6;

const INDEX_ALT_TID_MASK: u16 = 0x2000;
// The parts of the offset in `t_tid`, in a tuple that has `INDEX_ALT_TID_MASK`.
const BT_OFFSET_MASK: u16 = 0x0FFF;
const BT_PIVOT_HEAP_TID_ATTR: u16 = 0x1000;
const BT_IS_POSTING: u16 = 0x2000;

/// A key with the rows that have it: either a plain tuple or a posting list tuple.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Entry<'a> {
    /// The tuple without its posting list.
    base: IndexTuple<'a>,
    tids: &'a [[u8; TID_SIZE]],
}

impl<'a> Entry<'a> {
    /// Returns `None` if the tuple is a pivot, or if its posting list does not lie within it.
    #[inline]
    pub fn parse(tuple: IndexTuple<'a>) -> Option<Self> {
        let bytes = tuple.bytes();
        if Self::is_plain(tuple) {
            return Some(Self { base: tuple, tids: std::slice::from_ref(bytes.first_chunk()?) });
        }
        let Tid { block: base_size, offset } = tuple.tid();
        let (tids, _) = bytes.get(base_size as usize..)?.as_chunks();
        let tids = tids.get(..usize::from(offset & BT_OFFSET_MASK))?;
        let base = tuple.prefix(base_size as usize)?;
        (offset & BT_IS_POSTING != 0 && !tids.is_empty()).then_some(Self { base, tids })
    }

    /// Whether `tuple` lacks `INDEX_ALT_TID_MASK`. On a leaf, this means that it has no posting
    /// list.
    #[inline]
    pub fn is_plain(tuple: IndexTuple<'_>) -> bool {
        tuple.info() & INDEX_ALT_TID_MASK == 0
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

/// A high key, or a downlink together with the lower bound of its child.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pivot<'a> {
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
        if tuple.info() & INDEX_ALT_TID_MASK == 0 {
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
        let base_size = tuple.bytes().len().checked_sub(TID_SIZE.next_multiple_of(8))?;
        let heap_tid = Some(Tid::from_bytes(*tuple.bytes().last_chunk()?));
        Some(Self { base: tuple.prefix(base_size)?, key_count, heap_tid })
    }

    /// Returns the header and the columns that truncation has left.
    #[inline]
    pub fn base(&self) -> IndexTuple<'a> {
        self.base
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
