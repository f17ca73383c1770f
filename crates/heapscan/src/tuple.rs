//! A table's tuples, as in `access/htup_details.h`.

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

const HEADER_SIZE: usize = 23;
const _: () = assert!(size_of::<RawHeader>() == HEADER_SIZE);

const HAS_NULLS: u16 = 0x0001;
const COLUMN_COUNT_MASK: u16 = 0x07FF;
const HOT_UPDATED: u16 = 0x4000;
const HEAP_ONLY: u16 = 0x8000;

/// One version of a row, with a header that lies within it.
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
        (data >= HEADER_SIZE && data <= bytes.len() && data % 8 == 0)
            .then_some(Self { header, bytes })
    }

    /// The whole tuple, with its header.
    #[inline]
    pub fn bytes(&self) -> &'a [u8] {
        self.bytes
    }

    /// All that follows the header and its bitmap of NULLs.
    #[inline]
    pub fn data(&self) -> &'a [u8] {
        &self.bytes[self.header.t_hoff.into()..]
    }

    /// The transaction that inserted it. Freezing leaves this as it was.
    #[inline]
    pub fn xmin(&self) -> Xid {
        self.header.t_xmin.get()
    }

    /// The transaction or multixact that deleted, updated or locked it; 0 if none did.
    #[inline]
    pub fn xmax(&self) -> Xid {
        self.header.t_xmax.get()
    }

    /// The row's next version, or its own place.
    #[inline]
    pub fn ctid(&self) -> Tid {
        Tid::from_bytes(self.header.t_ctid)
    }

    /// `t_infomask`: hints of its transactions' fate, and more.
    #[inline]
    pub fn infomask(&self) -> u16 {
        self.header.t_infomask.get()
    }

    /// `t_infomask2`: the number of its columns, and its part in a HOT chain.
    #[inline]
    pub fn infomask2(&self) -> u16 {
        self.header.t_infomask2.get()
    }

    /// Whether its next version is heap-only, if that was committed.
    #[inline]
    pub(crate) fn is_hot_updated(&self) -> bool {
        self.infomask2() & HOT_UPDATED != 0
    }

    /// Whether no index entry leads to it.
    #[inline]
    pub(crate) fn is_heap_only(&self) -> bool {
        self.infomask2() & HEAP_ONLY != 0
    }

    /// The values of the table's `columns`. They end early in a tuple that is older than the last
    /// columns: the server shows those columns' defaults.
    #[inline]
    pub fn values<'c>(&self, columns: &'c [Column]) -> Values<'a, 'c> {
        self.values_from(0, 0, columns)
    }

    /// Like [`values`](Self::values), for `columns` that begin with column `number`, counted from 0.
    /// The values before it must end at `position` in the [`data`](Self::data).
    #[inline]
    #[doc(hidden)]
    pub fn values_from<'c>(
        &self,
        number: usize,
        position: usize,
        columns: &'c [Column],
    ) -> Values<'a, 'c> {
        let stored = usize::from(self.infomask2() & COLUMN_COUNT_MASK).saturating_sub(number);
        let bitmap = &self.bytes[HEADER_SIZE..self.header.t_hoff.into()];
        let nulls = (self.infomask() & HAS_NULLS != 0).then_some(bitmap);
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
