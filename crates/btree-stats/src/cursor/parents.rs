//! The walk along level 1 that tells which leaves a scan will come to.

use pagefile::{BlockNumber, Direction};

use super::Btree;
use super::order::Order;
use super::span::Span;
use super::walk::{Node, Trail};

/// A scan that is short, or finds its pages in the pool, should not pay for a second descent and a
/// stream. This is more reads than a descent takes.
const READS_BEFORE_LOOKING_AHEAD: u64 = 8;
/// The next parent is read when fewer leaves than this are foreseen.
const FEWEST_FORESEEN: usize = 64;

/// Whatever goes wrong here only ends the look-ahead. The scan reports the damage that it meets.
#[derive(Debug)]
pub(super) enum Parents {
    /// Until the tree has made this many reads. The scan has passed this many leaves.
    Waiting {
        until_reads: u64,
        leaves: u32,
    },
    /// The downlinks of this page have been foreseen.
    On(Node, Trail),
    Done,
}

impl Parents {
    pub fn new(tree: &Btree) -> Self {
        let until_reads = tree.io().counters.reads + READS_BEFORE_LOOKING_AHEAD;
        Self::Waiting { until_reads, leaves: 0 }
    }

    /// Called as the scan is about to leave `leaf`.
    pub fn foresee(&mut self, tree: &mut Btree, span: &Span, way: Direction, leaf: BlockNumber) {
        *self = match std::mem::replace(self, Self::Done) {
            Self::Waiting { until_reads, leaves } if tree.io().counters.reads < until_reads => {
                Self::Waiting { until_reads, leaves: leaves + 1 }
            }
            Self::Waiting { leaves, .. } => {
                Self::start(tree, span, way, leaf, leaves).unwrap_or(Self::Done)
            }
            Self::On(parent, trail) if tree.walker.foreseen() < FEWEST_FORESEEN => {
                Self::step(tree, span, way, parent, trail).unwrap_or(Self::Done)
            }
            unchanged => unchanged,
        };
    }

    fn start(
        Btree { walker, order, .. }: &mut Btree,
        span: &Span,
        way: Direction,
        leaf: BlockNumber,
        passed: u32,
    ) -> Option<Self> {
        let mut parent = walker.descend(1, |it| span.begins_right_of(it, way, order)).ok()??;
        let mut trail = Trail::default();
        // That is the parent of the scan's first leaf. No parent has fewer than one child.
        for _ in 0..=passed {
            let (children, is_last) = children(&parent, span, way, order)?;
            if let Some(at) = children.iter().position(|&child| child == leaf) {
                walker.foresee(&children[at + 1..]);
                return (!is_last).then_some(Self::On(parent, trail));
            }
            parent = walker.sibling(parent, way, &mut trail).ok()??;
        }
        None
    }

    fn step(
        Btree { walker, order, .. }: &mut Btree,
        span: &Span,
        way: Direction,
        parent: Node,
        mut trail: Trail,
    ) -> Option<Self> {
        let parent = walker.sibling(parent, way, &mut trail).ok()??;
        let (children, is_last) = children(&parent, span, way, order)?;
        walker.foresee(&children);
        (!is_last).then_some(Self::On(parent, trail))
    }
}

/// In the scan's order, and up to its end. Also says whether that is among them.
fn children(
    parent: &Node,
    span: &Span,
    way: Direction,
    order: &Order,
) -> Option<(Vec<BlockNumber>, bool)> {
    let (page, mut children) = (parent.view(), Vec::new());
    let mut items = page.data_items();
    let first = items.start;
    while let Some(number) =
        if way == Direction::Forward { items.next() } else { items.next_back() }
    {
        // A pivot lies between its own child and the one before.
        let pivot = page.pivot(number).ok()?;
        let is_end = number != first && span.ends_before(pivot, way, order).ok()?;
        if !is_end || way == Direction::Backward {
            children.push(pivot.child());
        }
        if is_end {
            return Some((children, true));
        }
    }
    Some((children, false))
}
