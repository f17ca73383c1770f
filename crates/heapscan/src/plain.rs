//! Recognizes the table pages whose rows can be counted from the line pointers alone.

use pagefile::{ItemState, Page};

use crate::page::max_line_pointers;
use crate::tuple::{HEAP_HOT_UPDATED, HEAP_ONLY_TUPLE};
use crate::visibility::HINTED_LIVE;
use crate::{HeapPage, HeapTuple};

/// A page on which every line pointer has a tuple that is live by its hint bits and is not part of
/// a HOT chain. Most pages of a large table are like that.
#[derive(Clone, Copy, Debug)]
pub struct PlainPage<'a> {
    pub(crate) page: Page<'a>,
    pub(crate) heap: HeapPage<'a>,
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
        let heap = HeapPage::parse(page).ok()?;
        // A deletion or an update sets `pd_prune_xid` (`PageSetPrunable`). Such a page is seldom
        // plain, so its tuples are not worth a look.
        if page.header().prune_xid != 0 || page.line_pointers().len() > max_line_pointers(page) {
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
            heap,
            bytes: bytes as usize,
            same_size: (size_changes == 0).then_some(first_size),
            any_infomask: (any >> 16) as u16,
            same_infomask2: (any as u16 == all as u16).then_some(any as u16),
        })
    }

    /// Returns the number of tuples.
    #[inline]
    pub(crate) fn count(&self) -> usize {
        self.page.line_pointers().len()
    }
}
