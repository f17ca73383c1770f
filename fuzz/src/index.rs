//! All that is done with an index's pages.

use std::sync::Arc;

use btree_stats::{AccessMethod, Btree, End, IndexPage, Key, PageOwner, Probe};
use btree_stats::{IndexFold, RebuildFold, RebuildOptions};
use pagefile::{Direction, Findings, Fork, IndexDescriptor, Page};

use crate::pages::{self, BLOCK};
use crate::settings::Settings;

/// Decodes, measures and, if it is a B-tree, searches the index that `bytes` are.
pub fn exercise(method: AccessMethod, bytes: &[u8], settings: &mut Settings<'_>) {
    let (index, fork) = (settings.index(), pages::fork(bytes, settings.flag()));
    for (bytes, block) in bytes.chunks_exact(BLOCK).zip(0..) {
        if let Ok(page) = Page::parse(bytes) {
            let _ = (PageOwner::of(page), IndexPage::decode(method, block, page));
        }
    }

    let (version, cut) = (settings.version(), settings.byte());
    let stats = pages::fold(IndexFold::new(method, version).unwrap(), bytes, cut);
    stats.finish(&fork, &mut Findings::default());

    let mut options = RebuildOptions::new().map_cells(settings.byte().into());
    if !settings.flag() {
        options = options.descriptor(index.clone());
    }
    if settings.flag() {
        options = options.table_rows(u64::MAX >> (settings.byte() % 64));
    }
    if let Some(empty) = RebuildFold::new(method, &fork, version, &options) {
        pages::fold(empty, bytes, cut).finish(&fork, &mut Findings::default());
    }

    if method == AccessMethod::Btree {
        search(fork, &index, settings);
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
