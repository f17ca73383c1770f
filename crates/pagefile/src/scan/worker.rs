//! The threads of a round, and their read streams.

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::{io, thread};

use readstream::{
    BlockId, BlockSource, BoxError, Caching, Cause, Error, Extent, FileId, Next, ReadStream,
    Storage, StreamOptions,
};

use super::merge::{ChunkFolds, Folds};
use super::round::{Chunk, Round, WorkList};
use super::sweep;
use crate::span::{OpenFiles, TemporarySpace, stops_the_scan};
use crate::{BlockNumber, FileSpan, Fork, IoReport, Layout, parallel};

/// Progress is reported after this many blocks, so that a progress bar moves even at a low rate
/// limit.
const PROGRESS_BLOCKS: BlockNumber = 128;

pub(super) fn run(
    round: &Round<'_>,
    folds: &dyn Folds,
    watched: Vec<FileSpan>,
) -> Result<IoReport, Error> {
    let mut by_container = HashMap::<_, Vec<_>>::new();
    for file in watched {
        if let Some((container, _)) = file.container_address() {
            by_container.entry(container).or_default().push(file);
        }
    }
    by_container.values_mut().for_each(|it| it.sort_by_key(FileSpan::container_address));

    let copied = |it: &Chunk| Some(((it.readers.start, it.blocks.start), it.copied()?.clone()));
    let forks = Arc::new(Forks {
        all: round.forks.to_vec(),
        copies: round.chunks.iter().filter_map(copied).collect(),
    });
    let worker = Worker { round, folds, forks, watched: Mutex::new(by_container) };
    let threads = thread::scope(|scope| {
        // If the system refuses to start a thread, the other threads do its share.
        let spawn = |_| parallel::spawn(scope, || worker.run());
        let others: Vec<_> = (1..round.threads).map_while(spawn).collect();
        let threads = 1 + others.len();
        worker.run()?;
        others.into_iter().try_for_each(parallel::result).map(|()| threads)
    })?;
    let io = round.options.take_io().expect("every thread opens a stream");
    Ok(IoReport { threads: threads.max(round.threads_lent() + 1), ..io })
}

struct Worker<'a> {
    round: &'a Round<'a>,
    folds: &'a dyn Folds,
    forks: Arc<Forks>,
    /// The watched files in stored order, by the address of their container.
    watched: Mutex<HashMap<usize, Vec<FileSpan>>>,
}

