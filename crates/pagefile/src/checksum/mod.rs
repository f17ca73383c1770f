//! Page checksums, as `pg_checksum_page` in `storage/checksum_impl.h` defines them.
//!
//! The algorithm treats a page as rows of 32 words, and hashes each column separately, so a row
//! takes only a few vector operations. But each row depends on the multiplication of the previous
//! row, which takes ten cycles. With one page, the multiplier is idle for most of that time. So we
//! interleave several pages, as many as fit in the vector registers.

#[allow(unsafe_code)]
mod vector;

use std::array;

use crate::BlockNumber;
use crate::layout::is_block_size;

const LANES: usize = 32;
const ROW_BYTES: usize = LANES * 4;
const CLOSING_ROWS: [[u8; ROW_BYTES]; 2] = [[0; ROW_BYTES]; 2];
const FNV_PRIME: u32 = 16_777_619;

/// The maximum number of pages for one call of [`checksums`].
pub(crate) const BATCH: usize = 16;

#[rustfmt::skip]
const SEEDS: [u32; LANES] = [
    0x5B1F36E9, 0xB8525960, 0x02AB50AA, 0x1DE66D2A, 0x79FF467A, 0x9BB9F8A3, 0x217E7CD2, 0x83E13D2C,
    0xF8D4474F, 0xE39EB970, 0x42C6AE16, 0x993216FA, 0x7B093B5D, 0x98DAFF3C, 0xF718902A, 0x0B1C9CDB,
    0xE58F764B, 0x187636BC, 0x5D7B3BB1, 0xE73DE7DE, 0x92BEC979, 0xCCA6C0B2, 0x304A0979, 0x85AA43D4,
    0x783125BB, 0x6CA8EAA2, 0xE407EAC6, 0x4B5CFC3E, 0x9FBF8C76, 0x15CA20BE, 0xF2CA9FD3, 0x959BD756,
];

/// Computes the checksum that `page` should have as block `block` of its fork. The checksum that is
/// stored in the page does not affect the result.
///
/// # Panics
/// Panics if the length of `page` is not a power of two from 1 kB to 32 kB.
pub fn checksum(page: &[u8], block: BlockNumber) -> u16 {
    assert!(is_block_size(page.len()), "{} bytes is not a valid block size", page.len());
    checksums(page, page.len(), block)[0]
}

/// The checksums of up to [`BATCH`] consecutive pages.
pub(crate) fn checksums(pages: &[u8], block_size: usize, first: BlockNumber) -> [u16; BATCH] {
    let mut hashes = [0; BATCH];
    let kernel = vector::kernels().next().unwrap_or(portable);
    kernel(pages, block_size, &mut hashes);
    array::from_fn(|index| ((hashes[index] ^ first.wrapping_add(index as u32)) % 65535 + 1) as u16)
}

type Kernel = fn(&[u8], usize, &mut [u32; BATCH]);

/// Returns the initial value of each column. The stored checksum must be treated as zero. It is
/// XORed in with the first row, so it is XORed in here as well to cancel that.
#[inline]
fn seeds(page: &[u8]) -> [u32; LANES] {
    let mut seeds = SEEDS;
    seeds[2] ^= u32::from(u16::from_le_bytes([page[8], page[9]]));
    seeds
}

fn portable(pages: &[u8], block_size: usize, hashes: &mut [u32; BATCH]) {
    for (page, hash) in pages.chunks_exact(block_size).zip(hashes) {
        let mut sums = seeds(page);
        for row in page.as_chunks::<ROW_BYTES>().0.iter().chain(&CLOSING_ROWS) {
            for (sum, word) in sums.iter_mut().zip(row.as_chunks::<4>().0) {
                let mixed = *sum ^ u32::from_le_bytes(*word);
                *sum = mixed.wrapping_mul(FNV_PRIME) ^ (mixed >> 17);
            }
        }
        *hash = sums.iter().fold(0, |hash, sum| hash ^ sum);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The next test checks the portable kernel against pages that a server wrote.
    #[test]
    fn vector_kernels_agree_with_the_portable_one() {
        let mut random = fastrand::Rng::with_seed(1);
        println!("this CPU has {} vector kernels", vector::kernels().count());
        for block_size in [1024, 8192, 32768] {
            for count in 1..=BATCH {
                let mut pages = vec![0; count * block_size];
                random.fill(&mut pages);
                let mut expected = [0; BATCH];
                portable(&pages, block_size, &mut expected);
                for kernel in vector::kernels() {
                    let mut hashes = [0; BATCH];
                    kernel(&pages, block_size, &mut hashes);
                    assert_eq!(hashes, expected, "{count} pages of {block_size} bytes");
                }
            }
        }
    }

    #[test]
    fn portable_kernel_gives_the_servers_checksums() {
        let fixture = testkit::fixtures::for_major(18);
        let file = std::fs::read(fixture.path("random")).unwrap();
        assert!(file.len() > 8192);
        for (page, block) in file.chunks(8192).zip(0..) {
            let mut hashes = [0; BATCH];
            portable(page, 8192, &mut hashes);
            let stored = u16::from_le_bytes([page[8], page[9]]);
            assert_eq!((hashes[0] ^ block) % 65535 + 1, u32::from(stored), "block {block}");
        }
    }
}
