//! The first pass over a B-tree, which checks in constant memory whether its links agree.
//!
//! Two facts about each page are stored in two places, and a [`LinkSum`] compares the copies:
//!
//! - Its left sibling and its level. Both the page and that sibling record them. amcheck compares
//!   them in `bt_check_level_from_leftmost`.
//! - Its level and its high key. The parent has the same key in the pivot that follows the
//!   downlink, which is the rule of amcheck's `bt_child_highkey_check`. One key is a copy of the
//!   other, so they can be compared without knowing the sort order.
//!
//! A page has no downlink while it is in the middle of a split or a deletion. That is rare, so the
//! second pass deals with it.

use pagefile::{BlockNumber, Page};

use super::{LinkSum, hash};
use crate::IndexPageError;
use crate::nbtree::inspect_metapage;
use crate::nbtree::page::{BtreePage, Role};
use crate::nbtree::tuple::{Entry, Pivot};

/// A valid tree has at most one page without siblings on each level, and far fewer levels than
/// this.
const MAX_LEVELS: usize = 64;

/// The hash of a page's upper bound. The rightmost page of a level has [`UNBOUNDED`].
pub(super) type BoundHash = u32;
pub(super) const UNBOUNDED: BoundHash = 0;

/// Hashes a high key or a parent's pivot. The block in `t_tid` is left out, because it is the
/// downlink in a parent and is unused in a high key. The offset in `t_tid` is also left out, unless
/// the pivot stores its number of columns there.
pub(super) fn bound(pivot: Option<Pivot<'_>>) -> BoundHash {
    let Some(pivot) = pivot else { return UNBOUNDED };
    let start = if Entry::is_plain(pivot.base()) { 6 } else { 4 };
    (hash((&pivot.base().bytes()[start..], pivot.heap_tid())) as BoundHash).max(UNBOUNDED + 1)
}

/// Calls `visit` with each child of an internal page, and with the upper bound that the child must
/// have.
pub(super) fn for_each_child(
    node: BtreePage<'_>,
    high_key: BoundHash,
    mut visit: impl FnMut(BlockNumber, BoundHash),
) -> Result<(), IndexPageError> {
    let mut items = node.data_items();
    let mut child = node.pivot(items.start)?.child();
    items.next();
    for number in items {
        let pivot = node.pivot(number)?;
        visit(child, bound(Some(pivot)));
        child = pivot.child();
    }
    visit(child, high_key);
    Ok(())
}

#[derive(Hash)]
enum Fact {
    Siblings { left: BlockNumber, right: BlockNumber, level: u32 },
    Child { block: BlockNumber, level: u32, bound: BoundHash, is_root: bool },
}

#[derive(Clone, Debug, Default)]
pub(super) struct BtreeLinkSum {
    sum: LinkSum,
    has_unfinished_work: bool,
    /// The block and level of the fast root, where searches begin.
    fast_root: Option<(BlockNumber, u32)>,
    /// The block and level of each page without siblings. The fast root should be one of them.
    pages_without_siblings: Vec<(BlockNumber, u32)>,
}

impl BtreeLinkSum {
    #[inline]
    pub fn add(&mut self, block: BlockNumber, page: Page<'_>) -> Result<(), IndexPageError> {
        if block == 0 {
            let meta = inspect_metapage(page)?;
            if meta.root != 0 {
                let (block, level) = (meta.root, meta.level);
                self.sum.expect(Fact::Child { block, level, bound: UNBOUNDED, is_root: true });
                self.fast_root = Some((meta.fastroot, meta.fastlevel));
            }
            return Ok(());
        }
        let node = BtreePage::parse(page)?;
        let Some(level) = node.level() else { return Ok(()) };
        let (mut sum, high_key) = (self.sum, bound(node.high_key()?));
        if node.role == Role::Internal {
            for_each_child(node, high_key, |block, bound| {
                sum.expect(Fact::Child { block, level: level - 1, bound, is_root: false });
            })?;
        }
        let is_root = node.root_level().is_some();
        sum.find(Fact::Child { block, level, bound: high_key, is_root });
        let (left, right) = (node.left_sibling(), node.right_sibling());
        if let Some(right) = right {
            sum.expect(Fact::Siblings { left: block, right, level });
        }
        if let Some(left) = left {
            sum.find(Fact::Siblings { left, right: block, level });
        }
        if left.or(right).is_none() && self.pages_without_siblings.len() < MAX_LEVELS {
            self.pages_without_siblings.push((block, level));
        }
        self.sum = sum;
        self.has_unfinished_work |= node.role == Role::HalfDead || node.has_unfinished_split();
        Ok(())
    }

    pub fn merge(&mut self, next: Self) {
        self.sum.merge(next.sum);
        self.has_unfinished_work |= next.has_unfinished_work;
        self.fast_root = self.fast_root.or(next.fast_root);
        self.pages_without_siblings.extend(next.pages_without_siblings);
        self.pages_without_siblings.truncate(MAX_LEVELS);
    }

    /// Whether all links agree. If they do not, the tree may still be valid, and the second pass
    /// decides.
    pub fn agree(&self) -> bool {
        self.sum.is_zero()
            && !self.has_unfinished_work
            && self.fast_root.is_none_or(|page| self.pages_without_siblings.contains(&page))
    }
}
