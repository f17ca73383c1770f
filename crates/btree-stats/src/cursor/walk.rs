//! Moves from page to page in a B-tree (down, right and left), and prefetches leaves in a long scan.
//!
//! Every walk ends, even in a damaged index. A descent must go down one level at each step, and a
//! walk along a level must not reach the same page twice.
//!
//! A leaf links only to its neighbours, but a parent links to hundreds of leaves. So the downlinks
//! on level 1 are used to predict the scan's leaves, and are fed to a read stream. They are only
//! hints: the scan still follows the sibling links, and directly reads any leaf that was not
//! predicted.

use std::collections::{HashMap, VecDeque};
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use pagefile::format::btree::{BtreeMeta, BtreePage, BtreeRole, Pivot};
use pagefile::readstream::{
    AccessClass, BlockRequest, BlockSource, BoxError, BufferPool, FileId, Next, OwnedPage,
    ReadStream, StreamOptions,
};
use pagefile::{BlockNumber, Direction, Fork, IoReport, Page, PageReader, PageSource, ReadError};

use super::key::Malformed;
use crate::IndexPageError;

const METAPAGE: BlockNumber = 0;

/// A B-tree page that has been read.
#[derive(Debug)]
pub(super) struct TreePage {
    page: OwnedPage,
    /// The level of the walk that reached the page. A deleted page may not store its own level.
    level: u32,
}

impl TreePage {
    pub fn block(&self) -> BlockNumber {
        self.page.block()
    }

    #[inline]
    pub fn view(&self) -> BtreePage<'_> {
        let view = Page::parse(&self.page).ok().and_then(|page| BtreePage::parse(page).ok());
        view.expect("it was parsed when it was read")
    }

    /// Whether the page is deleted or half-dead (`P_IGNORE`). Its key range then belongs to its
    /// right sibling.
    pub fn is_removed(&self) -> bool {
        matches!(self.view().role, BtreeRole::Deleted | BtreeRole::HalfDead)
    }

    fn is_deleted(&self) -> bool {
        self.view().role == BtreeRole::Deleted
    }
}

/// The blocks that a walk along one level has visited, as a sparse bitmap.
#[derive(Debug, Default)]
pub(super) struct VisitedBlocks(HashMap<BlockNumber, u64>);

impl VisitedBlocks {
    fn add(&mut self, block: BlockNumber) {
        *self.0.entry(block / 64).or_default() |= 1 << (block % 64);
    }

    fn has(&self, block: BlockNumber) -> bool {
        self.0.get(&(block / 64)).is_some_and(|bits| bits >> (block % 64) & 1 == 1)
    }
}

#[derive(Debug)]
pub(super) struct Walker {
    pub fork: Arc<Fork>,
    reader: PageReader,
    /// The stream for prefetching. It is opened from `source` and `options` when it is first
    /// needed.
    ahead: Option<ReadStream<PredictedLeaves>>,
    source: PageSource,
    options: StreamOptions,
    /// The block and level of the fast root, which is the lowest page that is alone on its level.
    /// It is `None` in an empty index.
    fast_root: Option<(BlockNumber, u32)>,
}

impl Walker {
    /// Reads the metapage, and returns the walker and the B-tree version.
    pub fn open(source: &PageSource, options: &StreamOptions) -> Result<(Self, u32), ReadError> {
        let (fork, mut reader) = (Arc::clone(source.fork()), PageReader::open(source, options)?);
        let bytes = reader.read(METAPAGE, INTERNAL)?;
        let page = Page::parse(&bytes).map_err(|why| fork.page_fault(METAPAGE, why))?;
        let BtreeMeta { version, root, fastroot, fastlevel, .. } =
            BtreeMeta::parse(page).map_err(|why| fork.page_fault(METAPAGE, why))?;
        let fast_root = (root != 0 || fastroot != 0).then_some((fastroot, fastlevel));
        let (source, options) = (source.clone(), options.clone());
        Ok((Self { fork, reader, ahead: None, source, options, fast_root }, version))
    }

    pub fn io(&self) -> IoReport {
        let mut io = self.reader.io();
        self.ahead.iter().for_each(|ahead| io += IoReport::of(ahead));
        io
    }

