//! The tuples of B-tree versions 2 to 4, as in `access/nbtree.h`.
//!
//! A leaf holds [`Entry`]s, which lead to rows. High keys and the items of internal pages are
//! [`Pivot`]s, which only divide the key space. Both reuse `t_tid` when a bit of `t_info` says so.

use pagefile::{BlockNumber, Column, Tid, Values};

use crate::tuple::IndexTuple;

pub(crate) const TID_SIZE: usize = 6;

const INDEX_ALT_TID_MASK: u16 = 0x2000;
// These divide the offset of a reused `t_tid`.
const BT_OFFSET_MASK: u16 = 0x0FFF;
const BT_PIVOT_HEAP_TID_ATTR: u16 = 0x1000;
const BT_IS_POSTING: u16 = 0x2000;

/// One key with the rows that have it: a plain tuple, or a posting list.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Entry<'a> {
    /// Without the posting list.
    base: IndexTuple<'a>,
    tids: &'a [[u8; TID_SIZE]],
}

impl<'a> Entry<'a> {
    /// `None` if it is a pivot, or its posting list does not lie within it.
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

    /// Whether `tuple` is an entry without a posting list.
    #[inline]
    pub fn is_plain(tuple: IndexTuple<'_>) -> bool {
        tuple.info() & INDEX_ALT_TID_MASK == 0
    }

    /// The header and the columns: all that a plain tuple with this key would have.
    #[inline]
    pub fn base(&self) -> IndexTuple<'a> {
        self.base
    }

    /// The rows, at least one, in ascending order.
    #[inline]
    pub fn tids(&self) -> impl DoubleEndedIterator<Item = Tid> + ExactSizeIterator + use<'a> {
        self.tids.iter().copied().map(Tid::from_bytes)
    }

    /// The rows, as they are stored.
    #[inline]
    pub fn raw_tids(&self) -> &'a [[u8; TID_SIZE]] {
        self.tids
    }

    /// The values of `columns`, which are the index's first ones.
    #[inline]
    pub fn values<'c>(&self, columns: &'c [Column]) -> Values<'a, 'c> {
        self.base.values(columns)
    }
}

/// A high key, or a downlink with the lower bound of its child.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pivot<'a> {
    /// Without the heap TID.
    base: IndexTuple<'a>,
    /// `None` if it has all, as untruncated pivots from before version 4 do.
    key_count: Option<usize>,
    heap_tid: Option<Tid>,
}

impl<'a> Pivot<'a> {
    /// `None` if it is a posting list, or has no room for the heap TID that it claims.
    #[inline]
    pub fn parse(tuple: IndexTuple<'a>) -> Option<Self> {
        let whole = Self { base: tuple, key_count: None, heap_tid: None };
        if tuple.info() & INDEX_ALT_TID_MASK == 0 {
            // Version 2 cuts an internal page's first key without saying so.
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

    /// The header and the columns that are left.
    #[inline]
    pub fn base(&self) -> IndexTuple<'a> {
        self.base
    }

    /// How many columns are left. `None` if it has all of them.
    #[inline]
    pub fn key_count(&self) -> Option<usize> {
        self.key_count
    }

    /// The block that it leads to, if it is an item of an internal page.
    #[inline]
    pub fn child(&self) -> BlockNumber {
        self.base.tid().block
    }

    /// The row that tells equal keys on its two sides apart, if there are such.
    #[inline]
    pub fn heap_tid(&self) -> Option<Tid> {
        self.heap_tid
    }

    /// The values that are left of `keys`, the index's key columns. Those that were cut off, like a
    /// missing heap TID, stand for minus infinity.
    #[inline]
    pub fn values<'c>(&self, keys: &'c [Column]) -> Values<'a, 'c> {
        self.base.values(self.key_count.and_then(|count| keys.get(..count)).unwrap_or(keys))
    }
}
