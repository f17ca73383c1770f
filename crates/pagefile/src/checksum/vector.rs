//! SIMD versions of the checksum, and the choice between them at run time.

use super::Kernel;

/// The vector kernels that this CPU can run, the fastest first.
pub(super) fn kernels() -> impl Iterator<Item = Kernel> {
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

        use crate::checksum::{BATCH, CLOSING_ROWS, FNV_PRIME, Kernel, LANES, ROW_BYTES, seeds};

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
mod avx512 {
    use std::arch::x86_64::*;

    kernel!(is_x86_feature_detected("avx512f"), __m512i, 4, |sum, words| {
        let product = _mm512_mullo_epi32(sum, _mm512_set1_epi32(FNV_PRIME as i32));
        _mm512_xor_si512(product, _mm512_xor_si512(_mm512_srli_epi32::<17>(sum), words))
    });
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::*;

    kernel!(is_x86_feature_detected("avx2"), __m256i, 2, |sum, words| {
        let product = _mm256_mullo_epi32(sum, _mm256_set1_epi32(FNV_PRIME as i32));
        _mm256_xor_si256(product, _mm256_xor_si256(_mm256_srli_epi32::<17>(sum), words))
    });
}

#[cfg(all(target_arch = "aarch64", target_endian = "little"))]
mod neon {
    use std::arch::aarch64::*;

    kernel!(is_aarch64_feature_detected("neon"), uint32x4_t, 2, |sum, words| {
        veorq_u32(vmulq_n_u32(sum, FNV_PRIME), veorq_u32(vshrq_n_u32::<17>(sum), words))
    });
}
