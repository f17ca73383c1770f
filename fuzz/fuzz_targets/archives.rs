//! Fuzzes plain and compressed tar archives: headers, long names, links, sparse members and frames.
#![no_main]

use std::sync::Arc;

use datadir::OpenOptions;
use libfuzzer_sys::fuzz_target;
use pagefile::ForkKind;
use pgscan_fuzz::{scan_options, write};

/// Gives each tar header a correct checksum, which the fuzzer would rarely find by itself.
fn with_checksums(input: &[u8]) -> Vec<u8> {
    let mut bytes = input.to_vec();
    for header in bytes.chunks_exact_mut(512).filter(|block| block[257..].starts_with(b"ustar")) {
        header[148..156].fill(b' ');
        let sum: u32 = header.iter().copied().map(u32::from).sum();
        header[148..155].copy_from_slice(format!("{sum:06o}\0").as_bytes());
    }
    bytes
}

fuzz_target!(|input: &[u8]| {
    let (path, options) = (write("copy.tar", &with_checksums(input)), scan_options());
    let Ok(dir) = OpenOptions::new().scan_options(options.clone()).open(path) else { return };
    for stored in dir.stored_relations().0 {
        // Read only a few blocks, because a small valid archive can describe a gigabyte of holes.
        if let Ok(fork) = dir.stored_fork(&stored, ForkKind::Main) {
            Arc::new(fork.first_blocks(4)).scan(&options, || ()).unwrap();
        }
    }
});
