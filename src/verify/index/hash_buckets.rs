//! Checks the buckets of a hash index with their chains of overflow pages, and visits its entries.
//!
//! The metapage determines the block of every bucket and of every bitmap page. `_hash_addovflpage`
//! links a chain in both directions, and stores the bucket's number in each of its pages.
//!
//! `_hash_splitbucket` copies entries to the new bucket, and `hashbucketcleanup` later removes them
//! from the old one. Until then, both buckets have them. To visit each row once, a second pass
//! takes only the entries that a search would see, by the rules of `_hash_first` and
//! `_hash_load_qualified_items`.

use std::collections::HashSet;
use std::{fmt, mem};

use btree_stats::IndexPageError;
use pagefile::format::hash::{
    BucketDirectory, HashOpaque, HashRole, INDEX_MOVED_BY_SPLIT_MASK, LH_BUCKET_BEING_POPULATED,
    LH_BUCKET_BEING_SPLIT, LH_BUCKET_NEEDS_SPLIT_CLEANUP, hash_code,
};
use pagefile::format::index_page::NO_BLOCK;
use pagefile::format::index_tuple::IndexTuple;
use pagefile::{BlockNumber, Page, Tid};

use super::evidence::{IndexEntry, LinkSum, OrderProblem, OrderProblemKind, ProblemSink};

const SPLIT_FLAGS: u16 =
    LH_BUCKET_BEING_POPULATED | LH_BUCKET_BEING_SPLIT | LH_BUCKET_NEEDS_SPLIT_CLEANUP;

#[derive(Clone, Copy, Debug)]
struct HashNode {
    /// This is `None` for a page that is all zeros.
    role: Option<HashRole>,
    bucket: u32,
    /// The previous page of the chain. A bucket's primary page uses this field for something else.
    previous: BlockNumber,
    next: BlockNumber,
}

impl HashNode {
    fn of(page: Page<'_>) -> Result<Self, IndexPageError> {
        if page.is_new() {
            return Ok(Self { role: None, bucket: 0, previous: NO_BLOCK, next: NO_BLOCK });
        }
        let (links, role) = HashOpaque::of(page)?;
        Ok(Self {
            role: Some(role),
            bucket: links.hasho_bucket.get(),
            previous: links.hasho_prevblkno.get(),
            next: links.hasho_nextblkno.get(),
        })
    }
}

impl fmt::Display for HashNode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { role, bucket, previous, .. } = self;
        match role {
            Some(HashRole::Bucket) => write!(f, "the primary page of bucket {bucket}"),
            Some(HashRole::Overflow) => {
                write!(f, "an overflow page of bucket {bucket} that follows block {previous}")
            }
            Some(HashRole::Bitmap) => f.write_str("a bitmap page"),
            Some(HashRole::Meta) => f.write_str("a metapage"),
            Some(HashRole::Unused) | None => f.write_str("an unused page"),
        }
    }
}

#[derive(Hash)]
enum HashFact {
    Bucket { bucket: u32, block: BlockNumber },
    Bitmap { block: BlockNumber },
    Chain { bucket: u32, previous: BlockNumber, next: BlockNumber },
}

/// The first pass, which checks in constant memory whether the links agree.
pub(super) fn add_links(
    sum: &mut LinkSum,
    block: BlockNumber,
    page: Page<'_>,
    block_count: BlockNumber,
) -> Result<(), IndexPageError> {
    if block == 0 {
        let directory = BucketDirectory::parse(page)?;
        // The number of buckets is limited here, because a damaged metapage can claim billions.
        for (bucket, block) in directory.buckets().take(block_count as usize) {
            sum.expect(HashFact::Bucket { bucket, block });
        }
        directory.bitmaps.iter().for_each(|&block| sum.expect(HashFact::Bitmap { block }));
        return Ok(());
    }
    let HashNode { role, bucket, previous, next } = HashNode::of(page)?;
    match role {
        Some(HashRole::Bucket) => sum.find(HashFact::Bucket { bucket, block }),
        Some(HashRole::Overflow) => sum.find(HashFact::Chain { bucket, previous, next: block }),
        Some(HashRole::Bitmap) => sum.find(HashFact::Bitmap { block }),
        _ => {}
    }
    if role.is_some_and(HashRole::has_entries) && next != NO_BLOCK {
        sum.expect(HashFact::Chain { bucket, previous: block, next });
    }
    Ok(())
}

/// The second pass, which keeps a summary of every page to find the pages that disagree.
#[derive(Clone, Debug, Default)]
pub(super) struct HashGraph {
    directory: Option<BucketDirectory>,
    /// One node for each block.
    nodes: Vec<HashNode>,
}

impl HashGraph {
    pub fn add(&mut self, block: BlockNumber, page: Page<'_>) -> Result<(), IndexPageError> {
        if block == 0 {
            self.directory = Some(BucketDirectory::parse(page)?);
        }
        self.nodes.push(HashNode::of(page)?);
        Ok(())
    }

