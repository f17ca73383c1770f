//! One block's place in the pool.
//!
//! ```text
//! Empty --claim--> Reading --publish--> Loaded --evict--> Empty
//!   ^----unclaim------'
//! ```
//!
//! A pin is a clone of the frame's `Arc`. Eviction needs `Arc::get_mut`, so the compiler sees to it
//! that a pinned page never changes.

use std::mem;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use bytes::BytesMut;

use crate::io::{SharedReader, Ticket};
use crate::{AccessClass, BlockError, BlockId, unpoisoned};

pub(crate) struct Frame {
    pub block: BlockId,
    pub(super) class: AccessClass,
    /// How many more sweeps of the clock it survives.
    pub(super) usage: AtomicU8,
    /// Whether the table leads to it. Changes under its shard's lock.
    pub(super) mapped: AtomicBool,
    loaded: OnceLock<Loaded>,
    state: Mutex<State>,
}

pub(crate) struct Loaded {
    pub buffer: BytesMut,
    pub failure: Option<BlockError>,
}

enum State {
    /// The buffer is empty if an I/O method lost it.
    Empty(BytesMut),
    Reading(Weak<SharedReader>, Ticket),
    Loaded,
}

pub(crate) enum Status {
    Empty,
    Reading(Weak<SharedReader>, Ticket),
    Loaded,
}

impl Frame {
    pub(super) fn new(buffer: BytesMut) -> Self {
        Self {
            block: BlockId::from(0),
            class: AccessClass::default(),
            usage: AtomicU8::new(0),
            mapped: AtomicBool::new(false),
            loaded: OnceLock::new(),
            state: Mutex::new(State::Empty(buffer)),
        }
    }

    /// Whether anyone but the clock and the table holds it. Reliable under its shard's lock.
    pub(super) fn is_pinned(self: &Arc<Self>) -> bool {
        Arc::strong_count(self) > 1 + usize::from(self.mapped.load(Relaxed))
    }

    pub(super) fn reassign(&mut self, block: BlockId, class: AccessClass) {
        if let Some(Loaded { buffer, .. }) = self.loaded.take() {
            *unpoisoned(self.state.get_mut()) = State::Empty(buffer);
        }
        (self.block, self.class) = (block, class);
        *self.usage.get_mut() = 1;
        *self.mapped.get_mut() = true;
    }

    #[inline]
    pub fn loaded(&self) -> Option<&Loaded> {
        self.loaded.get()
    }

    #[inline]
    pub fn is_good(&self) -> bool {
        self.loaded().is_some_and(|loaded| loaded.failure.is_none())
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &self.loaded().expect("only loaded frames are handed out").buffer
    }

    pub fn status(&self) -> Status {
        match &*unpoisoned(self.state.lock()) {
            State::Empty(_) => Status::Empty,
            State::Reading(owner, ticket) => Status::Reading(owner.clone(), *ticket),
            State::Loaded => Status::Loaded,
        }
    }

    /// Takes the buffer to read into, unless someone was quicker. The caller holds `owner`'s lock
    /// until the read has started, so whoever follows the claim finds a read.
    pub fn claim(&self, owner: &Arc<SharedReader>, ticket: Ticket) -> Option<BytesMut> {
        let mut state = unpoisoned(self.state.lock());
        let State::Empty(buffer) = &mut *state else { return None };
        let buffer = mem::take(buffer);
        *state = State::Reading(Arc::downgrade(owner), ticket);
        Some(buffer)
    }

    pub fn unclaim(&self, buffer: BytesMut) {
        *unpoisoned(self.state.lock()) = State::Empty(buffer);
    }

    pub(super) fn publish(&self, loaded: Loaded) {
        let mut state = unpoisoned(self.state.lock());
        assert!(self.loaded.set(loaded).is_ok(), "a frame has one reader at a time");
        *state = State::Loaded;
    }
}
