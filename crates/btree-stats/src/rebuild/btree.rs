//! The size of a rebuilt B-tree, from its leaves in physical order.
//!
//! A build takes its entries in key order. So leaves are summarised and kept, and then packed along
//! their sibling links, which gives the server's page count. If their summaries outgrow a fixed
//! budget they are packed early, in shorter chains. That costs a fraction of a percent, unless
//! long keys with many duplicates span the gaps between chains. The result is then approximate.

use std::sync::Arc;

use pagefile::release::Release;
use pagefile::{BlockNumber, Page};

use super::build::{Build, Built};
use super::keys::{self, Truncation};
use super::leaves::Leaves;
use super::map::{BlockKind, BlockUse};
use super::runs::Contents;
use super::{Dead, Estimate, RebuildOptions, Subject, Waste, item_space};
use crate::IndexPageError;
use crate::nbtree::inspect_metapage;
use crate::nbtree::page::{BtreePage, Role};

const DEFAULT_FILLFACTOR: u8 = 90;

/// The bytes of summaries that all the folds of one index may keep for each of its blocks. That is
/// enough for leaves with up to ten runs, which are the ones that need to be packed in key order.
const BUDGET_PER_BLOCK: u64 = 128;
/// The lower limit holds 1,250 leaves of any kind.
const MIN_BUDGET: u64 = 4 << 20;
const MAX_BUDGET: u64 = 24 << 20;
/// A fold's share of the budget goes by its blocks, and it can expect about this many.
const EXPECTED_BLOCKS: u64 = 2048;

#[derive(Clone, Debug)]
pub(super) struct BtreeModel {
    subject: Subject,
    truncation: Arc<Truncation>,
    dead_rows: Dead,
    waiting: Leaves,
    /// Whether a build may deduplicate can be up to the metapage, which only one fold sees. Then
    /// both are made.
    plain: Option<Build>,
    deduplicated: Option<Build>,
    all_equal_image: bool,
    contents: Contents,
    links: LinkCheck,
    blocks: u64,
    deleted: u64,
    zero: u64,
}

impl BtreeModel {
    pub fn new(subject: Subject, options: &RebuildOptions) -> Self {
        let index = options.descriptor.as_ref();
        let release = Release::nearest(subject.version);
        let may_deduplicate = release.deduplicates
            && (release.deduplicates_catalogs || !options.system_catalog)
            && options.equal_images != Some(false)
            && index.is_none_or(|it| !it.unique && it.deduplicate_items != Some(false));
        let must_deduplicate = may_deduplicate
            && options.equal_images.unwrap_or_else(|| index.is_some_and(keys::are_images_equal));
        let fillfactor = options.fillfactor().unwrap_or(DEFAULT_FILLFACTOR);
        let build = |deduplicates| Build::new(subject.block_size, fillfactor, deduplicates);
        Self {
            subject,
            truncation: Arc::new(Truncation::of(index)),
            dead_rows: options.dead_rows.clone(),
            waiting: Leaves::default(),
            plain: (!must_deduplicate).then(|| build(false)),
            deduplicated: may_deduplicate.then(|| build(true)),
            all_equal_image: false,
            contents: Contents::default(),
            links: LinkCheck::default(),
            blocks: 0,
            deleted: 0,
            zero: 0,
        }
    }

    pub fn add(&mut self, block: BlockNumber, page: Page<'_>) -> Result<BlockUse, IndexPageError> {
        let usage = if page.is_new() {
            self.zero += 1;
            BlockUse::whole(BlockKind::Unused)
        } else if block == 0 {
            self.all_equal_image = inspect_metapage(page)?.allequalimage;
            BlockUse::whole(BlockKind::Internal)
        } else {
            self.add_node(block, page)?
        };
        self.blocks += 1;
        self.keep_to_budget();
        Ok(usage)
    }

    fn add_node(&mut self, block: BlockNumber, page: Page<'_>) -> Result<BlockUse, IndexPageError> {
        let node = BtreePage::parse(page)?;
        if matches!(node.role, Role::Leaf | Role::HalfDead) {
            let contents =
                self.waiting.push(block, page, node, &self.truncation, &self.dead_rows)?;
            self.contents.add(contents);
            self.links.add(node.left_sibling(), block, node.right_sibling());
            if node.role == Role::Leaf {
                return Ok(BlockUse::leaf(page, contents.dead_bytes));
            }
        }
        if node.role == Role::Internal {
            return Ok(BlockUse::whole(BlockKind::Internal));
        }
        self.deleted += 1;
        Ok(BlockUse::whole(BlockKind::Unused))
    }

