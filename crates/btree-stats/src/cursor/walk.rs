//! Getting from page to page: down, right and left.
//!
//! Every walk ends. A descent must lose one level at each step, and a walk along a level may not
//! come to a page twice.

use std::collections::HashMap;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use pagefile::readstream::{OwnedPage, StreamOptions};
use pagefile::{BlockNumber, Direction, Fork, IoReport, Page, PageReader, PageSource, ReadError};

use super::accesses::{INTERNAL, LEAF};
use super::ahead::LeavesAhead;
use super::order::Malformed;
use crate::nbtree::inspect_metapage;
use crate::nbtree::page::{BtreePage, Role};
use crate::nbtree::tuple::Pivot;
use crate::{BtreeMeta, IndexPageError};

const METAPAGE: BlockNumber = 0;

/// A B-tree page that has been read.
#[derive(Debug)]
pub(super) struct Node {
    page: OwnedPage,
    /// That of the walk that came to it. A deleted page may not know its own.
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

    /// Whether it has given its keys to its right sibling.
    pub fn is_removed(&self) -> bool {
        matches!(self.view().role, Role::Deleted | Role::HalfDead)
    }

    fn is_deleted(&self) -> bool {
        self.view().role == Role::Deleted
    }
}

/// The pages that a walk along one level has left behind, as a sparse bitmap.
#[derive(Debug, Default)]
pub(super) struct Trail(HashMap<BlockNumber, u64>);

impl Trail {
    fn add(&mut self, block: BlockNumber) {
        *self.0.entry(block / 64).or_default() |= 1 << (block % 64);
    }

    fn has(&self, block: BlockNumber) -> bool {
        self.0.get(&(block / 64)).is_some_and(|bits| bits >> (block % 64) & 1 == 1)
    }
}

/// What a walk needs of a page once it has let go of it. So a pool of one frame will do.
#[derive(Clone, Copy)]
struct Origin {
    block: BlockNumber,
    level: u32,
    is_deleted: bool,
}

#[derive(Debug)]
pub(super) struct Walker {
    pub fork: Arc<Fork>,
    reader: PageReader,
    /// Opened when it is first needed, from these.
    ahead: Option<LeavesAhead>,
    source: PageSource,
    options: StreamOptions,
    /// The lowest page that is alone on its level, with that level; `None` in an empty index.
    fast_root: Option<(BlockNumber, u32)>,
}

impl Walker {
    /// Also returns the index's version.
    pub fn open(source: &PageSource, options: &StreamOptions) -> Result<(Self, u32), ReadError> {
        let (fork, mut reader) = (Arc::clone(source.fork()), PageReader::open(source, options)?);
        let bytes = reader.read(METAPAGE, INTERNAL)?;
        let page = Page::parse(&bytes).map_err(|why| fork.page_fault(METAPAGE, why))?;
        let BtreeMeta { version, root, fastroot, fastlevel, .. } =
            inspect_metapage(page).map_err(|why| fork.page_fault(METAPAGE, why))?;
        let fast_root = (root != 0 || fastroot != 0).then_some((fastroot, fastlevel));
        let (source, options) = (source.clone(), options.clone());
        Ok((Self { fork, reader, ahead: None, source, options, fast_root }, version))
    }

    pub fn io(&self) -> IoReport {
        let mut io = self.reader.io();
        self.ahead.iter().for_each(|ahead| io += ahead.io());
        io
    }

    /// Notes leaves that the walk is likely to come to, in this order.
    pub fn foresee(&mut self, leaves: &[BlockNumber]) {
        if self.ahead.is_none() {
            // Without a stream the leaves are read one by one.
            self.ahead = LeavesAhead::open(&self.source, &self.options).ok();
        }
        self.ahead.iter_mut().for_each(|ahead| ahead.foresee(leaves.iter().copied()));
    }

    pub fn foreseen(&self) -> usize {
        self.ahead.as_ref().map_or(usize::MAX, LeavesAhead::len)
    }

    pub fn forget_foreseen(&mut self) {
        self.ahead.iter_mut().for_each(LeavesAhead::clear);
    }

