//! Support for inputs that consist of whole pages, followed by [`settings`].

use std::ops::Range;
use std::sync::Arc;

use fastrand::Rng;
use pagefile::{BlockNumber, Fold, Fork, Layout, Page, PageChecks};

use crate::settings;

pub const BLOCK: usize = 8192;

/// Changes a few bytes in place, usually in a page's header, line pointers, tuple headers or
/// special space. The fuzzer's own mutations would shift all later pages, and would rarely hit a
/// header.
pub fn mutate(input: &mut [u8], size: usize, _: usize, seed: u32) -> usize {
    let (mut random, pages) = (Rng::with_seed(seed.into()), size / BLOCK);
    let page = BLOCK * random.usize(..pages.max(1));
    let window = match random.u8(..16) {
        choice if choice < 2 || pages == 0 => size.saturating_sub(settings::SIZE)..size,
        2 => {
            let from = BLOCK * random.usize(..pages);
            input.copy_within(from..from + BLOCK, page);
            return size;
        }
        _ => {
            let within = window(&input[page..page + BLOCK], &mut random);
            page + within.start..page + within.end.min(BLOCK)
        }
    };
    let len = window.len();
    if len > 0 {
        libfuzzer_sys::fuzzer_mutate(&mut input[window], len, len);
    }
    size
}

/// Chooses a few bytes of `page` to change.
fn window(page: &[u8], random: &mut Rng) -> Range<usize> {
    let word = |at: usize| usize::from(u16::from_le_bytes([page[at], page[at + 1]])) % BLOCK;
    let pointer = 24 + 4 * random.usize(..(word(12).saturating_sub(24) / 4).max(1));
    let start = match random.u8(..10) {
        0 => 8,
        1 => 24 + 4 * random.usize(..12),
        2 | 3 => BLOCK - 16 + 4 * random.usize(..4),
        4 => pointer,
        5 | 6 => word(pointer) + 4 * random.usize(..6),
        7 | 8 => word(pointer) + random.usize(..256),
        _ => random.usize(..BLOCK),
    };
    start.min(BLOCK - 1)..start + (2 << random.usize(..3))
}

/// Opens `bytes` as a fork without checksums. If `is_changing`, the fork is treated as a copy from
/// a running server.
pub fn fork(bytes: &[u8], is_changing: bool) -> Arc<Fork> {
    let checks = PageChecks::new(Layout::default());
    let checks = if is_changing { checks.changing() } else { checks };
    Arc::new(Fork::open(crate::write("16384", bytes), checks).unwrap())
}

/// Folds the pages in two parts and merges them, as a scan does with its chunks.
pub fn fold<F: Fold + Clone>(empty: F, bytes: &[u8], cut: u8) -> F {
    let mut parts = [empty.clone(), empty];
    for (bytes, block) in bytes.chunks_exact(BLOCK).zip(0..) {
        let fold = &mut parts[usize::from(block > BlockNumber::from(cut % 8))];
        if !Page::parse(bytes).is_ok_and(|page| fold.add(block, page).is_ok()) {
            fold.skip(block);
        }
    }
    let [mut first, second] = parts;
    first.merge(second);
    first
}
