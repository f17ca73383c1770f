//! Estimates the size of a rebuilt B-tree from its leaves, which arrive in physical order.
//!
//! The server's `_bt_load` receives the entries in key order. So the model keeps a summary of each
//! leaf, and at the end packs the summaries in the order of their sibling links. This gives the
//! same number of pages as the server.
//!
//! If the summaries exceed a fixed memory budget, they are packed early, in shorter chains of
//! siblings. The error is a fraction of a percent, unless long keys with many duplicates continue
//! from one chain to another. In that case the result is marked as approximate.

mod build;
mod leaves;

use std::sync::Arc;

use pagefile::format::btree::{BtreeMeta, BtreePage, BtreeRole};
use pagefile::release::Release;
use pagefile::{BlockNumber, Page};

use self::build::{Build, BuildResult};
use self::leaves::{LeafInput, LeafTotals, Leaves, Truncation};
use super::model::BlockUse;
use super::model::{
    IndexInfo, ModelResult, OptionalDeadRows, RebuildOptions, Waste, hash_of, item_space,
};
use crate::IndexPageError;

/// `BTREE_DEFAULT_FILLFACTOR`.
const DEFAULT_FILLFACTOR: u8 = 90;

/// The bytes of summaries that all folds of one index may keep, for each block of the index. This
/// is enough for leaves with up to ten runs, and those are the leaves that must be packed in key
/// order to get an accurate result.
const BUDGET_PER_BLOCK: u64 = 128;
/// The minimum budget holds the summaries of 1,250 leaves, whatever they contain.
const MIN_BUDGET: u64 = 4 << 20;
const MAX_BUDGET: u64 = 24 << 20;
/// A fold's share of the budget is proportional to its number of blocks. A fold that has just
/// started is given the share of this many blocks.
const EXPECTED_BLOCKS: u64 = 2048;

#[derive(Clone, Debug)]
pub(super) struct BtreeModel {
    info: IndexInfo,
    truncation: Arc<Truncation>,
    dead_rows: OptionalDeadRows,
    waiting: Leaves,
    max_budget: u64,
    /// Whether a build deduplicates can depend on the metapage, which only the first fold sees. In
    /// that case, the model simulates both builds and chooses one at the end.
    plain: Option<Build>,
    deduplicated: Option<Build>,
    all_equal_image: bool,
    contents: LeafTotals,
    links: LinkCheck,
    blocks: u64,
    deleted: u64,
    zero: u64,
}

impl BtreeModel {
    pub fn new(info: IndexInfo, options: &RebuildOptions) -> Self {
        let index = options.descriptor.as_ref();
        let release = Release::nearest(info.version);
        // These are the conditions under which `_bt_load` deduplicates.
        let may_deduplicate = release.deduplicates
            && (release.deduplicates_catalogs || !options.system_catalog)
            && options.equal_images != Some(false)
            && index.is_none_or(|it| !it.unique && it.deduplicate_items != Some(false));
        let must_deduplicate = may_deduplicate && options.equal_images.is_some();
        let fillfactor = options.fillfactor().unwrap_or(DEFAULT_FILLFACTOR);
        let build = |deduplicates| Build::new(info.block_size, fillfactor, deduplicates);
        Self {
            info,
            truncation: Arc::new(Truncation::of(index)),
            dead_rows: options.dead_rows.clone(),
            waiting: Leaves::default(),
            max_budget: options.max_bytes.unwrap_or(MAX_BUDGET).min(MAX_BUDGET),
            plain: (!must_deduplicate).then(|| build(false)),
            deduplicated: may_deduplicate.then(|| build(true)),
            all_equal_image: false,
            contents: LeafTotals::default(),
            links: LinkCheck::default(),
            blocks: 0,
            deleted: 0,
            zero: 0,
        }
    }

    pub fn add(&mut self, block: BlockNumber, page: Page<'_>) -> Result<BlockUse, IndexPageError> {
        let usage = if page.is_new() {
            self.zero += 1;
            BlockUse::UNUSED
        } else if block == 0 {
            self.all_equal_image = BtreeMeta::parse(page)?.allequalimage;
            BlockUse::INTERNAL
        } else {
            self.add_node(block, page)?
        };
        self.blocks += 1;
        self.enforce_budget();
        Ok(usage)
    }

