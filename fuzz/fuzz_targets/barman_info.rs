//! Fuzzes the parser of Barman's `backup.info`.
#![no_main]

use libfuzzer_sys::fuzz_target;

fuzz_target!(|input: &[u8]| datadir::fuzzing::barman_info(input));
