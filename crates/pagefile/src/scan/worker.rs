//! One thread of a scan.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use readstream::{BlockSource, Error, FileId, Next, ReadStream, Storage, StreamOptions};

use super::merge::Merger;
use super::plan::{Chunk, Plan, Queue};
use crate::fork::lacks_descriptors;
use crate::{BlockNumber, Fold, IoReport, ScanOptions};

/// Often enough for a bar to move under a low rate limit.
const PROGRESS_BLOCKS: BlockNumber = 128;

pub(super) struct Worker<'a, F, R> {
    pub plan: &'a Plan,
    pub merger: &'a Merger<'a, F, R>,
    pub options: &'a ScanOptions,
}

impl<F: Fold, R> Worker<'_, F, R> {
    pub fn run(&self) -> Result<IoReport, Error> {
        let Plan { long, short, streams: [sequential, scattered], .. } = self.plan;
        let drain_both = || {
            if long.is_empty() {
                return self.drain(short, scattered);
            }
            let mut io = self.drain(long, sequential)?;
            if !short.is_empty() {
                io += self.drain(short, scattered)?;
            }
            Ok(io)
        };
        // After a failure the other threads should not read the rest for nothing.
        drain_both().inspect_err(|_| [long, short].into_iter().for_each(Queue::abandon))
    }

    fn drain(&self, queue: &Queue, options: &StreamOptions) -> Result<IoReport, Error> {
        let queued = RefCell::new(VecDeque::new());
        let (mut file, mut blocks) = (FileId::default(), 0..0);
        let source = readstream::from_fn(
            // As a call, it returns each block through memory, and the stream stalls on reading it.
            #[inline(always)]
            || loop {
                if let Some(block) = blocks.next() {
                    return Ok(Next::block(file.block(block), ()));
                } else if queued.borrow().len() == self.plan.chunks_ahead {
                    return Ok(Next::Yield);
                }
                let Some(chunk) = queue.take() else { return Ok(Next::End) };
                (file, blocks) = (FileId(chunk.fork as u32), chunk.blocks.clone());
                queued.borrow_mut().push_back(chunk);
            },
        );
        let mut stream = options.open(Arc::clone(&self.plan.forks), source)?;

        loop {
            if queued.borrow().is_empty() {
                stream.start_reads()?;
            }
            let Some(&chunk) = queued.borrow().front() else { return Ok(IoReport::of(&stream)) };
            self.fold(chunk, &mut stream)?;
            queued.borrow_mut().pop_front();
        }
    }

    /// The chunk's pages are the next in the stream.
    fn fold(&self, chunk: &Chunk, stream: &mut ReadStream<impl BlockSource>) -> Result<(), Error> {
        let fork = self.plan.forks.get(FileId(chunk.fork as u32));
        let mut part = self.merger.start(chunk.fork);
        for first in chunk.blocks.clone().step_by(PROGRESS_BLOCKS as usize) {
            let blocks = PROGRESS_BLOCKS.min(chunk.blocks.end - first);
            for block in first..first + blocks {
                match stream.next_page() {
                    Ok(Some(ref page)) => part.add(fork, block, page),
                    Ok(None) => unreachable!("the source names whole chunks"),
                    Err(Error::Block(error)) if !lacks_descriptors(error.cause()) => {
                        part.add_failure(fork, block, error.cause());
                    }
                    Err(error) => return Err(error),
                }
            }
            self.advance(blocks);
        }
        self.merger.add(chunk, part);
        Ok(())
    }

    fn advance(&self, blocks: BlockNumber) {
        if let Some(progress) = &self.options.progress {
            let bytes = u64::from(blocks) * self.plan.forks.block_size() as u64;
            let done = self.plan.done_bytes.fetch_add(bytes, Ordering::Relaxed) + bytes;
            progress(done, self.plan.total_bytes);
        }
    }
}
