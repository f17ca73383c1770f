//! The buffers of reads that do not go into a pool, and the pages that consumers keep from them.
//!
//! A dropped buffer goes to a cache from which any stream can take it. A new buffer would cost a
//! page fault for each 4 KiB, which takes several times as long as a cached read.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::ops::{Deref, Range};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::{hint, mem};

use bytes::{Buf, Bytes, BytesMut};

use crate::memory::{self, ALIGNMENT};
use crate::{unpoisoned, yielding};

/// Larger buffers have their own cache, so that one of them cannot evict all the small ones.
const MAX_SMALL_BUFFER: usize = 128 << 10;
/// Larger buffers bypass the threads' own caches.
const MAX_THREAD_BUFFER: usize = 256 << 10;
/// Kept pages may hold this many bytes in all, in addition to twice their own size.
const MAX_KEPT_SURPLUS: usize = 4 << 20;
/// The approximate size of the allocations that count the references to a kept page.
const KEPT_OVERHEAD: usize = 256;

thread_local! {
    static THREAD_CACHE: RefCell<Cache> = const { RefCell::new(Cache::new(1 << 20)) };
}
/// With one thread's cache, this holds all the buffers of a stream with the default memory limit,
/// including the short ones that it began with. Freeing a few of them would split huge pages.
static SMALL_CACHE: Mutex<Cache> = Mutex::new(Cache::new(8 << 20));
static LARGE_CACHE: Mutex<Cache> = Mutex::new(Cache::new(64 << 20));
static KEPT_SURPLUS: AtomicUsize = AtomicUsize::new(0);

struct Allocation {
    bytes: BytesMut,
    is_direct: bool,
}

impl Allocation {
    #[cold]
    fn new(len: usize, is_direct: bool) -> Box<Self> {
        yielding::count_new_memory(len);
        let mut bytes = memory::for_read(len, is_direct);
        if len <= MAX_THREAD_BUFFER {
            // Page faults during a short read would be mistaken for a wait for the disk.
            bytes.iter_mut().step_by(ALIGNMENT).for_each(|byte| *byte = hint::black_box(0));
        }
        Box::new(Self { bytes, is_direct })
    }

    fn shared_cache(len: usize) -> &'static Mutex<Cache> {
        if len <= MAX_SMALL_BUFFER { &SMALL_CACHE } else { &LARGE_CACHE }
    }

    #[inline(never)]
    fn give_to_other_threads(self: Box<Self>) {
        let mut cache = unpoisoned(Self::shared_cache(self.bytes.len()).lock());
        if self.bytes.len() <= cache.max_bytes {
            // Unused buffers and the surplus of kept pages share one allowance.
            cache.put(self, KEPT_SURPLUS.load(Relaxed), drop);
        }
    }
}

impl Drop for Allocation {
    #[inline]
    fn drop(&mut self) {
        memory::release(&mut self.bytes, self.is_direct);
    }
}

/// Unused buffers. The last one was used most recently, and is the most likely to be in the CPU
/// cache.
struct Cache {
    buffers: VecDeque<Box<Allocation>>,
    bytes: usize,
    max_bytes: usize,
}

impl Cache {
    const fn new(max_bytes: usize) -> Self {
        Self { buffers: VecDeque::new(), bytes: 0, max_bytes }
    }

    #[inline]
    fn take(&mut self, len: usize, is_direct: bool) -> Option<Box<Allocation>> {
        // Large buffers have many sizes, so one that is a little too large is better than none.
        let max_len = if len > MAX_THREAD_BUFFER { len + len / 4 } else { len };
        let fits = |it: &Allocation| {
            (len..=max_len).contains(&it.bytes.len()) && it.is_direct == is_direct
        };
        let found = match fits(self.buffers.back()?) {
            true => self.buffers.pop_back(),
            false => self.buffers.remove(self.buffers.iter().rposition(|it| fits(it))?),
        }?;
        self.bytes -= found.bytes.len();
        Some(found)
    }

    #[inline]
    fn put(
        &mut self,
        buffer: Box<Allocation>,
        reserved_bytes: usize,
        evict: impl Fn(Box<Allocation>),
    ) {
        self.bytes += buffer.bytes.len();
        self.buffers.push_back(buffer);
        while self.bytes + reserved_bytes > self.max_bytes
            && let Some(oldest) = self.buffers.pop_front()
        {
            self.bytes -= oldest.bytes.len();
            evict(oldest);
        }
    }
}

/// The memory of one read.
#[derive(Default)]
pub(crate) enum Buffer {
    #[default]
    None,
    Allocated(Reusable),
    /// The result of an async backend.
    Received(Bytes),
    /// The same, after it has been borrowed for writing.
    Changed(BytesMut),
}

impl Buffer {
    /// Returns a buffer of at least `len` bytes, which may still contain the data of an earlier read.
    #[inline]
    pub fn new(len: usize, is_direct: bool) -> Self {
        let own = THREAD_CACHE.try_with(|cache| cache.borrow_mut().take(len, is_direct));
        Self::Allocated(Reusable(Some(own.ok().flatten().unwrap_or_else(|| {
            let shared = unpoisoned(Allocation::shared_cache(len).lock()).take(len, is_direct);
            shared.unwrap_or_else(|| Allocation::new(len, is_direct))
        }))))
    }