impl Worker<'_> {
    fn run(&self) -> Result<(), Error> {
        let outcome = self.take_work().inspect_err(|_| self.round.abandon());
        self.round.return_thread();
        outcome
    }

    fn take_work(&self) -> Result<(), Error> {
        let Round { sweeps, long, short, streams: [sequential, scattered], .. } = self.round;
        let watched_in = |container| parallel::lock(&self.watched).remove(&container);
        while let Some(sweep) = sweeps.take() {
            sweep.read(|chunks| sweep::fold(chunks, self.round, self.folds, watched_in))?;
        }
        if !long.is_empty() {
            self.drain(long, sequential)?;
            if short.is_empty() {
                return Ok(());
            }
        }
        self.drain(short, scattered)
    }

    /// The stream takes the next chunk whenever it runs out of blocks, so look-ahead continues
    /// across chunks and forks.
    fn drain(&self, queue: &WorkList<Range<usize>>, options: &StreamOptions) -> Result<(), Error> {
        let queued = RefCell::new(VecDeque::new());
        let (mut item, mut file, mut blocks) = (0..0, FileId::default(), 0..0);
        let source = readstream::from_fn(
            // Without inlining, each block number is returned through memory, which stalls the CPU.
            #[inline(always)]
            || loop {
                if let Some(block) = blocks.next() {
                    return Ok(Next::block(file.block(block), ()));
                } else if queued.borrow().len() == self.round.chunks_ahead {
                    return Ok(Next::Yield);
                }
                if item.is_empty() {
                    let Some(next) = queue.take() else { return Ok(Next::End) };
                    item = next.clone();
                }
                let chunk = &self.round.chunks[item.start];
                item.start += 1;
                (file, blocks) = (FileId(chunk.readers.start as u32), chunk.blocks.clone());
                queued.borrow_mut().push_back(chunk);
            },
        );
        let storage = ForkSet { forks: Arc::clone(&self.forks), open: OpenFiles::default() };
        let (mut stream, mut folds) = (options.open(storage, source)?, self.folds.for_thread());
        loop {
            if queued.borrow().is_empty() {
                stream.start_reads()?;
            }
            let Some(&chunk) = queued.borrow().front() else { break };
            folds.start(chunk);
            self.fold(chunk, &mut stream, &mut *folds)?;
            folds.finish(chunk)?;
            queued.borrow_mut().pop_front();
        }
        self.round.options.add_io(IoReport::of(&stream));
        Ok(())
    }

    /// Folds one chunk, whose pages must be the next ones in the stream.
    fn fold(
        &self,
        chunk: &Chunk,
        stream: &mut ReadStream<impl BlockSource>,
        folds: &mut dyn ChunkFolds,
    ) -> Result<(), Error> {
        let fork = chunk.fork(self.round.forks);
        for first in chunk.blocks.clone().step_by(PROGRESS_BLOCKS as usize) {
            let blocks = PROGRESS_BLOCKS.min(chunk.blocks.end - first);
            for block in first..first + blocks {
                match stream.next_page() {
                    Ok(Some(ref page)) => folds.add(fork, block, page),
                    Ok(None) => unreachable!("the source names whole chunks"),
                    Err(Error::Block(error))
                        if chunk.copied().is_some()
                            && matches!(error.cause(), Cause::Io(_) | Cause::Truncated) =>
                    {
                        let cause = io::Error::other(error.cause().to_string());
                        return Err(Error::Source(TemporarySpace(cause).into()));
                    }
                    Err(Error::Block(error)) if !stops_the_scan(error.cause()) => {
                        folds.add_failure(fork, block, error.cause());
                    }
                    Err(error) => return Err(error),
                }
            }
            self.round.options.advance(u64::from(blocks) * fork.block_size() as u64);
        }
        Ok(())
    }
}

struct Forks {
    all: Vec<Arc<Fork>>,
    /// The copies that the first round made, sorted by the fork's position and their first block.
    copies: Vec<((usize, BlockNumber), FileSpan)>,
}

/// Presents the forks to one read stream as the files of one storage.
struct ForkSet {
    forks: Arc<Forks>,
    open: OpenFiles,
}

impl ForkSet {
    #[inline]
    fn get(&self, file: FileId) -> &Fork {
        &self.forks.all[file.0 as usize]
    }
}

impl Storage for ForkSet {
    fn block_size(&self) -> usize {
        self.forks.all.first().map_or(Layout::default(), |it| it.layout()).block_size()
    }

    fn refresh(&self, file: FileId) -> io::Result<BlockNumber> {
        Ok(self.get(file).block_count())
    }

    fn locate(&self, block: BlockId, caching: Caching) -> Result<Extent, Cause> {
        let (copies, at, block_size) =
            (&self.forks.copies, block.file.0 as usize, self.block_size());
        let before = &copies[..copies.partition_point(|(key, _)| *key <= (at, block.number))];
        if let Some(&((fork, first), ref copy)) = before.last()
            && let blocks = (first..first + (copy.size() / block_size as u64) as BlockNumber)
            && fork == at
            && blocks.contains(&block.number)
        {
            return Ok(copy.extent(blocks, block.number, block_size, caching, &self.open)?);
        }
        self.get(block.file).extent(block.number, caching, &self.open)
    }

    fn path(&self, block: BlockId) -> PathBuf {
        self.get(block.file).path(block.number.into())
    }

    fn prepare(
        &self,
        first: BlockId,
        pages: &mut [u8],
        reject: &mut dyn FnMut(BlockNumber, BoxError),
    ) {
        self.get(first.file).prepare(first.number.into(), pages, reject);
    }
}
