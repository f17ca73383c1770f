//! The library against the servers' answers, and against damage.

use std::fs;

use btree_stats::pagefile::{MajorVersion, Page};
use btree_stats::{AccessMethod, BtreeFold, Error, HashFold, IndexFold, IndexStats, index_stats};
use testkit::fixtures;

/// Folds the blocks before and after `cut` apart, and merges them. `None` if any is refused.
fn fold<F: IndexFold + Clone>(empty: &F, bytes: &[u8], cut: u32) -> Option<F::Stats> {
    let (mut before, mut after) = (empty.clone(), empty.clone());
    for (bytes, block) in bytes.chunks(8192).zip(0..) {
        let part = if block < cut { &mut before } else { &mut after };
        part.add(block, Page::parse(bytes).ok()?).ok()?;
    }
    before.merge(after);
    before.finish().ok().filter(|_| before.contradiction().is_none())
}

#[test]
fn one_call_and_folds_cut_anywhere_give_the_servers_figures() {
    for fixture in fixtures::all() {
        for name in ["random", "deleted", "half_dead", "zero_pages", "hash"] {
            let (server, bytes) = (fixture.relation(name), fs::read(fixture.path(name)).unwrap());
            let mut cuts = 0..=bytes.len() as u32 / 8192;
            match index_stats(fixture.path(name)).unwrap() {
                IndexStats::Btree(stats) => {
                    assert_eq!(stats.avg_leaf_density, server.float("avg_leaf_density"));
                    assert_eq!(stats.internal_pages, server.count("internal_pages"));
                    let empty = BtreeFold::new(MajorVersion(fixture.major));
                    assert!(cuts.all(|cut| fold(&empty, &bytes, cut) == Some(stats)));
                }
                IndexStats::Hash(stats) => {
                    assert_eq!(stats.free_percent, server.float("free_percent"));
                    assert_eq!(stats.dead_items, server.count("dead_items"));
                    assert!(cuts.all(|cut| fold(&HashFold::new(), &bytes, cut) == Some(stats)));
                }
                other => panic!("{other:?}"),
            }
        }
    }
}

#[test]
fn one_call_says_why_there_are_no_figures() {
    let fixture = fixtures::for_major(18);
    assert!(matches!(index_stats(fixture.path("table")), Err(Error::NotAnIndex(..))));
    assert!(matches!(
        index_stats(fixture.path("gist")),
        Err(Error::Unsupported(_, AccessMethod::Gist))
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
    let mut refused = 0;
    for turn in 0..6000 {
        let mut bytes = files[turn % 2].clone();
        let block = if random.bool() { 0 } else { random.usize(..bytes.len() / 8192) };
        let at = if random.bool() { random.usize(10..100) } else { random.usize(8176..8192) };
        bytes[block * 8192 + at] = random.u8(..);
        let percent = match turn % 2 {
            0 => fold(&BtreeFold::new(MajorVersion(16)), &bytes, 3).map(|it| it.avg_leaf_density),
            _ => fold(&HashFold::new(), &bytes, 3).map(|it| it.free_percent),
        };
        assert!(percent.is_none_or(|percent| (0.0..=100.0).contains(&percent)));
        refused += u32::from(percent.is_none());
    }
    assert!(refused > 1000);
}
