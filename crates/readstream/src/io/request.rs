//! A read in the form in which it is passed to an I/O method, and how its completion comes back.

use std::io::{self, IoSliceMut};
use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::time::Duration;
use std::{iter, thread};

use arrayvec::ArrayVec;
use bytes::{Bytes, BytesMut};
use nix::sys::uio::preadv;

use crate::block::{Span, Ticket};
use crate::buffer::Buffer;
use crate::descriptor::Medium;
use crate::memory::ALIGNMENT;
use crate::pool::Frame;
use crate::{Backend, Descriptor};

/// A busy backend is called again after pauses that double from 1 ms, and take a second in all.
const BACKEND_RETRIES: u32 = 10;
/// A read into a pool has one buffer for each block, so this is also the highest combine limit.
pub(crate) const MAX_BUFFERS_PER_READ: usize = 128;

type Slices<'a> = ArrayVec<IoSliceMut<'a>, MAX_BUFFERS_PER_READ>;

/// The memory that a read fills: either one buffer of the stream, or the buffers of several frames.
#[derive(Default)]
pub(crate) struct ReadTarget {
    /// For an async backend, this is empty until bytes arrive.
    pub buffer: Buffer,
    pub frames: Vec<(Arc<Frame>, BytesMut)>,
}

impl ReadTarget {
    /// Returns the slices of the buffers that make up the range `bytes` of the target.
    pub fn slices(&mut self, bytes: Range<usize>) -> impl Iterator<Item = &mut [u8]> {
        let mut next_start = 0;
        let frames = self.frames.iter_mut().map(|(_, buffer)| &mut **buffer);
        iter::once(self.buffer.bytes_mut()).chain(frames).filter_map(move |buffer| {
            let start = next_start;
            next_start += buffer.len();
            let (from, to) = (bytes.start.max(start), bytes.end.min(next_start));
            (from < to).then(|| &mut buffer[from - start..to - start])
        })
    }

    /// Returns the buffers to their frames, so that another reader can claim them.
    pub fn release_frames(&mut self) {
        self.frames.drain(..).for_each(|(frame, buffer)| frame.unclaim(buffer));
    }

    /// Copies `bytes` into the target, from its byte `start` on.
    fn copy_in(&mut self, start: usize, mut bytes: &[u8]) {
        for slice in self.slices(start..start + bytes.len()) {
            slice.copy_from_slice(&bytes[..slice.len()]);
            bytes = &bytes[slice.len()..];
        }
    }
}

