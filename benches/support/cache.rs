//! Putting files into a known state in the kernel's cache.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::time::Duration;
use std::{ptr, thread};

use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use nix::libc;

/// The kernel passes over pages that are busy, so one request may not be enough.
const ATTEMPTS: usize = 20;
/// As `cat` reads.
const READ_BYTES: usize = 128 * 1024;

/// Drops the files from the cache, and checks that no page stayed.
pub fn evict(paths: &[PathBuf]) {
    for path in paths {
        let file = File::open(path).expect("cannot open the file");
        // Dirty pages cannot be dropped.
        file.sync_all().expect("cannot flush the file");
        assert!(
            (0..ATTEMPTS).any(|_| try_evict(&file)),
            "{} stays in the kernel's cache; PGSCAN_BENCH_DIR must be on a disk",
            path.display()
        );
    }
}

/// Evicts the files and reads them once.
///
/// Reading from the cache costs more or less depending on how the pages got there, because
/// that decides the size of their folios.
pub fn load(paths: &[PathBuf]) {
    evict(paths);
    let mut buffer = vec![0; READ_BYTES];
    for path in paths {
        // Some hosts take back idle pages even when memory is plentiful.
        let mut try_load = || {
            let mut file = File::open(path).expect("cannot open the file");
            while file.read(&mut buffer).expect("cannot read the file") > 0 {}
            !residency(&file).contains(&false)
        };
        assert!(
            (0..ATTEMPTS).any(|_| try_load()),
            "{} does not stay in the kernel's cache",
            path.display()
        );
    }
}

fn try_evict(file: &File) -> bool {
    posix_fadvise(file, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED).expect("fadvise failed");
    let evicted = !residency(file).contains(&true);
    if !evicted {
        thread::sleep(Duration::from_millis(50));
    }
    evicted
}

/// For each memory page of the file, whether it is cached.
#[expect(unsafe_code, reason = "mincore has no safe wrapper")]
fn residency(file: &File) -> Vec<bool> {
    let length = file.metadata().expect("cannot stat the file").len() as usize;
    if length == 0 {
        return Vec::new();
    }
    // SAFETY: sysconf takes no pointers.
    let page_bytes = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    let mut states = vec![0u8; length.div_ceil(page_bytes)];
    // SAFETY: the kernel picks an unused address, and nothing reads or writes the mapping.
    let mapping = unsafe {
        libc::mmap(ptr::null_mut(), length, libc::PROT_NONE, libc::MAP_SHARED, file.as_raw_fd(), 0)
    };
    assert!(mapping != libc::MAP_FAILED, "mmap: {}", io::Error::last_os_error());
    // SAFETY: mincore writes one byte for each page of the mapping, and `states` has that many.
    let status = unsafe { libc::mincore(mapping, length, states.as_mut_ptr()) };
    assert!(status == 0, "mincore: {}", io::Error::last_os_error());
    // SAFETY: this is the whole of the mapping made above, and nothing refers into it.
    unsafe { libc::munmap(mapping, length) };
    states.into_iter().map(|state| state & 1 == 1).collect()
}
