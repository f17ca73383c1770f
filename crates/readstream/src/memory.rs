//! Memory to read into: aligned, and in huge pages where that pays.

use std::sync::{LazyLock, Mutex};

use bytes::{Buf, BytesMut};

use crate::kernel::{self, HugePages};
use crate::unpoisoned;

/// Enough for `O_DIRECT` on any common device.
pub(crate) const ALIGNMENT: usize = 4096;
const HUGE_PAGE: usize = 2 << 20;

/// Zeroed memory whose capacity equals its length, aligned for a direct read of that length.
pub(crate) fn aligned(len: usize) -> BytesMut {
    aligned_to(ALIGNMENT.min(len.next_power_of_two()), len)
}

/// The same for a pool, which is spared most of its page faults and TLB misses.
pub(crate) fn for_frames(len: usize) -> BytesMut {
    if len < HUGE_PAGE {
        return aligned(len);
    }
    let mut memory = aligned_to(HUGE_PAGE, len);
    kernel::ask_for(HugePages::OnFirstUse, &mut memory);
    memory
}

fn aligned_to(alignment: usize, len: usize) -> BytesMut {
    let mut memory = BytesMut::zeroed(len + alignment);
    memory.advance(memory.as_ptr().addr().wrapping_neg() % alignment);
    memory.split_to(len)
}

/// Like [`aligned`], but cut from a huge page, which the buffer keeps from being freed.
///
/// A direct read goes to the device in as many pieces as its buffer has in physical memory. A
/// virtual disk was four times as fast with one piece a read as with one for each 4 kB.
pub(crate) fn from_huge_page(len: usize) -> BytesMut {
    /// What is left of the page that is being cut up.
    static REST: LazyLock<Mutex<BytesMut>> = LazyLock::new(Mutex::default);

    let (mut rest, padded) = (unpoisoned(REST.lock()), len.next_multiple_of(ALIGNMENT));
    if rest.len() < padded {
        *rest = aligned_to(HUGE_PAGE, padded.next_multiple_of(HUGE_PAGE));
        kernel::ask_for(HugePages::OnFirstUse, &mut rest);
        // There must be something to collapse.
        rest.iter_mut().step_by(HUGE_PAGE).for_each(|byte| *byte = std::hint::black_box(0));
        kernel::ask_for(HugePages::Now, &mut rest);
    }
    rest.split_to(padded).split_to(len)
}

/// Has the CPU fetch both ends of a page, where formats keep their headers and trailers. The consumer
/// would miss its cache for one after the other.
#[inline]
pub(crate) fn prefetch_ends(page: &[u8]) {
    [page.first(), page.last()].into_iter().flatten().for_each(prefetch);
}

/// Has the CPU fetch a byte into its cache, without waiting for it.
#[inline]
#[cfg_attr(target_arch = "x86_64", allow(unsafe_code))]
pub(crate) fn prefetch(byte: &u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has SSE, and a prefetch neither reads nor faults.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(std::ptr::from_ref(byte).cast());
    }
    let _ = byte;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buffers_of_any_size_are_aligned_and_apart() {
        let sizes = [1, 512, 8192, 100_000, 1 << 20, 1 << 20, 5 << 20, 7];
        let mut buffers = sizes.map(from_huge_page);
        for ((buffer, len), mark) in buffers.iter_mut().zip(sizes).zip(1..) {
            assert_eq!((buffer.len(), buffer.capacity()), (len, len));
            assert_eq!(buffer.as_ptr().addr() % ALIGNMENT, 0);
            assert!(buffer.iter().all(|&byte| byte == 0));
            buffer.fill(mark);
        }
    }
}
