//! Keeps the segments that were read, so that page images can be fetched from them later.

use std::io;

use pagefile::span::Filler;
use pagefile::{FileSpan, Lsn};

use super::plan::Geometry;

/// Consecutive segments of the WAL.
#[derive(Debug)]
pub(crate) struct Segments {
    geometry: Geometry,
    first: u64,
    spans: Vec<FileSpan>,
}

impl Segments {
    /// Returns an empty list. The first segment to be added must be the one that holds `start`.
    pub(super) fn new(geometry: Geometry, start: Lsn) -> Self {
        Self { geometry, first: start.0 / geometry.segment_size, spans: Vec::new() }
    }

    pub(super) fn push(&mut self, span: FileSpan) {
        self.spans.push(span);
    }

    /// Returns the LSN that is `len` bytes of record data after `lsn`, not counting page headers.
    fn skip(&self, mut lsn: u64, mut len: u64) -> u64 {
        loop {
            let room = self.geometry.page_size - lsn % self.geometry.page_size;
            if len < room {
                return lsn + len;
            }
            len -= room;
            lsn += room + self.geometry.header_size(lsn + room);
        }
    }

    /// Reads `len` bytes at `offset` within the record that starts at `record`.
    pub fn read(
        &self,
        filler: &mut Filler,
        record: Lsn,
        offset: u32,
        len: u16,
    ) -> io::Result<Vec<u8>> {
        let Geometry { segment_size, page_size } = self.geometry;
        let start = self.skip(record.0, offset.into());
        let end = self.skip(start, u64::from(len).saturating_sub(1)) + 1;
        let mut bytes = vec![0; (end - start) as usize];
        let next_segment = (start + 1).next_multiple_of(segment_size);
        let (head, tail) = bytes.split_at_mut((end.min(next_segment) - start) as usize);
        self.fill(filler, start, head)?;
        if !tail.is_empty() {
            self.fill(filler, next_segment, tail)?;
        }
        // Removing the page headers from the last to the first keeps the earlier positions valid.
        for page in (start / page_size + 1..end.div_ceil(page_size)).rev() {
            let at = (page * page_size - start) as usize;
            bytes.drain(at..at + self.geometry.header_size(page * page_size) as usize);
        }
        bytes.truncate(len.into());
        Ok(bytes)
    }

    fn fill(&self, filler: &mut Filler, lsn: u64, bytes: &mut [u8]) -> io::Result<()> {
        let (number, at) = (lsn / self.geometry.segment_size, lsn % self.geometry.segment_size);
        let span = self.spans.get((number - self.first) as usize);
        let span = span.filter(|span| at + bytes.len() as u64 <= span.size());
        filler.fill(span.ok_or(io::ErrorKind::UnexpectedEof)?, at, bytes)
    }
}
