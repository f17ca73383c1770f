//! Collects the rows of a table or the entries of an index, so that the two can be compared.

use std::ops::Range;

use btree_stats::check::hash;
use pagefile::{BlockNumber, Tid};

use crate::jobs::verify::lost_pages::contains;

/// A table is divided into about this many ranges of blocks, and each range has its own sum.
const RANGES: BlockNumber = 256;
/// The maximum size of a range, so that its rows fit in memory. A large table has more ranges.
pub(super) const MAX_RANGE_BLOCKS: BlockNumber = 2048;

/// A live row, or an index entry that points to one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Item {
    /// The root of the row's HOT chain.
    pub row: Tid,
    /// The hash of the key.
    pub key: u64,
    /// The location of the entry in the index. For a row, this is the same as `row`.
    pub place: Tid,
}

pub(super) enum Collector {
    /// For each range of `1 << shift` blocks, the sum of the hashes of its items. A sum does not
    /// depend on the order in which the items are added.
    Sums { shift: u32, sums: Vec<u64> },
    /// The items themselves, but only those in `blocks`, which is in ascending order.
    List { blocks: Vec<Range<BlockNumber>>, items: Vec<Item> },
}

impl Collector {
    pub fn sums(table_blocks: BlockNumber) -> Self {
        let range_blocks = table_blocks.div_ceil(RANGES).next_power_of_two().min(MAX_RANGE_BLOCKS);
        let sums = vec![0; table_blocks.div_ceil(range_blocks) as usize];
        Self::Sums { shift: range_blocks.ilog2(), sums }
    }

    pub fn list(blocks: &[Range<BlockNumber>]) -> Self {
        Self::List { blocks: blocks.to_vec(), items: Vec::new() }
    }

    /// Adds an item. Its row must be in a block that the table has.
    #[inline]
    pub fn add(&mut self, item: Item) {
        let Tid { block, offset } = item.row;
        match self {
            Self::Sums { shift, sums } => {
                let sum = &mut sums[(block >> *shift) as usize];
                *sum =
                    sum.wrapping_add(hash((u64::from(block) << 16 | u64::from(offset), item.key)));
            }
            Self::List { blocks, items } => {
                items.extend(contains(blocks, block).then_some(item));
            }
        }
    }

    pub fn merge(&mut self, next: Self) {
        match (self, next) {
            (Self::Sums { sums, .. }, Self::Sums { sums: next, .. }) => {
                sums.iter_mut().zip(next).for_each(|(sum, next)| *sum = sum.wrapping_add(next));
            }
            (Self::List { items, .. }, Self::List { items: next, .. }) => items.extend(next),
            _ => unreachable!("all chunks of a pass have the same kind of collector"),
        }
    }

    /// The ranges of blocks whose sums differ.
    pub fn differences(&self, other: &Self) -> Vec<Range<BlockNumber>> {
        let (Self::Sums { shift, sums }, Self::Sums { sums: other, .. }) = (self, other) else {
            unreachable!("a first pass makes sums");
        };
        let differing =
            (0..).zip(sums.iter().zip(other)).filter(|(_, (ours, theirs))| ours != theirs);
        let range = |start: BlockNumber| start..start.saturating_add(1 << shift);
        differing.map(|(number, _): (BlockNumber, _)| range(number << shift)).collect()
    }

    /// Returns the items of a `List`, sorted by row.
    pub fn into_items(self) -> Vec<Item> {
        let Self::List { mut items, .. } = self else { unreachable!("a second pass makes lists") };
        items.sort_unstable();
        items
    }
}
