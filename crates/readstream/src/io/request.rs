//! A read in the form in which it is passed to an I/O method.

use std::io::{self, IoSliceMut};
use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use arrayvec::ArrayVec;
use bytes::BytesMut;
use nix::sys::uio::preadv;

use super::Ticket;
use crate::block::Span;
use crate::descriptor::Source;
use crate::memory::ALIGNMENT;
use crate::pool::Frame;
use crate::{Backend, Descriptor, StreamOptions};

type Slices<'a> = ArrayVec<IoSliceMut<'a>, { StreamOptions::MAX_IO_COMBINE_LIMIT as usize }>;

/// The memory that a read fills: either one buffer of the stream, or the buffers of several frames.
#[derive(Default)]
pub(crate) struct Target {
    pub buffers: Vec<BytesMut>,
    pub frames: Vec<Arc<Frame>>,
}

impl Target {
    /// Returns the slices of the buffers that make up the range `bytes` of the target.
    pub fn slices(&mut self, bytes: Range<usize>) -> impl Iterator<Item = &mut [u8]> {
        let mut next_start = 0;
        self.buffers.iter_mut().filter_map(move |buffer| {
            let start = next_start;
            next_start += buffer.len();
            let (from, to) = (bytes.start.max(start), bytes.end.min(next_start));
            (from < to).then(|| &mut buffer[from - start..to - start])
        })
    }

    /// Returns the buffers to their frames, so that another reader can claim them.
    pub fn release_frames(&mut self) {
        while let Some(frame) = self.frames.pop() {
            frame.unclaim(self.buffers.pop().unwrap_or_default());
        }
    }
}

impl Drop for Target {
    fn drop(&mut self) {
        self.release_frames();
    }
}

pub(crate) struct Request {
    pub ticket: Ticket,
    /// The logical bytes to read.
    pub span: Span,
    /// The number of requested blocks in the read.
    pub blocks: u32,
    pub block_size: usize,
    /// Whether the read is padded to the alignment that `O_DIRECT` needs.
    pub is_padded: bool,
    /// The number of padding bytes before the span.
    pub front_padding: usize,
    /// The length of the span plus all padding.
    pub len: usize,
    pub descriptor: Descriptor,
    /// The physical offset of the target's first byte.
    pub offset: u64,
    pub target: Target,
    /// The part of the target to read in this attempt. After a short or failed read, it is less
    /// than the whole target.
    pub window: Range<usize>,
    /// Whether the consumer is about to wait for this read.
    pub urgent: bool,
    /// Whether the read has failed on a ring, so that `preadv` must decide whether the error is
    /// real.
    pub avoids_ring: bool,
}

impl Request {
    /// Returns the physical offset at which the window begins.
    pub fn position(&self) -> u64 {
        self.offset + self.window.start as u64
    }

    /// Converts a range of the target into logical bytes, without the padding.
    pub fn span_bytes(&self, bytes: &Range<usize>) -> Range<u64> {
        let number = |at: usize| self.span.start + at.saturating_sub(self.front_padding) as u64;
        number(bytes.start).min(self.span.end)..number(bytes.end).min(self.span.end)
    }

    /// Returns the end of the smallest separately readable piece that contains the target's byte
    /// `at`. A piece is a block, or one unit of alignment if the read is padded.
    pub fn end_of_piece(&self, at: usize) -> usize {
        let end = if self.is_padded {
            (at + 1).next_multiple_of(ALIGNMENT)
        } else {
            let next = (self.span.start + at as u64 + 1).next_multiple_of(self.block_size as u64);
            (next - self.span.start) as usize
        };
        end.min(self.len)
    }

    /// Reads the window with one call to `preadv` or to the backend. This may block.
    pub fn read_now(&mut self) -> io::Result<usize> {
        let (position, window) = (self.position(), self.window.clone());
        let result = match self.descriptor.source() {
            Source::File(file) => {
                let mut slices = Slices::new();
                slices.extend(self.target.slices(window).map(IoSliceMut::new));
                let position = position.try_into().map_err(io::Error::other)?;
                preadv(file, &mut slices, position).map_err(io::Error::from)
            }
            Source::Backend(backend, _) => {
                read_backend(&**backend, &mut self.target, window, position)
            }
        };
        // The `Reader` will retry these errors. It may be running on an async task, so the pause
        // before the retry happens here.
        result.inspect_err(|error| {
            if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::OutOfMemory) {
                thread::sleep(Duration::from_millis(1));
            }
        })
    }

    /// Reads the cached bytes at the start of the window. Returns `None` if there are none.
    pub fn read_cached(&mut self) -> Option<usize> {
        let (position, mut slices) = (self.position(), Slices::new());
        slices.extend(self.target.slices(self.window.clone()).map(IoSliceMut::new));
        self.descriptor.read_cached(&mut slices, position)
    }
}

fn read_backend(
    backend: &dyn Backend,
    target: &mut Target,
    window: Range<usize>,
    position: u64,
) -> io::Result<usize> {
    let len = window.len();
    let read = |buffer: &mut [u8]| {
        // Catch panics. If the request never completed, its stream would wait forever.
        match panic::catch_unwind(AssertUnwindSafe(|| backend.read_at(buffer, position))) {
            Ok(Ok(bytes)) if bytes > len => {
                Err(io::Error::other("the backend reported more bytes than were requested"))
            }
            Ok(result) => result,
            Err(_) => Err(io::Error::other("the backend panicked")),
        }
    };
    if let Some(whole) = target.slices(window.clone()).next().filter(|first| first.len() == len) {
        return read(whole);
    }
    // The window covers several frames. One call and a copy are cheaper than one call per frame.
    let mut joined = vec![0; len];
    let bytes = read(&mut joined)?;
    let mut rest = &joined[..];
    target.slices(window).try_for_each(|slice| io::Read::read_exact(&mut rest, slice))?;
    Ok(bytes)
}
