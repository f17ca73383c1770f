//! Fuzzes a B-tree's file: page decoding, statistics, checks, the rebuild estimate and searches.
#![no_main]

use btree_stats::AccessMethod;
use libfuzzer_sys::{fuzz_mutator, fuzz_target};
use pgscan_fuzz::settings::Settings;
use pgscan_fuzz::{index, pages};

fuzz_target!(|input: &[u8]| {
    let (bytes, mut settings) = Settings::split(input);
    index::exercise(AccessMethod::Btree, bytes, &mut settings);
});

fuzz_mutator!(|input: &mut [u8], size: usize, max_size: usize, seed: u32| {
    pages::mutate(input, size, max_size, seed)
});
