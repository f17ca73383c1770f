//! Views of one page of a table, and the errors in such a page.

use pagefile::format::heap::{
    HEAP_HOT_UPDATED, HEAP_ONLY_TUPLE, PD_ALL_VISIBLE, is_sequence, max_line_pointers,
};
use pagefile::{ItemState, LinePointer, Page, ProblemKind};

use crate::visibility::HINTED_LIVE;
use crate::{HeapTuple, StatusError};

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

/// Why a page with a valid header is not a valid table page, or why the visibility of one of its
/// tuples cannot be determined.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum HeapPageError {
    /// The page has special space, as an index page does.
    #[error("not a table page: it has special space, and a table page has none")]
    Foreign,
    /// The tuple of this line pointer lies outside the page, or has an invalid header.
    #[error("tuple {0} is malformed: its position, its length or its header length is not valid")]
    Tuple(u16),
    /// The status of one of a tuple's transactions cannot be read.
    #[error("tuple {offset}: {cause}")]
    #[non_exhaustive]
    Status {
        /// The number of the tuple's line pointer.
        offset: u16,
        /// The reason why the status cannot be read.
        cause: StatusError,
    },
    /// This line pointer is a redirect, but its target is not a heap-only tuple.
    #[error("line pointer {0} is a redirect, but its target is not a heap-only tuple")]
    Redirect(u16),
    /// The HOT chain that begins at this line pointer leads to another page.
    #[error("the HOT chain of line pointer {0} leaves the page, but it must stay on one page")]
    ChainLeavesPage(u16),
    /// The HOT chain that begins at this line pointer forms a loop.
    #[error("the HOT chain of line pointer {0} loops back to one of its own tuples")]
    ChainLoops(u16),
    /// The page has this many line pointers, and the second number is `MaxHeapTuplesPerPage`.
    #[error("the page has {0} line pointers, but a table page can have at most {1}")]
    TooManyPointers(usize, usize),
    /// The tuple with this number is not valid, for the reason given.
    #[error("tuple {0} {1}")]
    InvalidTuple(u16, String),
    /// The tuple with this number is live, but cannot be reached from any index.
    #[error(
        "tuple {0} is live and heap-only, but no HOT chain leads to it, so no index can find it"
    )]
    Unreachable(u16),
}

impl HeapPageError {
    /// Returns the number of the line pointer that has the problem, if the problem is in one item.
    pub fn item(&self) -> Option<u16> {
        match *self {
            Self::Foreign | Self::TooManyPointers(..) => None,
            Self::Tuple(item)
            | Self::Status { offset: item, .. }
            | Self::Redirect(item)
            | Self::ChainLeavesPage(item)
            | Self::ChainLoops(item)
            | Self::InvalidTuple(item, _)
            | Self::Unreachable(item) => Some(item),
        }
    }

    /// Returns the kind of problem that this error is reported as.
    pub fn kind(&self) -> ProblemKind {
        if self.item().is_some() { ProblemKind::Tuple } else { ProblemKind::InvalidPage }
    }

    /// Whether an outdated copy of `pg_xact` or `pg_multixact` could cause this error.
    pub fn depends_on_transactions(&self) -> bool {
        matches!(self, Self::Unreachable(_) | Self::Status { .. })
    }
}

impl StatusError {
    /// Converts this into an error of a page. `offset` is the line pointer of the tuple whose
    /// visibility was being determined.
    #[inline]
    pub fn at(self, offset: u16) -> HeapPageError {
        HeapPageError::Status { offset, cause: self }
    }
}
