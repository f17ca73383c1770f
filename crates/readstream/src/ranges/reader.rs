//! Reads a byte range through the traits of `std::io`.

use std::array;
use std::io::{self, BufRead, Read};
use std::sync::Arc;

use bytes::{Buf, Bytes};

use super::pieces::Joiner;
use super::{ByteRange, RangeList};
use crate::counters::impl_reports;
use crate::wait::{Caller, blocking};
use crate::{BlockError, Error, Storage, StreamOptions};

/// Implements [`Read`] and [`BufRead`] for a range of any length, with look-ahead. Open it with
/// [`StreamOptions::open_reader`]. `fill_buf` returns the stream's own buffers, without a copy.
///
/// Its errors contain an [`Error`]. It never skips bytes: after a part of the range has failed, every
/// call fails.
pub struct ByteReader {
    pieces: Joiner<RangeList<array::IntoIter<ByteRange, 1>>>,
    unread: Bytes,
    failure: Option<BlockError>,
}

impl StreamOptions {
    /// Opens a blocking reader of one range, such as `0..storage.byte_count(file)` for a whole file.
    /// The range needs no alignment, even with [`direct`](Self::direct).
    ///
    /// # Errors
    /// See [`open`](Self::open).
    pub fn open_reader(
        &self,
        storage: Arc<dyn Storage>,
        range: impl Into<ByteRange>,
    ) -> Result<ByteReader, Error> {
        let read_bytes = self.largest_read_bytes(storage.block_size()).min(self.memory_bytes() / 2);
        let range = RangeList([range.into()].into_iter());
        let mut pieces = Joiner::new(self, storage, range, Caller::Thread)?;
        pieces.engine.source_mut().max_file_len = read_bytes;
        Ok(ByteReader { pieces, unread: Bytes::new(), failure: None })
    }
}

impl_reports!(ByteReader, pieces.engine);

impl BufRead for ByteReader {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.unread.is_empty() && self.failure.is_none() {
            // Release the old buffer first, so that the next read can use it.
            self.unread = Bytes::new();
            let mut found = self.pieces.engine.next_fast();
            match blocking(|wait| self.pieces.poll_piece(found.take(), wait))? {
                Some((_, Ok(bytes))) => self.unread = bytes,
                Some((_, Err(error))) => self.failure = Some(error),
                None => {}
            }
        }
        self.failure.clone().map_or(Ok(&self.unread), |error| Err(Error::Block(error).into()))
    }

    fn consume(&mut self, bytes: usize) {
        self.unread.advance(bytes.min(self.unread.len()));
    }
}

impl Read for ByteReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.fill_buf()?.read(buffer)?;
        self.consume(len);
        Ok(len)
    }
}
