//! Splits byte ranges into pieces that one read can cover, and joins the pieces again.

use std::mem;
use std::ops::Range;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use bytes::Bytes;
use futures_core::Stream;

use super::ByteRange;
use crate::block::{Span, Unit};
use crate::buffer::Buffer;
use crate::engine::{Answer, Engine, Extents, FeedPause, Found, ItemSource, SourceItem};
use crate::wait::{Caller, Wait};
use crate::{AccessClass, BlockError, BlockNumber, Error, Event, Storage, StreamOptions, yielding};

/// This limit keeps a read far below 2 GiB, the maximum that Linux transfers in one call.
const MAX_PIECE_BYTES: usize = 256 << 20;

pub(super) trait Ranges: Stream<Item: Into<ByteRange>> + Unpin {}

impl<S: Stream<Item: Into<ByteRange>> + Unpin> Ranges for S {}

/// Takes pieces from the engine and joins them into ranges.
pub(super) struct Joiner<R: Ranges> {
    pub engine: Engine<Pieces<R>>,
    /// For a range with several pieces: the buffer with the bytes so far, or the first error.
    partial: Result<Buffer, BlockError>,
    caller: Caller,
    has_failed: bool,
}

impl<R: Ranges> Joiner<R> {
    #[inline(always)]
    pub fn new(
        options: &StreamOptions,
        storage: Arc<dyn Storage>,
        ranges: R,
        caller: Caller,
    ) -> Result<Self, Error> {
        // Round down, so that a piece fills its buffer.
        let max_len = 1 << (options.memory_bytes() / 2).clamp(1, MAX_PIECE_BYTES).ilog2();
        let whole_blocks = storage.has_check();
        // The consumer needs the memory for a whole range anyway, so splitting it would only add a
        // copy. But checking a long range at once would hold up a task.
        let max_file_len = if whole_blocks { max_len } else { MAX_PIECE_BYTES };
        let pieces = Pieces { ranges, rest: None, max_len, max_file_len, whole_blocks };
        let wrap = |engine| Self { engine, partial: Ok(Buffer::None), caller, has_failed: false };
        Engine::open(options, storage.into(), pieces, caller, wrap)
    }

    #[inline(always)]
    pub fn poll_range(&mut self, wait: Wait<'_>) -> Poll<Option<Result<Bytes, Error>>> {
        while !self.has_failed {
            if wait.caller == Caller::Task {
                ready!(self.engine.poll_proceed(wait.waker));
            }
            let (piece, bytes) = match self.engine.next_fast() {
                // This is the usual case, and it needs no check of the budget.
                Some(found) if found.data.0.is_whole() && self.engine.is_on_cached_path() => {
                    let wanted = found.data.0.wanted();
                    if wait.caller == Caller::Task {
                        yielding::count_result(wanted.len());
                    }
                    return Poll::Ready(Some(Ok(self.engine.page(found).keep_part(wanted))));
                }
                found => match ready!(self.poll_piece(found, wait)) {
                    Ok(Some(piece)) => piece,
                    Ok(None) => break,
                    Err(error) => {
                        self.has_failed = true;
                        return Poll::Ready(Some(Err(error)));
                    }
                },
            };
            if let Some(range) =
                if piece.is_whole() { Some(bytes) } else { self.join(piece, bytes) }
            {
                return Poll::Ready(Some(range.map_err(Error::from)));
            }
        }
        Poll::Ready(None)
    }

    /// Returns the next piece, and its bytes or its error. `found` is the result of a fast path.
    #[inline(never)]
    pub fn poll_piece(
        &mut self,
        found: Option<Found<PieceData>>,
        wait: Wait<'_>,
    ) -> Poll<Result<Option<ReadPiece>, Error>> {
        let event = match found {
            Some(found) => Event::Page(found),
            None => ready!(self.engine.step(wait))?,
        };
        let (piece, bytes) = match event.map_page(|found| self.engine.page(found)) {
            Event::Page(page) => match page.data() {
                &(piece, None) => (piece, Ok(page.keep_part(piece.wanted()))),
                (piece, Some(error)) => (*piece, Err(error.clone().in_range(piece.range()))),
            },
            Event::Failed(error, (piece, _)) => (piece, Err(error.in_range(piece.range()))),
            Event::Yielded | Event::Paused | Event::End => return Poll::Ready(Ok(None)),
        };
        self.engine.release_if_over_budget();
        yielding::count_result(piece.len as usize);
        Poll::Ready(Ok(Some((piece, bytes))))
    }

    /// Adds a piece to its range, and returns the range if that was the last piece.
    #[inline(never)]
    fn join(
        &mut self,
        piece: Piece,
        bytes: Result<Bytes, BlockError>,
    ) -> Option<Result<Bytes, BlockError>> {
        let (offset, len) = (piece.offset as usize, piece.range_len as usize);
        match (&mut self.partial, bytes) {
            (Ok(joined), Ok(bytes)) => {
                if offset == 0 {
                    *joined = Buffer::new(Buffer::size_for_range(len), false);
                }
                yielding::count_new_memory(bytes.len());
                joined.bytes_mut()[offset..][..bytes.len()].copy_from_slice(&bytes);
            }
            (Ok(_), Err(error)) => self.partial = Err(error),
            (Err(_), _) => {}
        }
        let joined = piece.is_last().then(|| mem::replace(&mut self.partial, Ok(Buffer::None)))?;
        Some(joined.map(|buffer| buffer.keep(0..len)))
    }
}

