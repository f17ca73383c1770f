//! The header and line pointers that every page has, as in `storage/bufpage.h` and
//! `storage/itemid.h`.

use std::fmt;

use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::layout::is_block_size;
use crate::release::Release;
use crate::{Lsn, MajorVersion};

/// The header as it is stored. The high half of the LSN comes first.
#[derive(Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
#[expect(missing_docs, reason = "the fields have PostgreSQL's names")]
pub struct PageHeaderData {
    pub pd_lsn: [U32; 2],
    pub pd_checksum: U16,
    pub pd_flags: U16,
    pub pd_lower: U16,
    pub pd_upper: U16,
    pub pd_special: U16,
    pub pd_pagesize_version: U16,
    pub pd_prune_xid: U32,
}

/// The size of the page header, which the line pointers follow.
pub const PAGE_HEADER_SIZE: usize = 24;
const _: () = assert!(size_of::<PageHeaderData>() == PAGE_HEADER_SIZE);

/// The size of a line pointer.
pub const LINE_POINTER_SIZE: usize = 4;
const VALID_FLAGS: u16 = 0x0007;
/// `PG_PAGE_LAYOUT_VERSION`, which is the low byte of `pd_pagesize_version`.
pub const LAYOUT_VERSION: u8 = 4;
/// `MAXIMUM_ALIGNOF`. Items, the data of tuples and the special space begin at a multiple of this.
pub const ALIGNMENT: usize = 8;

/// Rounds up to a multiple of [`ALIGNMENT`], like `MAXALIGN`.
#[inline]
pub fn align(size: usize) -> usize {
    size.next_multiple_of(ALIGNMENT)
}

/// A page's header. The field names are those of `page_header` in the `pageinspect` extension.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PageHeader {
    /// The end of the last WAL record that changed the page.
    pub lsn: Lsn,
    /// The checksum, or 0 if the page has never had one.
    pub checksum: u16,
    /// The flag bits: 1 if there are unused line pointers, 2 if the page is full, and 4 if it is
    /// all-visible.
    pub flags: u16,
    /// The end of the line pointers.
    pub lower: u16,
    /// The start of the items.
    pub upper: u16,
    /// The start of the special space.
    pub special: u16,
    /// The size of the page in bytes.
    pub pagesize: u16,
    /// The version of the layout.
    pub version: u8,
    /// The oldest transaction that may have left something to prune.
    pub prune_xid: u32,
}

/// The reason why a block does not hold a valid page.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum PageError {
    /// The data has this length, which is not a valid block size.
    #[error("{0} bytes is not a valid block size")]
    Length(usize),
    /// The header says that the page was never initialized, but the page is not all zeros.
    #[error("invalid page header: pd_upper is 0, but the page is not all zeros")]
    NotZero,
    /// The header's offsets are out of order, unaligned or beyond the page.
    #[error("invalid page header: pd_lower {lower}, pd_upper {upper}, pd_special {special}")]
    #[non_exhaustive]
    Offsets {
        /// The end of the line pointers.
        lower: u16,
        /// The start of the items.
        upper: u16,
        /// The start of the special space.
        special: u16,
    },
    /// The header has flags that no server sets.
    #[error("invalid page header: unknown flags {0:#06x}")]
    Flags(u16),
    /// The header gives this page size, which differs from the block size.
    #[error("invalid page header: it gives a page size of {0} bytes")]
    PageSize(usize),
    /// The page has this layout version, and not the one that PostgreSQL has used since 8.3.
    #[error("unsupported page layout version {0}: PostgreSQL writes 4, modified servers may not")]
    LayoutVersion(u8),
    /// The page has changed since its checksum was computed, or it belongs to another block.
    #[error("wrong checksum: the page has {stored:#06x}, its contents give {computed:#06x}")]
    #[non_exhaustive]
    Checksum {
        /// The checksum in the header.
        stored: u16,
        /// The checksum that was computed from the contents.
        computed: u16,
    },
    /// The page was written without a checksum.
    #[error("the page has no checksum")]
    NoChecksum,
    /// The page was changed after the copy ended, so it does not belong to the copy.
    #[error("the page was changed at LSN {lsn}, but the copy ends at {end}")]
    #[non_exhaustive]
    Newer {
        /// The LSN of the page.
        lsn: Lsn,
        /// The end of the copy.
        end: Lsn,
    },
    /// The page is invalid, but the server may have been writing it while it was copied.
    #[error(
        "the page is invalid, and only the WAL can tell whether it was copied while the server wrote it"
    )]
    MayBeTorn,
    /// The line pointer with this number points outside the page's item area.
    #[error("line pointer {0} points outside the page's items")]
    Item(u16),
}

impl PageHeaderData {
    /// Returns the header of a page without checking it.
    ///
    /// # Panics
    /// If `page` is shorter than a header.
    #[inline]
    pub fn of(page: &mut [u8]) -> &mut Self {
        Self::mut_from_prefix(page).expect("a page is longer than its header").0
    }

    /// Whether the page was never initialized: `PageIsNew`.
    #[inline]
    pub fn is_new(&self) -> bool {
        self.pd_upper == 0
    }

