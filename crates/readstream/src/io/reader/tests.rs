//! Tests the reader with a fake ring, for faults that cannot be provoked in a real one.

use std::collections::VecDeque;
use std::io::Write;

use nix::libc::EAGAIN;

use super::*;
use crate::Caching;
use crate::block::Span;
use crate::buffer::Buffer;
use crate::io::Device;

const LEN: usize = 8192;

/// Fails every request with the given errno. With errno 0, it returns a read that stops inside a
/// sector instead.
struct FailingRing(i32, VecDeque<Box<Request>>);

impl Device for FailingRing {
    fn submit(&mut self, request: Box<Request>) {
        self.1.push_back(request);
    }

    fn reap(&mut self) -> Option<Completion> {
        let mut request = self.1.pop_front()?;
        let result = match self.0 {
            0 => request.read_now().map(|bytes| bytes.min(5001)),
            errno => Err(io::Error::from_raw_os_error(errno)),
        };
        Some(Completion { request, result })
    }

    fn system_calls(&self) -> u64 {
        0
    }
}

/// Reads one block through a [`FailingRing`], and checks that the block is not reported as failed.
/// Returns the reader and the result of the I/O method.
fn read_through(errno: i32, method: IoMethod) -> (Reader, io::Result<()>) {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(&[7; LEN]).unwrap();
    let caching = if errno == 0 { Caching::Direct } else { Caching::Buffered };
    let descriptor = Descriptor::from(file).reopen(caching).unwrap();
    descriptor.assume_nowait();
    // With the default options, the reader does not set up a real ring.
    let mut reader = Reader::new(&StreamOptions::new(), None, Caller::Thread).unwrap();
    reader.dispatcher.use_as_ring(Box::new(FailingRing(errno, VecDeque::new())), method);
    reader.start(Request {
        ticket: 0,
        span: Span::of_block(0.into(), LEN),
        blocks: 1,
        block_size: LEN,
        is_padded: false,
        front_padding: 0,
        len: LEN,
        descriptor,
        offset: 0,
        target: ReadTarget { buffer: Buffer::new(LEN, true), frames: Vec::new() },
        window: 0..LEN,
        urgent: true,
        avoids_ring: false,
        is_offloaded: false,
    });
    let Poll::Ready(result) = reader.drive(0, Wait::THREAD) else { panic!("a thread blocks") };
    let read = &reader.reads[0];
    assert!(read.failures.is_empty());
    assert_eq!(read.target.as_ref().is_some_and(|it| *it.buffer == [7; LEN]), result.is_ok());
    (reader, result)
}

#[test]
fn auto_falls_back_from_a_ring_that_cancels_every_read() {
    for errno in [ECANCELED, EAGAIN] {
        let (reader, result) = read_through(errno, IoMethod::Auto);
        assert!(result.is_ok() && reader.io_method() == IoMethod::Sync);
        assert!(matches!(
            reader.fallbacks()[..],
            [Fallback::Method { refused: IoMethod::IoUring, .. }]
        ));
    }
}

#[test]
fn explicit_io_uring_fails_if_the_ring_cancels_every_read() {
    let (_, result) = read_through(ECANCELED, IoMethod::IoUring);
    assert_eq!(result.unwrap_err().raw_os_error(), Some(ECANCELED));
}

#[test]
fn other_errors_of_a_ring_are_retried_with_preadv() {
    for method in [IoMethod::Auto, IoMethod::IoUring] {
        let (_, result) = read_through(EIO, method);
        result.unwrap();
    }
}

/// FUSE returns such reads.
#[test]
fn a_direct_read_that_stops_inside_a_sector_is_continued() {
    let (_, result) = read_through(0, IoMethod::Auto);
    result.unwrap();
}
