//! Reads the chain of records across pages and segments, as `XLogReadRecord` does. The layouts are
//! in `access/xlog_internal.h`.
//!
//! The WAL has no end marker: it ends at the first invalid record or page. So a failed check here
//! can mean either the normal end or damage, and the caller must decide which.

use std::io::{self, Read};
use std::mem::offset_of;

use crc_fast::{CrcAlgorithm, Digest};
use pagefile::format::page::align;
use pagefile::span::SpanReader;
use pagefile::{Lsn, ProblemKind, ScanOptions};

use super::plan::{MISSING_SEGMENT, RecoveryPlan};
use super::segments::{Geometry, WalSegments, WalSource};
use crate::error::{ReplayError, WalProblem};
use crate::fields::{FieldAccess, RecordError, Result, ensure};
use crate::format::rmgr;
use crate::record::{HEADER_SIZE, Record, XLogRecord};

const FIRST_IS_CONTINUATION: u16 = 1;
const LONG_HEADER: u16 = 2;
const XLOG_SWITCH: u8 = 0x40;

/// `MaxAllocSize`: a server cannot read a longer record.
const MAX_RECORD_SIZE: usize = (1 << 30) - 1;

/// The reason why there is no next record.
#[derive(Debug)]
pub(crate) enum NoRecord {
    /// The WAL ends here. The value says which check failed.
    End(RecordError),
    /// The WAL may continue, but an error prevented reading it.
    Failed(ReplayError),
}

impl From<RecordError> for NoRecord {
    fn from(why: RecordError) -> Self {
        Self::End(why)
    }
}

struct WalPageHeader {
    flags: u16,
    timeline: u32,
    /// The number of remaining bytes of a record that began on an earlier page: `xlp_rem_len`.
    remaining: usize,
}

pub(crate) struct RecordReader<'a> {
    plan: &'a RecoveryPlan,
    wal: &'a dyn WalSource,
    options: &'a ScanOptions,
    pub segments: WalSegments,
    /// The number of the open segment, and a reader for its unread part.
    input: Option<(u64, SpanReader)>,
    page: Vec<u8>,
    /// The LSN of the page that was read last, or that could not be read.
    page_lsn: u64,
    timeline: u32,
    /// The LSN of the next record. If it is the start of a page, the record follows the page
    /// header.
    next: u64,
    previous: Option<u64>,
    /// The buffer in which a record that spans pages is assembled.
    joined: Vec<u8>,
    crc: Digest,
}

impl<'a> RecordReader<'a> {
    pub fn new(plan: &'a RecoveryPlan, wal: &'a dyn WalSource, options: &'a ScanOptions) -> Self {
        Self {
            plan,
            wal,
            options,
            segments: WalSegments::new(plan.geometry, plan.start),
            input: None,
            page: vec![0; plan.geometry.page_size as usize],
            page_lsn: 0,
            timeline: 0,
            next: plan.start.0,
            previous: None,
            joined: Vec::new(),
            crc: Digest::new(CrcAlgorithm::Crc32Iscsi),
        }
    }

    /// Describes where and why [`next_record`](Self::next_record) has stopped.
    pub fn problem_at_stop(&self, why: RecordError) -> WalProblem {
        self.plan.problem(self.page_lsn, Lsn(self.next), why)
    }

    /// Whether valid WAL follows the position at which reading has stopped, either on the next page
    /// or at the start of the next segment that exists. After the real end of the WAL there are
    /// only zeros, or old pages of a recycled segment.
    pub fn is_followed_by_wal(&self) -> bool {
        let Geometry { segment_size, page_size } = self.plan.geometry;
        let next_page = self.page_lsn + page_size;
        let next_start = next_page.next_multiple_of(segment_size);
        let names = self.wal.names().unwrap_or_default();
        let starts = names.iter().filter_map(|name| self.plan.segment_start(name));
        let next_segment = starts.filter(|&start| start >= next_start).min();
        [next_page].into_iter().chain(next_segment).any(|lsn| {
            let (segment, at) = (self.wal.open(&self.plan.segment_name(lsn)), lsn % segment_size);
            let page = segment.and_then(|segment| segment.read(at..at + page_size));
            page.is_ok_and(|page| self.check_header(&page, lsn).is_ok())
        })
    }

