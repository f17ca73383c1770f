//! A frame, which holds one block in the pool. PostgreSQL calls this a buffer.
//!
//! ```text
//! Empty --claim--> Reading --publish--> Loaded --evict--> Empty
//!   ^----unclaim------'
//! ```
//!
//! A pin is a clone of the frame's `Arc`. Eviction needs `Arc::get_mut`, so the compiler guarantees
//! that a pinned page never changes.

use std::mem;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::task::Poll;

use bytes::BytesMut;

use crate::block::Ticket;
use crate::wait::Wait;
use crate::{AccessClass, BlockError, BlockId, unpoisoned};

pub(crate) struct Frame {
    pub block: BlockId,
    pub(super) class: AccessClass,
    /// The usage count, which is the number of clock sweeps that the frame will survive.
    pub(super) usage: AtomicU8,
    /// Whether the frame is in the table. This changes only under the lock of its shard.
    pub(super) mapped: AtomicBool,
    loaded: OnceLock<Loaded>,
    state: Mutex<FrameState>,
}

pub(crate) struct Loaded {
    pub buffer: BytesMut,
    pub failure: Option<BlockError>,
}

enum FrameState {
    /// No read has started. The buffer has length 0 if an earlier read did not return it.
    Empty(BytesMut),
    Reading(Weak<dyn Claimant>, Ticket),
    Loaded,
}

pub(crate) enum FrameStatus {
    Empty,
    Reading(Weak<dyn Claimant>, Ticket),
    Loaded,
}

/// The stream that is reading into a frame, as the other streams see it.
pub(crate) trait Claimant: Send + Sync + 'static {
    /// Finishes the read of `frame` for another stream. Returns false if that stream cannot wait
    /// for it.
    ///
    /// This has the purpose of `WaitIO` in PostgreSQL, where any backend can complete the I/O of
    /// another.
    fn finish_read_of(&self, frame: &Frame, wait: Wait<'_>) -> Poll<bool>;
}

impl Frame {
    pub(super) fn new(buffer: BytesMut) -> Self {
        Self {
            block: BlockId::from(0),
            class: AccessClass::default(),
            usage: AtomicU8::new(0),
            mapped: AtomicBool::new(false),
            loaded: OnceLock::new(),
            state: Mutex::new(FrameState::Empty(buffer)),
        }
    }

    /// Returns whether anything other than the clock and the table refers to the frame. The result
    /// is reliable only under the lock of the frame's shard.
    pub(super) fn is_pinned(self: &Arc<Self>) -> bool {
        Arc::strong_count(self) > 1 + usize::from(self.mapped.load(Relaxed))
    }

    pub(super) fn reassign(&mut self, block: BlockId, class: AccessClass) {
        if let Some(Loaded { buffer, .. }) = self.loaded.take() {
            *unpoisoned(self.state.get_mut()) = FrameState::Empty(buffer);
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

    pub fn status(&self) -> FrameStatus {
        match &*unpoisoned(self.state.lock()) {
            FrameState::Empty(_) => FrameStatus::Empty,
            FrameState::Reading(owner, ticket) => FrameStatus::Reading(owner.clone(), *ticket),
            FrameState::Loaded => FrameStatus::Loaded,
        }
    }

    /// Takes the frame's buffer in order to read into it, like `StartBufferIO` in PostgreSQL.
    /// Returns `None` if another reader has already claimed the frame.
    ///
    /// The caller must hold the lock of `owner` until the read has started. Another stream that
    /// sees the claim and locks `owner` is then certain to find the read.
    pub fn claim(&self, owner: &Arc<impl Claimant>, ticket: Ticket) -> Option<BytesMut> {
        let mut state = unpoisoned(self.state.lock());
        let FrameState::Empty(buffer) = &mut *state else { return None };
        let buffer = mem::take(buffer);
        *state = FrameState::Reading(Arc::downgrade(owner) as _, ticket);
        Some(buffer)
    }

    pub fn unclaim(&self, buffer: BytesMut) {
        *unpoisoned(self.state.lock()) = FrameState::Empty(buffer);
    }

    pub(super) fn publish(&self, loaded: Loaded) {
        let mut state = unpoisoned(self.state.lock());
        assert!(self.loaded.set(loaded).is_ok(), "a frame has one reader at a time");
        *state = FrameState::Loaded;
    }
}
