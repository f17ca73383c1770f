//! Consistency checks between the parts of the engine. Debug builds run them after each look-ahead.

use super::queue::{Place, Queue};
use super::reads::Stage;
use crate::block::Unit;

impl Queue {
    /// `accepted` is the number of items that the feed has passed to the queue and that are not yet
    /// delivered.
    pub fn check_invariants(&mut self, accepted: usize, is_pooled: bool) {
        let Self { entries, planner, reads, .. } = &*self;
        assert_eq!(entries.len(), accepted, "each queued item has its data");
        assert_eq!(reads.pending.is_some(), planner.pending().is_some());
        assert!(!reads.has_orphans, "orphans are drained before any look-ahead");
        if self.unit == Unit::Blocks {
            assert!(planner.queued_blocks() <= planner.own_limits().distance);
        }
        // Two cases may exceed the memory limit: a block that a stream with a pool reads into a
        // private buffer, and a single padded byte range.
        if self.unit == Unit::Blocks && !is_pooled {
            assert!(planner.held_bytes() <= planner.memory_limit());
        }
        // The remaining checks take time proportional to the length of the queue, so they run less
        // often for a long queue.
        if let Some(countdown) = self.check_countdown.checked_sub(1) {
            self.check_countdown = countdown;
        } else {
            self.check_countdown = (entries.len() + reads.tickets().len()) / 8;
            self.check_every_entry_and_read();
        }
    }

    fn check_every_entry_and_read(&self) {
        let Self { entries, planner, reads, .. } = self;
        let mut users = vec![0; reads.tickets().len()];
        for entry in entries {
            entry.place.ticket().inspect(|&ticket| users[ticket] += 1);
            match &entry.place {
                Place::Read(ticket) if reads.pending == Some(*ticket) => {
                    assert!(planner.pending().is_some_and(|it| it.contains(entry.item.span)));
                }
                Place::Read(ticket) => {
                    let read = &reads[*ticket];
                    assert!(read.plan.span.contains(entry.item.span));
                    assert!(!read.gaps.iter().any(|gap| entry.item.span.overlaps(gap)));
                }
                Place::Frame(frame, _) => assert_eq!(frame.block, entry.item.block()),
                Place::Empty | Place::Failed(_) => {}
            }
        }
        let queued: u32 = entries.iter().map(|entry| entry.item.blocks).sum();
        assert_eq!(planner.queued_blocks(), queued);
        let head = entries.front().and_then(|head| head.place.ticket());
        assert_eq!(planner.is_needed(), head.is_some() && head == reads.pending);

        let (mut in_flight, mut held_bytes) = (0, 0);
        for ticket in reads.tickets() {
            let read = &reads[ticket];
            assert_eq!(read.users, users[ticket]);
            let is_idle = matches!(read.stage, Stage::Released) || reads.consumed == Some(ticket);
            assert_eq!(read.users == 0, is_idle, "a read lives as long as an item needs it");
            assert_eq!(matches!(read.stage, Stage::Pending(_)), reads.pending == Some(ticket));
            in_flight += u32::from(matches!(read.stage, Stage::Started) && read.plan.takes_slot);
            held_bytes += read.plan.buffer_len;
        }
        assert_eq!((planner.reads_in_flight(), planner.held_bytes()), (in_flight, held_bytes));
    }
}