    /// The end of the last WAL record that changed the page.
    #[inline]
    pub fn lsn(&self) -> Lsn {
        let [high, low] = self.pd_lsn.map(|half| u64::from(half.get()));
        Lsn(high << 32 | low)
    }

    /// Sets the value that [`lsn`](Self::lsn) returns.
    #[inline]
    pub fn set_lsn(&mut self, lsn: Lsn) {
        self.pd_lsn = [U32::new((lsn.0 >> 32) as u32), U32::new(lsn.0 as u32)];
    }

    #[inline]
    pub(crate) fn checksum(&self) -> Option<u16> {
        Some(self.pd_checksum.get()).filter(|&checksum| checksum != 0)
    }

    pub(crate) fn page_size(&self) -> usize {
        usize::from(self.pd_pagesize_version.get() & 0xFF00)
    }

    /// Checks that this is a valid header for a page of `page_size` bytes, in any layout version.
    /// Compare `PageIsVerified`.
    #[inline]
    pub(crate) fn check(&self, page_size: usize) -> Result<(), PageError> {
        let (lower, upper, special) =
            (self.pd_lower.get(), self.pd_upper.get(), self.pd_special.get());
        let in_order = PAGE_HEADER_SIZE <= lower.into() && lower <= upper && upper <= special;
        if !in_order || usize::from(special) > page_size || special % ALIGNMENT as u16 != 0 {
            Err(PageError::Offsets { lower, upper, special })
        } else if self.pd_flags.get() & !VALID_FLAGS != 0 {
            Err(PageError::Flags(self.pd_flags.get()))
        } else if self.page_size() != page_size {
            Err(PageError::PageSize(self.page_size()))
        } else {
            Ok(())
        }
    }
}

/// The position, size and state of one item on a page: `ItemIdData`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LinePointer(u32);

/// The state of a line pointer. The numbers are the values of `lp_flags`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ItemState {
    /// The line pointer is not in use.
    Unused = 0,
    /// The line pointer points to an item.
    Normal = 1,
    /// The line pointer points to another line pointer on the page, later in a HOT chain.
    Redirect = 2,
    /// The item is dead to all transactions. In a table, only the line pointer remains.
    Dead = 3,
}

impl LinePointer {
    /// Creates a line pointer. `offset` and `size` have 15 bits each.
    #[inline]
    pub const fn new(state: ItemState, offset: usize, size: usize) -> Self {
        Self(offset as u32 & 0x7FFF | (state as u32) << 15 | (size as u32) << 17)
    }

    /// Decodes a stored line pointer.
    #[inline]
    pub fn from_bytes(bytes: [u8; LINE_POINTER_SIZE]) -> Self {
        Self(u32::from_le_bytes(bytes))
    }

    /// Encodes the line pointer.
    #[inline]
    pub fn to_bytes(self) -> [u8; LINE_POINTER_SIZE] {
        self.0.to_le_bytes()
    }

    /// Adds `distance` to the offset. The sum must be within the page.
    #[inline]
    #[must_use]
    pub fn moved_by(self, distance: i32) -> Self {
        Self(self.0.wrapping_add_signed(distance))
    }

    /// The line pointer's state.
    #[inline]
    pub fn state(self) -> ItemState {
        match (self.0 >> 15) & 3 {
            0 => ItemState::Unused,
            1 => ItemState::Normal,
            2 => ItemState::Redirect,
            _ => ItemState::Dead,
        }
    }

    /// Whether the line pointer is marked `LP_DEAD`.
    #[inline]
    pub fn is_dead(self) -> bool {
        self.state() == ItemState::Dead
    }

    /// The item's offset in the page. For a redirect, it is the number of the target line pointer.
    #[inline]
    pub fn offset(self) -> usize {
        (self.0 & 0x7FFF) as usize
    }

    /// The item's length in bytes, without padding.
    #[inline]
    pub fn size(self) -> usize {
        (self.0 >> 17) as usize
    }
}

/// A page whose header has been checked, so that no accessor can go out of bounds.
///
/// The page may be *new*, which means all zeros. A server adds such pages when it extends a file. A
/// new page has no contents and no special space.
#[derive(Clone, Copy)]
pub struct Page<'a> {
    header: &'a PageHeaderData,
    bytes: &'a [u8],
}

impl<'a> Page<'a> {
    /// Checks the header of a page. The checksum is not verified.
    ///
    /// # Errors
    /// Fails if a server could not have written this header.
    #[inline]
    pub fn parse(bytes: &'a [u8]) -> Result<Self, PageError> {
        let header = match PageHeaderData::ref_from_prefix(bytes) {
            Ok((header, _)) if is_block_size(bytes.len()) => header,
            _ => return Err(PageError::Length(bytes.len())),
        };
        let page = Self { header, bytes };
        if page.is_new() {
            // The loop has no early exit, so that the compiler can vectorize it.
            let any_bits = bytes.iter().fold(0, |bits, byte| bits | byte);
            return if any_bits == 0 { Ok(page) } else { Err(PageError::NotZero) };
        }
        header.check(bytes.len())?;
        match header.pd_pagesize_version.get() as u8 {
            LAYOUT_VERSION => Ok(page),
            other => Err(PageError::LayoutVersion(other)),
        }
    }

