//! Counts the blocks that reach [`Storage::prepare`]. The random tests show that each delivered
//! block was changed, and these show that each block was prepared as often as it was read.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::{io, mem};

use futures_lite::StreamExt;
use readstream::sim::{Profile, SimulatedDisk};
use readstream::{
    AccessClass, BlockId, BlockNumber, BoxError, BufferPool, Caching, Cause, Counters, Extent,
    FileId, Origin, PoolReader, Prewarm, Storage, StreamOptions,
};

use crate::Kind;
use crate::any_stream::{Item, Outcome};
use crate::case::ReadsGaps;
use crate::common::{BLOCK, Segmented};
use crate::model::script_from;

const FILE: FileId = FileId(0);
/// The storage rejects this block, after it has changed it and the other blocks of its read.
const REJECTED: BlockNumber = 350;

/// Wraps a storage, and records the blocks that it prepares.
struct Recording(Segmented, Mutex<Vec<BlockNumber>>);

impl Recording {
    /// Returns the blocks that were prepared since the last call, in ascending order.
    fn take(&self) -> Vec<BlockNumber> {
        let mut blocks = mem::take(&mut *self.1.lock().unwrap());
        blocks.sort_unstable();
        blocks
    }
}

impl Storage for Recording {
    fn block_size(&self) -> usize {
        self.0.block_size()
    }

    fn refresh(&self, file: FileId) -> io::Result<BlockNumber> {
        self.0.refresh(file)
    }

    fn locate(&self, block: BlockId, caching: Caching) -> Result<Extent, Cause> {
        self.0.locate(block, caching)
    }

    fn path(&self, block: BlockId) -> PathBuf {
        self.0.path(block)
    }

    fn check(&self, _: BlockId, _: &[u8], _: &mut dyn FnMut(BlockNumber, BoxError)) {
        panic!("a stream calls only prepare");
    }

    fn prepare(
        &self,
        first: BlockId,
        pages: &mut [u8],
        reject: &mut dyn FnMut(BlockNumber, BoxError),
    ) {
        self.0.prepare(first, pages, reject);
        let blocks = first.number..first.number + (pages.len() / BLOCK) as u32;
        if blocks.contains(&REJECTED) {
            reject(REJECTED, "rejected".into());
        }
        self.1.lock().unwrap().extend(blocks);
    }
}

struct Setup {
    kind: Kind,
    options: StreamOptions,
    storage: Arc<Recording>,
}

pub fn conform(kind: Kind) {
    if !kind.is_available() {
        return;
    }
    let storage = Arc::new(Recording(Segmented::new(), Mutex::default()));
    let base = match kind {
        Kind::Simulated => {
            StreamOptions::new().simulated_disk(&SimulatedDisk::new(Profile::NVME, 1))
        }
        _ => kind.apply(StreamOptions::new()),
    };
    // The files are cached, so the first settings use the fast path if the I/O method has one.
    for options in [base.clone(), base.clone().look_ahead(ReadsGaps(64)), base.direct(true)] {
        let setup = Setup { kind, options, storage: Arc::clone(&storage) };
        setup.blocks();
        setup.pool();
        setup.ranges();
        setup.prewarm();
    }
}

/// Returns runs of blocks that cross a segment, descend, leave gaps and repeat.
fn blocks() -> Vec<BlockNumber> {
    let repeats = (300..320).flat_map(|block| [block; 3]);
    (0..200).chain((200..240).rev()).chain((240..300).step_by(3)).chain(repeats).collect()
}

fn distinct(mut blocks: Vec<BlockNumber>) -> Vec<BlockNumber> {
    blocks.sort_unstable();
    blocks.dedup();
    blocks
}

impl Setup {
    /// Reads `blocks` with a stream, and compares their bytes with the expected ones.
    fn read(&self, origin: impl Into<Origin>, blocks: &[BlockNumber]) -> Counters {
        let items: Vec<_> = blocks.iter().map(|&block| Item::Block(block.into())).collect();
        let script = script_from(&items, 0);
        let mut stream = self.kind.open(0, self.options.clone(), origin.into(), script);
        for &number in blocks {
            match self.kind.block_on(stream.next(false)).unwrap() {
                Outcome::Page(.., bytes, _) if number != REJECTED => {
                    assert!(bytes == self.storage.0.pread(number.into()), "block {number}");
                }
                Outcome::Failed(error, _) if number == REJECTED => {
                    assert!(matches!(error.cause(), Cause::Rejected(_)), "{error}");
                }
                outcome => panic!("block {number}: {outcome:?}"),
            }
        }
        stream.counters()
    }

    fn blocks(&self) {
        let counters = self.read(Arc::clone(&self.storage), &blocks());
        let prepared = self.storage.take();
        assert_eq!(prepared.len() as u64, counters.blocks);
        assert_eq!(distinct(prepared), distinct(blocks()), "only requested blocks are prepared");

        // After a rejection on the fast path, the changed neighbours must be read again.
        self.read(Arc::clone(&self.storage), &Vec::from_iter(200..Segmented::BLOCKS));
        self.storage.take();
    }

    fn new_pool(&self) -> BufferPool {
        BufferPool::new(self.storage.clone(), 2 * Segmented::BLOCKS as usize).unwrap()
    }

    fn pool(&self) {
        let pool = self.new_pool();
        self.read(&pool, &blocks());
        assert_eq!(self.storage.take(), distinct(blocks()));
        self.read(&pool, &blocks());
        assert!(self.storage.take().is_empty(), "hits are not prepared again");

        pool.invalidate(FILE, 10..20);
        let mut reader = PoolReader::new(&pool, &self.options).unwrap();
        for page in [12].into_iter().chain(0..30).map(|it| reader.read(it, AccessClass(0)).unwrap())
        {
            assert!(*page == self.storage.0.pread(page.block().into()), "{page:?}");
        }
        assert_eq!(self.storage.take(), Vec::from_iter(10..20));
    }

    fn ranges(&self) {
        let within = |block: &u32| u64::from(*block) * BLOCK as u64 + 2;
        let ranges: Vec<Range<u64>> = blocks().iter().map(within).map(|at| at..at + 9).collect();
        let (options, storage) = (&self.options, self.storage.clone());
        let (results, counters): (Vec<_>, _) = if self.kind.is_async() {
            let mut stream = options.open_ranges_async(storage, ranges).unwrap();
            (self.kind.block_on((&mut stream).collect()), stream.counters())
        } else {
            let mut stream = options.open_ranges(storage, ranges).unwrap();
            (stream.by_ref().collect(), stream.counters())
        };
        for (bytes, block) in results.into_iter().zip(blocks()) {
            assert_eq!(bytes.unwrap(), self.storage.0.pread(block.into())[2..11]);
        }
        let prepared = self.storage.take();
        assert_eq!(prepared.len() as u64, counters.blocks);
        assert_eq!(distinct(prepared), distinct(blocks()));
    }

    fn prewarm(&self) {
        let (pool, all) = (self.new_pool(), Vec::from_iter(100..200));
        for mode in [Prewarm::Read, Prewarm::Pool] {
            self.options.prewarm(&pool, FILE, 100..200, mode).unwrap();
            assert_eq!(self.storage.take(), all, "{mode:?}");
        }
        self.read(&pool, &all);
        assert!(self.storage.take().is_empty());
    }
}
