//! Walks along level 1 of the tree to predict the leaves that a scan will reach.

use pagefile::{BlockNumber, Direction};

use super::Btree;
use super::key_range::KeyRange;
use super::order::Order;
use super::walk::{Node, VisitedBlocks};

/// A scan should not pay for a second descent and a stream if it is short, or if it finds its pages
/// in the pool. This number is more than the reads of one descent.
const READS_BEFORE_LOOKING_AHEAD: u64 = 8;
/// The next parent is read when fewer predicted leaves than this remain.
const MIN_PREDICTED: usize = 64;

/// The state of the walk. An error here only ends the prefetching, because the scan itself reports
/// any damage that it reaches.
#[derive(Debug)]
pub(super) enum Parents {
    /// Prefetching starts when the tree has made `until_reads` reads. So far the scan has passed
    /// `leaves` leaves.
    Waiting {
        until_reads: u64,
        leaves: u32,
    },
    /// The children of this page have been predicted.
    On(Node, VisitedBlocks),
    Done,
}

impl Parents {
    pub fn new(tree: &Btree) -> Self {
        let until_reads = tree.io().counters.reads + READS_BEFORE_LOOKING_AHEAD;
        Self::Waiting { until_reads, leaves: 0 }
    }

    /// Predicts more leaves if they are needed. Call this when the scan is about to leave `leaf`.
    pub fn predict(
        &mut self,
        tree: &mut Btree,
        range: &KeyRange,
        direction: Direction,
        leaf: BlockNumber,
    ) {
        *self = match std::mem::replace(self, Self::Done) {
            Self::Waiting { until_reads, leaves } if tree.io().counters.reads < until_reads => {
                Self::Waiting { until_reads, leaves: leaves + 1 }
            }
            Self::Waiting { leaves, .. } => {
                Self::start(tree, range, direction, leaf, leaves).unwrap_or(Self::Done)
            }
            Self::On(parent, visited) if tree.walker.predicted() < MIN_PREDICTED => {
                Self::step(tree, range, direction, parent, visited).unwrap_or(Self::Done)
            }
            unchanged => unchanged,
        };
    }

    fn start(
        Btree { walker, order, .. }: &mut Btree,
        range: &KeyRange,
        direction: Direction,
        leaf: BlockNumber,
        passed: u32,
    ) -> Option<Self> {
        let mut parent =
            walker.descend(1, |it| range.begins_right_of(it, direction, order)).ok()??;
        let mut visited = VisitedBlocks::default();
        // The descent found the parent of the scan's first leaf. Every parent has at least one
        // child, so the parent of `leaf` is at most `passed` steps away.
        for _ in 0..=passed {
            let (children, is_last) = children(&parent, range, direction, order)?;
            if let Some(at) = children.iter().position(|&child| child == leaf) {
                walker.predict(&children[at + 1..]);
                return (!is_last).then_some(Self::On(parent, visited));
            }
            parent = walker.sibling(parent, direction, &mut visited).ok()??;
        }
        None
    }

    fn step(
        Btree { walker, order, .. }: &mut Btree,
        range: &KeyRange,
        direction: Direction,
        parent: Node,
        mut visited: VisitedBlocks,
    ) -> Option<Self> {
        let parent = walker.sibling(parent, direction, &mut visited).ok()??;
        let (children, is_last) = children(&parent, range, direction, order)?;
        walker.predict(&children);
        (!is_last).then_some(Self::On(parent, visited))
    }
}

/// Returns the children of `parent` in the scan's order, up to the end of the range. Also returns
/// whether the range ends among them.
fn children(
    parent: &Node,
    range: &KeyRange,
    direction: Direction,
    order: &Order,
) -> Option<(Vec<BlockNumber>, bool)> {
    let (page, mut children) = (parent.view(), Vec::new());
    let mut items = page.data_items();
    let first = items.start;
    while let Some(number) =
        if direction == Direction::Forward { items.next() } else { items.next_back() }
    {
        // A pivot separates its own child from the child before it.
        let pivot = page.pivot(number).ok()?;
        let is_end = number != first && range.ends_before(pivot, direction, order).ok()?;
        if !is_end || direction == Direction::Backward {
            children.push(pivot.child());
        }
        if is_end {
            return Some((children, true));
        }
    }
    Some((children, false))
}
