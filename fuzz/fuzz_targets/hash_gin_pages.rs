//! Fuzzes the files of all other index types than B-tree: page decoding, statistics, checks and the
//! rebuild estimate.
#![no_main]

use btree_stats::AccessMethod::{Brin, Gin, Gist, Hash, Spgist};
use btree_stats::PageOwner;
use libfuzzer_sys::{fuzz_mutator, fuzz_target};
use pagefile::Page;
use pgscan_fuzz::settings::Settings;
use pgscan_fuzz::{index, pages};

fuzz_target!(|input: &[u8]| {
    let (bytes, mut settings) = Settings::split(input);
    // Take the access method from the first page where possible, because a mismatch is rejected at
    // once.
    let first = bytes.get(..pages::BLOCK).and_then(|bytes| Page::parse(bytes).ok());
    let method = match first.filter(|page| !page.is_new()).map(PageOwner::of) {
        Some(PageOwner::Index(method @ (Gist | Spgist | Brin))) => method,
        _ => settings.choose(&[Hash, Gin, Gist, Spgist, Brin]),
    };
    index::exercise(method, bytes, &mut settings);
});

fuzz_mutator!(|input: &mut [u8], size: usize, max_size: usize, seed: u32| {
    pages::mutate(input, size, max_size, seed)
});
