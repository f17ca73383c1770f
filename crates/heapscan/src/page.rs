//! Views of one page of a table.

use pagefile::format::heap::{
    HEAP_HOT_UPDATED, HEAP_ONLY_TUPLE, PD_ALL_VISIBLE, is_sequence, max_line_pointers,
};
use pagefile::{ItemState, LinePointer, Page};

use crate::visibility::HINTED_LIVE;
use crate::{HeapPageError, HeapTuple};

/// A page of a table or a sequence. It may be a new page, which is all zeros.
#[derive(Clone, Copy, Debug)]
pub struct HeapPage<'a>(Page<'a>);

impl<'a> HeapPage<'a> {
    /// Interprets `page` as a page of a table or a sequence.
    ///
    /// # Errors
    /// If the page has special space that is not a sequence's.
    #[inline]
    pub fn parse(page: Page<'a>) -> Result<Self, HeapPageError> {
        let is_heap = page.special().is_empty() || is_sequence(page.special());
        if is_heap { Ok(Self(page)) } else { Err(HeapPageError::Foreign) }
    }

    /// Whether the page has `PD_ALL_VISIBLE`: `VACUUM` found all its tuples visible to every
    /// transaction, and none has changed since.
    #[inline]
    pub fn is_all_visible(&self) -> bool {
        self.0.header().flags & PD_ALL_VISIBLE != 0
    }

    /// Returns the tuple of line pointer `number`, counted from 1. Returns `None` if that line
    /// pointer does not exist or has no tuple.
    ///
    /// # Errors
    /// If the tuple is malformed.
    #[inline]
    pub fn tuple(&self, number: u16) -> Result<Option<HeapTuple<'a>>, HeapPageError> {
        let pointer = self.0.line_pointer(number).filter(|it| it.state() == ItemState::Normal);
        pointer.map(|pointer| self.tuple_at(number, pointer)).transpose()
    }

    /// Returns every tuple, visible or not, with the number of its line pointer.
    #[inline]
    pub fn tuples(self) -> impl Iterator<Item = Result<(u16, HeapTuple<'a>), HeapPageError>> {
        let pointers = self.0.line_pointers().zip(1..);
        pointers
            .filter(|(pointer, _)| pointer.state() == ItemState::Normal)
            .map(move |(pointer, number)| Ok((number, self.tuple_at(number, pointer)?)))
    }

    /// Like [`tuple`](Self::tuple), for a normal line pointer that the caller has already read.
    ///
    /// # Errors
    /// If the tuple is malformed.
    #[inline]
    pub fn tuple_at(
        &self,
        number: u16,
        pointer: LinePointer,
    ) -> Result<HeapTuple<'a>, HeapPageError> {
        match self.0.item_at(pointer).and_then(HeapTuple::parse) {
            Some(tuple) => Ok(tuple),
            None => Err(HeapPageError::Tuple(number)),
        }
    }
}

/// A page on which every line pointer has a tuple that is live by its hint bits and is not part of
/// a HOT chain. Most pages of a large table are like that, and their rows can be counted from the
/// line pointers alone.
#[derive(Clone, Copy, Debug)]
pub struct PlainPage<'a> {
    pub(crate) page: Page<'a>,
    /// The total size of the tuples.
    pub(crate) bytes: usize,
    /// The size of each tuple, if all have the same size.
    pub(crate) same_size: Option<usize>,
    /// The flags of `t_infomask` that at least one tuple has.
    pub(crate) any_infomask: u16,
    /// The value of `t_infomask2` in each tuple, if all have the same value.
    pub(crate) same_infomask2: Option<u16>,
}

impl<'a> PlainPage<'a> {
    /// Returns `None` if the page is not plain, has no tuples, or may have rows to prune.
    #[inline]
    pub fn of(page: Page<'a>) -> Option<Self> {
        HeapPage::parse(page).ok()?;
        // A deletion or an update sets `pd_prune_xid` (`PageSetPrunable`). Such a page is seldom
        // plain, so its tuples are not worth a look.
        if page.header().prune_xid != 0
            || page.line_pointers().len() > max_line_pointers(page.bytes().len())
        {
            return None;
        }
        let first_size = page.line_pointer(1)?.size();
        // The compiler vectorizes this loop, because it has no early exit.
        let (mut bytes, mut size_changes, mut is_normal) = (0, 0, true);
        for pointer in page.line_pointers() {
            bytes += pointer.size() as u32;
            size_changes |= (pointer.size() ^ first_size) as u32;
            is_normal &= pointer.state() == ItemState::Normal;
        }
        if !is_normal {
            return None;
        }
        // Both masks of a tuple are kept in one word, as they are stored.
        let (mut any, mut all) = (0, u32::MAX);
        for pointer in page.line_pointers() {
            let tuple = HeapTuple::parse(page.item_at(pointer)?)?;
            let masks = u32::from(tuple.infomask2()) | u32::from(tuple.infomask()) << 16;
            (any, all) = (any | masks, all & masks);
        }
        let is_plain = (all >> 16) as u16 & HINTED_LIVE == HINTED_LIVE
            && any as u16 & (HEAP_HOT_UPDATED | HEAP_ONLY_TUPLE) == 0;
        is_plain.then_some(Self {
            page,
            bytes: bytes as usize,
            same_size: (size_changes == 0).then_some(first_size),
            any_infomask: (any >> 16) as u16,
            same_infomask2: (any as u16 == all as u16).then_some(any as u16),
        })
    }

    /// Returns the number of tuples.
    #[inline]
    pub fn count(&self) -> usize {
        self.page.line_pointers().len()
    }

    /// Returns every tuple with the number of its line pointer.
    #[inline]
    pub fn tuples(&self) -> impl Iterator<Item = (u16, HeapTuple<'a>)> + use<'a> {
        HeapPage(self.page).tuples().flatten()
    }
}
