//! Remembers which pages of a fork were all zeros when they were read.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use crate::BlockNumber;
use crate::parallel::lock;

/// A sparse bitmap, because pages are read in any order and more than once. Clones share it.
#[derive(Clone, Debug, Default)]
pub(crate) struct ZeroPages(Arc<Mutex<BTreeMap<BlockNumber, u64>>>);

impl ZeroPages {
    pub fn insert(&self, block: BlockNumber) {
        *lock(&self.0).entry(block / u64::BITS).or_default() |= 1 << (block % u64::BITS);
    }

    pub fn runs(&self) -> Vec<Range<BlockNumber>> {
        let mut runs = Vec::<Range<BlockNumber>>::new();
        for (&word, &bits) in lock(&self.0).iter() {
            let set = (0..u64::BITS).filter(|bit| bits >> bit & 1 == 1);
            for block in set.map(|bit| word * u64::BITS + bit) {
                match runs.last_mut() {
                    Some(last) if last.end == block => last.end += 1,
                    _ => runs.push(block..block + 1),
                }
            }
        }
        runs
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_are_joined_across_words_in_any_order() {
        let pages = ZeroPages::default();
        [65, 0, 63, 64, 63, 200].into_iter().for_each(|block| pages.insert(block));
        assert_eq!(pages.runs(), [0..1, 63..66, 200..201]);
    }
}