impl<R: Ranges> Drop for Joiner<R> {
    #[inline]
    fn drop(&mut self) {
        if self.caller == Caller::Thread {
            self.engine.close();
        }
    }
}

/// The error is set if the storage could not locate the rest of the range. The item is then empty.
type PieceData = (Piece, Option<BlockError>);
type ReadPiece = (Piece, Result<Bytes, BlockError>);

/// Describes which part of a byte range an item is.
#[derive(Clone, Copy)]
pub(super) struct Piece {
    range_start: u64,
    range_len: u64,
    /// Where the piece begins in its range.
    offset: u64,
    /// Where the piece begins in its item, which is larger if it was widened to whole blocks.
    skipped: u32,
    len: u32,
}

impl Piece {
    #[inline]
    fn is_whole(&self) -> bool {
        u64::from(self.len) == self.range_len
    }

    /// An empty piece stands for the whole rest of its range.
    fn is_last(&self) -> bool {
        self.len == 0 || self.offset + u64::from(self.len) == self.range_len
    }

    #[inline]
    fn wanted(&self) -> Range<usize> {
        self.skipped as usize..(self.skipped + self.len) as usize
    }

    fn range(&self) -> Range<u64> {
        self.range_start..self.range_start + self.range_len
    }
}

pub(super) struct Pieces<R> {
    ranges: R,
    /// A range whose first piece has already been returned, and where its next piece begins.
    rest: Option<(ByteRange, u64)>,
    /// The maximum length of a backend's piece. It is at most half of the memory limit, so that one piece can
    /// be read while the previous one is consumed.
    max_len: usize,
    /// The maximum length of a file's piece.
    pub max_file_len: usize,
    /// Whether pieces are widened to whole blocks, so that the storage can check them.
    whole_blocks: bool,
}

impl<R> Pieces<R> {
    /// Returns the item for the first piece of a range. The range must not be empty.
    #[inline(always)]
    fn first_item(
        &self,
        range: ByteRange,
        extents: &mut Extents,
    ) -> Result<SourceItem, BlockError> {
        let block_size = extents.block_size as u64;
        // No extent can contain `BlockNumber::MAX`, so larger offsets are also reported as past the
        // end.
        let block_of = |byte: u64| {
            range.file.block((byte / block_size).try_into().unwrap_or(BlockNumber::MAX))
        };
        let block = block_of(range.start);
        let extent = extents.find(block)?;
        let read_size = extent
            .descriptor
            .backend_limits()
            .map_or(self.max_file_len, |it| it.read_size.min(self.max_len));
        let max_len = block_size.max(read_size as u64);
        let block_start = u64::from(block.number) * block_size;
        let start = if self.whole_blocks { block_start } else { range.start };
        let mut end = range.end;
        let extent_end = extent.bytes(block_size as usize).end;
        if end > extent_end || end - start > max_len {
            // Check that the end of the range exists. Otherwise, an invalid length would fail only
            // after the whole file had been read.
            if self.rest.is_none() {
                extents.find(block_of(range.end - 1))?;
            }
            end = extent_end.min(block_start + max_len / block_size * block_size);
        } else if self.whole_blocks {
            end = end.next_multiple_of(block_size);
        }
        let (span, blocks) =
            (Span { file: range.file, start, end }, (end - start).div_ceil(block_size));
        Ok(SourceItem {
            span,
            number: block.number,
            blocks: blocks as u32,
            class: AccessClass(0),
            needs_fresh_read: false,
        })
    }
}

impl<R: Ranges> ItemSource for Pieces<R> {
    type Data = PieceData;
    const UNIT: Unit = Unit::Bytes;

    #[inline(always)]
    fn poll_item(&mut self, extents: &mut Extents, waker: &Waker) -> Answer<Self::Data> {
        let (range, from) = match self.rest {
            Some(rest) => rest,
            None => match Pin::new(&mut self.ranges).poll_next(&mut Context::from_waker(waker)) {
                Poll::Ready(Some(range)) => {
                    let range: ByteRange = range.into();
                    (range, range.start)
                }
                Poll::Ready(None) => return Err(FeedPause::Ended),
                Poll::Pending => return Err(FeedPause::Waiting),
            },
        };
        let (range_start, range_len, offset) =
            (range.start, range.end - range.start, from - range.start);
        let piece = Piece { range_start, range_len, offset, skipped: 0, len: 0 };
        let item =
            (range_len > 0).then(|| self.first_item(ByteRange { start: from, ..range }, extents));
        self.rest = None;
        let Some(Ok(item)) = item else {
            let (span, class) = Default::default();
            let empty = SourceItem { span, number: 0, blocks: 1, class, needs_fresh_read: false };
            return Ok((empty, (piece, item.and_then(Result::err))));
        };
        let Span { start, end, .. } = item.span;
        let (skipped, len) = ((from - start) as u32, (range.end.min(end) - from) as u32);
        self.rest = (end < range.end).then_some((range, end));
        Ok((item, (Piece { skipped, len, ..piece }, None)))
    }

    #[inline]
    fn known_len(&self) -> Option<usize> {
        self.ranges.size_hint().1
    }
}
