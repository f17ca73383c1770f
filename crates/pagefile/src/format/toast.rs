//! The rows of a TOAST table, as in `access/heaptoast.h`.

use super::heap::{HEAP_HASNULL, HeapTuple};
use super::page::{ALIGNMENT, align};
use super::varlena::Varlena;
use crate::{LINE_POINTER_SIZE, PAGE_HEADER_SIZE};

/// The size of a chunk's tuple header, `chunk_id`, `chunk_seq` and length word.
pub const CHUNK_OVERHEAD: usize = 36;

/// `TOAST_TUPLE_THRESHOLD`, which is also the size of a full chunk's tuple.
pub fn threshold(block_size: usize) -> usize {
    (block_size - align(PAGE_HEADER_SIZE + 4 * LINE_POINTER_SIZE)) / 4 / ALIGNMENT * ALIGNMENT
}

/// A piece of a value. All pieces of a value but the last are full.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Chunk {
    /// `chunk_id`, which identifies the value.
    pub value_oid: u32,
    /// `chunk_seq`, which counts from 0.
    pub number: u32,
    /// The number of bytes in `chunk_data`.
    pub size: u32,
}

impl Chunk {
    /// Returns `None` if the tuple has a NULL, or if its data is compressed or stored elsewhere.
    #[inline]
    pub fn parse(tuple: HeapTuple<'_>) -> Option<Self> {
        let (&[a, b, c, d, number @ ..], data) = tuple.data().split_first_chunk::<8>()?;
        let size = Varlena::parse(data)?.contents()?.len() as u32;
        let (value_oid, number) = (u32::from_le_bytes([a, b, c, d]), u32::from_le_bytes(number));
        (tuple.infomask() & HEAP_HASNULL == 0).then_some(Self { value_oid, number, size })
    }
}