    fn add_node(&mut self, block: BlockNumber, page: Page<'_>) -> Result<BlockUse, IndexPageError> {
        let node = BtreePage::parse(page)?;
        if matches!(node.role, BtreeRole::Leaf | BtreeRole::HalfDead) {
            let input =
                LeafInput { page, node, truncation: &self.truncation, dead: &self.dead_rows };
            let contents = self.waiting.push(block, input)?;
            self.contents.add(contents);
            self.links.add(node.left_sibling(), block, node.right_sibling());
            if node.role == BtreeRole::Leaf {
                return Ok(BlockUse::leaf(page, contents.dead_bytes));
            }
        }
        if node.role == BtreeRole::Internal {
            return Ok(BlockUse::INTERNAL);
        }
        self.deleted += 1;
        Ok(BlockUse::UNUSED)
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
        self.enforce_budget();
    }

    fn enforce_budget(&mut self) {
        let all = u64::from(self.info.block_count);
        let ours = self.blocks.max(EXPECTED_BLOCKS).min(all);
        let budget = (all * BUDGET_PER_BLOCK).max(MIN_BUDGET).min(self.max_budget);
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

    pub fn finish(mut self) -> ModelResult {
        if self.deduplicated.is_some() && self.all_equal_image {
            self.plain = None;
        }
        self.pack_waiting();
        let [plain, deduplicated] =
            [self.plain.take(), self.deduplicated.take()].map(|build| build.map(Build::finish));
        let built = plain.or(deduplicated).expect("one of the builds is always made");
        // A metapage without the flag may be from PostgreSQL 12 or earlier, and a rebuild would then
        // deduplicate after all.
        let may_shrink_more = deduplicated.is_some_and(|it| it.pages < built.pages);
        let is_complete = self.links.is_complete();
        // If leaves are missing from the chain, the all-zero pages are probably those leaves, not
        // yet written. They are then not counted as reclaimable.
        let (lost, unused) = if is_complete { (0, self.zero) } else { (self.zero, 0) };
        ModelResult {
            pages: 1 + built.pages + lost,
            entries: self.contents.rows,
            needs_analyze: false,
            is_exact: is_complete
                && built.is_exact
                && !may_shrink_more
                && !matches!(*self.truncation, Truncation::Unknown),
            waste: self.waste(built, self.deleted + unused),
        }
    }

    fn waste(&self, built: BuildResult, unused_pages: u64) -> Waste {
        let block_size = self.info.block_size as u64;
        // `cost` is the file size that one byte of entries causes. It is more than 1, because a new
        // leaf also has a header and free space.
        let cost = match built.leaf_pages {
            ..=1 => block_size as f64 / item_space(self.info.block_size) as f64,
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

/// Checks in constant memory whether the leaves form one chain, in which each leaf is the left
/// sibling of its right sibling.
#[derive(Clone, Copy, Debug, Default)]
struct LinkCheck {
    /// The leaf on the left of a link adds its hash, and the leaf on the right subtracts it.
    sum: u64,
    leaves: u64,
    leftmost: u64,
}

impl LinkCheck {
    fn add(&mut self, left: Option<BlockNumber>, block: BlockNumber, right: Option<BlockNumber>) {
        let expected = right.map_or(0, |right| hash_of((block, right)));
        let found = left.map_or(0, |left| hash_of((left, block)));
        self.sum = self.sum.wrapping_add(expected).wrapping_sub(found);
        self.leftmost += u64::from(left.is_none());
        self.leaves += 1;
    }

    fn merge(&mut self, other: Self) {
        self.sum = self.sum.wrapping_add(other.sum);
        self.leaves += other.leaves;
        self.leftmost += other.leftmost;
    }

    fn is_complete(&self) -> bool {
        self.sum == 0 && self.leftmost == self.leaves.min(1)
    }
}
