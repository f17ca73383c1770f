//! The tuples of a table. The layout is that of `access/htup_details.h`.

use std::fmt;

use pagefile::{Column, Tid, Values};
use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, KnownLayout, Unaligned};

use crate::Xid;

/// `HeapTupleHeaderData`.
#[derive(FromBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct RawHeader {
    t_xmin: U32,
    t_xmax: U32,
    t_field3: U32,
    t_ctid: [u8; 6],
    t_infomask2: U16,
    t_infomask: U16,
    t_hoff: u8,
}

/// `SizeofHeapTupleHeader`.
pub(crate) const HEADER_SIZE: usize = 23;
const _: () = assert!(size_of::<RawHeader>() == HEADER_SIZE);
/// `MAXIMUM_ALIGNOF`.
pub(crate) const ALIGNMENT: usize = 8;

// The flags in `t_infomask`.
pub(crate) const HEAP_HASNULL: u16 = 0x0001;
pub(crate) const HEAP_XMAX_KEYSHR_LOCK: u16 = 0x0010;
pub(crate) const HEAP_XMAX_EXCL_LOCK: u16 = 0x0040;
pub(crate) const HEAP_XMAX_LOCK_ONLY: u16 = 0x0080;
pub(crate) const HEAP_XMIN_COMMITTED: u16 = 0x0100;
pub(crate) const HEAP_XMIN_INVALID: u16 = 0x0200;
pub(crate) const HEAP_XMIN_FROZEN: u16 = HEAP_XMIN_COMMITTED | HEAP_XMIN_INVALID;
pub(crate) const HEAP_XMAX_COMMITTED: u16 = 0x0400;
pub(crate) const HEAP_XMAX_INVALID: u16 = 0x0800;
pub(crate) const HEAP_XMAX_IS_MULTI: u16 = 0x1000;
pub(crate) const HEAP_UPDATED: u16 = 0x2000;

// The parts of `t_infomask2`.
pub(crate) const HEAP_NATTS_MASK: u16 = 0x07FF;
pub(crate) const HEAP_HOT_UPDATED: u16 = 0x4000;
pub(crate) const HEAP_ONLY_TUPLE: u16 = 0x8000;

/// One version of a row. Its header has been checked to lie within the tuple.
#[derive(Clone, Copy)]
pub struct HeapTuple<'a> {
    header: &'a RawHeader,
    bytes: &'a [u8],
}

impl<'a> HeapTuple<'a> {
    #[inline]
    pub(crate) fn parse(bytes: &'a [u8]) -> Option<Self> {
        let (header, _) = RawHeader::ref_from_prefix(bytes).ok()?;
        let data = usize::from(header.t_hoff);
        (data >= HEADER_SIZE && data <= bytes.len() && data % ALIGNMENT == 0)
            .then_some(Self { header, bytes })
    }

    /// Returns the whole tuple, including its header.
    #[inline]
    pub fn bytes(&self) -> &'a [u8] {
        self.bytes
    }

    /// Returns the column data, which follows the header and the NULL bitmap.
    #[inline]
    pub fn data(&self) -> &'a [u8] {
        &self.bytes[self.header.t_hoff.into()..]
    }

    /// Returns the transaction that inserted the tuple. Since PostgreSQL 9.4, freezing does not
    /// change this field.
    #[inline]
    pub fn xmin(&self) -> Xid {
        self.header.t_xmin.get()
    }

    /// Returns the transaction or multixact that deleted, updated or locked the tuple, or 0 if none
    /// did.
    #[inline]
    pub fn xmax(&self) -> Xid {
        self.header.t_xmax.get()
    }

    /// Returns `t_ctid`: the TID of the row's next version, or the tuple's own TID if there is
    /// none.
    #[inline]
    pub fn ctid(&self) -> Tid {
        Tid::from_bytes(self.header.t_ctid)
    }

    /// Returns `t_infomask`, which holds the hint bits for xmin and xmax among other flags.
    #[inline]
    pub fn infomask(&self) -> u16 {
        self.header.t_infomask.get()
    }

    /// Returns `t_infomask2`, which holds the number of columns and the HOT flags.
    #[inline]
    pub fn infomask2(&self) -> u16 {
        self.header.t_infomask2.get()
    }

    /// Returns the number of columns that the tuple stores (`HeapTupleHeaderGetNatts`).
    #[inline]
    pub(crate) fn column_count(&self) -> usize {
        (self.infomask2() & HEAP_NATTS_MASK).into()
    }

    /// Whether the tuple has `HEAP_HOT_UPDATED`: its next version is heap-only. Unlike
    /// `HeapTupleHeaderIsHotUpdated`, this does not look at the hint bits, so the update may have
    /// been rolled back.
    #[inline]
    pub(crate) fn is_hot_updated(&self) -> bool {
        self.infomask2() & HEAP_HOT_UPDATED != 0
    }

    /// Whether the tuple has `HEAP_ONLY_TUPLE`: no index entry points directly to it.
    #[inline]
    pub(crate) fn is_heap_only(&self) -> bool {
        self.infomask2() & HEAP_ONLY_TUPLE != 0
    }

    /// Returns the values of the table's `columns`, as `heap_deform_tuple` finds them. If the tuple
    /// was written before the last columns were added, the values end early. The server shows the
    /// defaults of those columns.
    #[inline]
    pub fn values<'c>(&self, columns: &'c [Column]) -> Values<'a, 'c> {
        self.values_from(0, 0, columns)
    }

    /// Like [`values`](Self::values), but `columns` begins with column `number`, counted from 0.
    /// The values of the earlier columns must end at `position` in the [`data`](Self::data).
    #[inline]
    #[doc(hidden)]
    pub fn values_from<'c>(
        &self,
        number: usize,
        position: usize,
        columns: &'c [Column],
    ) -> Values<'a, 'c> {
        let stored = self.column_count().saturating_sub(number);
        let bitmap = &self.bytes[HEADER_SIZE..self.header.t_hoff.into()];
        let nulls = (self.infomask() & HEAP_HASNULL != 0).then_some(bitmap);
        Values::new(self.data(), nulls, &columns[..stored.min(columns.len())])
            .starting_at(number, position)
    }
}

impl fmt::Debug for HeapTuple<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HeapTuple")
            .field("xmin", &self.xmin())
            .field("xmax", &self.xmax())
            .field("ctid", &self.ctid())
            .finish_non_exhaustive()
    }
}
