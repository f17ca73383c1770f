//! Folding the chunks that lie in compressed archives, in the order in which they lie there.
//!
//! Each archive takes one pass, which ends with its last chunk. One thread decompresses while another
//! folds. Both walk the same list of batches, so nothing but buffers passes between them.

use std::sync::{Arc, mpsc};
use std::{io, mem, thread};

use readstream::{Cause, Error, Storage};

use super::merge::Merger;
use super::plan::Chunk;
use crate::packed::{Compressed, Member, Unpacked};
use crate::{BlockNumber, Fold, Folded, Fork, IoReport, ScanOptions, parallel};

/// Handing one over wakes a thread, which should be rare beside decompressing it.
const BATCH_BYTES: usize = 1 << 20;
const BUFFERS: usize = 4;

/// A chunk, and where it lies.
struct Placed<'a> {
    chunk: &'a Chunk,
    fork: &'a Fork,
    member: &'a Member,
    /// In the member.
    start: u64,
}

/// Bytes of a member that are decompressed in one go.
struct Batch<'a> {
    member: &'a Member,
    start: u64,
    len: usize,
}

impl Batch<'_> {
    fn read(&self, from: &mut Unpacked<'_>, buffer: &mut Vec<u8>) -> io::Result<()> {
        // Never shortened, so that it is zeroed only once.
        buffer.resize(buffer.len().max(self.len), 0);
        self.member.fill(&mut buffer[..self.len], self.start, |to, at| from.read_exact_at(to, at))
    }
}

/// The chunks that begin at each place. Hard links put several there, and one read must serve all.
fn places<'a, 'b>(chunks: &'a [Placed<'b>]) -> impl Iterator<Item = &'a [Placed<'b>]> {
    chunks.chunk_by(|a, b| (a.member.offset, a.start) == (b.member.offset, b.start))
}

fn batches<'a>(place: &[Placed<'a>]) -> impl Iterator<Item = Batch<'a>> + use<'a> {
    let bytes = |it: &Placed<'_>| it.chunk.blocks.len() * it.fork.block_size();
    let (member, start) = (place[0].member, place[0].start);
    let len = place.iter().map(bytes).max().unwrap_or(0);
    let batch = move |done: usize| Batch {
        member,
        start: start + done as u64,
        len: BATCH_BYTES.min(len - done),
    };
    (0..len).step_by(BATCH_BYTES).map(batch)
}

pub(super) struct Forward<'a, F, R> {
    pub forks: &'a [Arc<Fork>],
    pub merger: &'a Merger<'a, F, R>,
    pub options: &'a ScanOptions,
}

impl<'a, F: Fold, R> Forward<'a, F, R> {
    /// Returns the reading that each archive took.
    pub fn run(&self, chunks: &'a [Chunk]) -> Result<Vec<IoReport>, Error> {
        let place = |chunk: &'a Chunk| {
            let fork = &*self.forks[chunk.fork];
            let (member, start) =
                fork.in_compressed(chunk.blocks.start).expect("it was planned so");
            Placed { chunk, fork, member, start }
        };
        let mut chunks: Vec<_> = chunks.iter().map(place).collect();
        chunks.sort_by_key(|it| (Arc::as_ptr(&it.member.container), it.member.offset, it.start));
        let archives =
            chunks.chunk_by(|a, b| Arc::ptr_eq(&a.member.container, &b.member.container));
        archives.map(|chunks| self.pass(chunks)).collect()
    }

    fn pass(&self, chunks: &[Placed<'_>]) -> Result<IoReport, Error> {
        let archive = chunks[0].member.compressed().expect("it was planned so");
        if self.options.most_threads() > 1
            && let Some(outcome) = self.pass_on_two_threads(archive, chunks)
        {
            return outcome;
        }
        let fold = |from: &mut Unpacked<'_>| self.fold(chunks, |it, to| it.read(from, to));
        archive.read(self.options, fold).map(|((), io)| io)
    }

    /// `None` if no second thread can be had.
    fn pass_on_two_threads(
        &self,
        archive: &Compressed,
        chunks: &[Placed<'_>],
    ) -> Option<Result<IoReport, Error>> {
        let options = self.options;
        thread::scope(|scope| {
            // They live in the scope, so that a fold that panics releases the other thread.
            let ((give_back, empty), (hand_over, full)) = (mpsc::channel(), mpsc::channel());
            let decompress = move |from: &mut Unpacked<'_>| {
                let buffers = vec![Vec::new(); BUFFERS - 1].into_iter().chain(empty);
                for (batch, mut buffer) in places(chunks).flat_map(batches).zip(buffers) {
                    let read = batch.read(from, &mut buffer).map(|()| buffer);
                    let has_failed = read.is_err();
                    if hand_over.send(read).is_err() || has_failed {
                        break;
                    }
                }
            };
            let pass = move || archive.read(options, decompress);
            let other = parallel::spawn(scope, pass)?;
            self.fold(chunks, |_, buffer| {
                let next = full.recv().map_err(io::Error::other)??;
                // After the last batch nobody takes it.
                let _ = give_back.send(mem::replace(buffer, next));
                Ok(())
            });
            Some(parallel::result(other).map(|((), io)| IoReport { threads: 2, ..io }))
        })
    }

    /// Once `read` has failed, the rest of the archive is out of reach.
    fn fold(
        &self,
        chunks: &[Placed<'_>],
        mut read: impl FnMut(&Batch<'_>, &mut Vec<u8>) -> io::Result<()>,
    ) {
        let (mut buffer, mut outcome) = (Vec::new(), Ok(()));
        for place in places(chunks) {
            let mut parts: Vec<_> =
                place.iter().map(|it| self.merger.start(it.chunk.fork)).collect();
            for batch in batches(place) {
                outcome = outcome.and_then(|()| read(&batch, &mut buffer));
                for (Placed { chunk, fork, start, .. }, part) in place.iter().zip(&mut parts) {
                    let block_size = fork.block_size();
                    let done = (batch.start - start) as usize / block_size;
                    let count = chunk.blocks.len().saturating_sub(done).min(batch.len / block_size);
                    let first = chunk.blocks.start.saturating_add(done as BlockNumber);
                    match &outcome {
                        Ok(()) => check_and_add(part, fork, first, &buffer[..count * block_size]),
                        Err(error) => part.add_lost(fork, first..first + count as u32, error),
                    }
                }
            }
            place.iter().zip(parts).for_each(|(it, part)| self.merger.add(it.chunk, part));
        }
    }
}

/// What a read stream and its consumer do between them.
fn check_and_add<F: Fold>(part: &mut Folded<F>, fork: &Fork, first: BlockNumber, pages: &[u8]) {
    let mut rejected = Vec::new();
    fork.checks().check(first, pages, &mut |block, error| rejected.push((block, error)));
    let mut rejected = rejected.into_iter().peekable();
    for (page, block) in pages.chunks_exact(fork.block_size()).zip(first..) {
        match rejected.next_if(|(bad, _)| *bad == block) {
            Some((_, error)) => part.add_failure(fork, block, &Cause::Rejected(error)),
            None => part.add(fork, block, page),
        }
    }
}
