//! Checks the buckets of a hash index and their chains of overflow pages.
//!
//! The metapage determines the block of every bucket and of every bitmap page. `_hash_addovflpage`
//! links a chain in both directions, and stores the bucket's number in each of its pages.

use std::{fmt, mem};

use pagefile::{BlockNumber, Page};

use super::LinkSum;
use super::structure::Reporter;
use crate::hash::page::{BucketDirectory, Role, inspect, role};
use crate::{IndexPageError, NO_BLOCK};

#[derive(Clone, Copy, Debug)]
struct Node {
    /// This is `None` for a page that is all zeros.
    role: Option<Role>,
    bucket: u32,
    /// The previous page of the chain. A bucket's primary page uses this field for something else.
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

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { role, bucket, previous, .. } = self;
        match role {
            Some(Role::Bucket) => write!(f, "the primary page of bucket {bucket}"),
            Some(Role::Overflow) => {
                write!(f, "an overflow page of bucket {bucket} that follows block {previous}")
            }
            Some(Role::Bitmap) => f.write_str("a bitmap page"),
            Some(Role::Meta) => f.write_str("a metapage"),
            Some(Role::Unused) | None => f.write_str("an unused page"),
        }
    }
}

#[derive(Hash)]
enum Fact {
    Bucket { bucket: u32, block: BlockNumber },
    Bitmap { block: BlockNumber },
    Chain { bucket: u32, previous: BlockNumber, next: BlockNumber },
}

/// The first pass, which checks in constant memory whether the links agree.
#[derive(Clone, Debug, Default)]
pub(super) struct HashLinkSum(LinkSum);

impl HashLinkSum {
    pub fn add(
        &mut self,
        block: BlockNumber,
        page: Page<'_>,
        block_count: BlockNumber,
    ) -> Result<(), IndexPageError> {
        if block == 0 {
            let directory = BucketDirectory::parse(page)?;
            // The number of buckets is limited here, because a damaged metapage can claim billions.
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
        self.0.is_zero()
    }
}

/// The second pass, which keeps a summary of every page to find the pages that disagree.
#[derive(Clone, Debug, Default)]
pub(super) struct HashGraph {
    directory: Option<BucketDirectory>,
    /// One node for each block.
    nodes: Vec<Node>,
}

impl HashGraph {
    pub fn add(&mut self, block: BlockNumber, page: Page<'_>) -> Result<(), IndexPageError> {
        if block == 0 {
            self.directory = Some(BucketDirectory::parse(page)?);
        }
        self.nodes.push(Node::of(page)?);
        Ok(())
    }

    pub fn merge(&mut self, next: Self) {
        self.directory = self.directory.take().or(next.directory);
        self.nodes.extend(next.nodes);
    }

    pub fn report_problems(&self, reporter: &mut Reporter<'_>) {
        let Some(directory) = &self.directory else { return };
        let mut is_reached = vec![false; self.nodes.len()];
        for (bucket, block) in directory.buckets().take(self.nodes.len()) {
            self.walk_chain(bucket, block, &mut is_reached, reporter);
        }
        for &block in &directory.bitmaps {
            match self.follow(0, block, reporter) {
                Some(node) if node.role == Some(Role::Bitmap) => is_reached[block as usize] = true,
                Some(node) => {
                    reporter.report(block, format!("expected a bitmap page, found {node}"))
                }
                None => {}
            }
        }
        // A broken link leaves the undamaged rest of its chain unreachable. So unreachable pages
        // are reported only if no other problem explains them.
        if reporter.is_empty() {
            for (block, node) in (0..).zip(&self.nodes) {
                let is_in_use =
                    matches!(node.role, Some(Role::Bucket | Role::Overflow | Role::Bitmap));
                if is_in_use && !is_reached[block as usize] {
                    reporter.report(block, "the page is in use, but no page links to it");
                }
            }
        }
    }

    fn follow(
        &self,
        from: BlockNumber,
        to: BlockNumber,
        reporter: &mut Reporter<'_>,
    ) -> Option<&Node> {
        match self.nodes.get(to as usize) {
            None => reporter.past_end(to, from),
            Some(Node { role: None, .. }) => reporter.zero_page(to, from),
            node => return node,
        }
        None
    }

    fn walk_chain(
        &self,
        bucket: u32,
        first: BlockNumber,
        is_reached: &mut [bool],
        reporter: &mut Reporter<'_>,
    ) {
        let (mut from, mut block) = (0, first);
        while let Some(node) = self.follow(from, block, reporter) {
            let role = if from == 0 { Role::Bucket } else { Role::Overflow };
            let fits = node.role == Some(role)
                && node.bucket == bucket
                && (from == 0 || node.previous == from);
            if !fits || mem::replace(&mut is_reached[block as usize], true) {
                return if from == 0 {
                    let why = format!("expected the primary page of bucket {bucket}, found {node}");
                    reporter.report(block, why)
                } else {
                    let why = format!(
                        "its link should lead to the next page of bucket {bucket}, but block \
                         {block} is {node}"
                    );
                    reporter.report(from, why)
                };
            } else if node.next == NO_BLOCK {
                return;
            }
            (from, block) = (block, node.next);
        }
    }
}
