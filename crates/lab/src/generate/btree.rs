//! A B-tree of the keys 0, 1, 2 and so on.

use std::ops::Range;
use std::path::Path;
use std::{fmt, iter};

use fastrand::Rng;
use serde_json::{Value, json};

use super::{HEADER_SIZE, LINE_POINTER_SIZE, Page, Tid, Writer, tid_bytes, words};
use crate::BLOCK_SIZE;

const MAGIC: u32 = 0x05_3162;
const BTP_LEAF: u32 = 1;
const BTP_ROOT: u32 = 2;
const BTP_META: u32 = 8;
const INDEX_ALT_TID_MASK: u16 = 0x2000;
const TUPLE_HEADER_SIZE: usize = 8;
const CAPACITY: usize = BLOCK_SIZE - HEADER_SIZE - 16;

/// How an index got its entries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Built {
    /// By `CREATE INDEX`.
    InOrder,
    /// One at a time, in random order.
    ByRandomInserts,
}

impl fmt::Display for Built {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::InOrder { "ordered" } else { "random" })
    }
}

/// A page that is planned but not yet written.
struct Node {
    block: u32,
    /// Its keys, or for an internal page the positions of its children in the level below.
    members: Range<usize>,
    lowest_key: usize,
}

struct Tree<F> {
    tuple_size: usize,
    /// Plans the levels from the leaves up. The pages of each level are in key order.
    levels: Vec<Vec<Node>>,
    tid_of: F,
}

/// Returns what `pgstatindex` would say. Keys are padded to `key_size`, a multiple of 8.
pub(crate) fn write(
    path: &Path,
    rows: u64,
    key_size: usize,
    built: Built,
    tid_of: impl Fn(u64) -> Tid,
) -> Value {
    let tuple_size = TUPLE_HEADER_SIZE + key_size;
    let tree = Tree { tuple_size, levels: plan(rows as usize, tuple_size, built), tid_of };
    let (height, leaves) = (tree.levels.len() as u32 - 1, &tree.levels[0]);
    let root = tree.levels[height as usize][0].block;

    let mut writer = Writer::create(path);
    let mut metapage = Page::new(&words(&[0, 0, 0, BTP_META]));
    metapage.append(&words(&[MAGIC, 4, root, height, root, height, 0, 0, 0, 0, 0, 0]));
    writer.push(metapage);
    let mut free_leaf_bytes = 0;
    for (level, nodes) in tree.levels.iter().enumerate() {
        let mut places: Vec<_> = (0..nodes.len()).collect();
        places.sort_by_key(|&place| nodes[place].block);
        for page in places.into_iter().map(|place| tree.page(level, place)) {
            free_leaf_bytes += if level == 0 { page.free_bytes() } else { 0 };
            writer.push(page);
        }
    }
    writer.flush();

    let backward = leaves.windows(2).filter(|pair| pair[1].block < pair[0].block).count();
    let percent = |part: usize, whole: usize| (part as f64 / whole as f64 * 1e4).round() / 100.0;
    let leaf_bytes = leaves.len() * CAPACITY;
    json!({
        "tree_level": height,
        "index_size": u64::from(writer.blocks) * BLOCK_SIZE as u64,
        "root_block_no": root,
        "internal_pages": writer.blocks as usize - 1 - leaves.len(),
        "leaf_pages": leaves.len(),
        "avg_leaf_density": percent(leaf_bytes - free_leaf_bytes, leaf_bytes),
        "leaf_fragmentation": percent(backward, leaves.len()),
    })
}

fn plan(rows: usize, tuple_size: usize, built: Built) -> Vec<Vec<Node>> {
    let (mut random, mut levels) = (Rng::with_seed(1), Vec::<Vec<Node>>::new());
    let mut next_block = 1;
    while levels.last().is_none_or(|top| top.len() > 1) {
        let below = levels.last();
        let (count, mut start) = (below.map_or(rows, Vec::len), 0);
        let members = iter::from_fn(|| {
            let percent = match (below, built) {
                (Some(_), _) => 70,
                (None, Built::InOrder) => 90,
                // This range gives 71.5%, the mean density after random inserts.
                (None, Built::ByRandomInserts) => random.usize(50..=93),
            };
            let len =
                (CAPACITY * percent / 100 / (tuple_size + LINE_POINTER_SIZE)).min(count - start);
            start += len;
            (len > 0).then(|| start - len..start)
        });
        let members: Vec<_> = members.collect();
        let mut blocks: Vec<_> = (next_block..).take(members.len()).collect();
        next_block += blocks.len() as u32;
        if built == Built::ByRandomInserts {
            random.shuffle(&mut blocks);
        }
        let node = |(members, block): (Range<usize>, u32)| {
            let lowest_key = below.map_or(members.start, |below| below[members.start].lowest_key);
            Node { block, members, lowest_key }
        };
        levels.push(members.into_iter().zip(blocks).map(node).collect());
    }
    levels
}

impl<F: Fn(u64) -> Tid> Tree<F> {
    fn page(&self, level: usize, place: usize) -> Page {
        let nodes = &self.levels[level];
        let (left, right) = (place.checked_sub(1).map(|left| &nodes[left]), nodes.get(place + 1));
        let [left_block, right_block] = [left, right].map(|it| it.map_or(0, |it| it.block));
        let flags = u32::from(level == 0) * BTP_LEAF + u32::from(nodes.len() == 1) * BTP_ROOT;
        let mut page = Page::new(&words(&[left_block, right_block, level as u32, flags]));
        if let Some(right) = right {
            self.add_pivot(&mut page, 0, Some(right.lowest_key));
        }
        for (index, member) in nodes[place].members.clone().enumerate() {
            if level == 0 {
                let (tid, info) = (tid_bytes((self.tid_of)(member as u64)), self.tuple_size as u16);
                let key = (member as u64).to_le_bytes();
                page.add(self.tuple_size, &[&tid, &info.to_le_bytes(), &key]);
            } else {
                let child = &self.levels[level - 1][member];
                self.add_pivot(&mut page, child.block, (index > 0).then_some(child.lowest_key));
            }
        }
        page
    }

    /// Adds a pivot tuple. One without a key means minus infinity. The offset of its TID holds the
    /// number of key columns.
    fn add_pivot(&self, page: &mut Page, child: u32, key: Option<usize>) {
        let size = key.map_or(TUPLE_HEADER_SIZE, |_| self.tuple_size);
        let (tid, info) =
            (tid_bytes((child, key.is_some().into())), size as u16 | INDEX_ALT_TID_MASK);
        let key = key.map_or(Vec::new(), |key| (key as u64).to_le_bytes().into());
        page.add(size, &[&tid, &info.to_le_bytes(), &key]);
    }
}
