//! Plain read loops without a stream. The benchmarks use them as baselines.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::sync::atomic::{AtomicU32, Ordering};
use std::thread;

use memmap2::MmapMut;
use nix::libc::O_DIRECT;
use pagefile::parallel;
use pagefile::readstream::Storage;

use crate::cache::State;
use crate::{BLOCK_SIZE, Relation, SEGMENT_BLOCKS};

/// Each thread takes this many blocks at a time, so that a slow thread does not delay the end.
const SHARE_BLOCKS: u32 = 2048;

impl Relation {
    /// Opens the relation's segments, with `O_DIRECT` if `state` is direct.
    pub fn open_files(&self, state: State) -> Vec<File> {
        let flags = if state == State::Direct { O_DIRECT } else { 0 };
        let open = |path| File::options().read(true).custom_flags(flags).open(path);
        self.files.iter().map(open).collect::<Result<_, _>>().expect("cannot open a segment")
    }

    /// Reads every block with `pread`, `read_blocks` at a time into one buffer for each thread. With
    /// `verify`, the pages get the checks that a stream gives them. Returns the blocks read.
    pub fn read_bare(&self, state: State, threads: usize, read_blocks: u32, verify: bool) -> u32 {
        let files = self.open_files(state);
        let read_shares = |shares: &mut dyn Iterator<Item = Range<u32>>| {
            let (mut buffer, mut blocks) = (buffer(read_blocks), 0);
            for share in shares {
                for first in share.clone().step_by(read_blocks as usize) {
                    let count = read_blocks.min(share.end - first);
                    let pages = &mut buffer[..count as usize * BLOCK_SIZE];
                    read(&files, first, pages);
                    if verify {
                        self.verify(first, pages);
                    }
                    blocks += count;
                }
            }
            blocks
        };
        self.share_out(threads, read_shares).into_iter().sum()
    }

    /// Panics unless the pages pass the checks that a stream applies.
    pub fn verify(&self, first: u32, pages: &[u8]) {
        self.fork.check(first.into(), pages, &mut |block, why| panic!("block {block}: {why}"));
    }

    /// Runs `work` on several threads, each with its share of the blocks.
    pub fn share_out<R: Send>(
        &self,
        threads: usize,
        work: impl Fn(&mut dyn Iterator<Item = Range<u32>>) -> R + Sync,
    ) -> Vec<R> {
        let (next, end) = (AtomicU32::new(0), self.fork.block_count());
        let take = || {
            let first = next.fetch_add(SHARE_BLOCKS, Ordering::Relaxed);
            (first < end).then(|| first..end.min(first + SHARE_BLOCKS))
        };
        let run = || work(&mut std::iter::from_fn(take));
        thread::scope(|scope| {
            // The threads are started in the same way as pgscan's, to keep the comparison fair.
            let spawn = |_| parallel::spawn(scope, run).expect("no thread");
            let others: Vec<_> = (1..threads).map(spawn).collect();
            let mut results = vec![run()];
            results.extend(others.into_iter().map(parallel::result));
            results
        })
    }
}

/// Allocates a buffer that is aligned for `O_DIRECT`.
pub fn buffer(blocks: u32) -> MmapMut {
    MmapMut::map_anon(blocks as usize * BLOCK_SIZE).expect("out of memory")
}

/// Returns the segment that holds a block, and the block's offset in it.
pub fn locate(block: u32) -> (usize, usize) {
    ((block / SEGMENT_BLOCKS) as usize, (block % SEGMENT_BLOCKS) as usize * BLOCK_SIZE)
}

/// Reads with a single `pread`.
pub fn read(segments: &[File], first: u32, pages: &mut [u8]) {
    let (segment, offset) = locate(first);
    segments[segment].read_exact_at(pages, offset as u64).expect("cannot read");
}
