//! Index tuples and posting lists. A B-tree stores the TIDs of equal keys in a posting list.
//!
//! The layouts are in `access/itup.h` and `access/nbtree.h`.

use crate::fields::{Cursor, Fault, Fields, Result, align, ensure, u16s};

const TID_SIZE: usize = 6;
/// The header consists of a TID and `t_info`.
const HEADER_SIZE: usize = 8;
const TID_NUMBER: usize = 4;
const INFO: usize = 6;
const SIZE_MASK: u16 = 0x1FFF;
/// `INDEX_ALT_TID_MASK`, a bit of `t_info`. It means that the header's TID field holds other data.
const ALTERNATIVE_TID: u16 = 0x2000;
/// `BT_IS_POSTING`, a bit of the TID's item number. The low bits are then the length of the posting
/// list.
const IS_POSTING: u16 = 0x2000;
const COUNT_MASK: u16 = 0x0FFF;

/// Takes an index tuple with its padding.
pub(super) fn take_tuple<'a>(data: &mut Cursor<'a>) -> Result<&'a [u8]> {
    let size = usize::from(data.0.u16_at(INFO)? & SIZE_MASK);
    ensure(size >= HEADER_SIZE, "one of its index tuples is shorter than a header")?;
    data.take(align(size))
}

/// Builds the high key of a half-dead leaf. It has no columns, and links to the top of the deleted
/// subtree.
pub(super) fn half_dead_high_key(top_parent: u32) -> [u8; HEADER_SIZE] {
    let [a, b, c, d] = top_parent.to_le_bytes();
    let [e, f] = (HEADER_SIZE as u16 | ALTERNATIVE_TID).to_le_bytes();
    [c, d, a, b, 0, 0, e, f]
}

/// The parts of a leaf tuple.
pub(super) struct LeafTuple<'a> {
    /// The header and the key.
    pub key: &'a [u8],
    /// One TID for a plain tuple, and several for a posting list.
    pub tids: &'a [u8],
}

impl<'a> LeafTuple<'a> {
    pub fn parse(tuple: &'a [u8]) -> Result<Self> {
        let (number, info) = (tuple.u16_at(TID_NUMBER)?, tuple.u16_at(INFO)?);
        if info & ALTERNATIVE_TID == 0 || number & IS_POSTING == 0 {
            return Ok(Self { key: tuple, tids: &tuple[..TID_SIZE] });
        }
        // The block number field of the header's TID holds the offset of the posting list.
        let mut parts = Cursor(tuple);
        let key = parts.take(tuple.u32_at(0)?.rotate_left(16) as usize)?;
        Ok(Self { key, tids: parts.items(number & COUNT_MASK, TID_SIZE)? })
    }

    /// Encodes a plain tuple if there is one TID, and a posting list otherwise. Follows
    /// `_bt_form_posting`.
    pub fn build(&self) -> Result<Vec<u8>> {
        let count = self.tids.len() / TID_SIZE;
        let mut tuple = self.key.to_vec();
        let kind = if count > 1 {
            tuple.extend(self.tids);
            tuple.put_u32(0, (self.key.len() as u32).rotate_left(16))?;
            tuple.put_u16(TID_NUMBER, count as u16 | IS_POSTING)?;
            ALTERNATIVE_TID
        } else {
            tuple.put(0, self.tids.bytes_at(0, TID_SIZE)?)?;
            0
        };
        let size = align(tuple.len());
        ensure(size <= SIZE_MASK.into(), "its posting list is too long")?;
        tuple.resize(size, 0);
        tuple.change_bits(INFO, SIZE_MASK | ALTERNATIVE_TID, size as u16 | kind)?;
        Ok(tuple)
    }
}

/// Returns `tuple` without the TIDs at these positions, which must be in ascending order.
pub(super) fn without_tids(tuple: &[u8], positions: &[u8]) -> Result<Vec<u8>> {
    let old = LeafTuple::parse(tuple)?;
    let mut removed = u16s(positions).map(usize::from).peekable();
    let mut tids = Vec::with_capacity(old.tids.len());
    for (position, tid) in old.tids.chunks(TID_SIZE).enumerate() {
        if removed.next_if_eq(&position).is_none() {
            tids.extend(tid);
        }
    }
    ensure(removed.next().is_none(), "it refers to a TID that the posting list does not have")?;
    LeafTuple { key: old.key, tids: &tids }.build()
}

/// Inserts the TID of `new_tuple` at `position` in a posting list, and moves the last TID of the
/// list to `new_tuple`. Neither tuple changes its size. Follows `_bt_swap_posting`.
pub(super) fn swap_tid(posting: &mut [u8], position: u16, new_tuple: &mut [u8]) -> Result<()> {
    let LeafTuple { key, tids } = LeafTuple::parse(posting)?;
    let (start, end) = (key.len() + usize::from(position) * TID_SIZE, key.len() + tids.len());
    let outside = Fault("it refers to a position outside the posting list");
    let tail = posting.get_mut(start..end).filter(|tail| !tail.is_empty()).ok_or(outside)?;
    tail.rotate_right(TID_SIZE);
    let last: [u8; TID_SIZE] = tail.array_at(0)?;
    tail.put(0, new_tuple.bytes_at(0, TID_SIZE)?)?;
    new_tuple.put(0, &last)
}
