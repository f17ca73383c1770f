//! Moves from page to page in a B-tree: down, right and left.
//!
//! Every walk ends, even in a damaged index. A descent must go down one level at each step, and a
//! walk along a level must not reach the same page twice.

use std::collections::HashMap;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use pagefile::format::btree::{BtreeMeta, BtreePage, BtreeRole, Pivot};
use pagefile::readstream::{OwnedPage, StreamOptions};
use pagefile::{BlockNumber, Direction, Fork, IoReport, Page, PageReader, PageSource, ReadError};

use super::key::Malformed;
use super::reads::{INTERNAL, LEAF, LeafPrefetch};
use crate::IndexPageError;

const METAPAGE: BlockNumber = 0;

/// A B-tree page that has been read.
#[derive(Debug)]
pub(super) struct Node {
    page: OwnedPage,
    /// The level of the walk that reached the page. A deleted page may not store its own level.
    level: u32,
}

impl Node {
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

/// What a walk needs to remember about a page after releasing it. Because only one page is held at
/// a time, a pool with a single frame is enough.
#[derive(Clone, Copy)]
struct PreviousPage {
    block: BlockNumber,
    level: u32,
    is_deleted: bool,
}

#[derive(Debug)]
pub(super) struct Walker {
    pub fork: Arc<Fork>,
    reader: PageReader,
    /// The stream for prefetching. It is opened from `source` and `options` when it is first
    /// needed.
    ahead: Option<LeafPrefetch>,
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
        self.ahead.iter().for_each(|ahead| io += ahead.io());
        io
    }

    /// Records leaves that the walk will probably reach, in this order.
    pub fn predict(&mut self, leaves: &[BlockNumber]) {
        if self.ahead.is_none() {
            // If the stream cannot be opened, the leaves are read one at a time.
            self.ahead = LeafPrefetch::open(&self.source, &self.options).ok();
        }
        self.ahead.iter_mut().for_each(|ahead| ahead.predict(leaves.iter().copied()));
    }

    pub fn predicted(&self) -> usize {
        self.ahead.as_ref().map_or(usize::MAX, LeafPrefetch::len)
    }

    pub fn clear_predicted(&mut self) {
        self.ahead.iter_mut().for_each(LeafPrefetch::clear);
    }

    /// Descends to a page on level `wanted`, passing every pivot for which `goes_right` is true.
    /// Returns `None` if the index has no such level. Follows `_bt_search`.
    pub fn descend(
        &mut self,
        wanted: u32,
        goes_right: impl Fn(Pivot<'_>) -> Result<bool, Malformed>,
    ) -> Result<Option<Node>, ReadError> {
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
    fn check_first_leaf(&mut self, from: BlockNumber, leaf: Node) -> Result<Node, ReadError> {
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
        mut node: Node,
        goes_right: impl Fn(Pivot<'_>) -> Result<bool, Malformed>,
    ) -> Result<Node, ReadError> {
        let mut visited = VisitedBlocks::default();
        while node.is_removed() || self.test_high_key(&node, &goes_right)? == Some(true) {
            let block = node.block();
            node = self.right(node, &mut visited)?.ok_or_else(|| {
                let why = "the page is deleted or half-dead, but it has no right sibling";
                self.fork.page_fault(block, why)
            })?;
        }
        Ok(node)
    }

    /// Applies `test` to the page's high key. Returns `None` on the rightmost page of a level.
    pub fn test_high_key(
        &self,
        node: &Node,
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
        node: Node,
        direction: Direction,
        visited: &mut VisitedBlocks,
    ) -> Result<Option<Node>, ReadError> {
        match direction {
            Direction::Forward => self.right(node, visited),
            Direction::Backward => self.left(node, visited),
        }
    }

    fn right(
        &mut self,
        node: Node,
        visited: &mut VisitedBlocks,
    ) -> Result<Option<Node>, ReadError> {
        let Some(block) = node.view().right_sibling() else { return Ok(None) };
        let (origin, right) = self.step(node, "right link", block, visited)?;
        self.links_back(origin, &right, right.view().left_sibling())?;
        Ok(Some(right))
    }

    fn left(&mut self, node: Node, visited: &mut VisitedBlocks) -> Result<Option<Node>, ReadError> {
        let Some(block) = node.view().left_sibling() else { return Ok(None) };
        let (origin, mut left) = self.step(node, "left link", block, visited)?;
        if !self.links_back(origin, &left, left.view().right_sibling())? {
            // The left sibling was split after the origin was copied. Move right to the last of its
            // parts, as `_bt_walk_left` does (`_bt_lock_and_validate_left` since PostgreSQL 18).
            let mut parts = VisitedBlocks::default();
            while !left.view().right_sibling().is_some_and(|block| visited.has(block)) {
                let Some(right) = self.right(left, &mut parts)? else {
                    let why =
                        format_args!("its left sibling, block {block}, does not lead back to it");
                    return Err(self.fork.link_fault(origin.block, why));
                };
                left = right;
            }
        }
        Ok(Some(left))
    }

    fn step(
        &mut self,
        node: Node,
        link: &str,
        block: BlockNumber,
        visited: &mut VisitedBlocks,
    ) -> Result<(PreviousPage, Node), ReadError> {
        let origin =
            PreviousPage { block: node.block(), level: node.level, is_deleted: node.is_deleted() };
        drop(node);
        visited.add(origin.block);
        if visited.has(block) {
            let why = format_args!("its {link} leads back to block {block}, in a loop");
            return Err(self.fork.link_fault(origin.block, why));
        }
        Ok((origin, self.follow(origin.block, link, block, origin.level)?))
    }

    /// Checks that `sibling` links back to the page that the walk came from.
    ///
    /// The server changes both links together, so they agree unless the files were changing during
    /// the copy. Otherwise one of the links is wrong, and following it could skip entries. The
    /// links of a deleted page are not checked, because the server no longer updates them.
    fn links_back(
        &self,
        origin: PreviousPage,
        sibling: &Node,
        back: Option<BlockNumber>,
    ) -> Result<bool, ReadError> {
        let agree = back == Some(origin.block) || origin.is_deleted || sibling.is_deleted();
        if agree || !self.fork.trust().is_exact() {
            return Ok(agree);
        }
        let why = format!("its sibling, block {}, does not link back to it", sibling.block());
        Err(self.fork.link_fault(origin.block, why))
    }

    /// Reads `block`, to which a link in page `from` points, and checks that it is on `level`.
    fn follow(
        &mut self,
        from: BlockNumber,
        link: &str,
        block: BlockNumber,
        level: u32,
    ) -> Result<Node, ReadError> {
        let fork = &self.fork;
        let bad_link = |what: &dyn fmt::Display| {
            fork.link_fault(from, format_args!("its {link} leads to block {block}, {what}"))
        };
        let blocks = fork.block_count();
        if block >= blocks {
            return Err(bad_link(&format_args!("past the end of the index ({blocks} blocks)")));
        } else if block == METAPAGE {
            return Err(bad_link(&"which is the metapage"));
        }
        let bytes = match self.ahead.as_mut().and_then(|ahead| ahead.take(block)) {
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
            _ => Ok(Node { page: bytes, level }),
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
