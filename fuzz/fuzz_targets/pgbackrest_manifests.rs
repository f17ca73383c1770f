//! Fuzzes the parser of pgBackRest's manifests and info files.
#![no_main]

use libfuzzer_sys::fuzz_target;

fuzz_target!(|input: &[u8]| datadir::fuzzing::pgbackrest_manifest(input));
