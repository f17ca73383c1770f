//! Naming the pages of a B-tree whose links disagree, from a summary of every page.
//!
//! Two states look like a missing downlink, and are normal after a crash (see nbtree's README):
//!
//! - An unfinished split. The left half is flagged, and the right half has no downlink yet.
//! - An unfinished deletion. The leaf is half-dead, and its high key names the top of the branch that
//!   has been cut from the tree.

use std::mem;

use pagefile::{BlockNumber, Page};

use super::btree_links::{Bound, UNBOUNDED, bound, for_each_child};
use super::structure::Faults;
use crate::nbtree::inspect_metapage;
use crate::nbtree::page::{BtreePage, Role};
use crate::{BtreeMeta, IndexPageError};

#[derive(Clone, Copy, Debug, Default)]
struct Node {
    /// `None` for the metapage and for a page that is all zeros.
    role: Option<Role>,
    is_root: bool,
    has_unfinished_split: bool,
    level: u32,
    /// 0 if there is none.
    left: BlockNumber,
    right: BlockNumber,
    bound: Bound,
}

impl Node {
    fn is_in_tree(&self) -> bool {
        self.role.is_some_and(|role| role != Role::Deleted)
    }
}

#[derive(Clone, Copy, Debug)]
struct Downlink {
    parent: BlockNumber,
    child: BlockNumber,
    bound: Bound,
}

#[derive(Clone, Debug, Default)]
pub(super) struct BtreeGraph {
    meta: Option<BtreeMeta>,
    /// One for each block.
    nodes: Vec<Node>,
    downlinks: Vec<Downlink>,
    /// Each half-dead leaf, with the top of its branch.
    cut_branches: Vec<(BlockNumber, BlockNumber)>,
}

impl BtreeGraph {
    pub fn add(&mut self, block: BlockNumber, page: Page<'_>) -> Result<(), IndexPageError> {
        if block == 0 {
            self.meta = Some(inspect_metapage(page)?);
        }
        if block == 0 || page.is_new() {
            self.nodes.push(Node::default());
            return Ok(());
        }
        let node = BtreePage::parse(page)?;
        let high_key = node.high_key()?;
        let own_bound = bound(high_key);
        match node.role {
            Role::Internal => for_each_child(node, own_bound, |child, bound| {
                self.downlinks.push(Downlink { parent: block, child, bound });
            })?,
            // Only an empty leaf that is not the last of its level is ever deleted.
            Role::HalfDead => match high_key {
                Some(key) if node.level() == Some(0) && node.data_items().is_empty() => {
                    let top = Some(key.child()).filter(|&top| top != BlockNumber::MAX);
                    self.cut_branches.push((block, top.unwrap_or(block)));
                }
                _ => return Err(IndexPageError::Flags(node.flags())),
            },
            Role::Leaf | Role::Deleted => {}
        }
        self.nodes.push(Node {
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
        self.cut_branches.extend(next.cut_branches);
    }

    pub fn find_faults(&self, faults: &mut Faults<'_>) {
        let Some(meta) = &self.meta else { return };
        let in_tree = || (0..).zip(&self.nodes).filter(|(_, node)| node.is_in_tree());
        for (block, node) in in_tree() {
            self.check_siblings(block, node, faults);
            if node.is_root && block != meta.root {
                faults.report(
                    block,
                    "the page is marked as the root, but the metapage names another",
                );
            }
        }

        let mut is_reached = vec![false; self.nodes.len()];
        if meta.root != 0 {
            self.check_roots(meta, &mut is_reached, faults);
        }
        for &link in &self.downlinks {
            let level = self.nodes[link.parent as usize].level - 1;
            self.check_downlink(link, level, &mut is_reached, faults);
        }
        for &(leaf, top) in &self.cut_branches {
            if self.follow(leaf, top, faults).is_some()
                && mem::replace(&mut is_reached[top as usize], true)
            {
                faults.report(leaf, "the page is half-dead, but its branch is still in the tree");
            }
        }
        // A lost parent leaves hundreds of pages unreachable, and there is nothing wrong with those.
        if faults.is_empty() {
            for (block, _) in in_tree().filter(|&(block, _)| !is_reached[block as usize]) {
                faults
                    .report(block, "no downlink leads to the page, so searches can miss its keys");
            }
        }
    }

    /// The page that a link leads to, if that is part of the tree.
    fn follow(&self, from: BlockNumber, to: BlockNumber, faults: &mut Faults<'_>) -> Option<&Node> {
        match self.nodes.get(to as usize) {
            Some(node) if node.is_in_tree() => return Some(node),
            None => faults.past_end(to, from),
            Some(_) if to == 0 => faults.report(from, "it has a link to the metapage"),
            Some(Node { role: None, .. }) => faults.zero_page(to, from),
            Some(_) => {
                faults
                    .report(to, format_args!("the page is deleted, but block {from} links to it"));
            }
        }
        None
    }

    fn check_siblings(&self, block: BlockNumber, node: &Node, faults: &mut Faults<'_>) {
        for (side, other_side, to) in [("right", "left", node.right), ("left", "right", node.left)]
        {
            if to == 0 {
                continue;
            }
            let Some(sibling) = self.follow(block, to, faults) else { continue };
            let back = if side == "right" { sibling.left } else { sibling.right };
            let fault = if sibling.level != node.level {
                format!("which is on level {}, not {}", sibling.level, node.level)
            } else if back == 0 {
                format!("which has no {other_side} sibling")
            } else if back != block || to == block {
                format!("whose {other_side} link leads to block {back}")
            } else {
                continue;
            };
            faults.report(block, format_args!("its {side} link leads to block {to}, {fault}"));
        }
    }

    fn check_roots(&self, meta: &BtreeMeta, is_reached: &mut [bool], faults: &mut Faults<'_>) {
        let link = Downlink { parent: 0, child: meta.root, bound: UNBOUNDED };
        self.check_downlink(link, meta.level, is_reached, faults);
        // A root that splits loses its mark before the new root exists.
        if let Some(root) = self.follow(0, meta.root, faults)
            && !root.is_root
            && !root.has_unfinished_split
        {
            faults
                .report(meta.root, "the metapage names the page as the root, but it is not marked");
        }
        // The server moves right from a fast root that has been deleted.
        let fast_root = self.nodes.get(meta.fastroot as usize);
        if fast_root.is_none_or(|it| it.role != Some(Role::Deleted))
            && let Some(page) = self.follow(0, meta.fastroot, faults)
            && (page.level != meta.fastlevel || page.left != 0 && self.cut_branches.is_empty())
        {
            let (block, level) = (meta.fastroot, meta.fastlevel);
            faults.report(
                0,
                format_args!("the fast root, block {block}, does not begin level {level}"),
            );
        }
    }

    fn check_downlink(
        &self,
        Downlink { parent, mut child, bound }: Downlink,
        level: u32,
        is_reached: &mut [bool],
        faults: &mut Faults<'_>,
    ) {
        // After an unfinished split, one downlink stands for both halves.
        while let Some(node) = self.follow(parent, child, faults) {
            let fault = if node.level != level {
                format!("which is on level {}, not {level}", node.level)
            } else if mem::replace(&mut is_reached[child as usize], true) {
                "which another downlink leads to as well".to_owned()
            } else if node.has_unfinished_split && node.right != 0 {
                child = node.right;
                continue;
            } else if node.bound != bound && node.role != Some(Role::HalfDead) {
                "whose high key is not the upper bound that this page has for it".to_owned()
            } else {
                return;
            };
            return faults
                .report(parent, format_args!("a downlink leads to block {child}, {fault}"));
        }
    }
}
