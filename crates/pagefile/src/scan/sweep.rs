//! Folds the chunks of one sweep in a single pass.
//!
//! The work is split in two: an `Unpacker` fills batches with stored bytes, and a `SweepFolds` checks
//! and folds their pages. As soon as the round has a spare thread, the unpacker moves there.

use std::ops::Range;
use std::sync::{Arc, mpsc};
use std::{io, iter, mem, thread};

use readstream::{Cause, Error, Storage};

use super::merge::{ChunkFolds, Folds};
use super::round::{Chunk, Round};
use crate::span::{Filler, Splice, stops_the_scan, stream_failure};
use crate::{BlockNumber, FileSpan, parallel};

/// Passing a batch on wakes a thread. With batches this large, that cost is small.
const BATCH_BYTES: usize = 1 << 20;
/// Tables are faster to fold than to decompress, and indexes are slower. These batches even out a
/// part of that.
const BATCHES: usize = 8;

/// The stored bytes of consecutive pieces of chunks.
#[derive(Default)]
struct Batch<'a> {
    /// It is never shortened, so that it is zeroed only once.
    bytes: Vec<u8>,
    pieces: Vec<(&'a Chunk, Range<BlockNumber>, io::Result<()>)>,
}

/// `watched_in` returns the files to watch in the container at an address.
pub(super) fn fold(
    chunks: &[Chunk],
    round: &Round<'_>,
    folds: &dyn Folds,
    watched_in: impl Fn(usize) -> Option<Vec<FileSpan>>,
) -> Result<(), Error> {
    let mut filler = Filler::new(round.options.clone());
    let (span, bytes) = chunks[0].place(round.forks);
    if let Some((container, _)) = span.packed_range(bytes)
        && let Some(files) = watched_in(Arc::as_ptr(container).addr())
    {
        filler.watch(container, files);
    }
    let mut unpacker = Unpacker { round, filler, chunks, done: 0 };
    let mut folder = SweepFolds { round, folds: folds.for_thread(), copy: Splice::new() };
    let mut batch = Batch::default();
    while unpacker.fill(&mut batch) {
        if !unpacker.chunks.is_empty() && round.borrow_thread() {
            let outcome = fold_beside(&mut unpacker, &mut folder, &mut batch);
            round.return_thread();
            outcome?;
        } else {
            folder.take(&mut batch)?;
        }
    }
    Ok(())
}

/// Folds `batch`, and all that follow unless the system refuses to start a thread.
fn fold_beside<'a>(
    unpacker: &mut Unpacker<'a>,
    folder: &mut SweepFolds<'_>,
    batch: &mut Batch<'a>,
) -> Result<(), Error> {
    thread::scope(|scope| {
        // The channels are dropped inside the scope, so the unpacker stops if a fold fails or
        // panics.
        let ((give_back, empty), (hand_over, full)) = (mpsc::channel(), mpsc::channel());
        parallel::spawn(scope, move || {
            for mut batch in iter::repeat_with(Batch::default).take(BATCHES - 1).chain(empty) {
                if !unpacker.fill(&mut batch) || hand_over.send(batch).is_err() {
                    break;
                }
            }
        });
        folder.take(batch)?;
        full.iter().try_for_each(|next| {
            // This fails after the last batch, when the unpacker has ended.
            let _ = give_back.send(mem::replace(batch, next));
            folder.take(batch)
        })
    })
}

struct Unpacker<'a> {
    round: &'a Round<'a>,
    filler: Filler,
    /// The chunks that are left, and how many blocks of the first one have been read.
    chunks: &'a [Chunk],
    done: BlockNumber,
}

