//! The pages and events that a stream returns.

use std::fmt;
use std::ops::{Deref, Range};
use std::sync::Arc;

use bytes::Bytes;

use crate::buffer::ReadBuffer;
use crate::pool::{Frame, Pool};
use crate::{BlockError, BlockId, BlockNumber, FileId, PinnedPage};

/// The result of one call to a stream's `next_event`. `P` is [`Page`] or [`OwnedPage`], and `D` is
/// the per-block data.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event<P, D> {
    /// The page of the next block.
    Page(P),
    /// The next block could not be read, or was rejected. The stream continues with the block after
    /// it.
    Failed(BlockError, D),
    /// The source yielded, and no page is queued. The next call asks the source again.
    Yielded,
    /// The source paused, and all pages that it requested have been delivered. Call `resume` on the
    /// stream to continue.
    Paused,
    /// The source has ended, and all pages that it requested have been delivered.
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

/// The content of a block, together with the per-block data that the source attached to it.
///
/// It dereferences to `[u8]`. It borrows the stream, so it must be dropped before the next page is
/// read. Use [`into_bytes`](Self::into_bytes) or [`into_owned`](Self::into_owned) to keep it
/// longer.
pub struct Page<'a, D = ()> {
    block: BlockId,
    data: D,
    contents: Contents<'a>,
}

/// Where the bytes of a [`Page`] are.
pub(crate) enum Contents<'a> {
    Read(&'a mut ReadBuffer, Range<usize>),
    Frame(Arc<Frame>, &'a Arc<Pool>),
    /// An empty byte range.
    Empty,
}

impl<'a, D> Page<'a, D> {
    #[inline]
    pub(crate) fn new(block: BlockId, data: D, contents: Contents<'a>) -> Self {
        Self { block, data, contents }
    }

    /// Returns the number of the block.
    pub fn block(&self) -> BlockNumber {
        self.block.number
    }

    /// Returns the file that contains the block.
    pub fn file(&self) -> FileId {
        self.block.file
    }

    /// Returns the data that the source attached to the block.
    pub fn data(&self) -> &D {
        &self.data
    }

    /// Releases the page and returns the data that the source attached to the block.
    pub fn into_data(self) -> D {
        self.data
    }

    /// Returns `None` if the page is not in a pool.
    pub(crate) fn into_pin(self) -> Option<PinnedPage> {
        match self.contents {
            Contents::Frame(frame, _) => Some(PinnedPage(frame)),
            _ => None,
        }
    }

    /// Returns the bytes in a form that does not borrow the stream. You can keep any number of
    /// pages for any time, and the stream will not run out of buffers.
    ///
    /// Without a pool, the result shares the buffer of the whole combined read. If kept pages that
    /// are less than half of their buffers already hold 4 MiB in the process, such a page is copied
    /// instead. So kept pages never hold much more than twice their size.
    ///
    /// With a pool, the result pins the page's frame. Once such pins hold a quarter of the pool's
    /// frames, further pages are copied.
    pub fn into_bytes(self) -> Bytes {
        self.into_owned().bytes
    }

    /// Like [`into_bytes`](Self::into_bytes), but returns only a part of the page.
    #[inline(always)]
    pub(crate) fn keep_part(self, part: Range<usize>) -> Bytes {
        let within = |page: Range<usize>| page.start + part.start..page.start + part.end;
        match self.contents {
            Contents::Read(filled, page) => filled.keep(within(page)),
            Contents::Frame(frame, pool) => pool.keep(frame).slice(part),
            Contents::Empty => Bytes::new(),
        }
    }

    /// Like [`into_bytes`](Self::into_bytes), but also keeps the block's identifier and data.
    #[inline(always)]
    pub fn into_owned(self) -> OwnedPage<D> {
        let bytes = match self.contents {
            Contents::Read(filled, range) => filled.keep(range),
            Contents::Frame(frame, pool) => pool.keep(frame),
            Contents::Empty => Bytes::new(),
        };
        OwnedPage { block: self.block, data: self.data, bytes }
    }
}

impl<D> Deref for Page<'_, D> {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        match &self.contents {
            Contents::Read(filled, range) => &filled.bytes()[range.clone()],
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
    /// Returns the number of the block.
    pub fn block(&self) -> BlockNumber {
        self.block.number
    }

    /// Returns the file that contains the block.
    pub fn file(&self) -> FileId {
        self.block.file
    }

    /// Returns the data that the source attached to the block.
    pub fn data(&self) -> &D {
        &self.data
    }

    /// Returns the content of the block.
    pub fn into_bytes(self) -> Bytes {
        self.bytes
    }

    /// Returns the content of the block, and the data that the source attached to it.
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
