//! Compares the statistics with the answers of real servers, and tests them on damaged files.

use std::fs;

use btree_stats::pagefile::{Column, Findings, Fold, MajorVersion, Page, Relation};
use btree_stats::{
    AccessMethod, BtreeLeaf, Error, Inconsistency, IndexFold, IndexPageError, IndexStats,
    index_stats,
};
use testkit::fixtures;

/// Folds the blocks before and after `cut` separately, and merges the folds. Returns `None` if a
/// page is rejected.
fn fold(index: &Relation, major: u32, bytes: &[u8], cut: u32, hash: bool) -> Option<IndexStats> {
    let method = if hash { AccessMethod::Hash } else { AccessMethod::Btree };
    let empty = IndexFold::new(method, MajorVersion(major)).unwrap();
    let (mut before, mut after) = (empty.clone(), empty);
    for (bytes, block) in bytes.chunks(8192).zip(0..) {
        let part = if block < cut { &mut before } else { &mut after };
        part.add(block, Page::parse(bytes).ok()?).ok()?;
    }
    before.merge(after);
    before.finish(index.fork(), &mut Findings::default())
}

#[test]
fn index_stats_and_folds_divided_at_any_block_give_the_servers_figures() {
    for fixture in fixtures::all() {
        for name in ["random", "deleted", "half_dead", "zero_pages", "hash"] {
            let (server, bytes) = (fixture.relation(name), fs::read(fixture.path(name)).unwrap());
            let mut cuts = 0..=bytes.len() as u32 / 8192;
            let (whole, index) = (
                index_stats(fixture.path(name)).unwrap(),
                Relation::open(fixture.path(name)).unwrap(),
            );
            assert!(
                cuts.all(
                    |cut| fold(&index, fixture.major, &bytes, cut, name == "hash") == Some(whole)
                )
            );
            match whole {
                IndexStats::Btree(stats) => {
                    assert_eq!(stats.avg_leaf_density, server.float("avg_leaf_density"));
                    assert_eq!(stats.internal_pages, server.count("internal_pages"));
                }
                IndexStats::Hash(stats) => {
                    assert_eq!(stats.free_percent, server.float("free_percent"));
                    assert_eq!(stats.dead_items, server.count("dead_items"));
                }
                other => panic!("{other:?}"),
            }
        }
    }
}

#[test]
fn index_stats_says_why_there_are_no_figures() {
    let fixture = fixtures::for_major(18);
    assert!(matches!(index_stats(fixture.path("table")), Err(Error::NotAnIndex { .. })));
    assert!(matches!(
        index_stats(fixture.path("gist")),
        Err(Error::Unsupported { access_method: AccessMethod::Gist, .. })
    ));

    let cut = tempfile::NamedTempFile::new().unwrap();
    fs::write(&cut, &fs::read(fixture.path("random")).unwrap()[..16384]).unwrap();
    let Err(Error::Damaged(problems)) = index_stats(&cut) else { panic!("figures of a cut file") };
    assert_eq!(problems.listed()[0].block, Some(0));
}

#[test]
fn damaged_headers_and_metapages_cause_no_panic_and_no_impossible_figure() {
    let (fixture, mut random) = (fixtures::for_major(16), fastrand::Rng::with_seed(1));
    let files = ["deleted", "hash"].map(|name| fs::read(fixture.path(name)).unwrap());
    let index = Relation::open(fixture.path("deleted")).unwrap();
    let mut refused = 0;
    for turn in 0..6000 {
        let mut bytes = files[turn % 2].clone();
        let block = if random.bool() { 0 } else { random.usize(..bytes.len() / 8192) };
        let at = if random.bool() { random.usize(10..100) } else { random.usize(8176..8192) };
        bytes[block * 8192 + at] = random.u8(..);
        let percent = fold(&index, 16, &bytes, 3, turn % 2 == 1).map(|stats| match stats {
            IndexStats::Btree(stats) => stats.avg_leaf_density,
            IndexStats::Hash(stats) => stats.free_percent,
            other => panic!("{other:?}"),
        });
        assert!(percent.is_none_or(|percent| (0.0..=100.0).contains(&percent)));
        refused += u32::from(percent.is_none());
    }
    assert!(refused > 1000);
}

#[test]
fn pages_in_memory_give_the_statistics_or_the_inconsistency() {
    let stats = |method, bytes: &[u8]| {
        let mut fold = IndexFold::new(method, MajorVersion(18)).unwrap();
        for (block, page) in (0..).zip(bytes.chunks(8192)) {
            fold.add(block, Page::parse(page).unwrap()).unwrap();
        }
        fold.stats()
    };
    for (method, name) in [(AccessMethod::Btree, "ordered"), (AccessMethod::Hash, "hash")] {
        let path = fixtures::for_major(18).path(name);
        let bytes = fs::read(&path).unwrap();
        assert_eq!(stats(method, &bytes), Ok(index_stats(path).unwrap()));
        assert_eq!(stats(method, &[]), Err(IndexPageError::NoMetapage.into()));
        let cut = stats(method, &bytes[..bytes.len() - 8192]);
        assert!(matches!(cut, Err(Inconsistency::ReferencePastEnd { .. })), "{name}: {cut:?}");
    }
}

#[test]
fn the_view_of_leaves_agrees_with_pgstatindex() {
    let (server, columns) = (fixtures::for_major(18), [Column::new("k", 23, 4, b'i').unwrap()]);
    let bytes = fs::read(server.path("duplicates")).unwrap();
    let pages = bytes.chunks(8192).map(|page| Page::parse(page).unwrap());
    let leaves: Vec<_> = pages.filter_map(|page| BtreeLeaf::parse(page).unwrap()).collect();
    assert_eq!(leaves.len() as u64, server.relation("duplicates").count("leaf_pages"));
    assert_eq!(leaves.iter().filter(|it| it.high_key().unwrap().is_none()).count(), 1);

    let entries: Vec<_> = leaves.iter().flat_map(BtreeLeaf::entries).map(Result::unwrap).collect();
    let mut keys: Vec<_> = entries.iter().map(|entry| entry.key_bytes()).collect();
    keys.sort_unstable();
    keys.dedup();
    assert_eq!(keys.len(), 3, "the fixture has three distinct keys");
    assert!(entries.iter().any(|entry| entry.tids().len() > 100));
    for entry in entries {
        let value = entry.values(&columns).next().unwrap().unwrap().unwrap();
        assert!(entry.tids().is_sorted() && entry.key_bytes().starts_with(value.raw()));
    }
}