    /// Finds a page on level `wanted` by passing every pivot for which `goes_right`. `None` if the
    /// index has no such level.
    pub fn descend(
        &mut self,
        wanted: u32,
        goes_right: impl Fn(Pivot<'_>) -> Result<bool, Malformed>,
    ) -> Result<Option<Node>, ReadError> {
        let Some((root, level)) = self.fast_root.filter(|&(_, level)| level >= wanted) else {
            return Ok(None);
        };
        let mut node = self.follow(METAPAGE, "root", root, level)?;
        // The page whose link has led here, while only first links have been followed.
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
            // The first pivot is minus infinity.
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

    /// Only leaves that are being deleted may lie left of the first. Otherwise a scan would silently
    /// begin in the middle.
    fn check_first_leaf(&mut self, from: BlockNumber, leaf: Node) -> Result<Node, ReadError> {
        let block = leaf.block();
        let Some(left) = leaf.view().left_sibling() else { return Ok(leaf) };
        if leaf.is_removed() || self.fork.may_have_changed() {
            return Ok(leaf);
        }
        drop(leaf);
        if !self.follow(block, "left link", left, 0)?.is_removed() {
            let why =
                format_args!("it leads to block {block} as the first leaf, which that is not");
            return Err(self.fork.link_fault(from, why));
        }
        self.follow(from, "downlink", block, 0)
    }

    /// For a leaf without a left sibling, at which a backward scan has ended.
    pub fn check_is_first(&mut self, leaf: BlockNumber) -> Result<(), ReadError> {
        if self.fork.may_have_changed() || self.fast_root == Some((leaf, 0)) {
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

    /// A parent does not know of a split that a crash has cut short.
    fn move_right(
        &mut self,
        mut node: Node,
        goes_right: impl Fn(Pivot<'_>) -> Result<bool, Malformed>,
    ) -> Result<Node, ReadError> {
        let mut trail = Trail::default();
        while node.is_removed() || self.test_high_key(&node, &goes_right)? == Some(true) {
            let block = node.block();
            node = self.right(node, &mut trail)?.ok_or_else(|| {
                self.fork.page_fault(block, "the last page of its level is marked as deleted")
            })?;
        }
        Ok(node)
    }

    /// `None` on the last page of a level.
    pub fn test_high_key(
        &self,
        node: &Node,
        test: impl Fn(Pivot<'_>) -> Result<bool, Malformed>,
    ) -> Result<Option<bool>, ReadError> {
        let test = |pivot| test(pivot).map_err(|_| IndexPageError::Tuple(1));
        let outcome = node.view().high_key().and_then(|key| key.map(test).transpose());
        outcome.map_err(|why| self.fork.page_fault(node.block(), why))
    }

    /// The next page on its level, which may have been removed.
    pub fn sibling(
        &mut self,
        node: Node,
        direction: Direction,
        trail: &mut Trail,
    ) -> Result<Option<Node>, ReadError> {
        match direction {
            Direction::Forward => self.right(node, trail),
            Direction::Backward => self.left(node, trail),
        }
    }

    fn right(&mut self, node: Node, trail: &mut Trail) -> Result<Option<Node>, ReadError> {
        let Some(block) = node.view().right_sibling() else { return Ok(None) };
        let (origin, right) = self.step(node, "right link", block, trail)?;
        self.links_back(origin, &right, right.view().left_sibling())?;
        Ok(Some(right))
    }

    fn left(&mut self, node: Node, trail: &mut Trail) -> Result<Option<Node>, ReadError> {
        let Some(block) = node.view().left_sibling() else { return Ok(None) };
        let (origin, mut left) = self.step(node, "left link", block, trail)?;
        if !self.links_back(origin, &left, left.view().right_sibling())? {
            // It was split after the origin was copied, and the last of its parts is wanted.
            let mut parts = Trail::default();
            while !left.view().right_sibling().is_some_and(|block| trail.has(block)) {
                let Some(right) = self.right(left, &mut parts)? else {
                    let why =
                        format_args!("no way leads back from block {block}, its left sibling");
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
        trail: &mut Trail,
    ) -> Result<(Origin, Node), ReadError> {
        let origin =
            Origin { block: node.block(), level: node.level, is_deleted: node.is_deleted() };
        drop(node);
        trail.add(origin.block);
        if trail.has(block) {
            let why = format_args!("its {link} leads back to block {block}, in a loop");
            return Err(self.fork.link_fault(origin.block, why));
        }
        Ok((origin, self.follow(origin.block, link, block, origin.level)?))
    }

    /// Siblings are changed together, so in files at rest they agree. Otherwise one link is wrong,
    /// and to follow it might skip entries. A deleted page keeps links that nobody maintains.
    fn links_back(
        &self,
        origin: Origin,
        sibling: &Node,
        back: Option<BlockNumber>,
    ) -> Result<bool, ReadError> {
        let agree = back == Some(origin.block) || origin.is_deleted || sibling.is_deleted();
        if agree || self.fork.may_have_changed() {
            return Ok(agree);
        }
        let why = format!("its sibling, block {}, does not link back to it", sibling.block());
        Err(self.fork.link_fault(origin.block, why))
    }

    /// Reads the page on `level` to which a link of page `from` leads.
    fn follow(
        &mut self,
        from: BlockNumber,
        link: &str,
        block: BlockNumber,
        level: u32,
    ) -> Result<Node, ReadError> {
        let fork = &self.fork;
        let misleads = |what: &dyn fmt::Display| {
            fork.link_fault(from, format_args!("its {link} leads to block {block}, {what}"))
        };
        let blocks = fork.block_count();
        if block >= blocks {
            return Err(misleads(&format_args!("past the end: the index has {blocks} blocks")));
        } else if block == METAPAGE {
            return Err(misleads(&"the metapage"));
        }
        let bytes = match self.ahead.as_mut().and_then(|ahead| ahead.take(block)) {
            Some(foreseen) => foreseen,
            None => self.reader.read(block, if level == 0 { LEAF } else { INTERNAL })?,
        };
        let page = Page::parse(&bytes).map_err(|why| fork.page_fault(block, why))?;
        if page.is_new() {
            return Err(misleads(&"which is all zeros"));
        }
        match BtreePage::parse(page).map_err(|why| fork.page_fault(block, why))?.level() {
            Some(found) if found != level => {
                Err(misleads(&format_args!("which is on level {found}, not {level}")))
            }
            _ => Ok(Node { page: bytes, level }),
        }
    }
}

/// The first of `items` that is not `before`, given that all which are come first.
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
