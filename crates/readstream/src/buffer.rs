//! Allocates and reuses the buffers of a stream that has no pool.

use std::cell::RefCell;
use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::{hint, mem};

use bytes::{Bytes, BytesMut};

use crate::memory::{self, ALIGNMENT};
use crate::{Caching, unpoisoned};

/// The maximum size of a thread's cache of buffers, for each [`Caching`] mode.
const MAX_THREAD_CACHE_BYTES: usize = 1 << 20;

thread_local! {
    /// Buffers from this thread's finished streams. They save a short stream the cost of allocating
    /// new memory.
    static THREAD_CACHE: RefCell<[FreeLists; 2]> = RefCell::default();
}

/// Unused buffers, in one list for each size.
#[derive(Default)]
struct FreeLists {
    /// Each list is a stack, because the most recently used buffer is the most likely to be in the
    /// CPU cache.
    lists: Vec<(usize, Vec<BytesMut>)>,
    bytes: usize,
}

impl FreeLists {
    #[inline]
    fn take(&mut self, len: usize) -> Option<BytesMut> {
        let buffer = self.lists.iter_mut().find(|(size, _)| *size == len)?.1.pop()?;
        self.bytes -= len;
        Some(buffer)
    }

    fn take_any(&mut self) -> Option<BytesMut> {
        let buffer = self.lists.iter_mut().find_map(|(_, list)| list.pop())?;
        self.bytes -= buffer.len();
        Some(buffer)
    }

    #[inline]
    fn put(&mut self, buffer: BytesMut) {
        self.bytes += buffer.len();
        match self.lists.iter_mut().find(|(size, _)| *size == buffer.len()) {
            Some((_, list)) => list.push(buffer),
            None => self.lists.push((buffer.len(), vec![buffer])),
        }
    }
}

/// The buffers that a stream owns and is not using at the moment.
pub(crate) struct FreeBuffers {
    free: FreeLists,
    /// The total size of the buffers that the stream is using and of those in `free`.
    owned_bytes: usize,
    limit_bytes: usize,
    caching: Caching,
    /// How many more bytes may be allocated from huge pages. Without this limit, each page that the
    /// consumer keeps could keep a whole huge page alive.
    huge_page_budget: usize,
    /// This is created when the consumer keeps a page for the first time.
    returned: OnceLock<Arc<Mutex<Returned>>>,
}

/// Buffers that the consumer kept and has since dropped.
struct Returned {
    buffers: FreeLists,
    limit_bytes: usize,
}

impl FreeBuffers {
    pub fn new(limit_bytes: usize, caching: Caching) -> Self {
        let (free, returned) = Default::default();
        Self { free, owned_bytes: 0, limit_bytes, caching, huge_page_budget: limit_bytes, returned }
    }

    #[inline]
    pub fn take(&mut self, len: usize) -> BytesMut {
        self.free.take(len).unwrap_or_else(|| self.replenish(len))
    }

    fn replenish(&mut self, len: usize) -> BytesMut {
        self.owned_bytes += len;
        while self.owned_bytes > self.limit_bytes
            && let Some(other_size) = self.free.take_any()
        {
            self.owned_bytes -= other_size.len();
        }
        let take_cached =
            |all: &RefCell<[FreeLists; 2]>| all.borrow_mut()[self.caching as usize].take(len);
        (self.returned.get().and_then(|it| unpoisoned(it.lock()).buffers.take(len)))
            .or_else(|| THREAD_CACHE.try_with(take_cached).ok()?)
            .unwrap_or_else(|| self.allocate(len))
    }

    #[cold]
    fn allocate(&mut self, len: usize) -> BytesMut {
        if self.caching == Caching::Direct {
            let left = self.huge_page_budget.checked_sub(len);
            self.huge_page_budget = left.unwrap_or(0);
            if left.is_some() {
                return memory::from_huge_page(len);
            }
        }
        let mut buffer = memory::aligned(len);
        // Touch every page now. Page faults during the first read would be mistaken for a wait for
        // the disk.
        buffer.iter_mut().step_by(ALIGNMENT).for_each(|byte| *byte = hint::black_box(0));
        buffer
    }