    /// Records leaves that the walk will probably reach, in this order.
    pub fn predict(&mut self, leaves: &[BlockNumber]) {
        if self.ahead.is_none() {
            // If the stream cannot be opened, the leaves are read one at a time.
            self.ahead = self.options.open(&self.source, PredictedLeaves::default()).ok();
        }
        self.ahead.iter_mut().for_each(|ahead| ahead.source_mut().blocks.extend(leaves));
    }

    /// Returns the number of predicted leaves that the scan has not yet reached.
    pub fn predicted(&self) -> usize {
        self.ahead.as_ref().map_or(usize::MAX, |ahead| ahead.source().blocks.len())
    }

    pub fn clear_predicted(&mut self) {
        if let Some(ahead) = &mut self.ahead {
            ahead.reset();
            *ahead.source_mut() = PredictedLeaves::default();
        }
    }

    /// Returns the page of `block`, if that is the next predicted leaf and it could be read.
    fn take_predicted(&mut self, block: BlockNumber) -> Option<OwnedPage> {
        let ahead = self.ahead.as_mut().filter(|it| it.source().blocks.front() == Some(&block))?;
        let Ok(Some(page)) = ahead.next_page().map(|page| page.map(|it| it.into_owned())) else {
            self.clear_predicted();
            return None;
        };
        let predicted = ahead.source_mut();
        predicted.blocks.pop_front();
        (predicted.requested, predicted.used) = (predicted.requested - 1, predicted.used + 1);
        Some(page)
    }

