//! One thread of a scan.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use readstream::{BlockSource, Error, FileId, Next, ReadStream, Storage, StreamOptions};

use super::merge::Merger;
use super::packed;
use super::plan::{Chunk, Plan, Queue};
use crate::span::stops_the_scan;
use crate::{BlockNumber, Fold, IoReport};

/// Progress is reported after this many blocks, so that a progress bar moves even at a low rate
/// limit.
const PROGRESS_BLOCKS: BlockNumber = 128;

pub(super) struct Worker<'a, F, R> {
    pub plan: &'a Plan,
    pub merger: &'a Merger<'a, F, R>,
}

impl<F: Fold, R> Worker<'_, F, R> {
    pub fn run(&self) -> Result<(), Error> {
        let outcome = self.take_work().inspect_err(|_| self.plan.abandon());
        self.plan.return_thread();
        outcome
    }

    fn take_work(&self) -> Result<(), Error> {
        let Plan { packed, long, short, streams: [sequential, scattered], .. } = self.plan;
        while let Some(container) = packed.take() {
            packed::fold(container, self.plan, self.merger)?;
        }
        if !long.is_empty() {
            self.drain(long, sequential)?;
            if short.is_empty() {
                return Ok(());
            }
        }
        self.drain(short, scattered)
    }

    fn drain(&self, queue: &Queue<Range<usize>>, options: &StreamOptions) -> Result<(), Error> {
        let queued = RefCell::new(VecDeque::new());
        let (mut item, mut file, mut blocks) = (0..0, FileId::default(), 0..0);
        let source = readstream::from_fn(
            // Without inlining, each block number is returned through memory, which stalls the CPU.
            #[inline(always)]
            || loop {
                if let Some(block) = blocks.next() {
                    return Ok(Next::block(file.block(block), ()));
                } else if queued.borrow().len() == self.plan.chunks_ahead {
                    return Ok(Next::Yield);
                }
                if item.is_empty() {
                    let Some(next) = queue.take() else { return Ok(Next::End) };
                    item = next.clone();
                }
                let chunk = &self.plan.chunks[item.start];
                item.start += 1;
                (file, blocks) = (FileId(chunk.fork as u32), chunk.blocks.clone());
                queued.borrow_mut().push_back(chunk);
            },
        );
        let mut stream = options.open(Arc::clone(&self.plan.forks), source)?;

        loop {
            if queued.borrow().is_empty() {
                stream.start_reads()?;
            }
            let Some(&chunk) = queued.borrow().front() else { break };
            self.fold(chunk, &mut stream)?;
            queued.borrow_mut().pop_front();
        }
        self.plan.options.add_io(IoReport::of(&stream));
        Ok(())
    }

    /// Folds one chunk, whose pages must be the next ones in the stream.
    fn fold(&self, chunk: &Chunk, stream: &mut ReadStream<impl BlockSource>) -> Result<(), Error> {
        let fork = self.plan.forks.get(FileId(chunk.fork as u32));
        let mut part = self.merger.start(chunk.fork);
        for first in chunk.blocks.clone().step_by(PROGRESS_BLOCKS as usize) {
            let blocks = PROGRESS_BLOCKS.min(chunk.blocks.end - first);
            for block in first..first + blocks {
                match stream.next_page() {
                    Ok(Some(ref page)) => part.add(fork, block, page),
                    Ok(None) => unreachable!("the source names whole chunks"),
                    Err(Error::Block(error)) if !stops_the_scan(error.cause()) => {
                        part.add_failure(fork, block, error.cause());
                    }
                    Err(error) => return Err(error),
                }
            }
            self.plan.options.advance(u64::from(blocks) * fork.block_size() as u64);
        }
        self.merger.add(chunk, part);
        Ok(())
    }
}
