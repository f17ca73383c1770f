//! A view of one page of a table.

use pagefile::{ItemState, LINE_POINTER_SIZE, LinePointer, PAGE_HEADER_SIZE, Page};

use crate::tuple::{ALIGNMENT, HEADER_SIZE};
use crate::{HeapPageError, HeapTuple};

const PD_ALL_VISIBLE: u16 = 0x0004;

/// Returns the maximum number of line pointers on a table page (`MaxHeapTuplesPerPage`).
#[inline]
pub(crate) fn max_line_pointers(page: Page<'_>) -> usize {
    const MIN_TUPLE_SIZE: usize = HEADER_SIZE.next_multiple_of(ALIGNMENT) + LINE_POINTER_SIZE;
    (page.bytes().len() - PAGE_HEADER_SIZE) / MIN_TUPLE_SIZE
}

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
        // A sequence's special space begins with `SEQ_MAGIC`, which is 0x1717.
        match page.special() {
            [] | [0x17, 0x17, 0, 0, _, _, _, _] => Ok(Self(page)),
            _ => Err(HeapPageError::Foreign),
        }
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

    #[inline]
    pub(crate) fn tuple_at(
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
