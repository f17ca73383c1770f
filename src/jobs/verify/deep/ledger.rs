//! The rows of a table or the entries of an index, in a form that can be compared.

use std::ops::Range;

use btree_stats::check::hash;
use pagefile::{BlockNumber, Tid};

use crate::jobs::verify::lost_pages::contains;

/// A table is divided into about this many ranges of blocks, each with a sum of its own.
const RANGES: BlockNumber = 256;
/// The rows of one range must fit in memory. A larger table has more ranges.
pub(super) const MAX_RANGE_BLOCKS: BlockNumber = 2048;

/// A row, or the entry for one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Item {
    /// The root of the row's HOT chain.
    pub row: Tid,
    pub key: u64,
    /// Where the entry is in the index. For a row, this repeats `row`.
    pub place: Tid,
}

pub(super) enum Ledger {
    /// For each range of blocks, the sum of the hashes of its items. Sums do not depend on the order.
    Sums { shift: u32, sums: Vec<u64> },
    /// The items in these ascending ranges of blocks.
    List { blocks: Vec<Range<BlockNumber>>, items: Vec<Item> },
}

impl Ledger {
    pub fn sums(table_blocks: BlockNumber) -> Self {
        let range_blocks = table_blocks.div_ceil(RANGES).next_power_of_two().min(MAX_RANGE_BLOCKS);
        let sums = vec![0; table_blocks.div_ceil(range_blocks) as usize];
        Self::Sums { shift: range_blocks.ilog2(), sums }
    }

    pub fn list(blocks: &[Range<BlockNumber>]) -> Self {
        Self::List { blocks: blocks.to_vec(), items: Vec::new() }
    }

    /// The row must lie within the table.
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
            _ => unreachable!("all chunks of a pass have the same kind of ledger"),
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

    /// The items of a list, in the order of their rows.
    pub fn into_items(self) -> Vec<Item> {
        let Self::List { mut items, .. } = self else { unreachable!("a second pass makes lists") };
        items.sort_unstable();
        items
    }
}
