//! The tuple header that all access methods share: `IndexTupleData` in `access/itup.h`.

use super::index_page::IndexPageError;
use crate::{Column, Page, Tid, Values};

/// The size of a stored TID.
pub const TID_SIZE: usize = 6;
/// The size of the header, which is `t_tid` followed by `t_info`.
pub const HEADER_SIZE: usize = 8;
/// The size of the header with a NULL bitmap for 32 columns, and padding
/// (`IndexInfoFindDataOffset`).
pub const HEADER_SIZE_WITH_NULLS: usize = 16;

/// The bits of `t_info` that hold the tuple's size.
pub const INDEX_SIZE_MASK: u16 = 0x1FFF;
/// A bit of `t_info` whose meaning depends on the access method.
pub(super) const INDEX_AM_RESERVED_BIT: u16 = 0x2000;
const HAS_VARIABLE_WIDTHS: u16 = 0x4000;
const HAS_NULLS: u16 = 0x8000;

/// Encodes a header.
#[inline]
pub fn encode_header(tid: Tid, info: u16) -> [u8; HEADER_SIZE] {
    let ([a, b, c, d, e, f], [g, h]) = (tid.to_bytes(), info.to_le_bytes());
    [a, b, c, d, e, f, g, h]
}

/// Decodes a header into `t_tid` and `t_info`.
#[inline]
pub fn decode_header([tid @ .., low, high]: [u8; HEADER_SIZE]) -> (Tid, u16) {
    (Tid::from_bytes(tid), u16::from_le_bytes([low, high]))
}

/// An index tuple, which has been checked to be at least as long as its header.
#[derive(Clone, Copy, Debug)]
pub struct IndexTuple<'a> {
    header: &'a [u8; HEADER_SIZE],
    bytes: &'a [u8],
}

impl<'a> IndexTuple<'a> {
    /// Returns the tuple of line pointer `number`, counted from 1.
    ///
    /// # Errors
    /// If there is no such item, or if it is malformed.
    #[inline]
    pub fn at(page: Page<'a>, number: u16) -> Result<Self, IndexPageError> {
        let item = page.line_pointer(number).and_then(|pointer| page.item_at(pointer));
        item.and_then(Self::parse).ok_or(IndexPageError::Tuple(number))
    }

    /// Returns `None` unless the size in the tuple's header equals the length of `bytes`.
    #[inline]
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let tuple = Self { header: bytes.first_chunk()?, bytes };
        let size = usize::from(tuple.info() & INDEX_SIZE_MASK);
        (size == bytes.len() && size >= tuple.header_size()).then_some(tuple)
    }

    /// Parses bytes that were taken from a [`prefix`](Self::prefix).
    pub fn from_prefix(bytes: &'a [u8]) -> Option<Self> {
        Self { header: bytes.first_chunk()?, bytes }.prefix(bytes.len())
    }

    /// Returns the tuple as it is stored.
    #[inline]
    pub fn bytes(&self) -> &'a [u8] {
        self.bytes
    }

    /// Returns `t_tid`. A B-tree's pivots and posting lists store other information here.
    #[inline]
    pub fn tid(&self) -> Tid {
        decode_header(*self.header).0
    }

    /// Returns `t_tid` as it is stored, in a slice of one element.
    #[inline]
    pub fn raw_tid(&self) -> &'a [[u8; TID_SIZE]] {
        self.header.as_chunks().0
    }

    /// Returns `t_info`, which holds the size and the flags.
    #[inline]
    pub fn info(&self) -> u16 {
        decode_header(*self.header).1
    }

    /// Whether the tuple has a NULL bitmap.
    #[inline]
    pub fn has_nulls(&self) -> bool {
        self.info() & HAS_NULLS != 0
    }

    /// Whether the tuple has values of variable size.
    #[inline]
    pub fn has_variable_widths(&self) -> bool {
        self.info() & HAS_VARIABLE_WIDTHS != 0
    }

    #[inline]
    fn header_size(&self) -> usize {
        if self.has_nulls() { HEADER_SIZE_WITH_NULLS } else { HEADER_SIZE }
    }

    /// Returns one bit for each column, which is set unless the column is NULL. The lowest bit is
    /// for the first column.
    #[inline]
    pub fn null_bitmap(&self) -> u32 {
        let stored = self.bytes[HEADER_SIZE..].first_chunk().filter(|_| self.has_nulls());
        stored.map_or(u32::MAX, |bits| u32::from_le_bytes(*bits))
    }

    /// Returns the bytes that follow the header and the NULL bitmap.
    #[inline]
    pub fn data(&self) -> &'a [u8] {
        &self.bytes[self.header_size()..]
    }

    /// Returns the first `size` bytes as a tuple, or `None` if they do not include the whole
    /// header. `t_info` still holds the size of the original tuple.
    #[inline]
    pub fn prefix(&self, size: usize) -> Option<Self> {
        let bytes = self.bytes.get(..size).filter(|_| size >= self.header_size())?;
        Some(Self { bytes, ..*self })
    }

    /// Returns the values of `columns`, which must be the index's first columns.
    #[inline]
    pub fn values<'c>(&self, columns: &'c [Column]) -> Values<'a, 'c> {
        let nulls = self.has_nulls().then(|| &self.bytes[HEADER_SIZE..HEADER_SIZE_WITH_NULLS]);
        Values::new(self.data(), nulls, columns)
    }
}
