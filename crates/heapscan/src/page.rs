//! A table's pages.

use pagefile::{ItemState, LinePointer, Page};

use crate::{HeapPageError, HeapTuple};

const PD_ALL_VISIBLE: u16 = 0x0004;

/// A page of a table or a sequence. It may be new.
#[derive(Clone, Copy, Debug)]
pub struct HeapPage<'a>(Page<'a>);

impl<'a> HeapPage<'a> {
    /// Takes a page for a table's.
    ///
    /// # Errors
    /// If it has special space, other than a sequence's.
    #[inline]
    pub fn parse(page: Page<'a>) -> Result<Self, HeapPageError> {
        match page.special() {
            [] | [0x17, 0x17, 0, 0, _, _, _, _] => Ok(Self(page)),
            _ => Err(HeapPageError::Foreign),
        }
    }

    /// Whether VACUUM has found every tuple visible to everyone, and none has changed since.
    #[inline]
    pub fn is_all_visible(&self) -> bool {
        self.0.header().flags & PD_ALL_VISIBLE != 0
    }

    /// The tuple of line pointer `number`, counted from 1; `None` if that has none.
    ///
    /// # Errors
    /// If the tuple is malformed.
    #[inline]
    pub fn tuple(&self, number: u16) -> Result<Option<HeapTuple<'a>>, HeapPageError> {
        let pointer = self.0.line_pointer(number).filter(|it| it.state() == ItemState::Normal);
        pointer.map(|pointer| self.tuple_at(number, pointer)).transpose()
    }

    /// Every tuple, visible or not, with the number of its line pointer.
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
