//! Checks and visits the entries of a hash index.
//!
//! `_hash_splitbucket` copies entries to the new bucket, and `hashbucketcleanup` later removes them
//! from the old one. Until then, both buckets have them. To visit each row once, a second pass
//! takes only the entries that a search would see, by the rules of `_hash_first` and
//! `_hash_load_qualified_items`.

use std::collections::HashSet;

use pagefile::{BlockNumber, Page, Tid};

use super::entries::{IndexEntry, OrderProblem, OrderProblemKind};
use crate::IndexPageError;
use crate::hash::page::{BucketDirectory, Role, inspect, role};
use crate::tuple::IndexTuple;

const LH_BUCKET_BEING_POPULATED: u16 = 0x10;
/// `LH_BUCKET_BEING_POPULATED`, `LH_BUCKET_BEING_SPLIT` and `LH_BUCKET_NEEDS_SPLIT_CLEANUP`.
const SPLIT_FLAGS: u16 = 0x70;
const INDEX_MOVED_BY_SPLIT: u16 = 0x2000;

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
    let ((role, flags), bucket) = (role(page)?, inspect(page)?.0.hasho_bucket);
    match role {
        Role::Meta => seen.max_bucket = BucketDirectory::parse(page)?.max_bucket,
        Role::Bucket if flags & SPLIT_FLAGS != 0 => {
            seen.any_unfinished = true;
            seen.being_populated.extend((flags & LH_BUCKET_BEING_POPULATED != 0).then_some(bucket));
        }
        _ => {}
    }
    if !matches!(role, Role::Bucket | Role::Overflow) {
        return Ok(None);
    }
    let (mut previous_code, mut first_problem) = (0, None);
    for (pointer, number) in page.line_pointers().zip(1..) {
        let tuple = IndexTuple::at(page, number)?;
        let code = tuple.data().first_chunk().ok_or(IndexPageError::Tuple(number))?;
        let code = u32::from_le_bytes(*code);
        let place = Tid { block, offset: number };
        let kind = match code {
            _ if code & mask_of(bucket) != bucket => Some(OrderProblemKind::WrongBucket),
            _ if code < previous_code => Some(OrderProblemKind::NotAfterPrevious),
            _ => None,
        };
        let row = Some(tuple.tid());
        first_problem =
            first_problem.or(kind.map(|kind| OrderProblem { place, row, kind, is_tie: false }));
        previous_code = code;
        let was_moved = tuple.info() & INDEX_MOVED_BY_SPLIT != 0;
        if !pointer.is_dead() && known.is_none_or(|it| it.is_searched(bucket, code, was_moved)) {
            visit(IndexEntry { place, values: &[], rows: tuple.raw_tid() });
        }
    }
    Ok(first_problem)
}
