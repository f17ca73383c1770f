//! Fuzzes `pg_control`, relation maps, and the small text files of a data directory or a backup.
#![no_main]

use std::fs;
use std::sync::LazyLock;

use datadir::DataDir;
use libfuzzer_sys::fuzz_target;
use pagefile::{Cluster, ControlFile, Directory};
use pgscan_fuzz::{fixture, scratch, write};

static CONTROL: LazyLock<Vec<u8>> =
    LazyLock::new(|| fs::read(fixture(18).join("global/pg_control")).unwrap());

/// Returns `bytes` with a correct CRC at offset `at`, which the fuzzer would never find by itself.
fn with_crc(bytes: &[u8], at: usize) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    if let Some((covered, [a, b, c, d, ..])) = bytes.split_at_mut_checked(at) {
        [*a, *b, *c, *d] = crc32c::crc32c(covered).to_le_bytes();
    }
    bytes
}

fuzz_target!(|input: &[u8]| {
    for slots in [62, 64] {
        datadir::fuzzing::relation_map(&with_crc(input, 8 + 8 * slots), slots);
    }
    datadir::fuzzing::tablespace_map(input);

    // The offset of the CRC depends on the major version.
    let mut controls = [288, 292, 308].map(|at| with_crc(input, at)).into_iter();
    let control = controls.find(|it| ControlFile::parse(it).map_err(|it| it.to_string()).is_ok());
    if let Some(control) = &control {
        ControlFile::parse(&ControlFile::after_recovery(control, 3, 1, 1).unwrap()).unwrap();
    }
    write("global/pg_control", control.as_ref().unwrap_or(&CONTROL));
    write("backup_label", input);
    write("backup_manifest", input);
    Cluster::read(&Directory::new(scratch())).unwrap();
    let _ = DataDir::open(scratch());
});
