//! Fuzzes a table's file: visibility, columns, statistics, scans, samples, HOT chains and checks.
#![no_main]

use std::sync::LazyLock;

use datadir::DataDir;
use heapscan::{SampleOptions, Table, TableFold};
use libfuzzer_sys::{fuzz_mutator, fuzz_target};
use pagefile::{Direction, Tid};
use pgscan_fuzz::settings::Settings;
use pgscan_fuzz::{fixture, pages, scan_options, stream_options};

static CLUSTERS: LazyLock<[DataDir; 2]> =
    LazyLock::new(|| [18, 12].map(|major| DataDir::open(fixture(major)).unwrap()));

fuzz_target!(|input: &[u8]| {
    let (bytes, mut settings) = Settings::split(input);
    let transactions = CLUSTERS[usize::from(settings.flag())].transactions();
    let (columns, fork) = (settings.index().columns, pages::fork(bytes, settings.flag()));
    pages::fold(TableFold::new(transactions), bytes, 0).finish(&fork);

    pgscan::fuzzing::table(transactions, &fork, &columns);

    let (table, options) = (Table::new(fork.clone(), transactions), stream_options());
    table.count(&scan_options()).unwrap();
    table.sample(&SampleOptions::new(settings.byte().into()), &options).unwrap().rows().count();

    let mut scan = table.scan(&options).unwrap();
    let direction = settings.choose(&[Direction::Forward, Direction::Backward]);
    while let Some(row) = scan.next_row(direction).transpose() {
        for value in row.into_iter().flat_map(|row| row.tuple.values(&columns)) {
            let _ = value.map(|value| value?.contents());
        }
    }

    let tids = |block| Ok((0..300).map(|offset| Tid { block, offset }).collect());
    let mut fetch = table.fetch((0..fork.block_count()).map(tids), &options).unwrap();
    while !matches!(fetch.next_row(), Ok(None)) {}
});

fuzz_mutator!(|input: &mut [u8], size: usize, max_size: usize, seed: u32| {
    pages::mutate(input, size, max_size, seed)
});
