//! Folds the chunks of one container in a single pass, which stops after the last chunk.
//!
//! As soon as the scan has a spare thread, that thread decompresses while this one folds. Both go
//! through the same list of batches, so they only need to exchange buffers.

use std::ops::Range;
use std::sync::mpsc;
use std::{io, iter, mem, thread};

use readstream::{Cause, Error, FileId, Storage};

use super::merge::Merger;
use super::plan::{Chunk, Packed, Plan};
use crate::span::{Filler, stream_failure};
use crate::{BlockNumber, Fold, Folded, Fork, parallel};

/// Passing a batch on wakes a thread. With batches this large, that cost is small.
const BATCH_BYTES: usize = 1 << 20;
const BUFFERS: usize = 4;

/// Blocks of one chunk that are decompressed together.
struct Batch<'a> {
    fork: &'a Fork,
    blocks: Range<BlockNumber>,
    /// A range of the container that must be kept in memory, because the next chunk needs it too.
    /// This happens with hard links, which an archive stores only once.
    shared: Option<Range<u64>>,
}

pub(super) fn fold<F: Fold, R>(
    packed: &Packed,
    plan: &Plan,
    merger: &Merger<'_, F, R>,
) -> Result<(), Error> {
    let pass = ContainerScan { packed, plan, merger };
    let (mut filler, mut buffer) = (Filler::new(plan.options.clone()), Vec::new());
    for at in 0..packed.chunks.len() {
        if plan.borrow_thread()
            && let Some(outcome) = pass.fold_rest_with_helper(at, &mut filler)
        {
            plan.return_thread();
            return outcome;
        }
        pass.fold_chunk(at, &mut buffer, |batch, to| read(packed, batch, &mut filler, to))?;
    }
    Ok(())
}

struct ContainerScan<'a, F, R> {
    packed: &'a Packed,
    plan: &'a Plan,
    merger: &'a Merger<'a, F, R>,
}

impl<F: Fold, R> ContainerScan<'_, F, R> {
    /// Folds the chunks from `first` on. Returns `None` if the system refuses to start a thread.
    fn fold_rest_with_helper(
        &self,
        first: usize,
        filler: &mut Filler,
    ) -> Option<Result<(), Error>> {
        let Self { packed, plan, .. } = *self;
        let mut rest = first..packed.chunks.len();
        thread::scope(|scope| {
            // The channels are dropped inside the scope, so the helper stops if a fold fails or
            // panics.
            let ((give_back, empty), (hand_over, full)) = (mpsc::channel(), mpsc::channel());
            let all_batches = rest.clone().flat_map(|at| batches(packed, plan, at));
            let unpack = move || {
                let buffers = iter::repeat_n(Vec::new(), BUFFERS - 1).chain(empty);
                for (batch, mut buffer) in all_batches.zip(buffers) {
                    let outcome = read(packed, &batch, filler, &mut buffer);
                    if hand_over.send((buffer, outcome)).is_err() {
                        break;
                    }
                }
            };
            parallel::spawn(scope, unpack)?;
            let mut buffer = Vec::new();
            let receive = |_: &Batch<'_>, buffer: &mut Vec<u8>| {
                let (next, outcome) = full.recv().map_err(io::Error::other)?;
                // This fails after the last batch, when the helper has ended.
                let _ = give_back.send(mem::replace(buffer, next));
                outcome
            };
            Some(rest.try_for_each(|at| self.fold_chunk(at, &mut buffer, receive)))
        })
    }

    fn fold_chunk(
        &self,
        at: usize,
        buffer: &mut Vec<u8>,
        mut read: impl FnMut(&Batch<'_>, &mut Vec<u8>) -> io::Result<()>,
    ) -> Result<(), Error> {
        let chunk = &self.packed.chunks[at].0;
        let mut part = self.merger.start(chunk.fork);
        for batch in batches(self.packed, self.plan, at) {
            match read(&batch, buffer).map_err(stream_failure) {
                Ok(()) => check_and_add(&mut part, &batch, &buffer[..batch.len()]),
                Err(Ok(failure)) => return Err(failure),
                Err(Err(error)) => part.add_lost(batch.fork, batch.blocks, &error),
            }
        }
        self.merger.add(chunk, part);
        Ok(())
    }
}

impl Batch<'_> {
    fn len(&self) -> usize {
        self.blocks.len() * self.fork.block_size()
    }
}

fn batches<'a>(
    packed: &Packed,
    plan: &'a Plan,
    at: usize,
) -> impl Iterator<Item = Batch<'a>> + use<'a> {
    let (Chunk { fork, blocks }, range) = packed.chunks[at].clone();
    let fork = plan.forks.get(FileId(fork as u32));
    let is_shared = packed.chunks.get(at + 1).is_some_and(|(_, next)| next.start < range.end);
    let (mut shared, step) = (is_shared.then_some(range), BATCH_BYTES / fork.block_size());
    blocks.clone().step_by(step).map(move |first| {
        let blocks = first..first.saturating_add(step as BlockNumber).min(blocks.end);
        Batch { fork, blocks, shared: shared.take() }
    })
}

fn read(
    packed: &Packed,
    batch: &Batch<'_>,
    filler: &mut Filler,
    buffer: &mut Vec<u8>,
) -> io::Result<()> {
    if let Some(range) = batch.shared.clone() {
        filler.keep(&packed.container, range);
    }
    // The buffer is never shortened, so that it is zeroed only once.
    buffer.try_reserve(batch.len().saturating_sub(buffer.len()))?;
    buffer.resize(buffer.len().max(batch.len()), 0);
    let (span, start) = batch.fork.place_of(batch.blocks.start);
    filler.fill(span, start, &mut buffer[..batch.len()])
}

/// Checks the pages of a batch, as a read stream would, and adds them to the fold.
fn check_and_add<F: Fold>(
    part: &mut Folded<F>,
    Batch { fork, blocks, .. }: &Batch<'_>,
    pages: &[u8],
) {
    let mut rejected = Vec::new();
    fork.checks().check(blocks.start, pages, &mut |block, error| rejected.push((block, error)));
    let mut rejected = rejected.into_iter().peekable();
    for (page, block) in pages.chunks_exact(fork.block_size()).zip(blocks.clone()) {
        match rejected.next_if(|(bad, _)| *bad == block) {
            Some((_, error)) => part.add_failure(fork, block, &Cause::Rejected(error)),
            None => part.add(fork, block, page),
        }
    }
}
