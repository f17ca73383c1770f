//! A read in the form in which it is passed to an I/O method, and how its completion comes back.

use std::collections::VecDeque;
use std::io::{self, IoSliceMut};
use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::task::Waker;
use std::time::Duration;
use std::{mem, thread};

use arrayvec::ArrayVec;
use bytes::BytesMut;
use nix::sys::uio::preadv;

use crate::block::{Span, Ticket};
use crate::descriptor::Medium;
use crate::memory::ALIGNMENT;
use crate::pool::Frame;
use crate::{Backend, Descriptor, unpoisoned};

/// A read into a pool has one buffer for each block, so this is also the highest combine limit.
pub(crate) const MAX_BUFFERS_PER_READ: usize = 128;

type Slices<'a> = ArrayVec<IoSliceMut<'a>, MAX_BUFFERS_PER_READ>;

/// The memory that a read fills: either one buffer of the stream, or the buffers of several frames.
#[derive(Default)]
pub(crate) struct ReadTarget {
    pub buffers: Vec<BytesMut>,
    pub frames: Vec<Arc<Frame>>,
}

impl ReadTarget {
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
        let result = match self.descriptor.medium() {
            Medium::File(file) => {
                let mut slices = Slices::new();
                slices.extend(self.target.slices(window).map(IoSliceMut::new));
                let position = position.try_into().map_err(io::Error::other)?;
                preadv(file, &mut slices, position).map_err(io::Error::from)
            }
            Medium::Backend(backend, _) => {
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
    target: &mut ReadTarget,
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

/// A request together with the result of one attempt to read it.
pub(crate) struct Completion {
    pub request: Request,
    pub result: io::Result<usize>,
}

/// Something that works on many requests concurrently: an io_uring instance or the simulated disk.
pub(crate) trait Device: Send {
    /// Accepts a request. The device may hold it in a batch until `flush` or `wait` is called.
    fn submit(&mut self, request: Request);

    /// Submits the current batch.
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }

    /// Returns a completion if one is ready.
    fn reap(&mut self) -> Option<Completion>;

    /// Blocks until any request completes, and returns it together with whether this had to sleep.
    /// `wanted` is the request that the caller needs, and must not have completed yet.
    fn wait(&mut self, wanted: Ticket) -> io::Result<(Completion, bool)>;

    /// Takes back a request that has not been submitted yet.
    fn withdraw(&mut self) -> Option<Request> {
        None
    }

    /// Returns the requests that will never complete. It is called after `flush` or `wait` has
    /// failed.
    fn abandon(self: Box<Self>) -> Vec<Request> {
        Vec::new()
    }

    fn system_calls(&self) -> u64;

    /// Returns the current time, if the device has its own clock.
    fn virtual_time(&self) -> Option<Duration> {
        None
    }
}

/// A queue through which other threads pass completions to a stream.
#[derive(Default)]
pub(super) struct Mailbox {
    state: Mutex<MailboxState>,
    arrived: Condvar,
}

#[derive(Default)]
struct MailboxState {
    completions: VecDeque<Completion>,
    /// The wakers of the stream's own task, and of other streams that wait for one of its frames.
    wakers: Vec<Waker>,
    thread_waits: bool,
    closed: bool,
}

impl Mailbox {
    pub fn post(&self, completion: Completion) {
        let mut state = unpoisoned(self.state.lock());
        if !state.closed {
            state.completions.push_back(completion);
            self.wake(state);
        }
    }

    pub fn take(&self, waker: Option<&Waker>) -> Option<Completion> {
        let mut state = unpoisoned(self.state.lock());
        let completion = state.completions.pop_front();
        if completion.is_none()
            && let Some(waker) = waker
            && !state.wakers.iter().any(|known| known.will_wake(waker))
        {
            state.wakers.push(waker.clone());
        }
        completion
    }

    pub fn wait(&self) -> Completion {
        let mut state = unpoisoned(self.state.lock());
        loop {
            if let Some(completion) = state.completions.pop_front() {
                return completion;
            }
            state.thread_waits = true;
            state = unpoisoned(self.arrived.wait(state));
        }
    }

    /// Drops all completions, including those that arrive later. That releases their frames.
    pub fn close(&self) {
        let mut state = unpoisoned(self.state.lock());
        state.closed = true;
        state.completions.clear();
        self.wake(state);
    }

    fn wake(&self, mut state: MutexGuard<'_, MailboxState>) {
        let wakers = mem::take(&mut state.wakers);
        let thread_waits = mem::take(&mut state.thread_waits);
        drop(state);
        if thread_waits {
            self.arrived.notify_one();
        }
        wakers.into_iter().for_each(Waker::wake);
    }
}
