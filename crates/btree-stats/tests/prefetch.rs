//! Tests of prefetching leaves, in a tree that is built byte by byte with its leaves scattered over
//! the file.

use std::ops::Range;
use std::sync::Arc;

use btree_stats::pagefile::Direction::{self, Backward, Forward};
use btree_stats::pagefile::readstream::StreamOptions;
use btree_stats::pagefile::readstream::sim::{Profile, SimulatedDisk};
use btree_stats::pagefile::{
    Column, Fork, IndexDescriptor, IndexKey, KeyOrder, KeyType, PageChecks,
};
use btree_stats::{Btree, Key};
use tempfile::NamedTempFile;

/// Leaf `k` has the single key `k`, which points to block `k` of the table.
const LEAVES: u32 = 600;
const LEAVES_PER_PARENT: u32 = 100;
const ROOT: u32 = 1;
/// This leaf has no downlink in its parent, as after a crash in the middle of a split.
const ORPHAN: u32 = 250;

fn parent_block(parent: u32) -> u32 {
    2 + parent
}

fn leaf_block(leaf: u32) -> u32 {
    parent_block(LEAVES / LEAVES_PER_PARENT) + leaf * 77 % LEAVES
}

/// Builds a page. Each item is a block and a key. `links` holds the left sibling, the right sibling
/// and the level.
fn page(items: &[(u32, u32)], links: [u32; 3], flags: u32) -> Vec<u8> {
    let mut words = vec![0; 2048];
    let mut upper = 8176;
    for (number, &(block, key)) in items.iter().enumerate() {
        upper -= 16;
        words[6 + number] = 16 << 17 | 1 << 15 | upper;
        words[upper as usize / 4..][..3].copy_from_slice(&[block << 16, 16 << 16 | 1, key]);
    }
    let lower = 24 + 4 * items.len() as u32;
    words[3..5].copy_from_slice(&[upper << 16 | lower, (8192 | 4) << 16 | 8176]);
    words[2044..].copy_from_slice(&[links[0], links[1], links[2], flags]);
    words.into_iter().flat_map(u32::to_le_bytes).collect()
}

/// Builds page `number` of a level on which each page covers `width` keys.
fn sibling(number: u32, width: u32, block: fn(u32) -> u32, items: &[(u32, u32)]) -> Vec<u8> {
    let next_key = Some((number + 1) * width).filter(|&key| key < LEAVES);
    let (left, right) =
        (number.checked_sub(1).map_or(0, block), next_key.map_or(0, |_| block(number + 1)));
    let items: Vec<_> = next_key.map(|key| (0, key)).iter().chain(items).copied().collect();
    page(&items, [left, right, u32::from(width > 1)], u32::from(width == 1))
}

fn index() -> NamedTempFile {
    let parents = 0..LEAVES / LEAVES_PER_PARENT;
    let mut pages = vec![page(&[], [0; 3], 0x08); leaf_block(0) as usize + LEAVES as usize];
    let meta = [0x05_3162, 4, ROOT, 2, ROOT, 2].map(u32::to_le_bytes);
    pages[0][24..48].copy_from_slice(meta.as_flattened());
    let downlinks: Vec<_> =
        parents.clone().map(|it| (parent_block(it), it * LEAVES_PER_PARENT)).collect();
    pages[ROOT as usize] = page(&downlinks, [0, 0, 2], 0x02);
    for parent in parents {
        let leaves =
            (0..LEAVES).filter(|&leaf| leaf / LEAVES_PER_PARENT == parent && leaf != ORPHAN);
        let downlinks: Vec<_> = leaves.map(|leaf| (leaf_block(leaf), leaf)).collect();
        pages[parent_block(parent) as usize] =
            sibling(parent, LEAVES_PER_PARENT, parent_block, &downlinks);
    }
    for leaf in 0..LEAVES {
        pages[leaf_block(leaf) as usize] = sibling(leaf, 1, leaf_block, &[(leaf, leaf)]);
    }
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, pages.concat()).unwrap();
    file
}

/// Scans at most `max_leaves` leaves. Returns their keys, the number of blocks read, and the time
/// on a simulated disk in milliseconds.
fn scan(
    file: &NamedTempFile,
    keys: Range<u32>,
    direction: Direction,
    max_leaves: usize,
) -> (Vec<u32>, u64, u128) {
    let (mut index, mut key) = (IndexDescriptor::default(), IndexKey::default());
    key.order = KeyOrder::Known(KeyType::Oid);
    index.keys.push(key);
    index.columns.extend(Column::new("k", 0, 4, b'i'));
    let disk = SimulatedDisk::new(Profile::CLOUD_VOLUME, 1);
    let fork = Arc::new(Fork::open(file, PageChecks::default()).unwrap());
    let mut tree = Btree::open(fork, &index, &StreamOptions::new().simulated_disk(&disk)).unwrap();

    let [low, high] = [keys.start, keys.end].map(|key| Key::new().value(key.to_le_bytes()));
    let leaves = tree.range(low..high, direction).unwrap().prefetch(true).take(max_leaves);
    let found = leaves.flat_map(Result::unwrap).map(|tid| tid.block).collect();
    (found, tree.io().counters.blocks, disk.elapsed().as_millis())
}

#[test]
fn a_long_scan_overlaps_its_reads_and_reads_no_leaf_beyond_its_range() {
    let file = index();
    for direction in [Forward, Backward] {
        let (mut found, blocks, milliseconds) = scan(&file, 95..505, direction, usize::MAX);
        if direction == Backward {
            found.reverse();
        }
        assert_eq!(found, Vec::from_iter(95..505));
        // Besides the leaves, the scan reads the metapage, one descent, the root again and each
        // parent. A backward scan needs one more leaf to find the end.
        assert!((419..=421).contains(&blocks), "{blocks}");
        // If the reads did not overlap, they would take one millisecond each.
        assert!(milliseconds < 80, "{milliseconds}");
    }
}

#[test]
fn a_scan_that_stops_early_has_read_at_most_twice_its_leaves() {
    let file = index();
    for leaves in [1, 8, 20, 60, 150] {
        let (found, blocks, _) = scan(&file, 0..LEAVES, Forward, leaves);
        assert_eq!(found.len(), leaves);
        assert!(blocks <= 2 * leaves as u64 + 3, "{blocks} for {leaves}");
    }
}
