//! Tests of the cursor, on indexes that real servers wrote. The expected entries follow from the
//! SQL that filled the tables.

use std::fs;
use std::ops::{Bound, RangeBounds};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use btree_stats::pagefile::Direction::{self, Backward, Forward};
use btree_stats::pagefile::readstream::StreamOptions;
use btree_stats::pagefile::{
    Column, Fork, IndexDescriptor, IndexKey, KeyOrder, KeyType, PageChecks, PageSource, ReadError,
    Tid,
};
use btree_stats::{Btree, Cursor, End, Key, KeyError, PageAccesses, Probe};
use fastrand::Rng;
use tempfile::NamedTempFile;
use testkit::fixtures;

/// The number of rows with one integer column that fit on a table page.
const ROWS_PER_PAGE: i32 = 226;
// The offsets of fields in a B-tree page.
const LEFT_LINK: usize = 8176;
const RIGHT_LINK: usize = 8180;
const FLAGS: usize = 8188;
const DELETED_LEAF: u32 = 0x05;
/// The leaves of the index `ordered`, from left to right. Each begins 366 keys after the previous
/// one.
const LEAVES: [u32; 5] = [1, 2, 4, 5, 6];
const ROOT: u32 = 3;

/// Returns the TID of the row with this number, counted from 1.
fn row(number: i32) -> Tid {
    let (block, place) = ((number - 1) / ROWS_PER_PAGE, (number - 1) % ROWS_PER_PAGE);
    Tid { block: block as u32, offset: place as u16 + 1 }
}

fn key(k: i32) -> Key {
    Key::new().value(k.to_le_bytes())
}

fn descriptor(attlen: i16, order: KeyOrder) -> IndexDescriptor {
    let (mut index, mut key) = (IndexDescriptor::default(), IndexKey::default());
    key.order = order;
    index.columns.extend(Column::new("k", 0, attlen, b'i'));
    index.keys.push(key);
    index
}

/// A copy of a fixture's index. It is read without verifying checksums, so that tests can change
/// it.
struct Index {
    bytes: Vec<u8>,
    file: NamedTempFile,
    checks: PageChecks,
}

impl Index {
    fn new(major: u32, name: &str) -> Self {
        let bytes = fs::read(fixtures::for_major(major).path(name)).unwrap();
        Self { bytes, file: NamedTempFile::new().unwrap(), checks: PageChecks::default() }
    }

    fn word(&self, block: u32, at: usize) -> u32 {
        u32::from_le_bytes(*self.bytes[block as usize * 8192 + at..].first_chunk().unwrap())
    }

    fn set(mut self, block: u32, at: usize, word: u32) -> Self {
        self.bytes[block as usize * 8192 + at..][..4].copy_from_slice(&word.to_le_bytes());
        self
    }

    /// Points the root's second downlink at `child`.
    fn downlink(self, child: u32) -> Self {
        let at = self.word(ROOT, 28) as usize & 0x7FFF;
        self.set(ROOT, at, child.rotate_left(16))
    }

    fn fork(&self) -> Arc<Fork> {
        self.file.as_file().write_all_at(&self.bytes, 0).unwrap();
        Arc::new(Fork::open(&self.file, self.checks).unwrap())
    }

    fn tree(&self) -> Btree {
        open(self.fork())
    }
}

fn open(source: impl Into<PageSource>) -> Btree {
    let index = descriptor(4, KeyOrder::Known(KeyType::Int4));
    Btree::open(source, &index, &StreamOptions::new()).unwrap()
}

fn tids(cursor: Cursor<'_>) -> Result<Vec<Tid>, ReadError> {
    Ok(cursor.collect::<Result<Vec<_>, _>>()?.concat())
}

fn rows(keys: impl Iterator<Item = i32>, direction: Direction) -> Vec<Tid> {
    let mut rows: Vec<_> = keys.map(row).collect();
    if direction == Backward {
        rows.reverse();
    }
    rows
}

fn assert_ranges(tree: &mut Btree, keys: &[i32]) {
    let mut random = Rng::with_seed(1);
    for _ in 0..300 {
        let [low, high] = [(); 2].map(|()| {
            // Half of the keys are at the edges of leaves.
            let k = [random.i32(-5..1710), random.i32(0..5) * 366 + random.i32(0..3)];
            let k = random.choice(k).unwrap();
            random.choice([Bound::Included(k), Bound::Excluded(k), Bound::Unbounded]).unwrap()
        });
        let direction = random.choice([Forward, Backward]).unwrap();
        let found = tids(tree.range((low.map(key), high.map(key)), direction).unwrap()).unwrap();
        let expected = rows(keys.iter().copied().filter(|k| (low, high).contains(k)), direction);
        assert_eq!(found, expected, "{low:?} to {high:?}, {direction:?}");
    }
}

