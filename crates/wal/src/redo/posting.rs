//! Builds and changes index tuples. A B-tree stores the TIDs of equal keys in a posting list.

use pagefile::format::btree::LeafTuple;
use pagefile::format::index_tuple::{
    HEADER_SIZE, INDEX_SIZE_MASK, IndexTuple, TID_SIZE, decode_header,
};
use pagefile::format::page::align;

use crate::fields::{FieldAccess, FieldReader, RecordError, Result, ensure, u16s};

/// Takes an index tuple with its padding.
pub(super) fn take_tuple<'a>(data: &mut FieldReader<'a>) -> Result<&'a [u8]> {
    let size = usize::from(decode_header(data.0.array_at(0)?).1 & INDEX_SIZE_MASK);
    ensure(size >= HEADER_SIZE, "one of its index tuples is shorter than a header")?;
    data.take(align(size))
}

pub(super) fn leaf_tuple(item: &[u8]) -> Result<LeafTuple<'_>> {
    let tuple = IndexTuple::parse(item).and_then(LeafTuple::parse);
    tuple.ok_or(RecordError("it refers to an item that is not a valid leaf tuple"))
}

pub(super) fn build(key: LeafTuple<'_>, tids: &[[u8; TID_SIZE]]) -> Result<Vec<u8>> {
    ensure(!tids.is_empty(), "it leaves a posting list without TIDs")?;
    key.encode_with(tids).ok_or(RecordError("its posting list is too long"))
}

/// Returns `tuple` without the TIDs at these positions, which must be in ascending order.
pub(super) fn without_tids(tuple: &[u8], positions: &[u8]) -> Result<Vec<u8>> {
    let old = leaf_tuple(tuple)?;
    let (mut removed, mut all) = (u16s(positions).peekable(), 0..);
    let mut tids = old.raw_tids().to_vec();
    tids.retain(|_| all.next().is_some_and(|it| removed.next_if_eq(&it).is_none()));
    ensure(removed.next().is_none(), "it refers to a TID that the posting list does not have")?;
    build(old, &tids)
}

/// Inserts the TID of `new_tuple` at `position` in a posting list, and moves the last TID of the
/// list to `new_tuple`. Neither tuple changes its size. Follows `_bt_swap_posting`.
pub(super) fn swap_tid(posting: &mut [u8], position: u16, new_tuple: &mut [u8]) -> Result<()> {
    let old = leaf_tuple(posting)?;
    let (key, tids) = (old.base().bytes(), old.raw_tids().as_flattened());
    let (start, end) = (key.len() + usize::from(position) * TID_SIZE, key.len() + tids.len());
    let outside = RecordError("it refers to a position outside the posting list");
    let tail = posting.get_mut(start..end).filter(|tail| !tail.is_empty()).ok_or(outside)?;
    tail.rotate_right(TID_SIZE);
    let last: [u8; TID_SIZE] = tail.array_at(0)?;
    tail.put(0, new_tuple.bytes_at(0, TID_SIZE)?)?;
    new_tuple.put(0, &last)
}
