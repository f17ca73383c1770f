//! Whether the links of a B-tree agree, in constant memory.
//!
//! Two facts about each page are known in two places:
//!
//! - who its left sibling is, and on which level: the page says so, and so does that sibling;
//! - its level and its high key: the page has them, and so has its parent, in the pivot that follows
//!   the downlink. That is the rule of amcheck's `bt_child_highkey_check`. The two keys are copies of
//!   each other, so this needs no knowledge of their order.
//!
//! A page that is in the middle of a split or a deletion lacks its downlink. That is rare, and is left
//! to the second pass.

use pagefile::{BlockNumber, Page};

use super::{Balance, hash};
use crate::IndexPageError;
use crate::nbtree::inspect_metapage;
use crate::nbtree::page::{BtreePage, Role};
use crate::nbtree::tuple::{Entry, Pivot};

/// A tree has at most one page without siblings on each level, and far fewer levels than this.
const MAX_LEVELS: usize = 64;

/// The hash of a page's upper bound. The last page of a level has none.
pub(super) type Bound = u32;
pub(super) const UNBOUNDED: Bound = 0;

/// Leaves out `t_tid`'s block, which is the downlink in a parent and unused in a high key. Its offset
/// is unused too, unless the pivot keeps its number of columns there.
pub(super) fn bound(pivot: Option<Pivot<'_>>) -> Bound {
    let Some(pivot) = pivot else { return UNBOUNDED };
    let start = if Entry::is_plain(pivot.base()) { 6 } else { 4 };
    (hash((&pivot.base().bytes()[start..], pivot.heap_tid())) as Bound).max(UNBOUNDED + 1)
}

/// Calls `visit` with each child of an internal page, and the bound that the child must have.
pub(super) fn for_each_child(
    node: BtreePage<'_>,
    high_key: Bound,
    mut visit: impl FnMut(BlockNumber, Bound),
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
    Child { block: BlockNumber, level: u32, bound: Bound, is_root: bool },
}

#[derive(Clone, Debug, Default)]
pub(super) struct BtreeBalance {
    balance: Balance,
    has_unfinished_work: bool,
    /// Where searches begin: its block and level.
    fast_root: Option<(BlockNumber, u32)>,
    /// The pages without siblings, of which the fast root should be one.
    lone_pages: Vec<(BlockNumber, u32)>,
}

impl BtreeBalance {
    #[inline]
    pub fn add(&mut self, block: BlockNumber, page: Page<'_>) -> Result<(), IndexPageError> {
        if block == 0 {
            let meta = inspect_metapage(page)?;
            if meta.root != 0 {
                let (block, level) = (meta.root, meta.level);
                self.balance.expect(Fact::Child { block, level, bound: UNBOUNDED, is_root: true });
                self.fast_root = Some((meta.fastroot, meta.fastlevel));
            }
            return Ok(());
        }
        let node = BtreePage::parse(page)?;
        let Some(level) = node.level() else { return Ok(()) };
        let (mut balance, high_key) = (self.balance, bound(node.high_key()?));
        if node.role == Role::Internal {
            for_each_child(node, high_key, |block, bound| {
                balance.expect(Fact::Child { block, level: level - 1, bound, is_root: false });
            })?;
        }
        let is_root = node.root_level().is_some();
        balance.find(Fact::Child { block, level, bound: high_key, is_root });
        let (left, right) = (node.left_sibling(), node.right_sibling());
        if let Some(right) = right {
            balance.expect(Fact::Siblings { left: block, right, level });
        }
        if let Some(left) = left {
            balance.find(Fact::Siblings { left, right: block, level });
        }
        if left.or(right).is_none() && self.lone_pages.len() < MAX_LEVELS {
            self.lone_pages.push((block, level));
        }
        self.balance = balance;
        self.has_unfinished_work |= node.role == Role::HalfDead || node.has_unfinished_split();
        Ok(())
    }

    pub fn merge(&mut self, next: Self) {
        self.balance.merge(next.balance);
        self.has_unfinished_work |= next.has_unfinished_work;
        self.fast_root = self.fast_root.or(next.fast_root);
        self.lone_pages.extend(next.lone_pages);
        self.lone_pages.truncate(MAX_LEVELS);
    }

    /// If this is false, the tree can still be sound.
    pub fn agree(&self) -> bool {
        self.balance.is_even()
            && !self.has_unfinished_work
            && self.fast_root.is_none_or(|page| self.lone_pages.contains(&page))
    }
}
