//! Tracks the WAL's changes to one fork, and to the segments of `pg_xact` and `pg_multixact`.

use std::collections::BTreeMap;
use std::ops::Range;

use pagefile::BlockNumber;
use pagefile::format::xact::{SLRU_PAGES_PER_SEGMENT, SlruLayout};

use crate::edit::PageEdit;
use crate::store::{BlockKey, StoreBuilder};

/// The changes to a file between two events that affect the whole file.
///
/// A truncation shortens the existing layers and starts a new one, so that a block which is added
/// again starts empty. When a database is copied, the source and the target share the existing
/// layers, and each then starts a new layer of its own.
#[derive(Clone, Debug)]
pub(crate) struct Layer {
    pub id: u32,
    /// The range of blocks that have changes. Changes beyond it were discarded by a truncation.
    pub blocks: Range<BlockNumber>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct History {
    pub layers: Vec<Layer>,
    /// Whether further changes go to the last layer.
    is_open: bool,
    /// The smallest length that the file was truncated to. The copy's blocks from there on are
    /// ignored.
    pub truncated_to: Option<BlockNumber>,
    /// The minimum length of the file, regardless of its length in the copy.
    pub min_blocks: BlockNumber,
    /// The number of block references to this file in the WAL.
    pub references: u64,
    pub was_created: bool,
    /// The resource manager of a record that could not be applied, if there was one.
    pub unsupported_rmgr: Option<u8>,
}

/// The store of changes, and the counter for its layer IDs.
#[derive(Debug)]
pub(crate) struct Changes {
    pub store: StoreBuilder,
    next_layer: u32,
}

impl Changes {
    pub fn new(store: StoreBuilder) -> Self {
        Self { store, next_layer: 0 }
    }
}

impl History {
    /// Extends the file, if necessary, so that it includes this block.
    #[inline]
    pub fn extend_to(&mut self, block: BlockNumber) {
        self.min_blocks = self.min_blocks.max(block + 1);
        self.references += 1;
    }

    #[inline]
    pub fn add(&mut self, block: BlockNumber, edit: &PageEdit<'_>, changes: &mut Changes) {
        self.extend_to(block);
        if !self.is_open {
            self.layers.push(Layer { id: changes.next_layer, blocks: block..block });
            changes.next_layer += 1;
            self.is_open = true;
        }
        let layer = self.layers.last_mut().expect("an open history has a layer");
        layer.blocks = layer.blocks.start.min(block)..layer.blocks.end.max(block + 1);
        let key = BlockKey::new(layer.id, block);
        changes.store.push(key, edit.replaces_page(), |bytes| edit.encode(bytes));
    }

    /// Ends the current layer.
    pub fn close(&mut self) {
        self.is_open = false;
    }

    pub fn truncate(&mut self, blocks: BlockNumber) {
        self.close();
        self.truncated_to = Some(self.truncated_to.map_or(blocks, |it| it.min(blocks)));
        self.min_blocks = self.min_blocks.min(blocks);
        self.layers.retain_mut(|layer| {
            layer.blocks.end = layer.blocks.end.min(blocks);
            !layer.blocks.is_empty()
        });
    }
}

/// The changes to `pg_xact`, `pg_multixact/offsets` or `pg_multixact/members`.
#[derive(Debug)]
pub(crate) struct SlruHistory {
    pub layout: SlruLayout,
    pub segments: BTreeMap<u64, History>,
    /// The ranges of segments that were removed. The copy's files for these segments are ignored.
    removed: Vec<Range<u64>>,
}

impl SlruHistory {
    pub fn new(layout: SlruLayout) -> Self {
        Self { layout, segments: BTreeMap::new(), removed: Vec::new() }
    }

    pub fn was_removed(&self, segment: u64) -> bool {
        self.removed.iter().any(|range| range.contains(&segment))
    }

    #[inline]
    pub fn add(&mut self, page: u64, edit: &PageEdit<'_>, changes: &mut Changes) {
        let history = self.segments.entry(page / SLRU_PAGES_PER_SEGMENT).or_default();
        history.add((page % SLRU_PAGES_PER_SEGMENT) as BlockNumber, edit, changes);
    }

    /// Removes the segments that precede the segment of `oldest_page`, as `SimpleLruTruncate` does.
    ///
    /// Segment numbers wrap around. The segments that are kept run from that of `oldest_page` to
    /// the one after that of `newest_page`, because the server may already have created that one.
    pub fn truncate(&mut self, oldest_page: u64, newest_page: u64) {
        let count = self.layout.segment_count;
        let oldest = oldest_page / SLRU_PAGES_PER_SEGMENT % count;
        let newest = newest_page / SLRU_PAGES_PER_SEGMENT % count;
        let kept = (newest + count - oldest) % count + 2;
        // Like the server, keep segments that are more than half of the number range behind.
        let len = count.saturating_sub(kept).min(count / 2);
        let ranges =
            [oldest.saturating_sub(len)..oldest, count - len.saturating_sub(oldest)..count];
        self.segments.retain(|segment, _| !ranges.iter().any(|range| range.contains(segment)));
        self.removed.extend(ranges);
    }
}