#[test]
fn ranges_are_right_in_every_version() {
    for major in testkit::MAJORS {
        assert_ranges(&mut Index::new(major, "ordered").tree(), &Vec::from_iter(1..=1700));
        assert_ranges(&mut Index::new(major, "empty").tree(), &[]);
    }
    for name in ["version2", "version3"] {
        let keys = Vec::from_iter((1..300).chain(801..=1000));
        assert_ranges(&mut Index::new(16, name).tree(), &keys);
    }
}

#[test]
fn a_lookup_finds_all_duplicates_with_and_without_posting_lists() {
    for major in [12, 18] {
        let index = Index::new(major, "duplicates");
        for k in -1..4 {
            let expected = rows((1..=1800).filter(|number| number % 3 == k), Forward);
            assert_eq!(tids(index.tree().lookup(&key(k)).unwrap()).unwrap(), expected);
        }
    }
}

#[test]
fn half_dead_and_deleted_pages_are_skipped() {
    for (major, direction) in [(12, Forward), (12, Backward), (18, Forward), (18, Backward)] {
        // The interrupted VACUUM has left some entries of the deleted rows.
        let mut found = tids(Index::new(major, "half_dead").tree().scan(direction)).unwrap();
        found.retain(|tid| !(row(300)..=row(1500)).contains(tid));
        assert_eq!(found, rows((1..300).chain(1501..=1700), direction));
        assert_eq!(tids(Index::new(major, "deleted").tree().scan(direction)).unwrap().len(), 5);
    }
    // Mark a leaf as deleted, although its parent and its siblings still link to it.
    let index = Index::new(18, "ordered").set(LEAVES[1], FLAGS, DELETED_LEAF);
    assert_ranges(&mut index.tree(), &Vec::from_iter((1..=366).chain(733..=1700)));
}

#[test]
fn a_scan_follows_a_split_that_the_parent_or_a_sibling_does_not_record() {
    // Remove all downlinks from the root except the first.
    let index = Index::new(18, "ordered");
    let lower_and_upper = index.word(ROOT, 12) & 0xFFFF_0000 | 28;
    let mut index = index.set(ROOT, 12, lower_and_upper).set(LEAVES[4], LEFT_LINK, LEAVES[1]);
    index.checks = index.checks.changing();
    assert_ranges(&mut index.tree(), &Vec::from_iter(1..=1700));
}

#[test]
fn a_lookup_costs_one_access_per_level_even_at_the_edge_of_a_leaf() {
    let index = Index::new(18, "ordered");
    for (frames, leaf_reads, internal_reads) in [(7, 5, 2), (1, 1700, 1701)] {
        let source = PageSource::pooled(index.fork(), frames).unwrap();
        let mut tree = open(source.clone());
        (1..=1700).for_each(|k| assert_eq!(tids(tree.lookup(&key(k)).unwrap()).unwrap(), [row(k)]));
        let seen = PageAccesses::of(source.pool().unwrap());
        assert_eq!((seen.leaf_reads, seen.leaf_hits), (leaf_reads, 1700 - leaf_reads));
        assert_eq!(
            (seen.internal_reads, seen.internal_hits),
            (internal_reads, 1701 - internal_reads)
        );
    }
}

#[test]
fn a_probe_reads_no_more_leaves_than_allowed() {
    let mut index = Index::new(18, "ordered");
    // Mark all entries of the first leaf as LP_DEAD.
    for at in (2..=367).map(|item| 20 + 4 * item) {
        let pointer = index.word(LEAVES[0], at);
        index = index.set(LEAVES[0], at, pointer | 3 << 15);
    }
    let probe = |end, leaves, live: std::ops::Range<i32>| {
        let mut tree = index.tree();
        let is_live = |tid| Ok((row(live.start)..row(live.end)).contains(&tid));
        let found = match tree.probe(end, leaves, is_live).unwrap() {
            Probe::Found { tid, value, .. } => Ok((tid, value)),
            other => Err(other),
        };
        // Count the leaves that were read, which are all blocks except the metapage and the root.
        (found, tree.io().counters.blocks - 2)
    };
    let found = |k: i32| Ok((row(k), k.to_le_bytes().to_vec()));
    assert_eq!(probe(End::Lowest, 1, 1..1701), (Err(Probe::GaveUp), 1));
    assert_eq!(probe(End::Lowest, 2, 1..1701), (found(367), 2));
    assert_eq!(probe(End::Highest, 1, 1..1690), (found(1689), 1));
    assert_eq!(probe(End::Highest, 3, 1..400), (Err(Probe::GaveUp), 3));
    assert_eq!(probe(End::Highest, 5, 1..1), (Err(Probe::Empty), 5));
}