    pub fn merge(&mut self, next: Self) {
        self.waiting.append(next.waiting);
        let theirs = next.plain.into_iter().chain(next.deduplicated);
        self.plain
            .iter_mut()
            .chain(&mut self.deduplicated)
            .zip(theirs)
            .for_each(|(ours, theirs)| ours.merge(theirs));
        self.all_equal_image |= next.all_equal_image;
        self.contents.add(next.contents);
        self.links.merge(next.links);
        self.blocks += next.blocks;
        self.deleted += next.deleted;
        self.zero += next.zero;
        self.keep_to_budget();
    }

    fn keep_to_budget(&mut self) {
        let all = u64::from(self.subject.block_count);
        let ours = self.blocks.max(EXPECTED_BLOCKS).min(all);
        let budget = (all * BUDGET_PER_BLOCK).clamp(MIN_BUDGET, MAX_BUDGET);
        if self.waiting.bytes() as u64 * all > budget * ours {
            self.pack_waiting();
        }
    }

    fn pack_waiting(&mut self) {
        self.waiting.drain(|leaf, runs| {
            for build in self.plain.iter_mut().chain(&mut self.deduplicated) {
                build.add(leaf, runs);
            }
        });
    }

    pub fn finish(mut self) -> Estimate {
        if self.deduplicated.is_some() && self.all_equal_image {
            self.plain = None;
        }
        self.pack_waiting();
        let build = self.plain.take().or(self.deduplicated.take());
        let built = build.expect("one of the builds is always made").finish();
        let is_whole = self.links.is_whole();
        // Where leaves are missing, the zeros are likely to be they, yet unwritten.
        let (lost, unused) = if is_whole { (0, self.zero) } else { (self.zero, 0) };
        Estimate {
            pages: 1 + built.pages + lost,
            entries: self.contents.rows,
            needs_analyze: false,
            is_exact: is_whole
                && built.is_exact
                && !matches!(*self.truncation, Truncation::Unknown),
            waste: self.waste(built, self.deleted + unused),
        }
    }

    fn waste(&self, built: Built, unused_pages: u64) -> Waste {
        let block_size = self.subject.block_size as u64;
        // Bytes of entries cost more than themselves, by the room that a new leaf has around them.
        let cost = match built.leaf_pages {
            ..=1 => block_size as f64 / item_space(self.subject.block_size) as f64,
            pages => (pages * block_size) as f64 / built.leaf_bytes as f64,
        };
        let unmerged = self.contents.live_bytes.saturating_sub(built.leaf_bytes);
        Waste {
            deleted_pages: unused_pages * block_size,
            dead_entries: (self.contents.dead_bytes as f64 * cost) as u64,
            duplicates: (unmerged as f64 * cost) as u64,
            sparse_leaves: 0,
        }
    }
}

/// Tells, in constant memory, whether each leaf is the left sibling of its right sibling.
#[derive(Clone, Copy, Debug, Default)]
struct LinkCheck {
    /// Each link is added from its left end and subtracted from its right.
    balance: u64,
    leaves: u64,
    leftmost: u64,
}

impl LinkCheck {
    fn add(&mut self, left: Option<BlockNumber>, block: BlockNumber, right: Option<BlockNumber>) {
        // Scrambled, so that two wrong links do not cancel.
        let link = |from: BlockNumber, to: BlockNumber| {
            let bits = (u64::from(from) << 32 | u64::from(to)).wrapping_mul(0x9E37_79B9_7F4A_7C15);
            (bits ^ bits >> 32).wrapping_mul(0x9E37_79B9_7F4A_7C15)
        };
        let (outward, inward) =
            (right.map_or(0, |to| link(block, to)), left.map_or(0, |from| link(from, block)));
        let leftmost = u64::from(left.is_none());
        self.merge(Self { balance: outward.wrapping_sub(inward), leaves: 1, leftmost });
    }

    fn merge(&mut self, other: Self) {
        self.balance = self.balance.wrapping_add(other.balance);
        self.leaves += other.leaves;
        self.leftmost += other.leftmost;
    }

    fn is_whole(&self) -> bool {
        self.balance == 0 && self.leftmost == self.leaves.min(1)
    }
}
