//! One read, as an I/O method sees it.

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

/// The memory that a read fills: one buffer of the stream's, or one from each of several frames.
#[derive(Default)]
pub(crate) struct Target {
    pub buffers: Vec<BytesMut>,
    pub frames: Vec<Arc<Frame>>,
}

impl Target {
    /// The memory behind some of its bytes.
    pub fn slices(&mut self, bytes: Range<usize>) -> impl Iterator<Item = &mut [u8]> {
        let mut next_start = 0;
        self.buffers.iter_mut().filter_map(move |buffer| {
            let start = next_start;
            next_start += buffer.len();
            let (from, to) = (bytes.start.max(start), bytes.end.min(next_start));
            (from < to).then(|| &mut buffer[from - start..to - start])
        })
    }

    /// Leaves the frames free for another reader.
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
    /// The bytes to read, as the storage numbers them.
    pub span: Span,
    /// How many blocks that counts as.
    pub blocks: u32,
    pub block_size: usize,
    /// Whether the read was widened to the alignment of `O_DIRECT`.
    pub is_padded: bool,
    /// The padding before the span.
    pub lead: usize,
    /// The length of the span with all padding.
    pub len: usize,
    pub descriptor: Descriptor,
    /// The position in the file of the target's first byte.
    pub offset: u64,
    pub target: Target,
    /// The bytes of the target that are wanted this time: fewer than all after a short or failed read.
    pub window: Range<usize>,
    /// The consumer is about to wait for it.
    pub urgent: bool,
    /// It has failed on a ring, and a plain `preadv` is to have the last word.
    pub avoids_ring: bool,
}

impl Request {
    /// Where the window begins in the file.
    pub fn position(&self) -> u64 {
        self.offset + self.window.start as u64
    }

    /// The part of the span that some bytes of the target hold.
    pub fn span_bytes(&self, bytes: &Range<usize>) -> Range<u64> {
        let number = |at: usize| self.span.start + at.saturating_sub(self.lead) as u64;
        number(bytes.start).min(self.span.end)..number(bytes.end).min(self.span.end)
    }

    /// The end of the smallest piece that can be read alone and that holds the target's byte `at`.
    pub fn end_of_piece(&self, at: usize) -> usize {
        let end = if self.is_padded {
            (at + 1).next_multiple_of(ALIGNMENT)
        } else {
            let next = (self.span.start + at as u64 + 1).next_multiple_of(self.block_size as u64);
            (next - self.span.start) as usize
        };
        end.min(self.len)
    }

    /// Reads the window with one `preadv`, or one call of the backend. This may block.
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
        // The reader will try again. It may be on a task, so the pause is made here.
        result.inspect_err(|error| {
            if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::OutOfMemory) {
                thread::sleep(Duration::from_millis(1));
            }
        })
    }

    /// Reads as much of the window's start as the kernel has cached, if that is anything.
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
        // The request must come back whatever happens, or its stream would wait for ever.
        match panic::catch_unwind(AssertUnwindSafe(|| backend.read_at(buffer, position))) {
            Ok(Ok(bytes)) if bytes > len => {
                Err(io::Error::other("the backend reported more bytes than were asked for"))
            }
            Ok(result) => result,
            Err(_) => Err(io::Error::other("the backend panicked")),
        }
    };
    if let Some(whole) = target.slices(window.clone()).next().filter(|first| first.len() == len) {
        return read(whole);
    }
    // A copy into each frame costs less than a call for each.
    let mut joined = vec![0; len];
    let bytes = read(&mut joined)?;
    let mut rest = &joined[..];
    target.slices(window).try_for_each(|slice| io::Read::read_exact(&mut rest, slice))?;
    Ok(bytes)
}
