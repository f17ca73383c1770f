//! Allocates aligned memory for reads, in huge pages where that is faster.

use std::sync::{LazyLock, Mutex};

use bytes::BytesMut;

use crate::kernel::{self, HugePages};
use crate::unpoisoned;

/// This alignment satisfies `O_DIRECT` on all common devices.
pub(crate) const ALIGNMENT: usize = 4096;
const HUGE_PAGE: usize = 2 << 20;
/// The size of the allocations from which the buffers of buffered reads are cut.
const SHARED_ALLOCATION: usize = 256 << 10;

/// Allocates `len` zeroed bytes without spare capacity, aligned for a direct read of that length.
pub(crate) fn aligned(len: usize) -> BytesMut {
    aligned_to(ALIGNMENT.min(len.next_power_of_two()), len)
}

/// Like [`aligned`], for the frames of a pool. Huge pages avoid most page faults and TLB misses.
pub(crate) fn for_frames(len: usize) -> BytesMut {
    if len < HUGE_PAGE {
        return aligned(len);
    }
    let mut memory = aligned_to(HUGE_PAGE, len);
    kernel::advise_huge_pages(HugePages::OnFirstUse, &mut memory);
    memory
}

fn aligned_to(alignment: usize, len: usize) -> BytesMut {
    let mut memory = BytesMut::zeroed(len + alignment);
    let mut before = memory.split_to(memory.as_ptr().addr().wrapping_neg() % alignment);
    let aligned = memory.split_to(len);
    if alignment == HUGE_PAGE {
        // The allocator may have reused memory, and has then touched all of it.
        kernel::discard(&mut before);
        kernel::discard(&mut memory);
    }
    aligned
}

/// Allocates the buffer of a read. Pass it to [`release`] when it is no longer needed.
///
/// Most buffers are cut from a shared allocation. That aligns them without doubling their size, and
/// the kernel copies up to 8% faster to the start of a page.
///
/// For direct reads, that allocation is a huge page. The kernel sends such a read to the device with
/// one segment for each physically contiguous part of the buffer. A virtual disk was four times as
/// fast with one segment per read as with one segment per 4 KiB.
pub(crate) fn for_read(len: usize, is_direct: bool) -> BytesMut {
    /// The unused parts of the current allocations, for buffered and for direct reads.
    static REST: LazyLock<[Mutex<BytesMut>; 2]> = LazyLock::new(Default::default);

    if !is_shared(len, is_direct) {
        return if len < ALIGNMENT { BytesMut::zeroed(len) } else { for_frames(len) };
    }
    let mut rest = unpoisoned(REST[usize::from(is_direct)].lock());
    let padded = len.next_multiple_of(ALIGNMENT);
    if rest.len() < padded && !is_direct {
        *rest = aligned(SHARED_ALLOCATION);
    } else if rest.len() < padded {
        kernel::discard(&mut rest);
        *rest = aligned_to(HUGE_PAGE, padded.next_multiple_of(HUGE_PAGE));
        kernel::advise_huge_pages(HugePages::OnFirstUse, &mut rest);
        // `MADV_COLLAPSE` works only on memory that has been touched.
        rest.iter_mut().step_by(HUGE_PAGE).for_each(|byte| *byte = std::hint::black_box(0));
        kernel::advise_huge_pages(HugePages::Now, &mut rest);
        kernel::advise_huge_pages(HugePages::NotAgain, &mut rest);
    }
    rest.split_to(padded).split_to(len)
}

fn is_shared(len: usize, is_direct: bool) -> bool {
    is_direct || (ALIGNMENT..=SHARED_ALLOCATION).contains(&len)
}

/// Gives the memory of a buffer from [`for_read`] back to the kernel. Otherwise, one kept page would
/// keep in memory all that was allocated together with it.
pub(crate) fn release(buffer: &mut BytesMut, is_direct: bool) {
    if is_shared(buffer.len(), is_direct) {
        kernel::discard(buffer);
    }
}

/// Prefetches both ends of a page into the CPU cache. File formats keep their headers and trailers
/// there, and the consumer would otherwise wait for two cache misses in a row.
#[inline]
pub(crate) fn prefetch_ends(page: &[u8]) {
    [page.first(), page.last()].into_iter().flatten().for_each(prefetch);
}

/// Prefetches a byte into the CPU cache, without waiting for it.
#[inline]
#[cfg_attr(target_arch = "x86_64", allow(unsafe_code))]
pub(crate) fn prefetch(byte: &u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has SSE, and a prefetch has no visible effect and cannot fault.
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
    fn buffers_of_any_size_are_aligned_and_do_not_overlap() {
        let sizes = [1, 512, 8192, 5000, 6144, 100_000, SHARED_ALLOCATION, 1 << 20, 5 << 20, 7];
        for is_direct in [false, true] {
            let mut buffers = sizes.map(|len| for_read(len, is_direct));
            for ((buffer, len), mark) in buffers.iter_mut().zip(sizes).zip(1..) {
                assert_eq!((buffer.len(), buffer.capacity()), (len, len));
                if is_direct || len >= ALIGNMENT {
                    assert_eq!(buffer.as_ptr().addr() % ALIGNMENT, 0);
                }
                assert!(buffer.iter().all(|&byte| byte == 0));
                buffer.fill(mark);
            }
            buffers.iter_mut().step_by(2).for_each(|buffer| release(buffer, is_direct));
            for (buffer, mark) in buffers.iter().zip(1..).skip(1).step_by(2) {
                assert!(buffer.iter().all(|&byte| byte == mark));
            }
        }
    }
}
