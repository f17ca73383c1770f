//! Uses io_uring directly, without a library, as a peer for direct reads.

use std::fs::File;
use std::os::fd::AsRawFd;

use io_uring::{IoUring, opcode, types};
use memmap2::{Advice, MmapMut};

use crate::BLOCK_SIZE;

const READ_BLOCKS: u32 = 16;
const READ_BYTES: usize = READ_BLOCKS as usize * BLOCK_SIZE;
const MAX_GAP_BLOCKS: u32 = 4;
const HUGE_PAGE: usize = 2 << 20;

/// A ring and its buffers, which use huge pages like those of a stream.
pub struct Ring {
    ring: IoUring,
    memory: MmapMut,
    depth: usize,
}

impl std::fmt::Debug for Ring {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Ring").finish_non_exhaustive()
    }
}

impl Ring {
    /// Returns `None` if io_uring is forbidden.
    pub fn new(depth: usize) -> Option<Self> {
        let mut memory = MmapMut::map_anon(depth * READ_BYTES + HUGE_PAGE).expect("out of memory");
        _ = memory.advise(Advice::HugePage);
        memory.fill(1);
        Some(Self { ring: IoUring::new(depth as u32).ok()?, memory, depth })
    }

    /// Reads blocks, with `depth` reads of up to 128 kB in flight and across gaps of up to 32 kB. Each
    /// page goes to `consume` as soon as its read has finished, in whatever order that is.
    #[expect(unsafe_code, reason = "the kernel writes into the buffers")]
    pub fn read(&mut self, file: &File, mut blocks: &[u32], mut consume: impl FnMut(&[u8])) {
        let base = self.memory.as_mut_ptr();
        let base = base.wrapping_add(base.align_offset(HUGE_PAGE));
        let (mut reads, mut free) = (vec![&[][..]; self.depth], Vec::from_iter(0..self.depth));
        let len_of = |read: &[u32]| (read[read.len() - 1] - read[0] + 1) as usize * BLOCK_SIZE;
        while !blocks.is_empty() || free.len() < self.depth {
            while let (Some(&first), Some(&slot)) = (blocks.first(), free.last()) {
                let joins = |pair: &&[u32]| {
                    pair[1].wrapping_sub(pair[0]) <= MAX_GAP_BLOCKS + 1
                        && pair[1] - first < READ_BLOCKS
                };
                (reads[slot], blocks) =
                    blocks.split_at(1 + blocks.windows(2).take_while(joins).count());
                let buffer = base.wrapping_add(slot * READ_BYTES);
                let entry = opcode::Read::new(
                    types::Fd(file.as_raw_fd()),
                    buffer,
                    len_of(reads[slot]) as u32,
                )
                .offset(u64::from(first) * BLOCK_SIZE as u64)
                .build()
                .user_data(slot as u64);
                // SAFETY: the slot's buffer lies within `memory`, and nothing looks at it until the
                // completion. If a panic unmaps it earlier, the kernel's write fails or goes to pages
                // that it has pinned.
                unsafe { self.ring.submission().push(&entry) }.expect("the queue has room");
                free.pop();
            }
            self.ring.submit_and_wait(1).expect("cannot enter the ring");
            for completion in self.ring.completion() {
                let slot = completion.user_data() as usize;
                let (read, len) = (reads[slot], len_of(reads[slot]));
                assert_eq!(completion.result(), len as i32, "a read failed or was short");
                // SAFETY: the kernel has finished with this slot's buffer, which is `len` bytes or longer.
                let bytes = unsafe { std::slice::from_raw_parts(base.add(slot * READ_BYTES), len) };
                let page =
                    |block: &u32| &bytes[(block - read[0]) as usize * BLOCK_SIZE..][..BLOCK_SIZE];
                read.iter().map(page).for_each(&mut consume);
                free.push(slot);
            }
        }
    }
}
