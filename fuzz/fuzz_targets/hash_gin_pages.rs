//! The file of a hash or GIN index: `page`, the statistics and the rebuild model.
#![no_main]

use btree_stats::AccessMethod;
use libfuzzer_sys::{fuzz_mutator, fuzz_target};
use pgscan_fuzz::settings::Settings;
use pgscan_fuzz::{index, pages};

fuzz_target!(|input: &[u8]| {
    let (bytes, mut settings) = Settings::split(input);
    let method = settings.choose(&[AccessMethod::Hash, AccessMethod::Gin]);
    index::exercise(method, bytes, &mut settings);
});

fuzz_mutator!(|input: &mut [u8], size: usize, most: usize, seed: u32| {
    pages::mutate(input, size, most, seed)
});
