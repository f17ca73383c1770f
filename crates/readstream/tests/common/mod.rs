//! Helpers for all tests: test files, checks of what this machine supports, and the single-block
//! `pread` that gives the expected bytes.

// Each test binary uses only some of the helpers.
#![allow(dead_code)]

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use futures_lite::future;
use readstream::{
    AsyncBackend, Backend, BackendRead, BlockId, BlockNumber, BlockSource, BoxError, Caching,
    Cause, Depth, Descriptor, Extent, FileId, FileStorage, IoMethod, ReadStream, ReadTrace,
    Storage, StreamOptions,
};
use tempfile::TempDir;

pub const BLOCK: usize = 4096;

/// Creates a directory under `target/`. The system's temporary directory is often a tmpfs, which
/// has no disk to read from.
pub fn scratch() -> TempDir {
    tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

pub fn random_bytes(len: usize, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// A storage with one temporary file.
pub struct TestFile {
    pub path: PathBuf,
    pub storage: Arc<FileStorage>,
    _directory: TempDir,
}

impl TestFile {
    pub fn random(blocks: u32) -> Self {
        Self::with(BLOCK, |path| fs::write(path, random_bytes(blocks as usize * BLOCK, 1)).unwrap())
    }

    pub fn sparse(blocks: u32, block_size: usize) -> Self {
        let len = u64::from(blocks) * block_size as u64;
        Self::with(block_size, |path| File::create(path).unwrap().set_len(len).unwrap())
    }

    pub fn with(block_size: usize, write: impl FnOnce(&PathBuf)) -> Self {
        let directory = scratch();
        let path = directory.path().join("blocks");
        write(&path);
        let storage = Arc::new(FileStorage::open(&path, block_size).unwrap());
        Self { path, storage, _directory: directory }
    }

    pub fn pread(&self, block: BlockNumber) -> Vec<u8> {
        pread(&self.path, block)
    }

    pub fn writable(&self) -> File {
        File::options().write(true).open(&self.path).unwrap()
    }
}

fn pread(path: &Path, block: BlockNumber) -> Vec<u8> {
    let mut bytes = vec![0; BLOCK];
    File::open(path).unwrap().read_exact_at(&mut bytes, u64::from(block) * BLOCK as u64).unwrap();
    bytes
}

/// Asks the kernel to drop a file from its page cache.
pub fn evict(path: &Path) {
    let file = File::open(path).unwrap();
    file.sync_data().unwrap();
    #[cfg(with_cache_control)]
    nix::fcntl::posix_fadvise(file, 0, 0, nix::fcntl::PosixFadviseAdvice::POSIX_FADV_DONTNEED)
        .unwrap();
}

/// A storage whose files are split into segments. Each segment begins with a header block, so
/// logical and physical offsets differ.
///
/// It also changes each block with an XOR after the block has been read. A block therefore has the
/// wrong bytes if a stream prepares it twice, not at all, or under another number.
pub struct Segmented(TempDir, Backends, Depth);

/// The kinds of backend through which some segments are read.
#[derive(Clone, Copy)]
pub enum Backends {
    None,
    Blocking,
    All,
}

impl Segmented {
    pub const FILES: u32 = 2;
    pub const BLOCKS: u32 = 400;
    pub const SEGMENT: u32 = 150;

    pub fn new() -> Self {
        Self::with_backends(Backends::None)
    }

    pub fn with_backends(backends: Backends) -> Self {
        let storage = Self(scratch(), backends, Depth::new(3));
        for file in (0..Self::FILES).map(FileId) {
            for first in (0..Self::BLOCKS).step_by(Self::SEGMENT as usize) {
                let len = (1 + Self::segment(first).len()) * BLOCK;
                let bytes = random_bytes(len, u64::from(file.0 * Self::BLOCKS + first));
                fs::write(storage.path(file.block(first)), bytes).unwrap();
            }
        }
        storage
    }

    pub fn segment(block: BlockNumber) -> Range<BlockNumber> {
        let first = block - block % Self::SEGMENT;
        first..Self::BLOCKS.min(first + Self::SEGMENT)
    }

    pub fn evict(&self) {
        fs::read_dir(&self.0).unwrap().for_each(|entry| evict(&entry.unwrap().path()));
    }

    /// Returns the bytes that a stream must deliver for `block`.
    pub fn pread(&self, block: BlockId) -> Vec<u8> {
        let mut page = pread(&self.path(block), 1 + block.number % Self::SEGMENT);
        Self::xor(block, &mut page);
        page
    }

    /// Changes only both ends of the page, which keeps the tests fast.
    fn xor(block: BlockId, page: &mut [u8]) {
        let key = (!(block.file.0 * Self::BLOCKS + block.number)).to_le_bytes();
        for (at, key) in key.into_iter().enumerate() {
            page[at] ^= key;
            page[BLOCK - 1 - at] ^= key;
        }
    }
}

impl Storage for Segmented {
    fn block_size(&self) -> usize {
        BLOCK
    }

    fn refresh(&self, _: FileId) -> io::Result<BlockNumber> {
        Ok(Self::BLOCKS)
    }

    fn locate(&self, block: BlockId, caching: Caching) -> Result<Extent, Cause> {
        if block.number >= Self::BLOCKS {
            return Err(Cause::PastEnd { block_count: Self::BLOCKS });
        }
        let open = || File::open(self.path(block));
        let descriptor = match (self.1, block.file.0, block.number / Self::SEGMENT) {
            (Backends::All, 0, 1) | (Backends::All, 1, 0) => Descriptor::from_async_backend(
                Arc::new(ShortFutures(open()?.into(), self.2.clone())),
            ),
            (Backends::Blocking | Backends::All, _, 1) => {
                Descriptor::from_backend(Arc::new(ShortReads(open()?, 1)))
            }
            (Backends::Blocking | Backends::All, _, 2) => {
                Descriptor::from_backend(Arc::new(ShortReads(open()?, 5)))
            }
            _ => Descriptor::open(self.path(block), caching)?,
        };
        Ok(Extent::new(descriptor, Self::segment(block.number), BLOCK as u64))
    }

    fn path(&self, block: BlockId) -> PathBuf {
        self.0.path().join(format!("{}.{}", block.file.0, block.number / Self::SEGMENT))
    }

    fn prepare(&self, first: BlockId, pages: &mut [u8], _: &mut dyn FnMut(BlockNumber, BoxError)) {
        for (page, number) in pages.chunks_mut(BLOCK).zip(first.number..) {
            Self::xor(first.file.block(number), page);
        }
    }
}

/// A backend with the given depth that reads from a file. It cuts long reads short in the middle of
/// a block.
struct ShortReads(File, u32);

impl Backend for ShortReads {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let len = buffer.len().min(5 * BLOCK + 100);
        self.0.read_at(&mut buffer[..len], offset)
    }

    fn depth(&self) -> u32 {
        self.1
    }
}

/// Like [`ShortReads`], with futures that yield up to twice, and so complete out of order.
struct ShortFutures(Arc<File>, Depth);

impl AsyncBackend for ShortFutures {
    fn read_range(&self, range: Range<u64>) -> BackendRead {
        let file = Arc::clone(&self.0);
        Box::pin(async move {
            for _ in 0..range.start / BLOCK as u64 % 3 {
                future::yield_now().await;
            }
            let mut bytes = vec![0; (range.end - range.start).min(5 * BLOCK as u64 + 100) as usize];
            let len = file.read_at(&mut bytes, range.start)?;
            bytes.truncate(len);
            Ok(bytes.into())
        })
    }

    fn depth(&self) -> Depth {
        self.1.clone()
    }
}

/// Returns a tokio-uring runtime, or reports a skip.
#[cfg(with_tokio_uring)]
pub fn tokio_uring_runtime() -> Option<tokio_uring::Runtime> {
    has_io_uring().then(|| tokio_uring::Runtime::new(&tokio_uring::builder()).unwrap())
}

/// Returns whether io_uring can be tested. It asks the kernel directly, so that a bug in the crate
/// cannot cause a skip.
#[cfg(with_io_uring)]
pub fn has_io_uring() -> bool {
    static IS_AVAILABLE: std::sync::OnceLock<bool> = std::sync::OnceLock::new();
    *IS_AVAILABLE.get_or_init(|| {
        let probe = io_uring::IoUring::new(1).and_then(|ring| {
            ring.submitter().register_probe(&mut io_uring::Probe::new())?;
            ring.submit()
        });
        probe.inspect_err(|error| testkit::skip("io_uring", error)).is_ok()
    })
}

/// This build has no `io_uring` method, so there is nothing to test and nothing to skip.
#[cfg(not(with_io_uring))]
pub fn has_io_uring() -> bool {
    false
}

/// Returns whether the system refuses to read `len` bytes at `offset` with `O_DIRECT`. It makes the
/// system calls itself, so that a bug in the crate cannot cause a skip.
#[cfg(with_cache_control)]
pub fn refuses_direct_read(path: &Path, offset: u64, len: usize) -> bool {
    use std::os::unix::fs::OpenOptionsExt;
    let file = File::options().read(true).custom_flags(nix::libc::O_DIRECT).open(path);
    let result = file.and_then(|file| file.read_exact_at(&mut vec![0; len], offset));
    result.inspect_err(|error| assert_eq!(error.kind(), io::ErrorKind::InvalidInput)).is_err()
}

/// This system has no `O_DIRECT`.
#[cfg(not(with_cache_control))]
pub fn refuses_direct_read(_: &Path, _: u64, _: usize) -> bool {
    true
}

/// Returns options for each I/O method that works here. `worker` is also included with direct
/// reads, because cached data never reaches a worker thread.
pub fn each_method() -> Vec<StreamOptions> {
    let uring = has_io_uring().then_some(IoMethod::IoUring);
    let methods = [IoMethod::Sync, IoMethod::Worker].into_iter().chain(uring);
    let direct = StreamOptions::new().io_method(IoMethod::Worker).direct(true);
    methods.map(|method| StreamOptions::new().io_method(method)).chain([direct]).collect()
}

#[derive(Clone, Default)]
pub struct Trace(Arc<Mutex<Vec<ReadTrace>>>);

impl Trace {
    pub fn attach(&self, options: StreamOptions) -> StreamOptions {
        let reads = Arc::clone(&self.0);
        options.trace(move |read| reads.lock().unwrap().push(read.clone()))
    }

    pub fn reads(&self) -> Vec<ReadTrace> {
        self.0.lock().unwrap().clone()
    }

    pub fn ranges(&self) -> Vec<Range<BlockNumber>> {
        self.reads().into_iter().map(|read| read.blocks).collect()
    }

    pub fn sizes(&self) -> Vec<usize> {
        self.ranges().iter().map(Range::len).collect()
    }
}

/// Consumes a stream, and returns the numbers of the blocks that it delivered.
pub fn drain<S: BlockSource>(stream: &mut ReadStream<S>) -> Vec<BlockNumber> {
    std::iter::from_fn(|| stream.next_page().unwrap().map(|page| page.block())).collect()
}

/// Returns whether `path` is on a file system that is known to support `RWF_NOWAIT` and eviction
/// from the page cache. If it is not, this reports a skip.
pub fn has_nowait(path: &Path) -> bool {
    #[cfg(target_os = "linux")]
    if nix::sys::statfs::statfs(path).unwrap().filesystem_type()
        == nix::sys::statfs::EXT4_SUPER_MAGIC
    {
        return true;
    }
    testkit::skip("RWF_NOWAIT", format!("{} is not on ext4", path.display()));
    false
}

const CHILD: &str = "READSTREAM_TEST_CHILD";

pub fn is_child() -> bool {
    std::env::var_os(CHILD).is_some()
}

/// Runs one test of this binary in a child process, with the command `wrapper` in front of it.
pub fn run_in_child(test: &str, wrapper: &[&str]) {
    let mut command = std::process::Command::new("env");
    command.args(wrapper).arg(std::env::current_exe().unwrap()).args(["--exact", test]);
    // The leak check of AddressSanitizer does not work under a tracer.
    let output = command.env(CHILD, "1").env("ASAN_OPTIONS", "detect_leaks=0").output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && text.contains("1 passed"), "under {wrapper:?}:\n{text}");
}

/// Returns the number of threads of the process, without the kernel's own for io_uring. It is 0 on a
/// system without `/proc`.
pub fn thread_count() -> usize {
    let name = |task: fs::DirEntry| fs::read_to_string(task.path().join("comm")).ok();
    let tasks = fs::read_dir("/proc/self/task").into_iter().flatten().flatten();
    tasks.filter_map(name).filter(|name| !name.starts_with("iou-")).count()
}
