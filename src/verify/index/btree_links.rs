//! Checks the links between the pages of a B-tree.
//!
//! The first pass needs constant memory. Two facts about each page are stored in two places, and a
//! [`LinkSum`] compares the copies:
//!
//! - Its left sibling and its level. Both the page and that sibling record them. amcheck compares
//!   them in `bt_check_level_from_leftmost`.
//! - Its level and its high key. The parent has the same key in the pivot that follows the
//!   downlink, which is the rule of amcheck's `bt_child_highkey_check`. One key is a copy of the
//!   other, so they can be compared without knowing the sort order.
//!
//! A page has no downlink while it is in the middle of a split or a deletion. That is rare, so the
//! second pass deals with it. That pass keeps a summary of every page, and uses it to find the
//! pages whose links disagree.
//!
//! Two states look like a missing downlink but are normal after a crash. amcheck accepts the same
//! two in `bt_downlink_missing_check`:
//!
//! - An unfinished split. The left half has `BTP_INCOMPLETE_SPLIT`, and the right half has no
//!   downlink until `_bt_finish_split` adds it.
//! - An unfinished deletion. `_bt_mark_page_halfdead` has detached a branch from the tree. Its leaf
//!   is half-dead, and that leaf's high key points to the top page of the branch.

use std::mem;

use btree_stats::IndexPageError;
use pagefile::format::btree::{BtreeMeta, BtreePage, BtreeRole, Pivot};
use pagefile::format::index_page::NO_BLOCK;
use pagefile::{BlockNumber, Page};

use super::evidence::{LinkSum, ProblemSink, hash};

/// A valid tree has at most one page without siblings on each level, and far fewer levels than
/// this.
const MAX_LEVELS: usize = 64;

/// The hash of a page's upper bound. The rightmost page of a level has [`UNBOUNDED`].
type BoundHash = u32;
const UNBOUNDED: BoundHash = 0;

/// Hashes a high key or a parent's pivot, so that the two can be compared.
fn bound(pivot: Option<Pivot<'_>>) -> BoundHash {
    let Some(pivot) = pivot else { return UNBOUNDED };
    (hash((pivot.key_bytes(), pivot.heap_tid())) as BoundHash).max(UNBOUNDED + 1)
}

