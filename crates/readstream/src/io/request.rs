//! One read, as an I/O method sees it.

use std::fs::File;
use std::io::{self, IoSliceMut};
use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;

use arrayvec::ArrayVec;
use bytes::BytesMut;
use nix::sys::uio::preadv;

use super::Ticket;
use crate::block::Run;
use crate::descriptor::Source;
use crate::pool::Frame;
use crate::{Backend, Descriptor, StreamOptions, kernel};

/// The memory that a read fills: one buffer of the stream's, or one from each of several frames.
#[derive(Default)]
pub(crate) struct Target {
    pub buffers: Vec<BytesMut>,
    pub frames: Vec<Arc<Frame>>,
}

impl Target {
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
    pub run: Run,
    pub block_size: usize,
    pub descriptor: Descriptor,
    /// Where the run begins in the file.
    pub offset: u64,
    pub target: Target,
    /// The bytes of the run that are wanted this time: fewer than all after a short or failed read.
    pub window: Range<usize>,
    /// The consumer is about to wait for it.
    pub urgent: bool,
}

impl Request {
    /// Where the window begins in the file.
    pub fn position(&self) -> u64 {
        self.offset + self.window.start as u64
    }

    /// The memory behind the window.
    pub fn slices(&mut self) -> impl Iterator<Item = &mut [u8]> {
        let window = self.window.clone();
        let mut next_start = 0;
        self.target.buffers.iter_mut().filter_map(move |buffer| {
            let start = next_start;
            next_start += buffer.len();
            let (from, to) = (window.start.max(start), window.end.min(next_start));
            (from < to).then(|| &mut buffer[from - start..to - start])
        })
    }

    /// Reads the window with one `preadv`.
    pub fn read_now(&mut self) -> io::Result<usize> {
        if let Source::Backend { backend, .. } = self.descriptor.source() {
            return self.read_backend(&*Arc::clone(backend));
        }
        self.read_with(|file, slices, position| {
            Ok(preadv(file, slices, position.try_into().map_err(io::Error::other)?)?)
        })
    }

    fn read_backend(&mut self, backend: &dyn Backend) -> io::Result<usize> {
        let (position, len) = (self.position(), self.window.len());
        let read = |buffer: &mut [u8]| match panic::catch_unwind(AssertUnwindSafe(|| {
            backend.read_at(buffer, position)
        })) {
            Ok(Ok(bytes)) if bytes > len => {
                Err(io::Error::other("the backend read more bytes than were asked for"))
            }
            Ok(result) => result,
            Err(_) => Err(io::Error::other("the backend panicked")),
        };
        if let Some(whole) = self.slices().next().filter(|first| first.len() == len) {
            return read(whole);
        }
        // A copy into each frame costs less than a request for each.
        let mut joined = vec![0; len];
        let bytes = read(&mut joined)?;
        let mut rest = &joined[..];
        self.slices().try_for_each(|slice| io::Read::read_exact(&mut rest, slice))?;
        Ok(bytes)
    }

    /// Reads as much of the window's start as the kernel has cached.
    pub fn read_cached(&mut self) -> io::Result<usize> {
        self.read_with(kernel::read_cached)
    }

    fn read_with(
        &mut self,
        read: impl FnOnce(&File, &mut [IoSliceMut<'_>], u64) -> io::Result<usize>,
    ) -> io::Result<usize> {
        const MOST: usize = StreamOptions::MAX_IO_COMBINE_LIMIT as usize;
        let (descriptor, position) = (self.descriptor.clone(), self.position());
        let mut slices = ArrayVec::<_, MOST>::new();
        slices.extend(self.slices().map(IoSliceMut::new));
        read(descriptor.file(), &mut slices, position)
    }
}