    /// Rounds the length of a byte range up to one of a few sizes, so that buffers can be reused.
    #[inline]
    pub fn size_for_range(len: usize) -> usize {
        let len = len.max(1024);
        let step = len.next_power_of_two() / if len > MAX_THREAD_BUFFER { 16 } else { 4 };
        (len + step - 1) & !(step - 1)
    }

    /// Returns a part of the buffer that the consumer can keep, when nothing else needs the buffer.
    #[inline]
    pub fn keep(self, part: Range<usize>) -> Bytes {
        if is_wasteful(part.len(), &self) {
            return ReadBuffer::Owned(self).keep(part);
        }
        let mut bytes = Bytes::from_owner(self);
        bytes.truncate(part.end);
        bytes.advance(part.start);
        bytes
    }

    /// Returns the bytes for writing. This copies a backend's bytes if it still shares them.
    #[inline(always)]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        if let Self::Received(_) = self {
            self.take_over();
        }
        match self {
            Self::Allocated(Reusable(Some(allocation))) => &mut allocation.bytes,
            Self::Changed(bytes) => bytes,
            _ => &mut [],
        }
    }

    #[cold]
    fn take_over(&mut self) {
        if let Self::Received(bytes) = self {
            *self = Self::Changed(mem::take(bytes).into());
        }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        match self {
            Self::None | Self::Allocated(Reusable(None)) => &[],
            Self::Allocated(Reusable(Some(allocation))) => &allocation.bytes,
            Self::Received(bytes) => bytes,
            Self::Changed(bytes) => bytes,
        }
    }
}

impl AsRef<[u8]> for Buffer {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        self
    }
}

/// An allocation that goes to a cache when it is dropped.
pub(crate) struct Reusable(Option<Box<Allocation>>);

impl Drop for Reusable {
    fn drop(&mut self) {
        let Some(allocation) = self.0.take() else { return };
        if allocation.bytes.len() > MAX_THREAD_BUFFER {
            return allocation.give_to_other_threads();
        }
        // If the thread is exiting, this fails, and the buffer is freed.
        let _ = THREAD_CACHE.try_with(|cache| {
            cache.borrow_mut().put(allocation, 0, Allocation::give_to_other_threads)
        });
    }
}

/// The buffer of a finished read, from which the consumer may keep pages.
pub(crate) enum ReadBuffer {
    Owned(Buffer),
    Shared(Arc<SharedBuffer>),
}

pub(crate) struct SharedBuffer {
    buffer: Buffer,
    /// The buffer's part of [`KEPT_SURPLUS`]. It is 0 or the size of the buffer.
    surplus: AtomicUsize,
}

impl Drop for SharedBuffer {
    #[inline]
    fn drop(&mut self) {
        if let surplus @ 1.. = *self.surplus.get_mut() {
            KEPT_SURPLUS.fetch_sub(surplus, Relaxed);
        }
    }
}

impl Default for ReadBuffer {
    #[inline]
    fn default() -> Self {
        Self::Owned(Buffer::None)
    }
}

impl ReadBuffer {
    #[inline(always)]
    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Owned(buffer) => buffer,
            Self::Shared(shared) => &shared.buffer,
        }
    }

    /// Returns whether no kept page refers to the buffer.
    #[inline]
    pub fn is_unshared(&self) -> bool {
        !matches!(self, Self::Shared(shared) if Arc::strong_count(shared) > 1)
    }

    /// Returns the bytes for writing, or `None` while a kept page refers to them.
    #[inline(always)]
    pub fn bytes_mut(&mut self) -> Option<&mut [u8]> {
        Some(match self {
            Self::Owned(buffer) => buffer.bytes_mut(),
            Self::Shared(shared) => Arc::get_mut(shared)?.buffer.bytes_mut(),
        })
    }

    /// Returns a part of the buffer that the consumer can keep for any time.
    ///
    /// The part keeps the whole buffer alive. If it is less than half of the buffer, and such parts
    /// already hold too much memory, it is therefore copied.
    #[inline(always)]
    pub fn keep(&mut self, part: Range<usize>) -> Bytes {
        if let Self::Owned(buffer) = self {
            let shared = SharedBuffer { buffer: mem::take(buffer), surplus: AtomicUsize::new(0) };
            *self = Self::Shared(Arc::new(shared));
        }
        let Self::Shared(shared) = self else { unreachable!("the buffer has just been shared") };
        if is_wasteful(part.len(), &shared.buffer) && shared.surplus.load(Relaxed) == 0 {
            let size = shared.buffer.len() + KEPT_OVERHEAD;
            let add = |surplus: usize| Some(surplus + size).filter(|&sum| sum <= MAX_KEPT_SURPLUS);
            if KEPT_SURPLUS.fetch_update(Relaxed, Relaxed, add).is_err() {
                yielding::count_new_memory(part.len());
                return Bytes::copy_from_slice(&shared.buffer[part]);
            }
            shared.surplus.store(size, Relaxed);
        }
        Bytes::from_owner(KeptPage(Arc::clone(shared), part))
    }
}

#[inline]
fn is_wasteful(part: usize, buffer: &[u8]) -> bool {
    part * 2 < buffer.len() + KEPT_OVERHEAD
}

struct KeptPage(Arc<SharedBuffer>, Range<usize>);

impl AsRef<[u8]> for KeptPage {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        &self.0.buffer[self.1.clone()]
    }
}
