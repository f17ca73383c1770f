//! A stream's reads, from their first block until their last page has been consumed.

use std::ops::{Index, IndexMut};

use crate::block::Run;
use crate::buffer::Filled;
use crate::io::{Target, Ticket};
use crate::{BlockError, BlockId, Extent};

pub(super) struct Read {
    pub run: Run,
    pub stage: Stage,
    /// Queued blocks that come from this read.
    pub users: u32,
    /// The size of its buffer; 0 if it fills frames.
    pub buffer_blocks: u32,
    /// The blocks queued when it started.
    pub distance: u32,
    pub failures: Vec<BlockError>,
    /// Empty lists, kept for their allocations.
    pub target: Target,
}

pub(super) enum Stage {
    Pending(Extent),
    Started,
    /// Without bytes if it filled frames.
    Finished(Option<Filled>),
}

#[derive(Default)]
pub(super) struct Reads {
    /// By ticket.
    slots: Vec<Read>,
    free: Vec<Ticket>,
}

impl Reads {
    pub fn open(&mut self, block: BlockId, extent: Extent) -> Ticket {
        let read = |target| Read {
            run: Run::single(block),
            stage: Stage::Pending(extent),
            users: 0,
            buffer_blocks: 0,
            distance: 0,
            failures: Vec::new(),
            target,
        };
        let Some(ticket) = self.free.pop() else {
            self.slots.push(read(Target::default()));
            return self.slots.len() - 1;
        };
        self.slots[ticket] = read(std::mem::take(&mut self.slots[ticket].target));
        ticket
    }

    /// Frees the ticket, and returns the read's bytes.
    pub fn close(&mut self, ticket: Ticket) -> Option<Filled> {
        self.free.push(ticket);
        let read = &mut self.slots[ticket];
        read.run.len = 0;
        match std::mem::replace(&mut read.stage, Stage::Finished(None)) {
            Stage::Finished(filled) => filled,
            Stage::Pending(_) | Stage::Started => None,
        }
    }

    /// A read that a repeat of `block` can share. One that failed deserves another try.
    pub fn holding(&self, block: BlockId) -> Option<Ticket> {
        self.slots.iter().position(|read| read.run.contains(block) && read.failures.is_empty())
    }

    pub fn first_open(&self) -> Option<Ticket> {
        self.slots.iter().position(|read| read.run.len > 0)
    }
}

impl Index<Ticket> for Reads {
    type Output = Read;

    #[inline]
    fn index(&self, ticket: Ticket) -> &Read {
        &self.slots[ticket]
    }
}

impl IndexMut<Ticket> for Reads {
    #[inline]
    fn index_mut(&mut self, ticket: Ticket) -> &mut Read {
        &mut self.slots[ticket]
    }
}
