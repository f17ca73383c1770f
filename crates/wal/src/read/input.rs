//! The pages of the WAL that replay reads: one segment after another, each opened when it is needed.

use std::io::{self, Read};

use pagefile::ScanOptions;
use pagefile::span::SpanReader;

use super::plan::RecoveryPlan;
use super::records::{NoRecord, PageInput, TRUNCATED};
use super::segments::{Geometry, WalSegments, WalSource};

pub(crate) struct ReplayInput<'a> {
    plan: &'a RecoveryPlan,
    wal: &'a dyn WalSource,
    options: &'a ScanOptions,
    pub segments: WalSegments,
    /// The number of the open segment, and a reader for its unread part.
    open: Option<(u64, SpanReader)>,
}

impl<'a> ReplayInput<'a> {
    pub fn new(plan: &'a RecoveryPlan, wal: &'a dyn WalSource, options: &'a ScanOptions) -> Self {
        let segments = WalSegments::new(plan.geometry, plan.start);
        Self { plan, wal, options, segments, open: None }
    }

    /// Whether valid WAL follows the page at `lsn`, either on the next page or at the start of the
    /// next segment that exists. After the real end of the WAL there are only zeros, or old pages of
    /// a recycled segment.
    pub fn has_wal_after(&self, lsn: u64) -> bool {
        let Geometry { segment_size, page_size } = self.plan.geometry;
        let next_page = lsn + page_size;
        let next_start = next_page.next_multiple_of(segment_size);
        let names = self.wal.names().unwrap_or_default();
        let starts = names.iter().filter_map(|name| self.plan.segment_start(name));
        let next_segment = starts.filter(|&start| start >= next_start).min();
        [next_page].into_iter().chain(next_segment).any(|lsn| {
            let (segment, at) = (self.wal.open(&self.plan.segment_name(lsn)), lsn % segment_size);
            let page = segment.and_then(|segment| segment.read(at..at + page_size));
            page.is_ok_and(|page| self.plan.check_page(&page, lsn, 0).is_ok())
        })
    }

    fn open_segment(&mut self, lsn: u64) -> Result<SpanReader, NoRecord> {
        let Geometry { segment_size, page_size } = self.plan.geometry;
        let stop = |error: io::Error| NoRecord::of_io(error, &self.plan.segment_name(lsn));
        let span = self.wal.open(&self.plan.segment_name(lsn)).map_err(stop)?;
        let at = lsn % segment_size;
        if at > 0 {
            // Only the first page has the system identifier of the cluster.
            let first_page = span.read(0..page_size).map_err(stop)?;
            if (first_page.len() as u64) < page_size {
                return Err(TRUNCATED.into());
            }
            self.plan.check_page(&first_page, lsn - at, 0)?;
        }
        self.segments.push(&span);
        Ok(span.slice(at..segment_size).reader(self.options))
    }
}

impl PageInput for ReplayInput<'_> {
    fn read(&mut self, lsn: u64, page: &mut [u8]) -> Result<(), NoRecord> {
        let number = lsn / self.plan.geometry.segment_size;
        let reader = match &mut self.open {
            Some((open, reader)) if *open == number => reader,
            _ => {
                self.open = None;
                let reader = self.open_segment(lsn)?;
                &mut self.open.insert((number, reader)).1
            }
        };
        reader
            .read_exact(page)
            .map_err(|error| NoRecord::of_io(error, &self.plan.segment_name(lsn)))
    }

    #[inline]
    fn is_kept_from(&self, lsn: u64) -> bool {
        self.segments.are_kept_from(lsn)
    }
}
