//! One thread of a scan.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use readstream::{Error, Event, FileId, Next, Storage, StreamOptions};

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
        let source = readstream::from_fn(|| {
            loop {
                if let Some(block) = blocks.next() {
                    return Ok(Next::block(file.block(block), ()));
                } else if queued.borrow().len() == self.plan.chunks_ahead {
                    return Ok(Next::Yield);
                }
                let Some(chunk) = queue.take() else { return Ok(Next::End) };
                (file, blocks) = (FileId(chunk.fork as u32), chunk.blocks.clone());
                queued.borrow_mut().push_back(chunk);
            }
        });
        let mut stream = options.open(Arc::clone(&self.plan.forks), source)?;

        let mut current = None;
        loop {
            let event = stream.next_event()?;
            let (file, block) = match &event {
                Event::Page(page) => (page.file(), page.block()),
                Event::Failed(error, ()) if lacks_descriptors(error.cause()) => {
                    return Err(error.clone().into());
                }
                Event::Failed(error, ()) => (error.file(), error.block()),
                Event::Yielded => continue,
                _ => break,
            };
            let fork = self.plan.forks.get(file);
            let (chunk, part): &mut (&Chunk, _) = current
                .get_or_insert_with(|| (queued.borrow()[0], self.merger.start(file.0 as usize)));
            match &event {
                Event::Page(page) => part.add(fork, block, page),
                Event::Failed(error, ()) => part.add_failure(fork, block, error.cause()),
                _ => {}
            }
            let (done, is_last) = (block + 1 - chunk.blocks.start, block + 1 == chunk.blocks.end);
            if is_last || done % PROGRESS_BLOCKS == 0 {
                self.advance((done - 1) % PROGRESS_BLOCKS + 1);
            }
            if let Some((chunk, part)) = current.take_if(|_| is_last) {
                queued.borrow_mut().pop_front();
                self.merger.add(chunk, part);
            }
        }
        Ok(IoReport::of(&stream))
    }

    fn advance(&self, blocks: BlockNumber) {
        if let Some(progress) = &self.options.progress {
            let bytes = u64::from(blocks) * self.plan.forks.block_size() as u64;
            let done = self.plan.done_bytes.fetch_add(bytes, Ordering::Relaxed) + bytes;
            progress(done, self.plan.total_bytes);
        }
    }
}
