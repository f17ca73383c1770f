//! Fuzzes the parser of `backup_manifest`.
#![no_main]

use libfuzzer_sys::fuzz_target;
use sha2::{Digest, Sha256};

fuzz_target!(|input: &[u8]| {
    datadir::fuzzing::manifest(input);
    // Try again with a correct checksum, which the fuzzer would never find by itself.
    let lines = [input, b"\n"].concat();
    let last = format!("\"Manifest-Checksum\": \"{:x}\"}}\n", Sha256::digest(&lines));
    datadir::fuzzing::manifest(&[&lines, last.as_bytes()].concat());
});
