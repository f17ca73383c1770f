//! Fuzzes the parsers of WAL-G's sentinel files, file lists and increments.
#![no_main]

use libfuzzer_sys::fuzz_target;

fuzz_target!(|input: &[u8]| datadir::fuzzing::walg(input));