impl Drop for ReadTarget {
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
    pub target: ReadTarget,
    /// The part of the target to read in this attempt. After a short or failed read, it is less
    /// than the whole target.
    pub window: Range<usize>,
    /// Whether the consumer is about to wait for this read.
    pub urgent: bool,
    /// Whether the read has failed on a ring, so that `preadv` must decide whether the error is
    /// real.
    pub avoids_ring: bool,
    /// Whether a ring must not copy cached bytes during the submission, which would hold up a task.
    pub is_offloaded: bool,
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
        match self.descriptor.medium() {
            Medium::File(file) => {
                let mut slices = Slices::new();
                slices.extend(self.target.slices(window).map(IoSliceMut::new));
                let position = position.try_into().map_err(io::Error::other)?;
                preadv(file, &mut slices, position).map_err(io::Error::from).inspect_err(|error| {
                    // The `Reader` will retry. It may be running on an async task, so the pause
                    // before the retry happens here.
                    if is_transient(error) && error.kind() != io::ErrorKind::Interrupted {
                        thread::sleep(Duration::from_millis(1));
                    }
                })
            }
            Medium::Backend(backend) => {
                read_backend(&**backend, &mut self.target, window, position)
            }
            Medium::AsyncBackend(..) => unreachable!("an async backend is read with futures"),
        }
    }

    /// Takes the result of an async backend, and returns its length.
    pub fn receive(&mut self, bytes: Bytes) -> io::Result<usize> {
        let len = check_len(bytes.len(), self.window.len())?;
        if self.target.frames.is_empty() && len == self.len {
            self.target.buffer = Buffer::Received(bytes);
            return Ok(len);
        } else if self.target.frames.is_empty() && self.target.buffer.is_empty() {
            self.target.buffer = Buffer::new(self.len, false);
        }
        self.target.copy_in(self.window.start, &bytes);
        Ok(len)
    }

    /// Gives the request new memory, and returns the old, to which the kernel may still write.
    #[cfg(with_io_uring)]
    pub fn replace_memory(&mut self) -> (Buffer, Vec<BytesMut>) {
        use std::mem::replace;

        let ReadTarget { buffer, frames } = &mut self.target;
        let new = if buffer.is_empty() { Buffer::None } else { Buffer::new(buffer.len(), true) };
        let frames = frames.iter_mut().map(|(_, it)| replace(it, crate::memory::aligned(it.len())));
        (replace(buffer, new), frames.collect())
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
    target: &mut ReadTarget,
    window: Range<usize>,
    position: u64,
) -> io::Result<usize> {
    let len = window.len();
    let read = |buffer: &mut [u8]| {
        let mut pauses = (0..BACKEND_RETRIES).map(|retry| Duration::from_millis(1 << retry));
        loop {
            // Catch panics. If the request never completed, its stream would wait forever.
            let result =
                panic::catch_unwind(AssertUnwindSafe(|| backend.read_at(buffer, position)));
            match result.unwrap_or_else(|_| Err(io::Error::other("the backend panicked"))) {
                Ok(bytes) => return check_len(bytes, len),
                Err(error) if is_transient(&error) => thread::sleep(pauses.next().ok_or(error)?),
                Err(error) => return Err(error),
            }
        }
    };
    if let Some(whole) = target.slices(window.clone()).next().filter(|first| first.len() == len) {
        return read(whole);
    }
    // The window covers several frames. One call and a copy are cheaper than one call per frame.
    let mut joined = vec![0; len];
    let bytes = read(&mut joined)?;
    target.copy_in(window.start, &joined[..bytes]);
    Ok(bytes)
}

fn check_len(bytes: usize, requested: usize) -> io::Result<usize> {
    let too_many = || io::Error::other("the backend returned more bytes than were requested");
    if bytes <= requested { Ok(bytes) } else { Err(too_many()) }
}

pub(super) fn is_transient(error: &io::Error) -> bool {
    use io::ErrorKind::{Interrupted, OutOfMemory, WouldBlock};
    matches!(error.kind(), Interrupted | WouldBlock | OutOfMemory)
}

/// A request together with the result of one attempt to read it.
pub(crate) struct Completion {
    pub request: Box<Request>,
    pub result: io::Result<usize>,
}

/// Something that works on many requests concurrently: an io_uring instance or the simulated disk.
///
/// A ring that is not the stream's own posts its completions to the stream's mailbox, and keeps the
/// default implementations of `reap` and `wait`.
pub(crate) trait Device: Send {
    /// Accepts a request. The device may hold it in a batch until `flush` or `wait` is called.
    fn submit(&mut self, request: Box<Request>);

    /// Submits the current batch.
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }

    /// Returns a completion if one is ready.
    fn reap(&mut self) -> Option<Completion> {
        None
    }

    /// Blocks until any request completes, and returns it together with whether this had to sleep.
    /// `wanted` is the request that the caller needs, and must not have completed yet.
    fn wait(&mut self, _wanted: Ticket) -> io::Result<Option<(Completion, bool)>> {
        Ok(None)
    }

    /// Takes back a request that has not been submitted yet.
    fn withdraw(&mut self) -> Option<Box<Request>> {
        None
    }

    /// Returns the requests that will never complete. It is called after `flush` or `wait` has
    /// failed.
    fn abandon(mut self: Box<Self>) -> Vec<Box<Request>> {
        iter::from_fn(|| self.withdraw()).collect()
    }

    fn system_calls(&self) -> u64;

    /// Returns the current time, if the device has its own clock.
    fn virtual_time(&self) -> Option<Duration> {
        None
    }
}
