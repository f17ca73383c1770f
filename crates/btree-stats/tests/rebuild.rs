//! Tests of the rebuild model on the fixtures. The live tests compare it with `REINDEX` on larger
//! indexes.

use std::fs;

use btree_stats::pagefile::{Column, Findings, Fold, IndexDescriptor, IndexKey, Page, Relation};
use btree_stats::{AccessMethod, BlockKind, Rebuild, RebuildFold, RebuildOptions};
use testkit::fixtures::{self, Fixture};

const BLOCK: usize = 8192;
const INT4: u32 = 23;

fn on_integers(columns: usize, fillfactor: Option<u8>) -> RebuildOptions {
    let mut index = IndexDescriptor::default();
    index.columns = vec![Column::new("k", INT4, 4, b'i').unwrap(); columns];
    index.keys = vec![IndexKey::default(); columns];
    index.fillfactor = fillfactor;
    let mut options = RebuildOptions::default();
    (options.descriptor, options.map_cells) = (Some(index), 4);
    options
}

struct TestIndex {
    index: Relation,
    method: AccessMethod,
    bytes: Vec<u8>,
}

impl TestIndex {
    fn new(fixture: &Fixture, name: &str) -> Self {
        let method = if name == "hash" { AccessMethod::Hash } else { AccessMethod::Btree };
        let path = fixture.path(name);
        Self { index: Relation::open(&path).unwrap(), method, bytes: fs::read(path).unwrap() }
    }

    /// Folds the blocks before and after `cut` separately, and merges the folds. Returns `None` if
    /// a page is rejected.
    fn fold(&self, options: &RebuildOptions, cut: u32) -> Option<Rebuild> {
        let fork = self.index.fork();
        let empty = RebuildFold::new(self.method, fork, self.index.version(), options).unwrap();
        let (mut before, mut after) = (empty.clone(), empty);
        for (bytes, block) in self.bytes.chunks(BLOCK).zip(0..) {
            let part = if block < cut { &mut before } else { &mut after };
            part.add(block, Page::parse(bytes).ok()?).ok()?;
        }
        before.merge(after);
        before.finish(fork, &mut Findings::default())
    }
}

#[test]
fn the_estimate_for_a_new_index_is_its_current_size() {
    for fixture in fixtures::all() {
        let rebuild = TestIndex::new(&fixture, "fillfactor").fold(&on_integers(1, Some(30)), 0);
        let Rebuild { rebuilt_size, entries, approximate, waste, .. } = rebuild.unwrap();
        assert_eq!(rebuilt_size, fixture.relation("fillfactor").count("index_size"));
        assert_eq!((entries, approximate, waste), (450, false, Default::default()));
    }
}

#[test]
fn a_model_without_memory_still_gives_the_size_of_a_new_index() {
    let mut options = on_integers(1, Some(30));
    options.max_bytes = Some(0);
    for fixture in fixtures::all() {
        let rebuild = TestIndex::new(&fixture, "fillfactor").fold(&options, 0).unwrap();
        assert_eq!(rebuild.rebuilt_size, fixture.relation("fillfactor").count("index_size"));
    }
}

#[test]
fn the_estimate_does_not_depend_on_how_the_blocks_are_divided_among_folds() {
    for fixture in fixtures::all() {
        for name in ["random", "duplicates", "half_dead", "zero_pages", "hash"] {
            let (index, options) = (TestIndex::new(&fixture, name), on_integers(1, None));
            let whole = index.fold(&options, 0).unwrap();
            for cut in 1..=index.index.fork().block_count() {
                assert_eq!(index.fold(&options, cut).as_ref(), Some(&whole), "{name} at {cut}");
            }
        }
    }
}

#[test]
fn the_map_has_the_pages_that_the_server_counted() {
    for fixture in fixtures::all() {
        let server = fixture.relation("half_dead");
        let rebuild = TestIndex::new(&fixture, "half_dead").fold(&on_integers(1, None), 3).unwrap();
        let map = rebuild.map.unwrap();
        let blocks = |kind| map.cells().iter().map(|it| u64::from(it.blocks(kind))).sum::<u64>();
        let unused = server.count("deleted_pages") + server.count("empty_pages");
        assert!(map.cells().len() <= 4);
        assert_eq!(blocks(BlockKind::Leaf), server.count("leaf_pages"));
        assert_eq!(blocks(BlockKind::Internal), server.count("internal_pages") + 1);
        assert_eq!(blocks(BlockKind::Unused), unused);
        assert_eq!(map.histogram().map(|(_, leaves)| leaves).sum::<u64>(), blocks(BlockKind::Leaf));
        assert_eq!(rebuild.waste.deleted_pages, unused * BLOCK as u64);
    }
}

#[test]
fn old_versions_are_read() {
    for name in ["version2", "version3"] {
        let rebuild = TestIndex::new(&fixtures::for_major(16), name).fold(&on_integers(1, None), 0);
        // The keys are 1 to 1000, without 300 to 800.
        assert_eq!(rebuild.map(|it| (it.entries, it.approximate)), Some((499, false)));
    }
}

#[test]
fn a_missing_definition_makes_the_estimate_approximate_and_a_broken_link_prevents_it() {
    let mut index = TestIndex::new(&fixtures::for_major(16), "ordered");
    let sound = index.fold(&on_integers(1, None), 0).unwrap();
    assert!(!sound.approximate && index.fold(&RebuildOptions::default(), 0).unwrap().approximate);

    // Make the second leaf's right link point back to the first leaf.
    index.bytes[3 * BLOCK - 12] = 1;
    assert_eq!(index.fold(&on_integers(1, None), 0), None);
}

#[test]
fn damaged_items_cause_no_panic_and_no_impossible_figure() {
    let (fixture, mut random) = (fixtures::for_major(16), fastrand::Rng::with_seed(1));
    let options = [RebuildOptions::default(), on_integers(1, Some(10)), on_integers(2, None)];
    for name in ["random", "duplicates", "deleted", "hash"] {
        let (mut index, mut refused) = (TestIndex::new(&fixture, name), 0);
        let sound = index.bytes.clone();
        for turn in 0..1500 {
            index.bytes.copy_from_slice(&sound);
            let start = random.usize(..sound.len() / BLOCK) * BLOCK;
            for _ in 0..random.usize(1..4) {
                let at = if random.bool() { random.usize(12..60) } else { random.usize(..BLOCK) };
                index.bytes[start + at] = random.u8(..);
            }
            match index.fold(&options[turn % 3], 2) {
                Some(rebuild) => assert!(rebuild.entries <= sound.len() as u64 / 6),
                None => refused += 1,
            }
        }
        assert!(refused > 100, "{name}: {refused}");
    }
}