    /// Reads the next record. It must not be called again after it has failed.
    #[inline]
    pub fn next_record(&mut self) -> Result<Record<'_>, NoRecord> {
        let page_size = self.page.len();
        let mut at = self.next as usize & (page_size - 1);
        if at == 0 || self.input.is_none() {
            at = self.enter_page()?;
        }
        let (bytes, end) = loop {
            let len = self.page.u32_at(at)? as usize;
            ensure(len != 0, "there are no more records")?;
            ensure(
                (HEADER_SIZE..=MAX_RECORD_SIZE).contains(&len),
                "a record's length is not between 24 bytes and 1 GiB",
            )?;
            if len <= page_size - at {
                break (&self.page[at..at + len], self.next + align(len) as u64);
            }
            if let Some(end) = self.join(at, len)? {
                break (&self.joined[..], end);
            }
            at = self.plan.geometry.header_size(self.page_lsn) as usize;
            self.next = self.page_lsn + at as u64;
        };

        let (mut record, header) = Record::parse(bytes, Lsn(self.next), Lsn(end))?;
        let (start, link) = (self.next, header.xl_prev.get());
        let is_linked = self.previous.map_or(link < start, |previous| link == previous);
        ensure(is_linked, "a record does not link back to the one before it")?;
        // The CRC covers the data first and then the header, as in `ValidXLogRecord`.
        self.crc.update(&bytes[HEADER_SIZE..]);
        self.crc.update(&bytes[..offset_of!(XLogRecord, xl_crc)]);
        ensure(self.crc.finalize_reset() == header.xl_crc.get().into(), "a record's CRC is wrong")?;
        let is_known = record.rmgr <= rmgr::LAST_BUILT_IN || record.rmgr >= rmgr::FIRST_CUSTOM;
        ensure(is_known, "a record has an unknown resource manager")?;

