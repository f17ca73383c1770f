//! The machine's limit for anything that reads: a loop that copies the files and looks at nothing.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::thread;
use std::time::{Duration, Instant};

const READ_BYTES: u64 = 128 << 10;

#[repr(align(4096))]
struct Buffer([u8; READ_BYTES as usize]);

/// Each thread reads its share of each file.
pub fn time(files: &[PathBuf], threads: u64) -> Duration {
    let read_share = |share: u64| {
        let mut buffer = Box::new(Buffer([0; READ_BYTES as usize]));
        for path in files {
            let file = File::open(path).expect("cannot open the index");
            let reads =
                file.metadata().expect("cannot measure the index").len().div_ceil(READ_BYTES);
            for read in reads * share / threads..reads * (share + 1) / threads {
                file.read_at(&mut buffer.0, read * READ_BYTES).expect("cannot read the index");
            }
        }
    };
    let start = Instant::now();
    thread::scope(|scope| {
        (0..threads).for_each(|share| drop(scope.spawn(move || read_share(share))))
    });
    start.elapsed()
}
