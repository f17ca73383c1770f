//! A stream's supply of buffers.

use std::ops::Range;
use std::sync::{Arc, Mutex, Weak};
use std::{hint, mem};

use bytes::{Bytes, BytesMut};

use crate::memory::{self, ALIGNMENT, Slabs};
use crate::unpoisoned;

/// The buffers that a stream is not using.
pub(crate) struct Spares {
    /// Most recently used last: that one is the likeliest to be in the CPU's cache.
    free: Vec<BytesMut>,
    /// Bytes in use by the stream or in `free`.
    owned_bytes: usize,
    limit_bytes: usize,
    /// For direct reads.
    slabs: Option<Slabs>,
    /// What may still be cut from them. Without a bound, each kept page could hold a huge one.
    slab_bytes: usize,
    returned: Arc<Mutex<Returned>>,
}

/// Buffers that left with a kept page and have come back.
struct Returned {
    buffers: Vec<BytesMut>,
    room_bytes: usize,
}

impl Spares {
    pub fn new(limit_bytes: usize, slabs: Option<Slabs>) -> Self {
        let returned = Returned { buffers: Vec::new(), room_bytes: limit_bytes };
        Self {
            free: Vec::new(),
            owned_bytes: 0,
            limit_bytes,
            slabs,
            slab_bytes: limit_bytes,
            returned: Arc::new(returned.into()),
        }
    }

    pub fn take(&mut self, len: usize) -> BytesMut {
        self.take_free(len).unwrap_or_else(|| self.replenish(len))
    }

    fn take_free(&mut self, len: usize) -> Option<BytesMut> {
        let found = self.free.iter().rposition(|buffer| buffer.len() == len)?;
        Some(self.free.remove(found))
    }

    #[cold]
    fn replenish(&mut self, len: usize) -> BytesMut {
        let mut returned = unpoisoned(self.returned.lock());
        self.owned_bytes += self.limit_bytes - returned.room_bytes;
        returned.room_bytes = self.limit_bytes;
        self.free.append(&mut returned.buffers);
        drop(returned);

        let found = self.take_free(len);
        if found.is_none() {
            self.owned_bytes += len;
        }
        while self.owned_bytes > self.limit_bytes && !self.free.is_empty() {
            self.owned_bytes -= self.free.remove(0).len();
        }
        found.unwrap_or_else(|| self.allocate(len))
    }

    fn allocate(&mut self, len: usize) -> BytesMut {
        if let (Some(slabs), Some(left)) = (&self.slabs, self.slab_bytes.checked_sub(len)) {
            self.slab_bytes = left;
            return slabs.cut(len);
        }
        let mut buffer = memory::aligned(len);
        // Page faults during the first read would look like a wait for the disk.
        buffer.iter_mut().step_by(ALIGNMENT).for_each(|byte| *byte = hint::black_box(0));
        buffer
    }

    pub fn put(&mut self, buffer: BytesMut) {
        self.free.push(buffer);
    }

    /// Notes that a buffer will not come back through `put`.
    pub fn write_off(&mut self, len: usize) {
        self.owned_bytes -= len;
    }
}

/// The bytes of a finished read.
pub(crate) enum Filled {
    Owned(BytesMut),
    /// A page of it has been kept.
    Shared(Bytes),
}

impl Filled {
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Owned(buffer) => buffer,
            Self::Shared(bytes) => bytes,
        }
    }

    pub fn keep(&mut self, range: Range<usize>, spares: &Spares) -> Bytes {
        let whole = match self {
            Self::Shared(whole) => return whole.slice(range),
            Self::Owned(buffer) => Bytes::from_owner(Lent {
                buffer: mem::take(buffer),
                home: Arc::downgrade(&spares.returned),
            }),
        };
        let page = whole.slice(range);
        *self = Self::Shared(whole);
        page
    }

    pub fn release(self, spares: &mut Spares) {
        match self {
            Self::Owned(buffer) => spares.put(buffer),
            Self::Shared(bytes) => spares.write_off(bytes.len()),
        }
    }
}

/// Goes home when its last page is dropped, so that a consumer who keeps each page for a moment
/// does not cost an allocation for each read.
struct Lent {
    buffer: BytesMut,
    home: Weak<Mutex<Returned>>,
}

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        &self.buffer
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        let Some(home) = self.home.upgrade() else { return };
        let mut home = unpoisoned(home.lock());
        if let Some(room_bytes) = home.room_bytes.checked_sub(self.buffer.len()) {
            home.room_bytes = room_bytes;
            home.buffers.push(mem::take(&mut self.buffer));
        }
    }
}
