//! Tracks an SLRU directory: `pg_xact`, `pg_multixact/offsets` or `pg_multixact/members`.
//! PostgreSQL calls these SLRUs after their cache ("simple least recently used").

use std::collections::BTreeMap;
use std::ops::Range;

use pagefile::BlockNumber;
use pagefile::release::SLRU_PAGES_PER_SEGMENT;

use super::{Changes, History};
use crate::entry::Entry;

#[derive(Debug)]
pub(crate) struct Slru {
    pub directory: &'static str,
    name_digits: usize,
    /// The number of segments after which the numbers wrap around.
    segment_count: u64,
    pub segments: BTreeMap<u64, History>,
    /// The ranges of segments that were removed. The copy's files for these segments are ignored.
    removed: Vec<Range<u64>>,
}

impl Slru {
    pub fn new(directory: &'static str, name_digits: usize, last_page: u64) -> Self {
        let segment_count = last_page / SLRU_PAGES_PER_SEGMENT + 1;
        Self { directory, name_digits, segment_count, segments: BTreeMap::new(), removed: vec![] }
    }

    pub fn name_of(&self, segment: u64) -> String {
        format!("{segment:0digits$X}", digits = self.name_digits)
    }

    pub fn segment_named(&self, name: &str) -> Option<u64> {
        u64::from_str_radix(name, 16).ok().filter(|&segment| self.name_of(segment) == name)
    }

    pub fn was_removed(&self, segment: u64) -> bool {
        self.removed.iter().any(|range| range.contains(&segment))
    }

    #[inline]
    pub fn add(&mut self, page: u64, entry: &Entry<'_>, changes: &mut Changes) {
        let history = self.segments.entry(page / SLRU_PAGES_PER_SEGMENT).or_default();
        history.add((page % SLRU_PAGES_PER_SEGMENT) as BlockNumber, entry, changes);
    }

    /// Removes the segments that precede the segment of `oldest_page`, as `SimpleLruTruncate` does.
    ///
    /// Segment numbers wrap around. The segments that are kept run from that of `oldest_page` to
    /// the one after that of `newest_page`, because the server may already have created that one.
    pub fn truncate(&mut self, oldest_page: u64, newest_page: u64) {
        let count = self.segment_count;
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
