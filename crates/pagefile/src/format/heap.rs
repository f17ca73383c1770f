//! The tuples of tables and sequences, as in `access/htup_details.h`.

use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::page::ALIGNMENT;
use super::page::align;
use super::xact::Xid;
use crate::{Column, LINE_POINTER_SIZE, PAGE_HEADER_SIZE, Tid, Values};

/// `SizeofHeapTupleHeader`.
pub const HEADER_SIZE: usize = 23;
/// The number at the start of a sequence's special space, which has eight bytes.
pub const SEQ_MAGIC: u32 = 0x1717;
/// The `t_ctid` of a tuple whose update moved the row to another partition.
pub const MOVED_PARTITIONS: Tid = Tid { block: u32::MAX, offset: 0xFFFD };

/// In `pd_flags`: the page may have unused line pointers.
pub const PD_HAS_FREE_LINES: u16 = 0x0001;
/// In `pd_flags`: all tuples of the page are visible to every transaction.
pub const PD_ALL_VISIBLE: u16 = 0x0004;

/// In `t_infomask`: the tuple has a NULL bitmap.
pub const HEAP_HASNULL: u16 = 0x0001;
/// In `t_infomask`: a value is stored in the TOAST table.
pub const HEAP_HASEXTERNAL: u16 = 0x0004;
/// In `t_infomask`: xmax holds a key-share lock.
pub const HEAP_XMAX_KEYSHR_LOCK: u16 = 0x0010;
/// In `t_infomask`: `t_field3` stands for two command IDs.
pub const HEAP_COMBOCID: u16 = 0x0020;
/// In `t_infomask`: xmax holds an exclusive lock.
pub const HEAP_XMAX_EXCL_LOCK: u16 = 0x0040;
/// In `t_infomask`: xmax has only locked the tuple.
pub const HEAP_XMAX_LOCK_ONLY: u16 = 0x0080;
/// In `t_infomask`: xmin committed.
pub const HEAP_XMIN_COMMITTED: u16 = 0x0100;
/// In `t_infomask`: xmin aborted.
pub const HEAP_XMIN_INVALID: u16 = 0x0200;
/// In `t_infomask`: a frozen tuple has both hint bits of xmin.
pub const HEAP_XMIN_FROZEN: u16 = HEAP_XMIN_COMMITTED | HEAP_XMIN_INVALID;
/// In `t_infomask`: xmax committed.
pub const HEAP_XMAX_COMMITTED: u16 = 0x0400;
/// In `t_infomask`: xmax aborted, or there is none.
pub const HEAP_XMAX_INVALID: u16 = 0x0800;
/// In `t_infomask`: xmax is a multixact.
pub const HEAP_XMAX_IS_MULTI: u16 = 0x1000;
/// In `t_infomask`: an update wrote the tuple.
pub const HEAP_UPDATED: u16 = 0x2000;
/// In `t_infomask`: the two bits that `VACUUM FULL` set before PostgreSQL 9.0.
pub const HEAP_MOVED: u16 = 0xC000;

/// In `t_infomask2`: the number of columns.
pub const HEAP_NATTS_MASK: u16 = 0x07FF;
/// In `t_infomask2`: xmax deleted the tuple or changed its key.
pub const HEAP_KEYS_UPDATED: u16 = 0x2000;
/// In `t_infomask2`: the next version is heap-only.
pub const HEAP_HOT_UPDATED: u16 = 0x4000;
/// In `t_infomask2`: no index entry points directly to the tuple.
pub const HEAP_ONLY_TUPLE: u16 = 0x8000;

/// The fixed part of a tuple's header.
#[derive(Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct HeapTupleHeaderData {
    /// See [`HeapTuple::xmin`].
    pub t_xmin: U32,
    /// See [`HeapTuple::xmax`].
    pub t_xmax: U32,
    /// The command ID, or the transaction of a `VACUUM FULL` before PostgreSQL 9.0.
    pub t_field3: U32,
    /// See [`HeapTuple::ctid`].
    pub t_ctid: [u8; 6],
    /// See [`HeapTuple::infomask2`].
    pub t_infomask2: U16,
    /// See [`HeapTuple::infomask`].
    pub t_infomask: U16,
    /// The offset of the data.
    pub t_hoff: u8,
}
const _: () = assert!(size_of::<HeapTupleHeaderData>() == HEADER_SIZE);

/// Returns the size of a header whose NULL bitmap has this many bits, with its padding.
#[inline]
pub fn header_size(bitmap_bits: usize) -> usize {
    align(HEADER_SIZE + bitmap_bits.div_ceil(8))
}

/// Returns the space that a tuple takes, with its padding and its line pointer.
#[inline]
pub fn bytes_on_page(tuple_size: usize) -> usize {
    align(tuple_size) + LINE_POINTER_SIZE
}

/// Returns the maximum number of line pointers on a table page: `MaxHeapTuplesPerPage`.
#[inline]
pub fn max_line_pointers(block_size: usize) -> usize {
    block_size.saturating_sub(PAGE_HEADER_SIZE) / bytes_on_page(HEADER_SIZE)
}

/// Whether a page with this special space belongs to a sequence.
#[inline]
pub fn is_sequence(special: &[u8]) -> bool {
    special.len() == 8 && special.starts_with(&SEQ_MAGIC.to_le_bytes())
}

/// Whether xmax only locked the tuple. Follows `HEAP_XMAX_IS_LOCKED_ONLY`.
#[inline]
pub fn is_locked_only(infomask: u16) -> bool {
    // Before PostgreSQL 9.3, a lock set only the exclusive bit. pg_upgrade keeps such tuples.
    let is_old_lock = infomask & (HEAP_XMAX_IS_MULTI | HEAP_XMAX_EXCL_LOCK | HEAP_XMAX_KEYSHR_LOCK)
        == HEAP_XMAX_EXCL_LOCK;
    infomask & HEAP_XMAX_LOCK_ONLY != 0 || is_old_lock
}

/// One version of a row. Its header has been checked to lie within the tuple.
#[derive(Clone, Copy, Debug)]
pub struct HeapTuple<'a> {
    header: &'a HeapTupleHeaderData,
    bytes: &'a [u8],
}

impl<'a> HeapTuple<'a> {
    /// Returns `None` if the length of the header is impossible.
    #[inline]
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let (header, _) = HeapTupleHeaderData::ref_from_prefix(bytes).ok()?;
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
    pub fn column_count(&self) -> usize {
        (self.infomask2() & HEAP_NATTS_MASK).into()
    }

    /// Whether the tuple has `HEAP_HOT_UPDATED`: its next version is heap-only. Unlike
    /// `HeapTupleHeaderIsHotUpdated`, this does not look at the hint bits, so the update may have
    /// been rolled back.
    #[inline]
    pub fn is_hot_updated(&self) -> bool {
        self.infomask2() & HEAP_HOT_UPDATED != 0
    }

    /// Whether the tuple has `HEAP_ONLY_TUPLE`: no index entry points directly to it.
    #[inline]
    pub fn is_heap_only(&self) -> bool {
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