#[test]
fn a_key_that_cannot_be_compared_is_refused() {
    let index = Index::new(18, "deleted");
    let foreign = descriptor(-1, KeyOrder::Foreign("collation \"fi_FI\"".into()));
    let mut tree = Btree::open(index.fork(), &foreign, &StreamOptions::new()).unwrap();
    let refusal = tree.range(Key::new().value("25").., Forward).unwrap_err().to_string();
    assert!(refusal.contains("column \"k\"") && refusal.contains("fi_FI"), "{refusal}");
    tree.compare_with(0, <[u8]>::cmp);
    assert_eq!(tids(tree.range(Key::new().value("25").., Forward).unwrap()).unwrap().len(), 3);

    let index = Index::new(18, "ordered");
    let mut tree = index.tree();
    assert!(matches!(tree.lookup(&Key::new()), Err(KeyError::Length { .. })));
    assert!(matches!(tree.lookup(&key(1).null()), Err(KeyError::Length { .. })));
    assert!(matches!(tree.lookup(&Key::new().value([1])), Err(KeyError::Size(_))));
    assert!(matches!(tree.range(Key::new().null().., Forward), Err(KeyError::Null(_))));
}

#[test]
fn a_wrong_link_is_an_error_with_its_block() {
    let ordered = || Index::new(18, "ordered");
    let [first, second, third, fourth, _] = LEAVES;
    for (index, direction, block, cause) in [
        (ordered().set(third, RIGHT_LINK, second), Forward, third, "in a loop"),
        (ordered().set(third, RIGHT_LINK, third), Forward, third, "in a loop"),
        (ordered().set(third, LEFT_LINK, fourth), Backward, third, "in a loop"),
        (ordered().set(second, RIGHT_LINK, fourth), Forward, second, "does not link back"),
        (ordered().set(fourth, LEFT_LINK, second), Backward, fourth, "does not link back"),
        (ordered().set(third, RIGHT_LINK, 7), Forward, third, "block 7, past the end"),
        (ordered().set(third, RIGHT_LINK, 0), Forward, third, "item 1 is malformed"),
        (ordered().downlink(99), Forward, ROOT, "downlink leads to block 99, past the end"),
        (ordered().set(third, LEFT_LINK, 0), Backward, third, "the first leaf is block"),
        (ordered().set(0, 40, third).set(0, 44, 0), Forward, 0, "as the first leaf"),
        (ordered().downlink(0), Forward, ROOT, "the metapage"),
        (ordered().downlink(ROOT), Forward, ROOT, "on level 1 instead of level 0"),
        (ordered().set(0, 40, first), Forward, 0, "on level 0 instead of level 1"),
    ] {
        let outcome = tids(index.tree().range(key(400).., direction).unwrap());
        let Err(ReadError::Damaged(problem)) = outcome else { panic!("{cause}: {outcome:?}") };
        assert!(problem.block == Some(block) && problem.message.contains(cause), "{problem}");
    }
}

#[test]
fn random_damage_never_causes_a_panic_or_an_endless_walk() {
    let (mut random, mut refused) = (Rng::with_seed(1), 0);
    let (int4, text) = ((4, KeyType::Int4), (-1, KeyType::Text));
    for (name, (attlen, key_type)) in [("duplicates", int4), ("half_dead", int4), ("deleted", text)]
    {
        let (mut index, described) =
            (Index::new(18, name), descriptor(attlen, KeyOrder::Known(key_type)));
        let sound = index.bytes.clone();
        for turn in 0..800 {
            index.bytes.clone_from(&sound);
            for _ in 0..4 {
                let at = [random.usize(12..60), random.usize(8130..8192), random.usize(..8192)];
                let at = random.usize(..sound.len() / 8192) * 8192 + random.choice(at).unwrap();
                index.bytes[at] = [random.u8(..), random.u8(..8)][turn % 2];
            }
            index.checks = [PageChecks::default(), index.checks.changing()][turn / 2 % 2];
            let Ok(mut tree) = Btree::open(index.fork(), &described, &StreamOptions::new()) else {
                continue;
            };
            for direction in [Forward, Backward] {
                refused += u32::from(tids(tree.scan(direction)).is_err());
                refused +=
                    u32::from(tids(tree.range(key(1)..key(1600), direction).unwrap()).is_err());
            }
            refused += u32::from(tree.probe(End::Highest, 9, |_| Ok(false)).is_err());
        }
    }
    assert!(refused > 1000, "{refused}");
}