    /// All bytes of the page.
    #[inline]
    pub fn bytes(&self) -> &'a [u8] {
        self.bytes
    }

    /// Whether the page is all zeros.
    #[inline]
    pub fn is_new(&self) -> bool {
        self.header.is_new()
    }

    /// The checksum in the header, or `None` if the page has never had one.
    #[inline]
    pub fn stored_checksum(&self) -> Option<u16> {
        self.header.checksum()
    }

    /// The end of the last WAL record that changed the page.
    #[inline]
    pub fn lsn(&self) -> Lsn {
        self.header.lsn()
    }

    /// All fields of the header.
    pub fn header(&self) -> PageHeader {
        let raw = self.header;
        PageHeader {
            lsn: self.lsn(),
            checksum: raw.pd_checksum.get(),
            flags: raw.pd_flags.get(),
            lower: raw.pd_lower.get(),
            upper: raw.pd_upper.get(),
            special: raw.pd_special.get(),
            pagesize: raw.page_size() as u16,
            version: raw.pd_pagesize_version.get() as u8,
            prune_xid: raw.pd_prune_xid.get(),
        }
    }

    /// Everything between the header and the special space. A metapage keeps its data here.
    #[inline]
    pub fn contents(&self) -> &'a [u8] {
        self.after_header(self.header.pd_special)
    }

    /// The access method's data at the end of the page. A table's pages have none.
    #[inline]
    pub fn special(&self) -> &'a [u8] {
        if self.is_new() { &[] } else { &self.bytes[self.header.pd_special.get().into()..] }
    }

    /// The number of bytes between the line pointers and the items.
    #[inline]
    pub fn gap(&self) -> usize {
        usize::from(self.header.pd_upper.get() - self.header.pd_lower.get())
    }

    /// The free space as `pgstatindex` and `pgstattuple` of that version count it.
    #[inline]
    pub fn free_space(&self, version: MajorVersion) -> usize {
        let reserves = Release::nearest(version).reserves_line_pointer;
        let reserved = if reserves { LINE_POINTER_SIZE } else { 0 };
        self.gap().saturating_sub(reserved)
    }

    /// The line pointers in order, starting with number 1.
    #[inline]
    pub fn line_pointers(&self) -> impl ExactSizeIterator<Item = LinePointer> + use<'a> {
        let (raw, _) = self.after_header(self.header.pd_lower).as_chunks::<LINE_POINTER_SIZE>();
        raw.iter().copied().map(LinePointer::from_bytes)
    }

    /// Line pointer `number`, counted from 1.
    #[inline]
    pub fn line_pointer(&self, number: u16) -> Option<LinePointer> {
        let (raw, _) = self.after_header(self.header.pd_lower).as_chunks::<LINE_POINTER_SIZE>();
        raw.get(usize::from(number.checked_sub(1)?)).copied().map(LinePointer::from_bytes)
    }

    /// Returns the item of line pointer `number`, counted from 1. Returns `None` if there is no
    /// such line pointer, or if it has no storage.
    ///
    /// # Errors
    /// Fails if the line pointer points outside the page's item area.
    #[inline]
    pub fn item(&self, number: u16) -> Result<Option<&'a [u8]>, PageError> {
        let pointer = self.line_pointer(number).filter(|pointer| pointer.size() > 0);
        pointer.map(|pointer| self.item_at(pointer).ok_or(PageError::Item(number))).transpose()
    }

    /// Returns the item that `pointer` points to, or `None` if that is outside the page's item
    /// area.
    #[inline]
    pub fn item_at(&self, pointer: LinePointer) -> Option<&'a [u8]> {
        let (upper, special) = (self.header.pd_upper.get(), self.header.pd_special.get());
        let (start, end) = (pointer.offset(), pointer.offset() + pointer.size());
        (start >= upper.into() && end <= special.into()).then(|| self.bytes.get(start..end))?
    }

    #[inline]
    fn after_header(&self, end: U16) -> &'a [u8] {
        self.bytes.get(PAGE_HEADER_SIZE..end.get().into()).unwrap_or_default()
    }
}

/// Returns whether a page is all zeros. For any other valid page, it looks only at the header.
#[inline]
pub(crate) fn is_zero_page(bytes: &[u8]) -> bool {
    PageHeaderData::ref_from_prefix(bytes).is_ok_and(|(header, _)| header.is_new())
        && Page::parse(bytes).is_ok()
}

impl fmt::Debug for Page<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Page")
            .field("pd_lower", &self.header.pd_lower.get())
            .field("pd_upper", &self.header.pd_upper.get())
            .field("pd_special", &self.header.pd_special.get())
            .finish_non_exhaustive()
    }
}

/// Rounds to two decimals as `pgstattuple` does, by printing the value and parsing it again.
/// Multiplying by 100 would round some values differently.
pub fn two_decimals(value: f64) -> f64 {
    format!("{value:.2}").parse().unwrap_or(value)
}
