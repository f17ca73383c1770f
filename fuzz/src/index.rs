//! Runs all code that reads the pages of an index.

use std::sync::Arc;

use btree_stats::{AccessMethod, Btree, BtreeLeaf, End, IndexPage, Key, PageOwner, Probe};
use btree_stats::{IndexFold, RebuildFold, RebuildOptions};
use pagefile::{Direction, Findings, Fork, IndexDescriptor, Page};
use pgscan::fuzzing::{EntryCheck, Scratch, StructureCheck, StructureOutcome};

use crate::pages::{self, BLOCK};
use crate::settings::Settings;

/// Treats `bytes` as an index file: decodes its pages, computes its statistics, and checks it. A
/// B-tree is also searched.
pub fn exercise(method: AccessMethod, bytes: &[u8], settings: &mut Settings<'_>) {
    let (index, fork) = (settings.index(), pages::fork(bytes, settings.flag()));
    for (bytes, block) in bytes.chunks_exact(BLOCK).zip(0..) {
        if let Ok(page) = Page::parse(bytes) {
            let _ = (PageOwner::of(page), IndexPage::decode(method, block, page));
        }
    }

    let (version, cut) = (settings.version(), settings.byte());
    if let Some(empty) = IndexFold::new(method, version) {
        pages::fold(empty, bytes, cut).finish(&fork, &mut Findings::default());
    }

    let mut options = RebuildOptions::default();
    options.map_cells = settings.byte().into();
    options.descriptor = (!settings.flag()).then(|| index.clone());
    options.table_rows = settings.flag().then(|| u64::MAX >> (settings.byte() % 64));
    if let Some(empty) = RebuildFold::new(method, &fork, version, &options) {
        pages::fold(empty, bytes, cut).finish(&fork, &mut Findings::default());
    }

    check(method, &fork, &index, bytes, settings);
    if method == AccessMethod::Btree {
        search(fork, &index, settings);
    }
}

/// Runs the checks of `verify`, including their second passes, and reads the entries of each leaf.
fn check(
    method: AccessMethod,
    fork: &Fork,
    index: &IndexDescriptor,
    bytes: &[u8],
    settings: &mut Settings<'_>,
) {
    let all = bytes.chunks_exact(BLOCK).zip(0..);
    let parsed: Vec<_> =
        all.filter_map(|(it, block)| Some((block, Page::parse(it).ok()?))).collect();
    let zero_pages = parsed.iter().filter(|(_, page)| page.is_new());
    let zero_pages: Vec<_> = zero_pages.map(|&(block, _)| block..block + 1).collect();
    let (cut, findings) = (settings.byte(), &mut Findings::default());
    let first = pages::fold(StructureCheck::new(method, fork).unwrap(), bytes, cut);
    if let StructureOutcome::NeedsSecondPass(search) = first.finish(fork, &zero_pages, findings) {
        pages::fold(search, bytes, cut).finish(fork, findings);
    }

    let budget = Scratch::new(if settings.flag() { 1000 } else { 1 << 20 });
    let mut passes = Vec::from_iter(EntryCheck::new(method, index, &budget));
    while let Some(mut whole) = passes.pop() {
        for chunk in parsed.chunks(2) {
            let mut part = whole.start();
            for &(block, page) in chunk {
                let _ = part.add(block, page, |entry| _ = entry.rows().count());
            }
            whole.merge(part);
        }
        let outcome = whole.finish(fork, findings);
        passes.extend(outcome.recount);
    }

    for leaf in parsed.iter().filter_map(|&(_, page)| BtreeLeaf::parse(page).ok()?) {
        let _ = leaf.high_key().map(|key| key.map(|it| it.values(&index.columns).count()));
        leaf.entries().flatten().for_each(|it| _ = (it.key_bytes(), it.tids().count()));
    }
}

fn search(fork: Arc<Fork>, index: &IndexDescriptor, settings: &mut Settings<'_>) {
    let Ok(mut tree) = Btree::open(fork, index, &crate::stream_options()) else { return };
    let mut key = || {
        let columns = &index.columns[..1 + usize::from(settings.byte()) % index.keys.len()];
        columns.iter().fold(Key::new(), |key, column| {
            let mut value = vec![settings.byte(), settings.byte()];
            value.resize(column.fixed_size().unwrap_or(2), 0);
            key.value(value)
        })
    };
    let (low, high) = (key(), key());
    let mut keys = vec![low.clone(), Key::new().null()];
    for end in [End::Lowest, End::Highest] {
        if let Ok(Probe::Found { value, .. }) = tree.probe(end, 3, |_| Ok(true)) {
            keys.push(Key::new().value(value));
        }
    }
    for key in &keys {
        let _ = tree.lookup(key).map(Iterator::count);
    }
    for direction in [Direction::Forward, Direction::Backward] {
        tree.scan(direction).prefetch(true).count();
        let _ = tree.range(&low..=&high, direction).map(|leaves| leaves.prefetch(true).count());
    }
}