    pub fn merge(&mut self, next: Self) {
        self.directory = self.directory.take().or(next.directory);
        self.nodes.extend(next.nodes);
    }

    pub fn report_problems(&self, reporter: &mut ProblemSink<'_>) {
        let Some(directory) = &self.directory else { return };
        let mut is_reached = vec![false; self.nodes.len()];
        for (bucket, block) in directory.buckets().take(self.nodes.len()) {
            self.walk_chain(bucket, block, &mut is_reached, reporter);
        }
        for &block in &directory.bitmaps {
            match self.follow(0, block, reporter) {
                Some(node) if node.role == Some(HashRole::Bitmap) => {
                    is_reached[block as usize] = true
                }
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
                let is_in_use = matches!(
                    node.role,
                    Some(HashRole::Bucket | HashRole::Overflow | HashRole::Bitmap)
                );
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
        reporter: &mut ProblemSink<'_>,
    ) -> Option<&HashNode> {
        match self.nodes.get(to as usize) {
            None => reporter.past_end(to, from),
            Some(HashNode { role: None, .. }) => reporter.zero_page(to, from),
            node => return node,
        }
        None
    }

    fn walk_chain(
        &self,
        bucket: u32,
        first: BlockNumber,
        is_reached: &mut [bool],
        reporter: &mut ProblemSink<'_>,
    ) {
        let (mut from, mut block) = (0, first);
        while let Some(node) = self.follow(from, block, reporter) {
            let role = if from == 0 { HashRole::Bucket } else { HashRole::Overflow };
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

/// The unfinished bucket splits that the first pass has found.
#[derive(Clone, Debug, Default)]
pub(super) struct Splits {
    max_bucket: u32,
    /// The new bucket of each split that has not yet copied all its entries.
    being_populated: HashSet<u32>,
    pub any_unfinished: bool,
}

impl Splits {
    pub fn merge(&mut self, next: Self) {
        self.max_bucket = self.max_bucket.max(next.max_bucket);
        self.being_populated.extend(next.being_populated);
        self.any_unfinished |= next.any_unfinished;
    }

    /// Whether a search for `code` would return an entry in `bucket`. The code's own bucket is
    /// found as in `_hash_hashkey2bucket`.
    fn is_searched(&self, bucket: u32, code: u32, was_moved: bool) -> bool {
        let high_mask = mask_of(self.max_bucket);
        let own_bucket = Some(code & high_mask).filter(|&it| it <= self.max_bucket);
        let own_bucket = own_bucket.unwrap_or(code & high_mask >> 1);
        if self.being_populated.contains(&own_bucket) {
            bucket != own_bucket || !was_moved
        } else {
            bucket == own_bucket
        }
    }
}

/// Returns the mask of the low bits in which every hash code in `bucket` equals the bucket's
/// number.
fn mask_of(bucket: u32) -> u32 {
    u32::MAX.checked_shr(bucket.leading_zeros()).unwrap_or(0)
}

/// Checks a page that is not all zeros, and visits its entries. `known` is the result of the first
/// pass, if this is the second.
pub(super) fn check_page(
    block: BlockNumber,
    page: Page<'_>,
    seen: &mut Splits,
    known: Option<&Splits>,
    visit: &mut impl FnMut(IndexEntry<'_>),
) -> Result<Option<OrderProblem>, IndexPageError> {
    let (opaque, role) = HashOpaque::of(page)?;
    let (flags, bucket) = (opaque.hasho_flag.get(), opaque.hasho_bucket.get());
    match role {
        HashRole::Meta => seen.max_bucket = BucketDirectory::parse(page)?.max_bucket,
        HashRole::Bucket if flags & SPLIT_FLAGS != 0 => {
            seen.any_unfinished = true;
            seen.being_populated.extend((flags & LH_BUCKET_BEING_POPULATED != 0).then_some(bucket));
        }
        _ => {}
    }
    if !role.has_entries() {
        return Ok(None);
    }
    let (mut previous_code, mut first_problem) = (0, None);
    for (pointer, number) in page.line_pointers().zip(1..) {
        let tuple = IndexTuple::at(page, number)?;
        let code = hash_code(tuple).ok_or(IndexPageError::Tuple(number))?;
        let place = Tid { block, offset: number };
        let kind = match code {
            _ if code & mask_of(bucket) != bucket => Some(OrderProblemKind::WrongBucket),
            _ if code < previous_code => Some(OrderProblemKind::NotAfterPrevious),
            _ => None,
        };
        let row = Some(tuple.tid());
        first_problem = first_problem.or(kind.map(|kind| OrderProblem {
            place,
            row,
            kind,
            is_tie: false,
            is_by_library: false,
        }));
        previous_code = code;
        let was_moved = tuple.info() & INDEX_MOVED_BY_SPLIT_MASK != 0;
        if !pointer.is_dead() && known.is_none_or(|it| it.is_searched(bucket, code, was_moved)) {
            visit(IndexEntry { place, values: &[], may_repeat: false, rows: tuple.raw_tid() });
        }
    }
    Ok(first_problem)
}
