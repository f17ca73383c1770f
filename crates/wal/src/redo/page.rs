//! Changes the items and line pointers of a page. The layout is described in `storage/bufpage.h`.
//!
//! The result must equal the server's in every byte, including padding and unused space. For this
//! reason, items are moved in the same order as on a server, and freed space is not cleared.

use std::ops::Range;

use pagefile::format::heap::{HeapTupleHeaderData, PD_ALL_VISIBLE, PD_HAS_FREE_LINES};
use pagefile::format::index_page::NO_BLOCK;
use pagefile::format::index_tuple::{self, INDEX_SIZE_MASK, decode_header};
use pagefile::format::page::{ALIGNMENT, LAYOUT_VERSION, PageHeaderData, align};
use pagefile::format::xact::{FIRST_NORMAL_XID, INVALID_XID, precedes};
use pagefile::{ItemState, LINE_POINTER_SIZE, LinePointer, PAGE_HEADER_SIZE, Tid};
use zerocopy::{FromBytes, IntoBytes, KnownLayout};

use crate::fields::{FieldAccess, FieldReader, RecordError, Result, TOO_SHORT, ensure, u16s};
use crate::format::Rules;

/// `ItemPointerSetInvalid`.
pub(super) const INVALID_TID: Tid = Tid { block: NO_BLOCK, offset: 0 };

pub(super) const NO_SUCH_ITEM: RecordError =
    RecordError("it refers to an item that the page does not have");
const NO_ROOM: &str = "the page has no room for its item";

/// Returns `flags` with `flag` set or cleared.
#[inline]
pub(super) fn with_flag(flags: u16, flag: u16, on: bool) -> u16 {
    if on { flags | flag } else { flags & !flag }
}

/// Takes an index tuple with its padding.
pub(super) fn take_tuple<'a>(data: &mut FieldReader<'a>) -> Result<&'a [u8]> {
    let size = usize::from(decode_header(data.0.array_at(0)?).1 & INDEX_SIZE_MASK);
    ensure(size >= index_tuple::HEADER_SIZE, "one of its index tuples is shorter than a header")?;
    data.take(align(size))
}

/// Returns the layout with which `bytes` begin.
#[inline]
pub(super) fn view<T: FromBytes + IntoBytes + KnownLayout>(bytes: &mut [u8]) -> Result<&mut T> {
    Ok(T::mut_from_prefix(bytes).or(Err(TOO_SHORT))?.0)
}

fn is_used(pointer: LinePointer) -> bool {
    pointer.state() != ItemState::Unused
}

/// A page that is being changed. `lower`, `upper` and `special` are always in ascending order and
/// within the page.
#[derive(Debug)]
pub(super) struct PageMut<'a> {
    bytes: &'a mut [u8],
    lower: usize,
    upper: usize,
    special: usize,
    pub rules: Rules,
    /// Whether the change leaves the page's LSN as it is. A few changes do, as on a server.
    pub keeps_lsn: bool,
}

impl<'a> PageMut<'a> {
    /// Checks the page's header. An uninitialized page is accepted, and is treated as having no
    /// items, no free space and no special space.
    pub fn new(bytes: &'a mut [u8], rules: Rules) -> Result<Self> {
        let mut page = Self { bytes, lower: 0, upper: 0, special: 0, rules, keeps_lsn: false };
        page.read_header()?;
        Ok(page)
    }

    fn read_header(&mut self) -> Result<()> {
        let size = self.size();
        let header = PageHeaderData::ref_from_prefix(self.bytes).or(Err(TOO_SHORT))?.0;
        [self.lower, self.upper, self.special] = match header.is_new() {
            true => [PAGE_HEADER_SIZE, PAGE_HEADER_SIZE, size],
            false => [header.pd_lower, header.pd_upper, header.pd_special].map(usize::from),
        };
        let in_order = [PAGE_HEADER_SIZE, self.lower, self.upper, self.special, size].is_sorted();
        ensure(in_order && self.special.is_multiple_of(ALIGNMENT), "the page's header is invalid")
    }

    #[inline]
    pub fn header(&mut self) -> &mut PageHeaderData {
        PageHeaderData::of(self.bytes)
    }

    #[inline]
    fn set_gap(&mut self, lower: usize, upper: usize) {
        (self.lower, self.upper) = (lower, upper);
        self.header().pd_lower.set(lower as u16);
        self.header().pd_upper.set(upper as u16);
    }