    /// Descends to a page on level `wanted`, passing every pivot for which `goes_right` is true.
    /// Returns `None` if the index has no such level. Follows `_bt_search`.
    pub fn descend(
        &mut self,
        wanted: u32,
        goes_right: impl Fn(Pivot<'_>) -> Result<bool, Malformed>,
    ) -> Result<Option<TreePage>, ReadError> {
        let Some((root, level)) = self.fast_root.filter(|&(_, level)| level >= wanted) else {
            return Ok(None);
        };
        let mut node = self.follow(METAPAGE, "root", root, level)?;
        // While the descent has followed only first downlinks, this is the page whose link led to
        // `node`.
        let mut along_edge = Some(METAPAGE);
        loop {
            let reached = node.block();
            if let Some(from) = along_edge.filter(|_| node.level == 0) {
                node = self.check_first_leaf(from, node)?;
            }
            node = self.move_right(node, &goes_right)?;
            if node.level == wanted {
                return Ok(Some(node));
            }
            let (block, page, level) = (node.block(), node.view(), node.level - 1);
            // The first pivot is minus infinity, so the binary search (`_bt_binsrch`) skips it.
            let Range { start, end } = page.data_items();
            let (is_first, child) = partition_point(start + 1..end, |number| {
                goes_right(page.pivot(number)?).map_err(|_| IndexPageError::Tuple(number))
            })
            .and_then(|beyond| Ok((beyond == start + 1, page.pivot(beyond - 1)?.child())))
            .map_err(|why| self.fork.page_fault(block, why))?;
            along_edge = along_edge.filter(|_| is_first && block == reached).map(|_| block);
            drop(node);
            node = self.follow(block, "downlink", child, level)?;
        }
    }

    /// Checks that `leaf` really is the leftmost leaf. Its left sibling, if it has one, must be in
    /// the process of being deleted. Without this check, a scan could silently begin in the middle
    /// of the index.
    fn check_first_leaf(
        &mut self,
        from: BlockNumber,
        leaf: TreePage,
    ) -> Result<TreePage, ReadError> {
        let block = leaf.block();
        let Some(left) = leaf.view().left_sibling() else { return Ok(leaf) };
        if leaf.is_removed() || !self.fork.trust().is_exact() {
            return Ok(leaf);
        }
        drop(leaf);
        if !self.follow(block, "left link", left, 0)?.is_removed() {
            let why = format_args!(
                "it leads to block {block} as the first leaf, but that leaf has a left sibling"
            );
            return Err(self.fork.link_fault(from, why));
        }
        self.follow(from, "downlink", block, 0)
    }

    /// Checks that `leaf`, where a backward scan has ended for lack of a left sibling, really is
    /// the leftmost leaf.
    pub fn check_is_first(&mut self, leaf: BlockNumber) -> Result<(), ReadError> {
        if !self.fork.trust().is_exact() || self.fast_root == Some((leaf, 0)) {
            return Ok(());
        }
        match self.descend(0, |_| Ok(false))?.map(|first| first.block()) {
            Some(first) if first != leaf => {
                let why =
                    format_args!("it has no left sibling, but the first leaf is block {first}");
                Err(self.fork.link_fault(leaf, why))
            }
            _ => Ok(()),
        }
    }

    /// Moves right past removed pages, and past splits that have no downlink in the parent because
    /// a crash interrupted them. Follows `_bt_moveright`.
    fn move_right(
        &mut self,
        mut node: TreePage,
        goes_right: impl Fn(Pivot<'_>) -> Result<bool, Malformed>,
    ) -> Result<TreePage, ReadError> {
        let mut visited = VisitedBlocks::default();
        while node.is_removed() || self.test_high_key(&node, &goes_right)? == Some(true) {
            let block = node.block();
            node = self.sibling(node, Direction::Forward, &mut visited)?.ok_or_else(|| {
                let why = "the page is deleted or half-dead, but it has no right sibling";
                self.fork.page_fault(block, why)
            })?;
        }
        Ok(node)
    }

    /// Applies `test` to the page's high key. Returns `None` on the rightmost page of a level.
    pub fn test_high_key(
        &self,
        node: &TreePage,
        test: impl Fn(Pivot<'_>) -> Result<bool, Malformed>,
    ) -> Result<Option<bool>, ReadError> {
        let test = |pivot| test(pivot).map_err(|_| IndexPageError::Tuple(1));
        let outcome = node.view().high_key().and_then(|key| key.map(test).transpose());
        outcome.map_err(|why| self.fork.page_fault(node.block(), why))
    }

    /// Returns the next page on the same level in `direction`. That page may be deleted or
    /// half-dead.
    pub fn sibling(
        &mut self,
        node: TreePage,
        direction: Direction,
        visited: &mut VisitedBlocks,
    ) -> Result<Option<TreePage>, ReadError> {
        let (link, block) = match direction {
            Direction::Forward => ("right link", node.view().right_sibling()),
            Direction::Backward => ("left link", node.view().left_sibling()),
        };
        let Some(block) = block else { return Ok(None) };
        // Only one page is held at a time, so a pool with a single frame is enough.
        let (origin, level, was_deleted) = (node.block(), node.level, node.is_deleted());
        drop(node);
        visited.add(origin);
        if visited.has(block) {
            let why = format_args!("its {link} leads back to block {block}, in a loop");
            return Err(self.fork.link_fault(origin, why));
        }
        let mut sibling = self.follow(origin, link, block, level)?;
        let back = match direction {
            Direction::Forward => sibling.view().left_sibling(),
            Direction::Backward => sibling.view().right_sibling(),
        };
        // The server changes both links together, so they agree unless the files were changing
        // during the copy. Otherwise one of the links is wrong, and following it could skip entries.
        // The links of a deleted page are not checked, because the server stops updating them.
        let agree = back == Some(origin) || was_deleted || sibling.is_deleted();
        if !agree && self.fork.trust().is_exact() {
            let why = format_args!("its sibling, block {block}, does not link back to it");
            return Err(self.fork.link_fault(origin, why));
        } else if !agree && direction == Direction::Backward {
            // The left sibling was split after the origin was copied. Move right to the last of its
            // parts, as `_bt_walk_left` does (`_bt_lock_and_validate_left` since PostgreSQL 18).
            let mut parts = VisitedBlocks::default();
            while !sibling.view().right_sibling().is_some_and(|block| visited.has(block)) {
                sibling =
                    self.sibling(sibling, Direction::Forward, &mut parts)?.ok_or_else(|| {
                        let why =
                            format!("its left sibling, block {block}, does not lead back to it");
                        self.fork.link_fault(origin, why)
                    })?;
            }
        }
        Ok(Some(sibling))
    }

    /// Reads `block`, to which a link in page `from` points, and checks that it is on `level`.
    fn follow(
        &mut self,
        from: BlockNumber,
        link: &str,
        block: BlockNumber,
        level: u32,
    ) -> Result<TreePage, ReadError> {
        let (predicted, fork) = (self.take_predicted(block), &self.fork);
        let bad_link = |what: &dyn fmt::Display| {
            fork.link_fault(from, format_args!("its {link} leads to block {block}, {what}"))
        };
        let blocks = fork.block_count();
        if block >= blocks {
            return Err(bad_link(&format_args!("past the end of the index ({blocks} blocks)")));
        } else if block == METAPAGE {
            return Err(bad_link(&"which is the metapage"));
        }
        let bytes = match predicted {
            Some(predicted) => predicted,
            None => self.reader.read(block, if level == 0 { LEAF } else { INTERNAL })?,
        };
        let page = Page::parse(&bytes).map_err(|why| fork.page_fault(block, why))?;
        if page.is_new() {
            return Err(bad_link(&"which is all zeros"));
        }
        match BtreePage::parse(page).map_err(|why| fork.page_fault(block, why))?.level() {
            Some(found) if found != level => {
                Err(bad_link(&format_args!("which is on level {found} instead of level {level}")))
            }
            _ => Ok(TreePage { page: bytes, level }),
        }
    }
}

/// Returns the first of `items` for which `before` is false, by binary search. All items for which
/// it is true must come first.
#[inline]
pub(super) fn partition_point(
    items: Range<u16>,
    before: impl Fn(u16) -> Result<bool, IndexPageError>,
) -> Result<u16, IndexPageError> {
    let Range { start: mut low, end: mut high } = items;
    while low < high {
        let middle = low.midpoint(high);
        if before(middle)? {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    Ok(low)
}

const LEAF: AccessClass = AccessClass(1);
const INTERNAL: AccessClass = AccessClass(2);

/// How often the searches of a [`Btree`](crate::Btree) found their pages in its buffer pool.
///
/// The few internal pages are nearly always in the pool. The overall hit ratio, which is all that a
/// server reports, therefore hides how often leaves have to be read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PageAccesses {
    /// The number of accesses to a leaf that was in the pool.
    pub leaf_hits: u64,
    /// The number of leaves that had to be read.
    pub leaf_reads: u64,
    /// The number of accesses to any other page that was in the pool.
    pub internal_hits: u64,
    /// The number of other pages that had to be read, including the metapage.
    pub internal_reads: u64,
}

impl PageAccesses {
    /// Returns the accesses so far of all trees that use `pool`.
    pub fn of(pool: &BufferPool) -> Self {
        let [leaf, internal] =
            [LEAF, INTERNAL].map(|it| pool.class_counters(FileId::default(), it));
        Self {
            leaf_hits: leaf.hits,
            leaf_reads: leaf.blocks_read,
            internal_hits: internal.hits,
            internal_reads: internal.blocks_read,
        }
    }

    /// Returns the percentage of all accesses that were hits, or NaN if there were no accesses.
    pub fn hit_ratio(&self) -> f64 {
        percent(self.leaf_hits + self.internal_hits, self.leaf_reads + self.internal_reads)
    }

    /// Returns the percentage of leaf accesses that were hits, or NaN if there were none.
    pub fn leaf_hit_ratio(&self) -> f64 {
        percent(self.leaf_hits, self.leaf_reads)
    }
}

fn percent(hits: u64, reads: u64) -> f64 {
    100.0 * hits as f64 / (hits + reads) as f64
}

#[derive(Default)]
struct PredictedLeaves {
    /// The predicted leaves that the scan has not yet reached.
    blocks: VecDeque<BlockNumber>,
    /// How many of `blocks` the stream has requested.
    requested: usize,
    /// The number of predicted leaves that the scan has reached. The look-ahead distance is limited
    /// to this, so a scan that stops early wastes no more reads than it has used.
    used: usize,
}

impl BlockSource for PredictedLeaves {
    type Data = ();

    fn next_block(&mut self) -> Result<Next<()>, BoxError> {
        let Some(&block) = self.blocks.get(self.requested).filter(|_| self.requested <= self.used)
        else {
            return Ok(Next::Yield);
        };
        self.requested += 1;
        Ok(Next::Block(BlockRequest::new(block, ()).class(LEAF)))
    }
}
