//! What a stream must deliver, worked out from its script and one `pread` a block.

use readstream::{BlockId, Cause, OwnedPage, Storage};

use crate::common::Segmented;
use crate::front::{Front, Got, Item, Script};

pub struct Truth<'a> {
    pub storage: &'a Segmented,
    pub bad_blocks: &'a [BlockId],
    pub any_read_may_fail: bool,
}

pub struct Consumer<'a> {
    pub front: Front,
    pub items: &'a [Item],
    /// The position of the next item that has not been accounted for.
    position: usize,
    /// Pauses that the stream has met and been told to go on from.
    resumed_below: usize,
    pub kept: Vec<OwnedPage<usize>>,
    pub is_at_end: bool,
}

pub fn script_from(items: &[Item], position: usize) -> Script {
    Script(items.iter().copied().enumerate().skip(position).collect())
}

impl<'a> Consumer<'a> {
    pub fn new(front: Front, items: &'a [Item]) -> Self {
        Self { front, items, position: 0, resumed_below: 0, kept: Vec::new(), is_at_end: false }
    }

    fn source_position(&mut self) -> usize {
        self.items.len() - self.front.script().0.len()
    }

    pub fn resume(&mut self) {
        self.resumed_below = self.source_position();
        self.front.resume();
    }

    pub fn reset(&mut self, position: usize) {
        self.front.reset();
        *self.front.script() = script_from(self.items, position);
        (self.position, self.resumed_below, self.is_at_end) = (position, 0, false);
    }

    /// The next item that must show: a block, or a pause that has not been resumed.
    fn expected(&self) -> Option<(usize, Item)> {
        self.items.iter().copied().enumerate().skip(self.position).find(|(at, item)| match item {
            Item::Block(_) => true,
            Item::Pause => *at >= self.resumed_below,
            Item::Yield => false,
        })
    }

    pub fn check(&mut self, got: Got, truth: &Truth<'_>) {
        match (got, self.expected()) {
            (Got::Page(block, data, bytes, kept), Some((at, Item::Block(expected)))) => {
                assert_eq!((block, data), (expected, at));
                assert!(!truth.bad_blocks.contains(&block), "{block:?} should have failed");
                assert!(bytes == truth.storage.pread(block), "wrong bytes for {block:?}");
                self.kept.extend(kept);
                self.position = at + 1;
            }
            (Got::Failed(error, data), Some((at, Item::Block(expected)))) => {
                assert_eq!((error.file().block(error.block()), data), (expected, at));
                assert_eq!(error.path(), truth.storage.path(expected));
                let should_fail = match error.cause() {
                    Cause::PastEnd { .. } => expected.number >= Segmented::BLOCKS,
                    Cause::Io(_) => truth.any_read_may_fail || truth.bad_blocks.contains(&expected),
                    _ => false,
                };
                assert!(should_fail, "{error}");
                self.position = at + 1;
            }
            (Got::Paused, Some((at, Item::Pause))) => assert_eq!(self.source_position(), at + 1),
            (Got::Yielded, expected) => {
                let asked = self.source_position();
                assert!(matches!(self.items[asked - 1], Item::Yield));
                assert!(expected.is_none_or(|(at, _)| at >= asked), "yielded with a page queued");
            }
            (Got::End, None) => self.is_at_end = true,
            (got, expected) => panic!("got {got:?}, expected {expected:?}"),
        }
    }
}