    /// Initializes an empty page with this special space. Follows `PageInit`.
    pub fn init(&mut self, special: &[u8]) {
        self.bytes.fill(0);
        self.special = self.bytes.len() - special.len();
        self.bytes[self.special..].copy_from_slice(special);
        self.set_gap(PAGE_HEADER_SIZE, self.special);
        self.header().pd_special = (self.special as u16).into();
        self.header().pd_pagesize_version = (self.size() as u16 | u16::from(LAYOUT_VERSION)).into();
    }

    /// Empties the page except for its special space. Then calls `fill` with the old page and the
    /// emptied one.
    pub fn rebuild(
        &mut self,
        fill: impl FnOnce(&PageMut<'_>, &mut Self) -> Result<()>,
    ) -> Result<()> {
        let mut copy = self.bytes.to_vec();
        let old = PageMut { bytes: &mut copy, ..*self };
        self.init(&old.bytes[old.special..]);
        fill(&old, self)
    }

    /// Overwrites the byte ranges that `ranges` lists. The gap between `pd_lower` and `pd_upper` is
    /// not logged, and is zeroed. Follows `generic_redo`.
    pub fn overwrite(&mut self, mut ranges: FieldReader<'_>) -> Result<()> {
        while !ranges.0.is_empty() {
            let (offset, len) = (ranges.u16()?, ranges.u16()?);
            self.bytes.put(offset.into(), ranges.take(len.into())?)?;
        }
        self.read_header()?;
        self.bytes[self.lower..self.upper].fill(0);
        Ok(())
    }

    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    pub fn special(&mut self) -> &mut [u8] {
        &mut self.bytes[self.special..]
    }

    /// Everything between the header and the special space. Metapages keep their data here.
    pub fn contents(&mut self) -> &mut [u8] {
        &mut self.bytes[PAGE_HEADER_SIZE..self.special]
    }

    /// The bytes between the header and `pd_lower`, on a page that has no line pointers.
    pub fn reserved_contents(&self) -> &[u8] {
        &self.bytes[PAGE_HEADER_SIZE..self.lower]
    }

    /// Sets `pd_lower` so that it covers `len` bytes after the header, and returns these bytes.
    pub fn reserve_contents(&mut self, len: usize) -> Result<&mut [u8]> {
        ensure(PAGE_HEADER_SIZE + len <= self.upper, NO_ROOM)?;
        self.set_gap(PAGE_HEADER_SIZE + len, self.upper);
        Ok(&mut self.bytes[PAGE_HEADER_SIZE..self.lower])
    }

    fn set_flag(&mut self, flag: u16, on: bool) {
        let flags = &mut self.header().pd_flags;
        flags.set(with_flag(flags.get(), flag, on));
    }

    pub fn set_all_visible(&mut self, on: bool) {
        self.set_flag(PD_ALL_VISIBLE, on);
    }

    /// Records the oldest transaction that may have left something to prune. Follows
    /// `PageSetPrunable`.
    pub fn set_prunable(&mut self, xid: u32) {
        let oldest = &mut self.header().pd_prune_xid;
        if xid >= FIRST_NORMAL_XID && (*oldest == INVALID_XID || precedes(xid, oldest.get())) {
            oldest.set(xid);
        }
    }

    /// The number of line pointers.
    #[inline]
    pub fn count(&self) -> u16 {
        ((self.lower - PAGE_HEADER_SIZE) / LINE_POINTER_SIZE) as u16
    }

    #[inline]
    fn pointer_position(number: u16) -> usize {
        PAGE_HEADER_SIZE - LINE_POINTER_SIZE + usize::from(number) * LINE_POINTER_SIZE
    }

    #[inline]
    fn pointer(&self, number: u16) -> Result<LinePointer> {
        if !(1..=self.count()).contains(&number) {
            return Err(NO_SUCH_ITEM);
        }
        self.bytes.array_at(Self::pointer_position(number)).map(LinePointer::from_bytes)
    }

    #[inline]
    pub(super) fn set_pointer(&mut self, number: u16, pointer: LinePointer) -> Result<()> {
        self.pointer(number)?;
        self.bytes.put(Self::pointer_position(number), &pointer.to_bytes())
    }

    fn pointers(&mut self) -> &mut [[u8; LINE_POINTER_SIZE]] {
        self.bytes[PAGE_HEADER_SIZE..self.lower].as_chunks_mut().0
    }

    /// Returns the byte range of an item. Fails unless the item and its padding are between
    /// `pd_upper` and `pd_special`.
    #[inline]
    fn extent(&self, pointer: LinePointer) -> Result<Range<usize>> {
        let (start, len) = (pointer.offset(), pointer.size());
        let is_inside = len > 0 && start >= self.upper && start + align(len) <= self.special;
        if is_inside { Ok(start..start + len) } else { Err(NO_SUCH_ITEM) }
    }

    #[inline]
    pub fn item(&self, number: u16) -> Result<&[u8]> {
        Ok(&self.bytes[self.extent(self.pointer(number)?)?])
    }

    #[inline]
    pub fn item_mut(&mut self, number: u16) -> Result<&mut [u8]> {
        let extent = self.extent(self.pointer(number)?)?;
        Ok(&mut self.bytes[extent])
    }

    /// Returns the header of a table's tuple.
    #[inline]
    pub fn tuple_mut(&mut self, number: u16) -> Result<&mut HeapTupleHeaderData> {
        view(self.item_mut(number)?)
    }

    /// Takes space for an item from the free space, and returns its offset. Also takes space for a
    /// line pointer if `adds_pointer` is true.
    #[inline]
    fn allocate(&mut self, number: u16, len: usize, adds_pointer: bool) -> Result<usize> {
        ensure((1..=self.count() + 1).contains(&number), "its item number is out of range")?;
        let lower = self.lower + if adds_pointer { LINE_POINTER_SIZE } else { 0 };
        ensure(lower + align(len) <= self.upper, NO_ROOM)?;
        self.set_gap(lower, self.upper - align(len));
        Ok(self.upper)
    }

    /// Allocates `len` bytes for a tuple under a new or unused line pointer, and returns these
    /// bytes.
    #[inline]
    pub fn place_tuple(&mut self, number: u16, len: usize) -> Result<&mut [u8]> {
        let existing = self.pointer(number).ok();
        let is_free = existing.is_none_or(|it| !is_used(it) && it.size() == 0);
        ensure(is_free, "its line pointer is already in use")?;
        let start = self.allocate(number, len, existing.is_none())?;
        self.set_pointer(number, LinePointer::new(ItemState::Normal, start, len))?;
        Ok(&mut self.bytes[start..start + len])
    }

    /// Inserts an index item as item `number`. The following items move up by one.
    #[inline]
    pub fn insert(&mut self, number: u16, item: &[u8]) -> Result<()> {
        let start = self.allocate(number, item.len(), true)?;
        if number < self.count() {
            let position = Self::pointer_position(number);
            let moved = position..self.lower - LINE_POINTER_SIZE;
            self.bytes.copy_within(moved, position + LINE_POINTER_SIZE);
        }
        self.set_pointer(number, LinePointer::new(ItemState::Normal, start, item.len()))?;
        self.bytes.put(start, item)
    }

    /// Adds an index item after all others.
    #[inline]
    pub fn push(&mut self, item: &[u8]) -> Result<()> {
        self.insert(self.count() + 1, item)
    }

    /// Adds all index tuples of `tuples` after the other items.
    pub fn push_all(&mut self, mut tuples: FieldReader<'_>) -> Result<()> {
        while !tuples.0.is_empty() {
            self.push(take_tuple(&mut tuples)?)?;
        }
        Ok(())
    }

    /// Moves the items below `offset` so that `pd_upper` becomes `upper`, and adjusts their line
    /// pointers. The line pointer of an item at exactly `offset` is adjusted too.
    fn shift_items(&mut self, offset: usize, upper: usize) {
        let old_upper = self.upper;
        self.bytes.copy_within(old_upper..offset, upper);
        self.set_gap(self.lower, upper);
        // The loop has no branches, so that the compiler can vectorize it.
        let distance = upper as i32 - old_upper as i32;
        for raw in self.pointers() {
            let pointer = LinePointer::from_bytes(*raw);
            let moves = (pointer.size() != 0) & (pointer.offset() as u32 <= offset as u32);
            *raw = pointer.moved_by(if moves { distance } else { 0 }).to_bytes();
        }
    }

    /// Replaces an index item with an item of any size. Follows `PageIndexTupleOverwrite`.
    pub fn replace(&mut self, number: u16, item: &[u8]) -> Result<()> {
        let old = self.extent(self.pointer(number)?)?;
        let freed_upper = self.upper + align(old.len());
        ensure(self.lower + align(item.len()) <= freed_upper, NO_ROOM)?;
        self.shift_items(old.start, freed_upper - align(item.len()));
        let moved = self.pointer(number)?;
        self.set_pointer(number, LinePointer::new(moved.state(), moved.offset(), item.len()))?;
        self.item_mut(number)?.put(0, item)
    }

    /// Removes an index item and its line pointer, and closes the hole. Follows
    /// `PageIndexTupleDelete`.
    pub fn remove(&mut self, number: u16) -> Result<()> {
        let old = self.extent(self.pointer(number)?)?;
        let position = Self::pointer_position(number);
        self.bytes.copy_within(position + LINE_POINTER_SIZE..self.lower, position);
        self.lower -= LINE_POINTER_SIZE;
        self.shift_items(old.start, self.upper + align(old.len()));
        Ok(())
    }

    /// Removes an index item, but keeps the numbers of all others. Follows
    /// `PageIndexTupleDeleteNoCompact`.
    pub fn remove_in_place(&mut self, number: u16) -> Result<()> {
        let old = self.extent(self.pointer(number)?)?;
        match number < self.count() {
            true => self.set_pointer(number, LinePointer::new(ItemState::Unused, 0, 0))?,
            false => self.lower -= LINE_POINTER_SIZE,
        }
        self.shift_items(old.start, self.upper + align(old.len()));
        Ok(())
    }

    /// Gives each of two items the other's number.
    pub fn swap(&mut self, a: u16, b: u16) -> Result<()> {
        let pointers = (self.pointer(a)?, self.pointer(b)?);
        self.set_pointer(a, pointers.1)?;
        self.set_pointer(b, pointers.0)
    }

    /// Removes the index items with these numbers, which must be in ascending order. Follows
    /// `PageIndexMultiDelete`.
    pub fn remove_all(&mut self, numbers: &[u8]) -> Result<()> {
        if u16s(numbers).len() <= 2 {
            return u16s(numbers).rev().try_for_each(|number| self.remove(number));
        }
        let (mut removed, mut kept) = (u16s(numbers).peekable(), 0);
        for number in 1..=self.count() {
            if removed.next_if_eq(&number).is_none() {
                self.pointers().copy_within(usize::from(number) - 1..number.into(), kept);
                kept += 1;
            }
        }
        if removed.next().is_some() {
            return Err(NO_SUCH_ITEM);
        }
        self.set_gap(PAGE_HEADER_SIZE + kept * LINE_POINTER_SIZE, self.upper);
        self.compact()
    }

    /// Moves all items to the end of the page, so that no holes remain. Follows
    /// `compactify_tuples`.
    pub fn compact(&mut self) -> Result<()> {
        let mut items = Vec::with_capacity(self.count().into());
        for number in 1..=self.count() {
            let pointer = self.pointer(number)?;
            if pointer.size() > 0 {
                self.extent(pointer)?;
                items.push((number, pointer));
            }
        }
        if !self.rules.format.compacts_in_pointer_order {
            items.sort_unstable_by_key(|(_, pointer)| std::cmp::Reverse(pointer.offset()));
        }
        let old = self.bytes[self.upper..self.special].to_vec();
        let mut upper = self.special;
        for (number, pointer) in items {
            let len = align(pointer.size());
            ensure(self.lower + len <= upper, "the page's items overlap")?;
            upper -= len;
            self.bytes.put(upper, old.bytes_at(pointer.offset() - self.upper, len)?)?;
            self.set_pointer(number, LinePointer::new(pointer.state(), upper, pointer.size()))?;
        }
        self.set_gap(self.lower, upper);
        Ok(())
    }

    /// Removes unused line pointers from the end, but leaves at least `keep` pointers.
    pub fn trim_pointers(&mut self, keep: u16) {
        while self.count() > keep && self.pointer(self.count()).is_ok_and(|it| !is_used(it)) {
            self.set_gap(self.lower - LINE_POINTER_SIZE, self.upper);
        }
    }

    /// Sets `PD_HAS_FREE_LINES` if there are unused line pointers, and clears it otherwise.
    pub fn update_free_lines_hint(&mut self) {
        let any = self.pointers().iter().any(|raw| !is_used(LinePointer::from_bytes(*raw)));
        self.set_flag(PD_HAS_FREE_LINES, any);
    }
}