impl<'a> Unpacker<'a> {
    /// Returns `false` at the end of the sweep.
    fn fill(&mut self, batch: &mut Batch<'a>) -> bool {
        let mut used = 0;
        while let Some(chunk) = self.chunks.first().filter(|_| used < BATCH_BYTES) {
            let (fork, first) = (chunk.fork(self.round.forks), chunk.blocks.start + self.done);
            let room = ((BATCH_BYTES - used) / fork.block_size()) as BlockNumber;
            let blocks = first..first + room.min(chunk.blocks.end - first);
            if self.done == 0 {
                self.keep_if_shared();
            }
            let (span, start) = fork.place_of(first);
            let end = used + blocks.len() * fork.block_size();
            let outcome = match batch.bytes.try_reserve(end.saturating_sub(batch.bytes.len())) {
                Ok(()) => {
                    batch.bytes.resize(batch.bytes.len().max(end), 0);
                    self.filler.fill_as_stored(span, start, &mut batch.bytes[used..end])
                }
                Err(error) => Err(error.into()),
            };
            // For a packed span, the pass counts the compressed bytes instead.
            if !span.is_packed() {
                self.round.options.advance((end - used) as u64);
            }
            (used, self.done) = (end, blocks.end - chunk.blocks.start);
            if blocks.end == chunk.blocks.end {
                (self.chunks, self.done) = (&self.chunks[1..], 0);
            }
            batch.pieces.push((chunk, blocks, outcome));
        }
        if used == 0 {
            self.filler.finish_watching();
        }
        used > 0
    }

    /// Keeps the next chunk in memory if the one after it needs the same bytes. This happens with
    /// hard links, which an archive stores only once.
    fn keep_if_shared(&mut self) {
        let mut ranges = self.chunks.iter().take(2).map_while(|chunk| {
            let (span, bytes) = chunk.place(self.round.forks);
            span.packed_range(bytes)
        });
        if let (Some((container, range)), Some((other, next))) = (ranges.next(), ranges.next())
            && Arc::ptr_eq(container, other)
            && next.start < range.end
        {
            self.filler.keep(container, range);
        }
    }
}

struct SweepFolds<'a> {
    round: &'a Round<'a>,
    /// The folds or the copy of the current chunk.
    folds: Box<dyn ChunkFolds + 'a>,
    copy: Splice,
}

impl SweepFolds<'_> {
    fn take(&mut self, batch: &mut Batch<'_>) -> Result<(), Error> {
        let mut used = 0;
        for (chunk, blocks, outcome) in batch.pieces.drain(..) {
            let (start, is_last) = (used, blocks.end == chunk.blocks.end);
            used += blocks.len() * chunk.fork(self.round.forks).block_size();
            let pages = match outcome.map_err(stream_failure) {
                Ok(()) => Ok(&mut batch.bytes[start..used]),
                Err(Ok(failure)) => return Err(failure),
                Err(Err(damage)) => Err(damage),
            };
            match &chunk.copy {
                Some(cell) => {
                    if let Ok(pages) = pages {
                        let written = self.round.spool.append_to(&mut self.copy, pages);
                        written.map_err(|it| {
                            stream_failure(it).unwrap_or_else(|it| Error::Source(it.into()))
                        })?;
                    }
                    // Without a whole copy, the second round reads the chunk and meets its damage.
                    let (copy, (_, bytes)) =
                        (is_last.then(|| mem::take(&mut self.copy)), chunk.place(self.round.forks));
                    if let Some(copy) = copy.filter(|it| it.size() == bytes.end - bytes.start) {
                        cell.get_or_init(|| copy.finish());
                    }
                }
                None => {
                    if blocks.start == chunk.blocks.start {
                        self.folds.start(chunk);
                    }
                    self.add(chunk, blocks, pages)?;
                    if is_last {
                        self.folds.finish(chunk)?;
                    }
                }
            }
        }
        Ok(())
    }

    /// Prepares the pages as a read stream would, and adds them to the folds.
    fn add(
        &mut self,
        chunk: &Chunk,
        blocks: Range<BlockNumber>,
        pages: io::Result<&mut [u8]>,
    ) -> Result<(), Error> {
        let fork = chunk.fork(self.round.forks);
        let pages = match pages {
            Ok(pages) => pages,
            Err(error) => {
                self.folds.add_lost(fork, blocks, &error);
                return Ok(());
            }
        };
        let mut rejected = Vec::new();
        fork.prepare(blocks.start.into(), pages, &mut |block, why| {
            rejected.push((block, Cause::Rejected(why)));
        });
        if let Some((_, cause)) = rejected.iter().find(|(_, cause)| stops_the_scan(cause)) {
            return Err(Error::Source(cause.to_string().into()));
        }
        for (page, block) in pages.chunks_exact(fork.block_size()).zip(blocks) {
            match rejected.iter().find(|(bad, _)| *bad == block) {
                Some((_, cause)) => self.folds.add_failure(fork, block, cause),
                None => self.folds.add(fork, block, page),
            }
        }
        Ok(())
    }
}
