//! Computes what a stream must deliver, from its script and one `pread` per block.

use readstream::{BlockId, Cause, OwnedPage, Storage};

use crate::any_stream::{AnyStream, Item, Outcome, Script};
use crate::common::Segmented;

pub struct Reference<'a> {
    pub storage: &'a Segmented,
    pub bad_blocks: &'a [BlockId],
    pub any_read_may_fail: bool,
}

pub struct Consumer<'a> {
    pub stream: AnyStream,
    pub items: &'a [Item],
    /// The position in the script of the next item that has not been checked.
    position: usize,
    /// The stream has been resumed after all pauses before this position.
    resumed_below: usize,
    pub kept: Vec<OwnedPage<usize>>,
    pub is_at_end: bool,
}

pub fn script_from(items: &[Item], position: usize) -> Script {
    Script(items.iter().copied().enumerate().skip(position).collect())
}

impl<'a> Consumer<'a> {
    pub fn new(stream: AnyStream, items: &'a [Item]) -> Self {
        Self { stream, items, position: 0, resumed_below: 0, kept: Vec::new(), is_at_end: false }
    }

    fn source_position(&mut self) -> usize {
        self.items.len() - self.stream.script().0.len()
    }

    pub fn resume(&mut self) {
        self.resumed_below = self.source_position();
        self.stream.resume();
    }

    pub fn reset(&mut self, position: usize) {
        self.stream.reset();
        *self.stream.script() = script_from(self.items, position);
        (self.position, self.resumed_below, self.is_at_end) = (position, 0, false);
    }

    /// Returns the next item that the consumer must see: a block, or a pause that has not been
    /// resumed.
    fn expected(&self) -> Option<(usize, Item)> {
        self.items.iter().copied().enumerate().skip(self.position).find(|(at, item)| match item {
            Item::Block(_) => true,
            Item::Pause => *at >= self.resumed_below,
            Item::Yield => false,
        })
    }

    pub fn check(&mut self, outcome: Outcome, reference: &Reference<'_>) {
        match (outcome, self.expected()) {
            (Outcome::Page(block, data, bytes, kept), Some((at, Item::Block(expected)))) => {
                assert_eq!((block, data), (expected, at));
                assert!(!reference.bad_blocks.contains(&block), "{block:?} should have failed");
                assert!(bytes == reference.storage.pread(block), "wrong bytes for {block:?}");
                self.kept.extend(kept);
                self.position = at + 1;
            }
            (Outcome::Failed(error, data), Some((at, Item::Block(expected)))) => {
                assert_eq!((error.file().block(error.block()), data), (expected, at));
                assert_eq!(error.path(), reference.storage.path(expected));
                let should_fail = match error.cause() {
                    Cause::PastEnd { .. } => expected.number >= Segmented::BLOCKS,
                    Cause::Io(_) => {
                        reference.any_read_may_fail || reference.bad_blocks.contains(&expected)
                    }
                    _ => false,
                };
                assert!(should_fail, "{error}");
                self.position = at + 1;
            }
            (Outcome::Paused, Some((at, Item::Pause))) => {
                assert_eq!(self.source_position(), at + 1)
            }
            (Outcome::Yielded, expected) => {
                let asked = self.source_position();
                assert!(matches!(self.items[asked - 1], Item::Yield));
                assert!(expected.is_none_or(|(at, _)| at >= asked), "yielded with a page queued");
            }
            (Outcome::End, None) => self.is_at_end = true,
            (outcome, expected) => panic!("got {outcome:?}, expected {expected:?}"),
        }
    }
}
