//! Finds lost and outdated pages in the chains of a B-tree or a hash index.

use pagefile::BlockNumber;

/// A checksum of the links between pages, which needs no memory for them. The page at one end of a
/// link adds it, and the page at the other end subtracts it, so a page that is lost or out of date
/// leaves a rest.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct LinkBalance(u64);

impl LinkBalance {
    /// `ends` are the blocks before and after `block` in its chain.
    #[inline]
    pub fn add(&mut self, block: BlockNumber, (before, after): (Option<u32>, Option<u32>)) {
        let hash = |from: u32, to: u32| {
            let mixed = (u64::from(from) << 32 | u64::from(to)).wrapping_mul(0x9E37_79B9_7F4A_7C15);
            mixed ^ mixed >> 29
        };
        let sum = self.0.wrapping_add(after.map_or(0, |after| hash(block, after)));
        self.0 = sum.wrapping_sub(before.map_or(0, |before| hash(before, block)));
    }

    pub fn merge(&mut self, next: Self) {
        self.0 = self.0.wrapping_add(next.0);
    }

    pub fn is_even(self) -> bool {
        self.0 == 0
    }
}
