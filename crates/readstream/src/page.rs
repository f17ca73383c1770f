//! What a stream delivers.

use std::fmt;
use std::ops::{Deref, Range};
use std::sync::Arc;

use bytes::Bytes;

use crate::buffer::{Filled, Spares};
use crate::pool::{Frame, Pool};
use crate::{BlockError, BlockId, BlockNumber, FileId, PinnedPage};

/// One answer of a stream. `P` is [`Page`] or [`OwnedPage`], and `D` is the per-block data.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event<P, D> {
    /// The next block's page.
    Page(P),
    /// The next block could not be delivered. The stream goes on.
    Failed(BlockError, D),
    /// The source yielded, and no page is queued. The next call asks it again.
    Yielded,
    /// The source paused, and all its pages have been delivered. Resume the stream to go on.
    Paused,
    /// The source has ended, and all its pages have been delivered.
    End,
}

impl<P, D> Event<P, D> {
    #[inline(always)]
    pub(crate) fn map_page<Q>(self, map: impl FnOnce(P) -> Q) -> Event<Q, D> {
        match self {
            Self::Page(page) => Event::Page(map(page)),
            Self::Failed(error, data) => Event::Failed(error, data),
            Self::Yielded => Event::Yielded,
            Self::Paused => Event::Paused,
            Self::End => Event::End,
        }
    }
}

/// A block's bytes, borrowed from the stream, and the data that the source sent along.
pub struct Page<'a, D = ()> {
    block: BlockId,
    data: D,
    contents: Contents<'a>,
}

pub(crate) enum Contents<'a> {
    Read(&'a mut Filled, Range<usize>, &'a Spares),
    Frame(Arc<Frame>, &'a Arc<Pool>),
    /// An empty byte range.
    Empty,
}

impl<'a, D> Page<'a, D> {
    #[inline]
    pub(crate) fn new(block: BlockId, data: D, contents: Contents<'a>) -> Self {
        Self { block, data, contents }
    }

    /// The block's number.
    pub fn block(&self) -> BlockNumber {
        self.block.number
    }

    /// The block's file.
    pub fn file(&self) -> FileId {
        self.block.file
    }

    /// What the source sent with the block.
    pub fn data(&self) -> &D {
        &self.data
    }

    /// Gives up the page for what the source sent with it.
    pub fn into_data(self) -> D {
        self.data
    }

    /// Pins the page, if it lies in a pool.
    pub fn pin(&self) -> Option<PinnedPage> {
        match &self.contents {
            Contents::Read(..) | Contents::Empty => None,
            Contents::Frame(frame, _) => Some(PinnedPage(Arc::clone(frame))),
        }
    }

    /// Keeps the bytes, for as long as you like. The stream never starves for it.
    ///
    /// Without a pool they hold the buffer of their whole read, and the stream gets another. (Its
    /// first buffers for direct reads each hold a huge page.) To keep
    /// one page in many for long, copy it. With a pool they are a pin, until such pins hold a quarter
    /// of the frames, and a copy after that.
    pub fn into_bytes(self) -> Bytes {
        self.into_owned().bytes
    }

    /// [`into_bytes`](Self::into_bytes) for some of the bytes.
    #[inline]
    pub(crate) fn keep_part(self, part: Range<usize>) -> Bytes {
        match self.contents {
            Contents::Read(filled, Range { start, .. }, spares) => {
                filled.keep(start + part.start..start + part.end, spares)
            }
            _ => self.into_bytes().slice(part),
        }
    }

    /// Keeps the whole page, as [`into_bytes`](Self::into_bytes) does.
    pub fn into_owned(self) -> OwnedPage<D> {
        let bytes = match self.contents {
            Contents::Read(filled, range, spares) => filled.keep(range, spares),
            Contents::Frame(frame, pool) => pool.keep(frame),
            Contents::Empty => Bytes::new(),
        };
        OwnedPage { block: self.block, data: self.data, bytes }
    }
}

impl<D> Deref for Page<'_, D> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match &self.contents {
            Contents::Read(filled, range, _) => &filled.bytes()[range.clone()],
            Contents::Frame(frame, _) => frame.bytes(),
            Contents::Empty => &[],
        }
    }
}

impl<D> AsRef<[u8]> for Page<'_, D> {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl<D: fmt::Debug> fmt::Debug for Page<'_, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut page = f.debug_struct("Page");
        page.field("block", &self.block).field("data", &self.data).finish_non_exhaustive()
    }
}

/// A [`Page`] that does not borrow its stream.
#[derive(Clone, Debug)]
pub struct OwnedPage<D = ()> {
    block: BlockId,
    data: D,
    bytes: Bytes,
}

impl<D> OwnedPage<D> {
    /// The block's number.
    pub fn block(&self) -> BlockNumber {
        self.block.number
    }

    /// The block's file.
    pub fn file(&self) -> FileId {
        self.block.file
    }

    /// What the source sent with the block.
    pub fn data(&self) -> &D {
        &self.data
    }

    /// The bytes.
    pub fn into_bytes(self) -> Bytes {
        self.bytes
    }

    /// The bytes, and what the source sent with them.
    pub fn into_parts(self) -> (Bytes, D) {
        (self.bytes, self.data)
    }
}

impl<D> AsRef<[u8]> for OwnedPage<D> {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl<D> Deref for OwnedPage<D> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.bytes
    }
}