/// Calls `visit` with each child of an internal page, and with the upper bound that the child must
/// have.
fn for_each_child(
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
enum BtreeFact {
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
            let meta = BtreeMeta::parse(page)?;
            if meta.root != 0 {
                let (block, level) = (meta.root, meta.level);
                self.sum.expect(BtreeFact::Child { block, level, bound: UNBOUNDED, is_root: true });
                self.fast_root = Some((meta.fastroot, meta.fastlevel));
            }
            return Ok(());
        }
        let node = BtreePage::parse(page)?;
        let Some(level) = node.level() else { return Ok(()) };
        let (mut sum, high_key) = (self.sum, bound(node.high_key()?));
        if node.role == BtreeRole::Internal {
            for_each_child(node, high_key, |block, bound| {
                sum.expect(BtreeFact::Child { block, level: level - 1, bound, is_root: false });
            })?;
        }
        let is_root = node.root_level().is_some();
        sum.find(BtreeFact::Child { block, level, bound: high_key, is_root });
        let (left, right) = (node.left_sibling(), node.right_sibling());
        if let Some(right) = right {
            sum.expect(BtreeFact::Siblings { left: block, right, level });
        }
        if let Some(left) = left {
            sum.find(BtreeFact::Siblings { left, right: block, level });
        }
        if left.or(right).is_none() && self.pages_without_siblings.len() < MAX_LEVELS {
            self.pages_without_siblings.push((block, level));
        }
        self.sum = sum;
        self.has_unfinished_work |= node.role == BtreeRole::HalfDead || node.has_unfinished_split();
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

#[derive(Clone, Copy, Debug, Default)]
struct BtreeNode {
    /// This is `None` for the metapage and for a page that is all zeros.
    role: Option<BtreeRole>,
    is_root: bool,
    has_unfinished_split: bool,
    level: u32,
    /// The block of the left sibling, or 0 if there is none. The same goes for `right`.
    left: BlockNumber,
    right: BlockNumber,
    bound: BoundHash,
}

impl BtreeNode {
    fn is_in_tree(&self) -> bool {
        self.role.is_some_and(|role| role != BtreeRole::Deleted)
    }
}

#[derive(Clone, Copy, Debug)]
struct Downlink {
    parent: BlockNumber,
    child: BlockNumber,
    bound: BoundHash,
}

#[derive(Clone, Debug, Default)]
pub(super) struct BtreeGraph {
    meta: Option<BtreeMeta>,
    /// One node for each block.
    nodes: Vec<BtreeNode>,
    downlinks: Vec<Downlink>,
    /// Each half-dead leaf, with the top page of its detached branch.
    detached_branches: Vec<(BlockNumber, BlockNumber)>,
}

impl BtreeGraph {
    pub fn add(&mut self, block: BlockNumber, page: Page<'_>) -> Result<(), IndexPageError> {
        if block == 0 {
            self.meta = Some(BtreeMeta::parse(page)?);
        }
        if block == 0 || page.is_new() {
            self.nodes.push(BtreeNode::default());
            return Ok(());
        }
        let node = BtreePage::parse(page)?;
        let high_key = node.high_key()?;
        let own_bound = bound(high_key);
        match node.role {
            BtreeRole::Internal => for_each_child(node, own_bound, |child, bound| {
                self.downlinks.push(Downlink { parent: block, child, bound });
            })?,
            // `_bt_pagedel` only deletes a leaf that is empty and is not the rightmost one.
            BtreeRole::HalfDead => match high_key {
                Some(key) if node.level() == Some(0) && node.data_items().is_empty() => {
                    let top = Some(key.child()).filter(|&top| top != NO_BLOCK);
                    self.detached_branches.push((block, top.unwrap_or(block)));
                }
                _ => return Err(IndexPageError::Flags(node.flags())),
            },
            BtreeRole::Leaf | BtreeRole::Deleted => {}
        }
        self.nodes.push(BtreeNode {
            role: Some(node.role),
            is_root: node.root_level().is_some(),
            has_unfinished_split: node.has_unfinished_split(),
            level: node.level().unwrap_or(0),
            left: node.left_sibling().unwrap_or(0),
            right: node.right_sibling().unwrap_or(0),
            bound: own_bound,
        });
        Ok(())
    }

    pub fn merge(&mut self, next: Self) {
        self.meta = self.meta.take().or(next.meta);
        self.nodes.extend(next.nodes);
        self.downlinks.extend(next.downlinks);
        self.detached_branches.extend(next.detached_branches);
    }

    pub fn report_problems(&self, reporter: &mut ProblemSink<'_>) {
        let Some(meta) = &self.meta else { return };
        let in_tree = || (0..).zip(&self.nodes).filter(|(_, node)| node.is_in_tree());
        for (block, node) in in_tree() {
            self.check_siblings(block, node, reporter);
            if node.is_root && block != meta.root {
                let why = format!(
                    "the page is marked as the root, but the metapage points to block {}",
                    meta.root
                );
                reporter.report(block, why);
            }
        }

        let mut is_reached = vec![false; self.nodes.len()];
        if meta.root != 0 {
            self.check_roots(meta, &mut is_reached, reporter);
        }
        for &link in &self.downlinks {
            let level = self.nodes[link.parent as usize].level - 1;
            self.check_downlink(link, level, &mut is_reached, reporter);
        }
        for &(leaf, top) in &self.detached_branches {
            if self.follow(leaf, top, reporter).is_some()
                && mem::replace(&mut is_reached[top as usize], true)
            {
                reporter.report(leaf, "the page is half-dead, but its branch still has a downlink");
            }
        }
        // A lost parent leaves hundreds of undamaged pages unreachable. So unreachable pages are
        // reported only if no other problem explains them.
        if reporter.is_empty() {
            for (block, _) in in_tree().filter(|&(block, _)| !is_reached[block as usize]) {
                reporter
                    .report(block, "no downlink leads to the page, so searches can miss its keys");
            }
        }
    }

    /// Returns the target of a link. If the target is not part of the tree, reports a problem
    /// instead.
    fn follow(
        &self,
        from: BlockNumber,
        to: BlockNumber,
        reporter: &mut ProblemSink<'_>,
    ) -> Option<&BtreeNode> {
        match self.nodes.get(to as usize) {
            Some(node) if node.is_in_tree() => return Some(node),
            None => reporter.past_end(to, from),
            Some(_) if to == 0 => {
                reporter.report(from, "it links to the metapage instead of to a page of the tree")
            }
            Some(BtreeNode { role: None, .. }) => reporter.zero_page(to, from),
            Some(_) => {
                reporter
                    .report(to, format_args!("the page is deleted, but block {from} links to it"));
            }
        }
        None
    }

    fn check_siblings(&self, block: BlockNumber, node: &BtreeNode, reporter: &mut ProblemSink<'_>) {
        for (side, other_side, to) in [("right", "left", node.right), ("left", "right", node.left)]
        {
            if to == 0 {
                continue;
            }
            let Some(sibling) = self.follow(block, to, reporter) else { continue };
            let back = if side == "right" { sibling.left } else { sibling.right };
            let why = if sibling.level != node.level {
                format!("which is on level {} instead of level {}", sibling.level, node.level)
            } else if back == 0 {
                format!("which should link back to it but has no {other_side} sibling")
            } else if to == block {
                "which is the page itself".to_owned()
            } else if back != block {
                format!("whose {other_side} link leads to block {back} instead of back to it")
            } else {
                continue;
            };
            reporter.report(block, format_args!("its {side} link leads to block {to}, {why}"));
        }
    }

    fn check_roots(
        &self,
        meta: &BtreeMeta,
        is_reached: &mut [bool],
        reporter: &mut ProblemSink<'_>,
    ) {
        let link = Downlink { parent: 0, child: meta.root, bound: UNBOUNDED };
        self.check_downlink(link, meta.level, is_reached, reporter);
        // When the root splits, it loses its root flag before the new root exists.
        if let Some(root) = self.follow(0, meta.root, reporter)
            && !root.is_root
            && !root.has_unfinished_split
        {
            let why = "the metapage points to this page as the root, but it has no root flag";
            reporter.report(meta.root, why);
        }
        // A deleted fast root is valid, because `_bt_getroot` moves right from it.
        let fast_root = self.nodes.get(meta.fastroot as usize);
        if fast_root.is_none_or(|it| it.role != Some(BtreeRole::Deleted))
            && let Some(page) = self.follow(0, meta.fastroot, reporter)
            && (page.level != meta.fastlevel || page.left != 0 && self.detached_branches.is_empty())
        {
            let (block, level) = (meta.fastroot, meta.fastlevel);
            let why =
                format!("the fast root, block {block}, is not the first page of level {level}");
            reporter.report(0, why);
        }
    }

    fn check_downlink(
        &self,
        Downlink { parent, mut child, bound }: Downlink,
        level: u32,
        is_reached: &mut [bool],
        reporter: &mut ProblemSink<'_>,
    ) {
        // After an unfinished split, one downlink covers both halves.
        while let Some(node) = self.follow(parent, child, reporter) {
            let why = if node.level != level {
                format!("which is on level {} instead of level {level}", node.level)
            } else if mem::replace(&mut is_reached[child as usize], true) {
                "which already has another downlink".to_owned()
            } else if node.has_unfinished_split && node.right != 0 {
                child = node.right;
                continue;
            } else if node.bound != bound && node.role != Some(BtreeRole::HalfDead) {
                "whose high key differs from the upper bound that this page has for it".to_owned()
            } else {
                return;
            };
            return reporter
                .report(parent, format_args!("a downlink leads to block {child}, {why}"));
        }
    }
}
