//! Fuzzes the visibility checks. The input is a table page, followed by one page each of `pg_xact`,
//! `pg_subtrans`, the two parts of `pg_multixact`, and `pg_twophase`.
#![no_main]

use std::path::PathBuf;
use std::sync::{Arc, LazyLock};

use heapscan::{HeapPage, Transactions, Visibility};
use libfuzzer_sys::{fuzz_mutator, fuzz_target};
use pagefile::{Cluster, Directory, MajorVersion, Page};
use pgscan_fuzz::pages::{self, BLOCK};
use pgscan_fuzz::settings::Settings;
use pgscan_fuzz::{fixture, patch, scratch, write};

/// The fixture's transactions are on the last page of each of these segments.
const SEGMENTS: [&str; 4] =
    ["pg_xact/0000", "pg_subtrans/000F", "pg_multixact/offsets/0000", "pg_multixact/members/0000"];
/// The segments in which PostgreSQL 19 looks for the same multixacts.
const WIDE_SEGMENTS: [&str; 2] =
    ["pg_multixact/offsets/0001", "pg_multixact/members/000000000000000"];

static FILES: LazyLock<[PathBuf; 4]> = LazyLock::new(|| SEGMENTS.map(|name| write(name, &[])));
static WIDE_FILES: LazyLock<[PathBuf; 2]> =
    LazyLock::new(|| WIDE_SEGMENTS.map(|name| write(name, &[])));
static CLUSTER: LazyLock<Cluster> =
    LazyLock::new(|| Cluster::read(&Directory::new(fixture(18))).unwrap());

fuzz_target!(|input: &[u8]| {
    let (bytes, mut settings) = Settings::split(input);
    let [table, segments @ .., prepared] = bytes.as_chunks::<BLOCK>().0 else { return };
    let Some(table) = Page::parse(table).ok().and_then(|it| HeapPage::parse(it).ok()) else {
        return;
    };
    FILES.iter().zip(segments).for_each(|(path, page)| patch(path, 31 * BLOCK, page));
    // Give the file the length that its header states, and a correct CRC, which the fuzzer would
    // never find by itself.
    let length = usize::from(u16::from_le_bytes([prepared[4], prepared[5]]));
    let covered = &prepared[..length.saturating_sub(4).min(BLOCK)];
    write(
        "pg_twophase/00000000000FFFA8",
        &[covered, &crc32c::crc32c(covered).to_le_bytes()].concat(),
    );

    let mut cluster = CLUSTER.clone();
    let running = pagefile::Trust::NotVerified(pagefile::Unverified::NotReplayed);
    cluster.trust = if settings.flag() { running } else { pagefile::Trust::Exact };
    if settings.flag() {
        cluster.control.version = MajorVersion(19);
        WIDE_FILES
            .iter()
            .zip(&segments[2..])
            .for_each(|(path, page)| patch(path, 31 * BLOCK, page));
    }
    let transactions = Transactions::open(Arc::new(Directory::new(scratch())), &cluster);
    let mut visibility = Visibility::new(&Arc::new(transactions));
    for (_, tuple) in table.tuples().flatten() {
        let _ = visibility.verdict(tuple);
    }
});

fuzz_mutator!(|input: &mut [u8], size: usize, max_size: usize, seed: u32| {
    pages::mutate(input, size, max_size, seed)
});
