//! Loads files into the kernel's page cache or evicts them, and checks the result.

use std::fs::File;
use std::io::{self, Read};
use std::path::PathBuf;
use std::time::Duration;
use std::{fmt, thread};

use memmap2::{Advice, Mmap};
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use nix::libc;

use crate::Trial;

/// The kernel does not evict pages that are busy, so one attempt may not be enough.
const ATTEMPTS: usize = 20;
/// This is the read size of `cat`.
const READ_BYTES: usize = 128 * 1024;

/// Where the data is when a cell starts, and how it is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// In the kernel's cache.
    Cached,
    /// Only on the disk, and read through the page cache.
    Cold,
    /// Only on the disk, and read with `O_DIRECT`.
    Direct,
}

impl State {
    /// All the states.
    pub const ALL: [Self; 3] = [Self::Cached, Self::Cold, Self::Direct];

    /// Returns a trial that puts the files into this state before each run.
    pub fn trial(self, case: impl Into<String>, files: &[PathBuf]) -> Trial<'_> {
        if self == Self::Cached {
            load(files);
        }
        Trial::new(case).before_each(move || self.restore(files))
    }

    /// Puts the files back into this state, if they have left it.
    pub fn restore(self, files: &[PathBuf]) {
        if self == Self::Cached { keep(files) } else { evict(files) }
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Cached => "cached",
            Self::Cold => "cold",
            Self::Direct => "direct",
        })
    }
}

/// Drops the files from the cache, and checks that no page stayed.
pub fn evict(paths: &[PathBuf]) {
    for path in paths {
        let file = File::open(path).expect("cannot open the file");
        assert!(
            (0..ATTEMPTS).any(|_| try_evict(&file)),
            "{} stays in the kernel's cache: it must be on a disk, and your own",
            path.display()
        );
    }
}

/// Evicts the files and reads them once.
///
/// The cost of a cached read depends on how the pages entered the cache, because that decides the
/// size of their folios (the kernel's units of cached memory).
pub fn load(paths: &[PathBuf]) {
    evict(paths);
    keep(paths);
}

/// Evicts the files, and reads them through a mapping that asks for the largest folios. Returns the
/// share of the bytes that can then be mapped as huge pages.
pub fn load_in_large_folios(paths: &[PathBuf]) -> f64 {
    evict(paths);
    let populate = |path| {
        let mapping = map(&File::open(path).expect("cannot open the file"));
        // A kernel that supports neither advice keeps small folios, which the returned share shows.
        _ = mapping.advise(Advice::HugePage).and_then(|()| mapping.advise(Advice::PopulateRead));
        mapping
    };
    let mappings: Vec<_> = paths.iter().map(populate).collect();
    keep(paths);
    let usage = std::fs::read_to_string("/proc/self/smaps_rollup").unwrap_or_default();
    let huge = usage.lines().find_map(|line| line.strip_prefix("FilePmdMapped:"));
    let kibibytes = huge.and_then(|it| it.trim_end_matches("kB").trim().parse::<f64>().ok());
    kibibytes.unwrap_or(0.0) * 1024.0 / mappings.iter().map(|it| it.len() as f64).sum::<f64>()
}

/// Maps a file for reading.
#[expect(unsafe_code, reason = "a file can change under its mapping")]
pub fn map(file: &File) -> Mmap {
    // SAFETY: the benchmarks map files that nothing writes to or truncates while they run.
    unsafe { Mmap::map(file) }.expect("cannot map the file")
}

/// Some hosts evict idle pages even when there is plenty of memory.
fn keep(paths: &[PathBuf]) {
    for path in paths {
        let try_keep = |_| {
            let mut file = File::open(path).expect("cannot open the file");
            let is_whole = !residency(&file).contains(&false);
            if !is_whole {
                let mut buffer = vec![0; READ_BYTES];
                while file.read(&mut buffer).expect("cannot read the file") > 0 {}
            }
            is_whole
        };
        assert!((0..ATTEMPTS).any(try_keep), "{} does not stay in the cache", path.display());
    }
}

fn try_evict(file: &File) -> bool {
    posix_fadvise(file, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED).expect("fadvise failed");
    let evicted = !residency(file).contains(&true);
    if !evicted {
        // Dirty pages cannot be dropped, nor those that are still being read ahead.
        file.sync_all().expect("cannot flush the file");
        thread::sleep(Duration::from_millis(20));
    }
    evicted
}

/// For each memory page of the file, whether it is cached.
#[expect(unsafe_code, reason = "mincore has no safe wrapper")]
fn residency(file: &File) -> Vec<bool> {
    let mapping = map(file);
    // SAFETY: sysconf takes no pointers.
    let page_bytes = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    let mut states = vec![0u8; mapping.len().div_ceil(page_bytes)];
    let start = mapping.as_ptr().cast_mut().cast();
    // SAFETY: mincore does not touch the mapping, and writes one byte for each of its pages.
    // `states` has that many.
    let status = unsafe { libc::mincore(start, mapping.len(), states.as_mut_ptr()) };
    assert!(status == 0, "mincore: {}", io::Error::last_os_error());
    states.into_iter().map(|state| state & 1 == 1).collect()
}