        if (record.rmgr, record.info) == (rmgr::XLOG, XLOG_SWITCH) {
            record.end = Lsn(end.next_multiple_of(self.plan.geometry.segment_size));
        }
        (self.previous, self.next) = (Some(start), record.end.0);
        Ok(Record { is_kept: self.segments.are_kept_from(start), ..record })
    }

    /// Reads the page on which the next record starts, and returns the record's offset in it.
    fn enter_page(&mut self) -> Result<usize, NoRecord> {
        let at = self.next % self.plan.geometry.page_size;
        let header = self.read_page(self.next - at)?;
        let header_size = self.plan.geometry.header_size(self.page_lsn);
        if at == 0 {
            self.next += header_size;
        }
        let at = self.next - self.page_lsn;
        let is_continuation = at == header_size && header.flags & FIRST_IS_CONTINUATION != 0;
        ensure(
            at >= header_size && at.is_multiple_of(8) && !is_continuation,
            "no record starts here",
        )?;
        Ok(at as usize)
    }

    /// Assembles a record that spans pages, and returns the LSN of its end. The buffer grows one
    /// page at a time, so a wrong length does not cause a large allocation.
    ///
    /// Returns `None` if the server crashed while it wrote this record, and later continued the WAL
    /// at the current page (`XLP_FIRST_IS_OVERWRITE_CONTRECORD`).
    fn join(&mut self, at: usize, len: usize) -> Result<Option<u64>, NoRecord> {
        self.joined.clear();
        self.joined.extend_from_slice(&self.page[at..]);
        loop {
            let header = self.read_page(self.page_lsn + self.plan.geometry.page_size)?;
            let missing = len - self.joined.len();
            let overwrite_flag = self.plan.rules.format.overwrite_flag;
            let flags = header.flags & (overwrite_flag | FIRST_IS_CONTINUATION);
            if flags == overwrite_flag {
                return Ok(None);
            }
            let continues = flags == FIRST_IS_CONTINUATION && header.remaining == missing;
            ensure(continues, "a record is not continued on the next page")?;
            let start = self.plan.geometry.header_size(self.page_lsn) as usize;
            let end = self.page.len().min(start + missing);
            if self.joined.try_reserve(end - start).is_err() {
                return Err(self.out_of_memory(len));
            }
            self.joined.extend_from_slice(&self.page[start..end]);
            if self.joined.len() == len {
                return Ok(Some(self.page_lsn + align(end) as u64));
            }
        }
    }

    /// Reads the page at `lsn`. This must be the first page of the replay, the page after the
    /// current one, or the first page of the next segment.
    fn read_page(&mut self, lsn: u64) -> Result<WalPageHeader, NoRecord> {
        self.page_lsn = lsn;
        let number = lsn / self.plan.geometry.segment_size;
        let input = match &mut self.input {
            Some((open, input)) if *open == number => input,
            _ => {
                self.input = None;
                let input = self.open_segment(lsn)?;
                &mut self.input.insert((number, input)).1
            }
        };
        input.read_exact(&mut self.page).map_err(|error| self.stop_for(error))?;
        let header = self.check_header(&self.page, lsn)?;
        self.timeline = header.timeline;
        Ok(header)
    }

    fn open_segment(&mut self, lsn: u64) -> Result<SpanReader, NoRecord> {
        let Geometry { segment_size, page_size } = self.plan.geometry;
        let span = self.wal.open(&self.plan.segment_name(lsn)).map_err(|it| self.stop_for(it))?;
        let at = lsn % segment_size;
        if at > 0 {
            // Only the first page has the system identifier of the cluster.
            let first_page = span.read(0..page_size).map_err(|error| self.stop_for(error))?;
            ensure(first_page.len() == self.page.len(), "the segment is truncated")?;
            self.check_header(&first_page, lsn - at)?;
        }
        self.segments.push(&span);
        Ok(span.slice(at..segment_size).reader(self.options))
    }

    #[cold]
    fn out_of_memory(&self, len: usize) -> NoRecord {
        let lsn = Lsn(self.next);
        let message = format!("not enough memory for the WAL record of {len} bytes at LSN {lsn}");
        self.stop_for(io::Error::new(io::ErrorKind::OutOfMemory, message))
    }

    fn stop_for(&self, error: io::Error) -> NoRecord {
        match error.kind() {
            _ if ProblemKind::of_io(&error) == ProblemKind::Missing => MISSING_SEGMENT.into(),
            io::ErrorKind::UnexpectedEof => RecordError("the segment is truncated").into(),
            _ => {
                let name = format!("WAL file {}", self.plan.segment_name(self.page_lsn));
                NoRecord::Failed(ReplayError::read(name, error))
            }
        }
    }

    fn check_header(&self, page: &[u8], lsn: u64) -> Result<WalPageHeader> {
        let Geometry { segment_size, page_size } = self.plan.geometry;
        let (magic, flags, timeline) = (page.u16_at(0)?, page.u16_at(2)?, page.u32_at(4)?);
        ensure(magic != 0, "a page was never written")?;
        let is_right_version = magic == self.plan.rules.format.magic;
        ensure(is_right_version, "a page is not WAL of this PostgreSQL version")?;
        let is_first = lsn.is_multiple_of(segment_size);
        ensure((flags & LONG_HEADER != 0) == is_first, "a page's header is invalid")?;
        if is_first {
            let is_ours = page.u64_at(24)? == self.plan.system_identifier;
            ensure(is_ours, "the segment belongs to another cluster")?;
            let sizes = (page.u32_at(32)?.into(), page.u32_at(36)?.into());
            ensure(sizes == (segment_size, page_size), "the segment's header has wrong sizes")?;
        }
        ensure(page.u64_at(8)? == lsn, "a page belongs to another position in the WAL")?;
        let is_in_order = (self.timeline..=self.plan.timeline_of(lsn)).contains(&timeline);
        ensure(is_in_order, "a page belongs to another timeline")?;
        Ok(WalPageHeader { flags, timeline, remaining: page.u32_at(16)? as usize })
    }
}
