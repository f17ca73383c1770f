//! Page checksums, as `pg_checksum_page` in `storage/checksum_impl.h` defines them.
//!
//! The algorithm treats a page as rows of 32 words, and hashes each column separately, so a row
//! takes only a few vector operations. But each row depends on the multiplication of the previous
//! row, which takes ten cycles. With one page, the multiplier is idle for most of that time. So we
//! interleave several pages, as many as fit in the vector registers.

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
    let kernel = vector_kernels().next().unwrap_or(portable);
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

/// The vector kernels that this CPU can run, the fastest first.
fn vector_kernels() -> impl Iterator<Item = Kernel> {
    let kernels: [Option<Kernel>; _] = [
        #[cfg(target_arch = "x86_64")]
        avx512::kernel(),
        #[cfg(target_arch = "x86_64")]
        avx2::kernel(),
        #[cfg(all(target_arch = "aarch64", target_endian = "little"))]
        neon::kernel(),
    ];
    kernels.into_iter().flatten()
}

/// Defines `kernel()` for one CPU feature. The kernel interleaves `$step` pages.
///
/// The rounds are divided differently than in the portable code: `$mix` finishes one round and XORs
/// in the words of the next. This puts two XORs next to each other, and AVX-512 does them in one
/// instruction.
#[allow(unused_macros)]
macro_rules! kernel {
    ($detect:ident($feature:tt), $vector:ty, $step:literal, |$sum:ident, $words:ident| $mix:expr) => {
        use std::mem;

        use super::{BATCH, CLOSING_ROWS, FNV_PRIME, Kernel, LANES, ROW_BYTES, seeds};

        type Row = [$vector; ROW_BYTES / size_of::<$vector>()];

        pub fn kernel() -> Option<Kernel> {
            std::arch::$detect!($feature).then_some::<Kernel>(|pages, block_size, hashes| {
                // SAFETY: this closure is returned only if the CPU has the feature.
                unsafe { hash_pages(pages, block_size, hashes) }
            })
        }

        #[target_feature(enable = $feature)]
        fn hash_pages(pages: &[u8], block_size: usize, hashes: &mut [u32; BATCH]) {
            let groups = pages.chunks_exact($step * block_size);
            let (rest, grouped) = (groups.remainder(), groups.len() * $step);
            for (group, hashes) in groups.zip(hashes.chunks_exact_mut($step)) {
                hashes.copy_from_slice(&hash_interleaved::<$step>(group, block_size));
            }
            for (page, hash) in rest.chunks_exact(block_size).zip(&mut hashes[grouped..]) {
                [*hash] = hash_interleaved::<1>(page, block_size);
            }
        }

        #[target_feature(enable = $feature)]
        fn hash_interleaved<const STEP: usize>(pages: &[u8], block_size: usize) -> [u32; STEP] {
            let row_count = block_size / ROW_BYTES;
            // Use loops here, because `array::from_fn` cannot inline a closure that needs the CPU
            // feature.
            let mut rows: [&[[u8; ROW_BYTES]]; STEP] = [&[]; STEP];
            let mut first_rows = [[0; LANES]; STEP];
            for page in 0..STEP {
                rows[page] = &pages[page * block_size..].as_chunks().0[..row_count];
                first_rows[page] = seeds(&rows[page][0]);
                for (lane, word) in first_rows[page].iter_mut().zip(rows[page][0].as_chunks().0) {
                    *lane ^= u32::from_le_bytes(*word);
                }
            }
            // SAFETY: both types are `STEP` times 128 bytes of integers, valid with any bits.
            let mut sums: [Row; STEP] = unsafe { mem::transmute_copy(&first_rows) };
            for row in 1..row_count {
                for (sums, rows) in sums.iter_mut().zip(rows) {
                    mix(sums, &rows[row]);
                }
            }
            for _ in 0..=CLOSING_ROWS.len() {
                for sums in &mut sums {
                    mix(sums, &[0; ROW_BYTES]);
                }
            }
            let mut hashes = [0; STEP];
            for (hash, sums) in hashes.iter_mut().zip(sums) {
                // SAFETY: both types are 128 bytes of integers, valid with any bits.
                for lane in unsafe { mem::transmute::<Row, [u32; LANES]>(sums) } {
                    *hash ^= lane;
                }
            }
            hashes
        }

        #[inline]
        #[target_feature(enable = $feature)]
        fn mix(sums: &mut Row, row: &[u8; ROW_BYTES]) {
            // SAFETY: both types are 128 bytes of integers, valid with any bits. The row is copied,
            // so its alignment does not matter.
            let row = unsafe { mem::transmute::<[u8; ROW_BYTES], Row>(*row) };
            for (slot, $words) in sums.iter_mut().zip(row) {
                let $sum = *slot;
                *slot = $mix;
            }
        }
    };
}

#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
mod avx512 {
    use std::arch::x86_64::*;

    kernel!(is_x86_feature_detected("avx512f"), __m512i, 4, |sum, words| {
        let product = _mm512_mullo_epi32(sum, _mm512_set1_epi32(FNV_PRIME as i32));
        _mm512_xor_si512(product, _mm512_xor_si512(_mm512_srli_epi32::<17>(sum), words))
    });
}

#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
mod avx2 {
    use std::arch::x86_64::*;

    kernel!(is_x86_feature_detected("avx2"), __m256i, 2, |sum, words| {
        let product = _mm256_mullo_epi32(sum, _mm256_set1_epi32(FNV_PRIME as i32));
        _mm256_xor_si256(product, _mm256_xor_si256(_mm256_srli_epi32::<17>(sum), words))
    });
}

#[cfg(all(target_arch = "aarch64", target_endian = "little"))]
#[allow(unsafe_code)]
mod neon {
    use std::arch::aarch64::*;

    kernel!(is_aarch64_feature_detected("neon"), uint32x4_t, 2, |sum, words| {
        veorq_u32(vmulq_n_u32(sum, FNV_PRIME), veorq_u32(vshrq_n_u32::<17>(sum), words))
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The next test checks the portable kernel against pages that a server wrote.
    #[test]
    fn vector_kernels_agree_with_the_portable_one() {
        let mut random = fastrand::Rng::with_seed(1);
        println!("this CPU has {} vector kernels", vector_kernels().count());
        for block_size in [1024, 8192, 32768] {
            for count in 1..=BATCH {
                let mut pages = vec![0; count * block_size];
                random.fill(&mut pages);
                let mut expected = [0; BATCH];
                portable(&pages, block_size, &mut expected);
                for kernel in vector_kernels() {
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
