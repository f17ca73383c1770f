//! A stream's supply of buffers.

use std::cell::RefCell;
use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::{hint, mem};

use bytes::{Bytes, BytesMut};

use crate::memory::{self, ALIGNMENT};
use crate::{Caching, unpoisoned};

/// The most that a thread keeps of the buffers of its finished streams, for each kind of [`Caching`].
const LEFTOVER_BYTES: usize = 1 << 20;

thread_local! {
    /// They spare a short stream the cost of new memory.
    static LEFTOVERS: RefCell<[Shelves; 2]> = RefCell::default();
}

/// Unused buffers, by size.
#[derive(Default)]
struct Shelves {
    /// On each shelf, the buffer that was used last comes last. It is the likeliest to be in the CPU's cache.
    shelves: Vec<(usize, Vec<BytesMut>)>,
    bytes: usize,
}

impl Shelves {
    #[inline]
    fn take(&mut self, len: usize) -> Option<BytesMut> {
        let buffer = self.shelves.iter_mut().find(|(size, _)| *size == len)?.1.pop()?;
        self.bytes -= len;
        Some(buffer)
    }

    fn take_any(&mut self) -> Option<BytesMut> {
        let buffer = self.shelves.iter_mut().find_map(|(_, shelf)| shelf.pop())?;
        self.bytes -= buffer.len();
        Some(buffer)
    }

    #[inline]
    fn put(&mut self, buffer: BytesMut) {
        self.bytes += buffer.len();
        match self.shelves.iter_mut().find(|(size, _)| *size == buffer.len()) {
            Some((_, shelf)) => shelf.push(buffer),
            None => self.shelves.push((buffer.len(), vec![buffer])),
        }
    }
}

/// The buffers that a stream is not using.
pub(crate) struct Spares {
    free: Shelves,
    /// The bytes that the stream is using, or that are in `free`.
    owned_bytes: usize,
    limit_bytes: usize,
    caching: Caching,
    /// What may still be cut from huge pages. Without a bound, each kept page could hold one.
    slab_bytes: usize,
    /// Made when the first page is kept.
    returned: OnceLock<Arc<Mutex<Returned>>>,
}

/// Buffers that left with a kept page and have come back.
struct Returned {
    buffers: Shelves,
    limit_bytes: usize,
}

impl Spares {
    pub fn new(limit_bytes: usize, caching: Caching) -> Self {
        let (free, returned) = Default::default();
        Self { free, owned_bytes: 0, limit_bytes, caching, slab_bytes: limit_bytes, returned }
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
        let leftover =
            |all: &RefCell<[Shelves; 2]>| all.borrow_mut()[self.caching as usize].take(len);
        (self.returned.get().and_then(|it| unpoisoned(it.lock()).buffers.take(len)))
            .or_else(|| LEFTOVERS.try_with(leftover).ok()?)
            .unwrap_or_else(|| self.allocate(len))
    }

    #[cold]
    fn allocate(&mut self, len: usize) -> BytesMut {
        if self.caching == Caching::Direct {
            let left = self.slab_bytes.checked_sub(len);
            self.slab_bytes = left.unwrap_or(0);
            if left.is_some() {
                return memory::from_huge_page(len);
            }
        }
        let mut buffer = memory::aligned(len);
        // Page faults during the first read would look like a wait for the disk.
        buffer.iter_mut().step_by(ALIGNMENT).for_each(|byte| *byte = hint::black_box(0));
        buffer
    }

    fn lend(&self, buffer: BytesMut) -> Arc<Lent> {
        let new = || Returned { buffers: Shelves::default(), limit_bytes: self.limit_bytes };
        let home = Arc::downgrade(self.returned.get_or_init(|| Arc::new(new().into())));
        Arc::new(Lent { buffer, home })
    }

    /// Takes back a buffer that was given out. One with a kept page comes back when that is dropped.
    #[inline]
    pub fn put(&mut self, buffer: Filled) {
        match buffer {
            Filled::Owned(buffer) if buffer.is_empty() => {}
            Filled::Owned(buffer) => self.free.put(buffer),
            Filled::Shared(lent) => self.owned_bytes -= lent.buffer.len(),
        }
    }
}

impl Drop for Spares {
    fn drop(&mut self) {
        // The buffers of a long direct stream may lie in many huge pages, or in none.
        if self.caching == Caching::Direct && self.limit_bytes - self.slab_bytes > LEFTOVER_BYTES {
            return;
        }
        // If the thread is ending, the buffers are simply freed.
        let _ = LEFTOVERS.try_with(|all| {
            let leftovers = &mut all.borrow_mut()[self.caching as usize];
            let mut returned = self.returned.get().map(|it| unpoisoned(it.lock()));
            let mut room = LEFTOVER_BYTES;
            while let Some(buffer) =
                self.free.take_any().or_else(|| returned.as_mut()?.buffers.take_any())
                && let Some(left) = room.checked_sub(buffer.len())
            {
                room = left;
                while leftovers.bytes + buffer.len() > LEFTOVER_BYTES {
                    leftovers.take_any();
                }
                leftovers.put(buffer);
            }
        });
    }
}

/// The bytes of a finished read.
pub(crate) enum Filled {
    Owned(BytesMut),
    /// A page of it has been kept.
    Shared(Arc<Lent>),
}

impl Default for Filled {
    #[inline]
    fn default() -> Self {
        Self::Owned(BytesMut::new())
    }
}

impl Filled {
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Owned(buffer) => buffer,
            Self::Shared(lent) => &lent.buffer,
        }
    }

    /// Whether no kept page holds it any more.
    #[inline]
    pub fn is_unshared(&self) -> bool {
        !matches!(self, Self::Shared(lent) if Arc::strong_count(lent) > 1)
    }

    /// `None` while a kept page holds it.
    #[inline]
    pub fn bytes_mut(&mut self) -> Option<&mut [u8]> {
        Some(match self {
            Self::Owned(buffer) => buffer,
            Self::Shared(lent) => &mut Arc::get_mut(lent)?.buffer,
        })
    }

    #[inline]
    pub fn keep(&mut self, range: Range<usize>, spares: &Spares) -> Bytes {
        let lent = match self {
            Self::Shared(lent) => Arc::clone(lent),
            Self::Owned(buffer) => {
                let lent = spares.lend(mem::take(buffer));
                *self = Self::Shared(Arc::clone(&lent));
                lent
            }
        };
        Bytes::from_owner(KeptPage(lent, range))
    }
}

struct KeptPage(Arc<Lent>, Range<usize>);

impl AsRef<[u8]> for KeptPage {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        &self.0.buffer[self.1.clone()]
    }
}

/// Goes home when its last page is dropped, so that a consumer who keeps each page for a moment
/// does not cost a new buffer for each read.
pub(crate) struct Lent {
    buffer: BytesMut,
    home: Weak<Mutex<Returned>>,
}

impl Drop for Lent {
    fn drop(&mut self) {
        let Some(home) = self.home.upgrade() else { return };
        let mut home = unpoisoned(home.lock());
        // Buffers of other sizes make room, or they would stay for ever once reads have grown.
        while home.buffers.bytes + self.buffer.len() > home.limit_bytes {
            if home.buffers.take_any().is_none() {
                return;
            }
        }
        home.buffers.put(mem::take(&mut self.buffer));
    }
}