    fn share(&self, buffer: BytesMut) -> Arc<SharedBuffer> {
        let new = || Returned { buffers: FreeLists::default(), limit_bytes: self.limit_bytes };
        let return_to = Arc::downgrade(self.returned.get_or_init(|| Arc::new(new().into())));
        Arc::new(SharedBuffer { buffer, return_to })
    }

    /// Takes back a buffer from [`take`](Self::take). If the consumer has kept one of its pages,
    /// the buffer becomes available only when that page is dropped.
    #[inline]
    pub fn put(&mut self, buffer: ReadBuffer) {
        match buffer {
            ReadBuffer::Owned(buffer) if buffer.is_empty() => {}
            ReadBuffer::Owned(buffer) => self.free.put(buffer),
            ReadBuffer::Shared(shared) => self.owned_bytes -= shared.buffer.len(),
        }
    }
}

impl Drop for FreeBuffers {
    fn drop(&mut self) {
        // Do not cache the buffers of a long direct stream. They may keep many huge pages alive, or
        // may not be in huge pages at all.
        if self.caching == Caching::Direct
            && self.limit_bytes - self.huge_page_budget > MAX_THREAD_CACHE_BYTES
        {
            return;
        }
        // If the thread is exiting, this fails, and the buffers are freed.
        let _ = THREAD_CACHE.try_with(|all| {
            let cache = &mut all.borrow_mut()[self.caching as usize];
            let mut returned = self.returned.get().map(|it| unpoisoned(it.lock()));
            let mut room = MAX_THREAD_CACHE_BYTES;
            while let Some(buffer) =
                self.free.take_any().or_else(|| returned.as_mut()?.buffers.take_any())
                && let Some(left) = room.checked_sub(buffer.len())
            {
                room = left;
                while cache.bytes + buffer.len() > MAX_THREAD_CACHE_BYTES {
                    cache.take_any();
                }
                cache.put(buffer);
            }
        });
    }
}

/// The buffer of a finished read.
pub(crate) enum ReadBuffer {
    Owned(BytesMut),
    /// The consumer has kept at least one page of the buffer.
    Shared(Arc<SharedBuffer>),
}

impl Default for ReadBuffer {
    #[inline]
    fn default() -> Self {
        Self::Owned(BytesMut::new())
    }
}

impl ReadBuffer {
    #[inline]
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
    #[inline]
    pub fn bytes_mut(&mut self) -> Option<&mut [u8]> {
        Some(match self {
            Self::Owned(buffer) => buffer,
            Self::Shared(shared) => &mut Arc::get_mut(shared)?.buffer,
        })
    }

    #[inline]
    pub fn keep(&mut self, range: Range<usize>, free_buffers: &FreeBuffers) -> Bytes {
        let shared = match self {
            Self::Shared(shared) => Arc::clone(shared),
            Self::Owned(buffer) => {
                let shared = free_buffers.share(mem::take(buffer));
                *self = Self::Shared(Arc::clone(&shared));
                shared
            }
        };
        Bytes::from_owner(KeptPage(shared, range))
    }
}

struct KeptPage(Arc<SharedBuffer>, Range<usize>);

impl AsRef<[u8]> for KeptPage {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        &self.0.buffer[self.1.clone()]
    }
}

/// A buffer with kept pages. It returns to its stream when the last of them is dropped. Otherwise,
/// a consumer that keeps each page briefly would cause an allocation for every read.
pub(crate) struct SharedBuffer {
    buffer: BytesMut,
    return_to: Weak<Mutex<Returned>>,
}

impl Drop for SharedBuffer {
    fn drop(&mut self) {
        let Some(return_to) = self.return_to.upgrade() else { return };
        let mut return_to = unpoisoned(return_to.lock());
        // Free other buffers to make room. Otherwise, small buffers would stay here forever after
        // the reads have grown.
        while return_to.buffers.bytes + self.buffer.len() > return_to.limit_bytes {
            if return_to.buffers.take_any().is_none() {
                return;
            }
        }
        return_to.buffers.put(mem::take(&mut self.buffer));
    }
}
