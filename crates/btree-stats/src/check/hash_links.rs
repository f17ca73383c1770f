//! The buckets of a hash index and their chains of overflow pages.
//!
//! The metapage fixes the block of every bucket and of every bitmap page. A chain is linked both
//! ways, and each of its pages has the bucket's number.

use std::mem;

use pagefile::{BlockNumber, Page};

use super::Balance;
use super::structure::Faults;
use crate::IndexPageError;
use crate::hash::page::{Directory, Role, inspect, role};

/// `InvalidBlockNumber`, which ends a chain.
const NO_BLOCK: BlockNumber = BlockNumber::MAX;

#[derive(Clone, Copy, Debug)]
struct Node {
    /// `None` for a page that is all zeros.
    role: Option<Role>,
    bucket: u32,
    /// In a bucket's first page this field has another use.
    previous: BlockNumber,
    next: BlockNumber,
}

impl Node {
    fn of(page: Page<'_>) -> Result<Self, IndexPageError> {
        if page.is_new() {
            return Ok(Self { role: None, bucket: 0, previous: NO_BLOCK, next: NO_BLOCK });
        }
        let (links, _) = inspect(page)?;
        Ok(Self {
            role: Some(role(page)?.0),
            bucket: links.hasho_bucket,
            previous: links.hasho_prevblkno,
            next: links.hasho_nextblkno,
        })
    }
}

#[derive(Hash)]
enum Fact {
    Bucket { bucket: u32, block: BlockNumber },
    Bitmap { block: BlockNumber },
    Chain { bucket: u32, previous: BlockNumber, next: BlockNumber },
}

/// The first pass.
#[derive(Clone, Debug, Default)]
pub(super) struct HashBalance(Balance);

impl HashBalance {
    pub fn add(
        &mut self,
        block: BlockNumber,
        page: Page<'_>,
        block_count: BlockNumber,
    ) -> Result<(), IndexPageError> {
        if block == 0 {
            let directory = Directory::parse(page)?;
            // A damaged metapage can claim billions of buckets.
            for (bucket, block) in directory.buckets().take(block_count as usize) {
                self.0.expect(Fact::Bucket { bucket, block });
            }
            directory.bitmaps.iter().for_each(|&block| self.0.expect(Fact::Bitmap { block }));
            return Ok(());
        }
        let Node { role, bucket, previous, next } = Node::of(page)?;
        match role {
            Some(Role::Bucket) => self.0.find(Fact::Bucket { bucket, block }),
            Some(Role::Overflow) => self.0.find(Fact::Chain { bucket, previous, next: block }),
            Some(Role::Bitmap) => self.0.find(Fact::Bitmap { block }),
            _ => {}
        }
        if matches!(role, Some(Role::Bucket | Role::Overflow)) && next != NO_BLOCK {
            self.0.expect(Fact::Chain { bucket, previous: block, next });
        }
        Ok(())
    }

    pub fn merge(&mut self, next: Self) {
        self.0.merge(next.0);
    }

    pub fn agree(&self) -> bool {
        self.0.is_even()
    }
}

/// The second pass.
#[derive(Clone, Debug, Default)]
pub(super) struct HashGraph {
    directory: Option<Directory>,
    /// One for each block.
    nodes: Vec<Node>,
}

impl HashGraph {
    pub fn add(&mut self, block: BlockNumber, page: Page<'_>) -> Result<(), IndexPageError> {
        if block == 0 {
            self.directory = Some(Directory::parse(page)?);
        }
        self.nodes.push(Node::of(page)?);
        Ok(())
    }

    pub fn merge(&mut self, next: Self) {
        self.directory = self.directory.take().or(next.directory);
        self.nodes.extend(next.nodes);
    }

    pub fn find_faults(&self, faults: &mut Faults<'_>) {
        let Some(directory) = &self.directory else { return };
        let mut is_reached = vec![false; self.nodes.len()];
        for (bucket, block) in directory.buckets().take(self.nodes.len()) {
            self.walk_chain(bucket, block, &mut is_reached, faults);
        }
        for &block in &directory.bitmaps {
            match self.follow(0, block, faults) {
                Some(node) if node.role == Some(Role::Bitmap) => is_reached[block as usize] = true,
                Some(_) => faults.report(block, "the page should be a bitmap page, and is not"),
                None => {}
            }
        }
        // The rest of a broken chain is unreachable too, and there is nothing wrong with it.
        if faults.is_empty() {
            for (block, node) in (0..).zip(&self.nodes) {
                let is_in_use =
                    matches!(node.role, Some(Role::Bucket | Role::Overflow | Role::Bitmap));
                if is_in_use && !is_reached[block as usize] {
                    faults.report(block, "the page is in use, but nothing links to it");
                }
            }
        }
    }

    fn follow(&self, from: BlockNumber, to: BlockNumber, faults: &mut Faults<'_>) -> Option<&Node> {
        match self.nodes.get(to as usize) {
            None => faults.past_end(to, from),
            Some(Node { role: None, .. }) => faults.zero_page(to, from),
            node => return node,
        }
        None
    }

    fn walk_chain(
        &self,
        bucket: u32,
        first: BlockNumber,
        is_reached: &mut [bool],
        faults: &mut Faults<'_>,
    ) {
        let (mut from, mut block) = (0, first);
        while let Some(node) = self.follow(from, block, faults) {
            let role = if from == 0 { Role::Bucket } else { Role::Overflow };
            let fits = node.role == Some(role)
                && node.bucket == bucket
                && (from == 0 || node.previous == from);
            if !fits || mem::replace(&mut is_reached[block as usize], true) {
                return match from {
                    0 => faults.report(block, format_args!("the page should begin bucket {bucket}, and does not")),
                    _ => faults.report(
                        from,
                        format_args!("it links to block {block}, which is not the next page of bucket {bucket}"),
                    ),
                };
            } else if node.next == NO_BLOCK {
                return;
            }
            (from, block) = (block, node.next);
        }
    }
}
