//! The file of any index but a B-tree: `page`, the statistics, the checks and the rebuild model.
#![no_main]

use btree_stats::AccessMethod::{Brin, Gin, Gist, Hash, Spgist};
use btree_stats::PageOwner;
use libfuzzer_sys::{fuzz_mutator, fuzz_target};
use pagefile::Page;
use pgscan_fuzz::settings::Settings;
use pgscan_fuzz::{index, pages};

fuzz_target!(|input: &[u8]| {
    let (bytes, mut settings) = Settings::split(input);
    // The first page mostly decides, as another kind of index would be refused at once.
    let first = bytes.get(..pages::BLOCK).and_then(|bytes| Page::parse(bytes).ok());
    let method = match first.filter(|page| !page.is_new()).map(PageOwner::of) {
        Some(PageOwner::Index(method @ (Gist | Spgist | Brin))) => method,
        _ => settings.choose(&[Hash, Gin, Gist, Spgist, Brin]),
    };
    index::exercise(method, bytes, &mut settings);
});

fuzz_mutator!(|input: &mut [u8], size: usize, most: usize, seed: u32| {
    pages::mutate(input, size, most, seed)
});
