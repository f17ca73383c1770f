//! The reader over a ring that misbehaves in ways that a real one cannot be made to.

use std::collections::VecDeque;
use std::io::Write;

use nix::libc::EAGAIN;

use super::*;
use crate::block::Span;
use crate::io::Device;
use crate::{Caching, memory};

const LEN: usize = 8192;

/// Answers every request with one error; or for 0, with a read that stops inside a sector.
struct FailingRing(i32, VecDeque<Request>);

impl Device for FailingRing {
    fn submit(&mut self, request: Request) {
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

    fn wait(&mut self, _: Ticket) -> io::Result<(Completion, bool)> {
        unreachable!("every request completes at once")
    }

    fn system_calls(&self) -> u64 {
        0
    }
}

/// Reads one block of sevens, and returns the reader, which has not blamed the block for anything.
fn read_through(errno: i32, method: IoMethod) -> Option<(Reader, io::Result<()>)> {
    let mut file =
        tempfile::tempfile_in(std::env::current_exe().unwrap().parent().unwrap()).unwrap();
    file.write_all(&[7; LEN]).unwrap();
    let caching = if errno == 0 { Caching::Direct } else { Caching::Buffered };
    let (descriptor, options) =
        (Descriptor::from(file).reopen(caching).unwrap(), StreamOptions::new().io_method(method));
    let (Ok(mut reader), true) =
        (Reader::new(&options, None, Caller::Thread), descriptor.supports_nowait())
    else {
        writeln!(io::stderr(), "SKIPPED a failing ring: no io_uring or no RWF_NOWAIT here")
            .unwrap();
        return None;
    };
    reader.dispatcher.use_as_ring(Box::new(FailingRing(errno, VecDeque::new())));
    reader.start(Request {
        ticket: 0,
        span: Span::of_block(0.into(), LEN),
        blocks: 1,
        block_size: LEN,
        is_padded: false,
        lead: 0,
        len: LEN,
        descriptor,
        offset: 0,
        target: Target { buffers: vec![memory::aligned(LEN)], frames: Vec::new() },
        window: 0..LEN,
        urgent: true,
        avoids_ring: false,
    });
    let Poll::Ready(result) = reader.drive(0, Wait::THREAD) else { panic!("a thread blocks") };
    let job = &reader.jobs[0];
    assert!(job.failures.is_empty());
    assert_eq!(job.target.as_ref().is_some_and(|it| *it.buffers[0] == [7; LEN]), result.is_ok());
    Some((reader, result))
}

#[test]
fn auto_leaves_a_ring_that_cancels_every_read_and_says_so() {
    for errno in [ECANCELED, EAGAIN] {
        let Some((reader, result)) = read_through(errno, IoMethod::Auto) else { return };
        assert!(result.is_ok() && reader.io_method() == IoMethod::Sync);
        assert!(matches!(
            reader.fallbacks()[..],
            [Fallback::Method { refused: IoMethod::IoUring, .. }]
        ));
    }
}

#[test]
fn a_chosen_ring_that_cancels_every_read_is_a_failure_of_the_method() {
    let Some((_, result)) = read_through(ECANCELED, IoMethod::IoUring) else { return };
    assert_eq!(result.unwrap_err().raw_os_error(), Some(ECANCELED));
}

#[test]
fn preadv_has_the_last_word_on_any_other_error_of_a_ring() {
    for method in [IoMethod::Auto, IoMethod::IoUring] {
        let Some((_, result)) = read_through(EIO, method) else { return };
        result.unwrap();
    }
}

/// FUSE does this.
#[test]
fn a_direct_read_that_stops_inside_a_sector_is_not_taken_for_the_end_of_the_file() {
    let Some((_, result)) = read_through(0, IoMethod::Auto) else { return };
    result.unwrap();
}
