//! Fuzzes index tuples: posting lists, NULLs and compressed values. The input is a sequence of
//! tuples, which becomes the only leaf of a B-tree.
#![no_main]

use btree_stats::AccessMethod;
use libfuzzer_sys::fuzz_target;
use pgscan_fuzz::index;
use pgscan_fuzz::pages::BLOCK;
use pgscan_fuzz::settings::Settings;

const SPECIAL: usize = BLOCK - 16;
const META: u8 = 8;
const LEAF_AND_ROOT: u8 = 3;
const BTREE_MAGIC: u32 = 0x05_3162;

/// Builds a B-tree page. `contents` follows the header, and `items` precedes the special space.
fn page(contents: &[u32], items: &[u8], flags: u8) -> Vec<u8> {
    let (lower, upper) = (24 + 4 * contents.len(), SPECIAL - items.len());
    let mut page = vec![0; 12];
    page.extend(
        [lower, upper, SPECIAL, BLOCK | 4, 0, 0].map(|it| (it as u16).to_le_bytes()).concat(),
    );
    page.extend(contents.iter().flat_map(|word| word.to_le_bytes()));
    page.resize(upper, 0);
    page.extend(items);
    page.resize(BLOCK, 0);
    page[BLOCK - 4] = flags;
    page
}

fuzz_target!(|input: &[u8]| {
    let (items, mut settings) = Settings::split(input);
    let items = &items[..items.len().min(BLOCK / 2)];
    let (mut pointers, mut at) = (Vec::new(), 0);
    while let Some(&[.., low, high]) = items.get(at..at + 8) {
        let size = usize::from(u16::from_le_bytes([low, high]) & 0x1FFF).max(8);
        if at + size > items.len() {
            break;
        }
        pointers.push((size << 17 | 1 << 15 | (SPECIAL - items.len() + at)) as u32);
        at += size;
    }
    let metapage = page(&[BTREE_MAGIC, 4, 1, 0, 1, 0], &[], META);
    let file = [metapage, page(&pointers, items, LEAF_AND_ROOT)].concat();
    index::exercise(AccessMethod::Btree, &file, &mut settings);
});
