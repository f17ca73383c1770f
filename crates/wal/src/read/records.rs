//! Reads the chain of records across pages and segments, as `XLogReadRecord` does. The layouts are
//! in `access/xlog_internal.h`.
//!
//! The WAL has no end marker: it ends at the first invalid record or page. So a failed check here
//! can mean either the normal end or damage, and the caller must decide which.

use std::io;
use std::mem::offset_of;

use crc_fast::{CrcAlgorithm, Digest};
use pagefile::format::page::align;
use pagefile::{Lsn, ProblemKind};

use super::plan::RecoveryPlan;
use super::segments::Geometry;
use crate::error::{ReplayError, WalProblem};
use crate::fields::{FieldAccess, RecordError, Result, ensure};
use crate::format::rmgr;
use crate::record::{HEADER_SIZE, Record, XLogRecord};

const FIRST_IS_CONTINUATION: u16 = 1;
const LONG_HEADER: u16 = 2;
const XLOG_SWITCH: u8 = 0x40;

/// `MaxAllocSize`: a server cannot read a longer record.
const MAX_RECORD_SIZE: usize = (1 << 30) - 1;

pub(crate) const MISSING_SEGMENT: RecordError = RecordError("the segment is missing");
pub(crate) const TRUNCATED: RecordError = RecordError("the segment is truncated");
pub(crate) const NOT_LINKED: RecordError =
    RecordError("a record does not link back to the one before it");
pub(crate) const NOT_CONTINUED: RecordError =
    RecordError("a record is not continued on the next page");
pub(crate) const NO_RECORD_HERE: RecordError = RecordError("no record starts here");
pub(crate) const OTHER_TIMELINE: RecordError = RecordError("a page belongs to another timeline");
const NO_MORE_RECORDS: RecordError = RecordError("there are no more records");
const NEVER_WRITTEN: RecordError = RecordError("a page was never written");
const OTHER_POSITION: RecordError = RecordError("a page belongs to another position in the WAL");

impl RecordError {
    /// Whether a server's own `pg_wal` looks like this where nothing has been written yet. A new
    /// segment is filled with zeros, and a recycled one with old pages.
    pub fn shows_unused_space(self) -> bool {
        matches!(self, NO_MORE_RECORDS | NEVER_WRITTEN | OTHER_POSITION)
    }
}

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

impl NoRecord {
    /// Interprets an error in reading the file with this name.
    pub fn of_io(error: io::Error, name: &str) -> Self {
        match error.kind() {
            _ if ProblemKind::of_io(&error) == ProblemKind::Missing => MISSING_SEGMENT.into(),
            io::ErrorKind::UnexpectedEof => TRUNCATED.into(),
            _ => Self::Failed(ReplayError::read(format!("WAL file {name}"), error)),
        }
    }
}

/// Supplies the pages of the WAL.
pub(crate) trait PageInput {
    /// Reads the page at `lsn`. Except in the first call and after [`RecordReader::skip_to`], this
    /// is the page after the previous one, or the first page of the next segment.
    fn read(&mut self, lsn: u64, page: &mut [u8]) -> Result<(), NoRecord>;

    /// Whether the pages from `lsn` to the last one that was read can be read again later.
    fn is_kept_from(&self, _lsn: u64) -> bool {
        false
    }
}

/// What a page begins with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PageStart {
    NewRecord,
    /// The rest of a record that began on an earlier page, which has this many bytes left.
    Continuation(usize),
    /// A new record, although the one before it is unfinished. The server crashed while it wrote
    /// that, and later continued the WAL here (`XLP_FIRST_IS_OVERWRITE_CONTRECORD`).
    AfterLostRecord,
}

impl RecoveryPlan {
    /// Checks the header of the page at `lsn`, and returns its timeline and what it begins with.
    /// Follows `XLogReaderValidatePageHeader`.
    pub fn check_page(&self, page: &[u8], lsn: u64, min_timeline: u32) -> Result<(u32, PageStart)> {
        let Geometry { segment_size, page_size } = self.geometry;
        let (magic, flags, timeline) = (page.u16_at(0)?, page.u16_at(2)?, page.u32_at(4)?);
        if magic == 0 {
            return Err(NEVER_WRITTEN);
        }
        ensure(magic == self.rules.format.magic, "a page is not WAL of this PostgreSQL version")?;
        let is_first = lsn.is_multiple_of(segment_size);
        ensure(
            (flags & LONG_HEADER != 0) == is_first && flags < 0x10,
            "a page's header is invalid",
        )?;
        if is_first {
            let is_ours = page.u64_at(24)? == self.system_identifier;
            ensure(is_ours, "the segment belongs to another cluster")?;
            let sizes = (page.u32_at(32)?.into(), page.u32_at(36)?.into());
            ensure(sizes == (segment_size, page_size), "the segment's header has wrong sizes")?;
        }
        if page.u64_at(8)? != lsn {
            return Err(OTHER_POSITION);
        } else if !(min_timeline..=self.timeline_of(lsn)).contains(&timeline) {
            return Err(OTHER_TIMELINE);
        }
        let start = match (flags & FIRST_IS_CONTINUATION, flags & self.rules.format.overwrite_flag)
        {
            (0, 0) => PageStart::NewRecord,
            (_, 0) => PageStart::Continuation(page.u32_at(16)? as usize),
            (0, _) => PageStart::AfterLostRecord,
            _ => return Err(NOT_CONTINUED),
        };
        Ok((timeline, start))
    }

    /// Checks the record in `bytes`, which lies between `start` and `end` in the WAL. `previous` is
    /// where the record before it starts, if that is known. Follows `ValidXLogRecord`.
    #[inline]
    pub fn check_record<'a>(
        &self,
        bytes: &'a [u8],
        [start, end]: [u64; 2],
        previous: Option<u64>,
        crc: &mut RecordCrc,
    ) -> Result<Record<'a>> {
        let (mut record, header) = Record::parse(bytes, Lsn(start), Lsn(end))?;
        let link = header.xl_prev.get();
        if !previous.map_or(link < start, |previous| link == previous) {
            return Err(NOT_LINKED);
        }
        ensure(crc.of(bytes) == header.xl_crc.get(), "a record's CRC is wrong")?;
        let is_known = record.rmgr <= rmgr::LAST_BUILT_IN || record.rmgr >= rmgr::FIRST_CUSTOM;
        ensure(is_known, "a record has an unknown resource manager")?;
        if (record.rmgr, record.info) == (rmgr::XLOG, XLOG_SWITCH) {
            record.end = Lsn(end.next_multiple_of(self.geometry.segment_size));
        }
        Ok(record)
    }
}

/// Computes the CRCs of records.
pub(crate) struct RecordCrc(Digest);

impl RecordCrc {
    pub fn new() -> Self {
        Self(Digest::new(CrcAlgorithm::Crc32Iscsi))
    }

    /// The CRC covers the data first and then the header.
    #[inline]
    fn of(&mut self, record: &[u8]) -> u32 {
        self.0.update(&record[HEADER_SIZE..]);
        self.0.update(&record[..offset_of!(XLogRecord, xl_crc)]);
        self.0.finalize_reset() as u32
    }
}

pub(crate) struct RecordReader<'a, I> {
    plan: &'a RecoveryPlan,
    pub input: I,
    page: Vec<u8>,
    /// The LSN of the page that was read last, or that could not be read. It is `None` at first.
    page_lsn: Option<u64>,
    /// The timeline of the last valid page.
    pub timeline: u32,
    /// The LSN of the next record. If it is the start of a page, the record follows the page
    /// header.
    pub next: u64,
    previous: Option<u64>,
    /// The buffer in which a record that spans pages is assembled.
    pub joined: Vec<u8>,
    crc: RecordCrc,
}

impl<'a, I: PageInput> RecordReader<'a, I> {
    pub fn new(plan: &'a RecoveryPlan, input: I, start: u64) -> Self {
        Self {
            plan,
            input,
            page: vec![0; plan.geometry.page_size as usize],
            page_lsn: None,
            timeline: 0,
            next: start,
            previous: None,
            joined: Vec::new(),
            crc: RecordCrc::new(),
        }
    }

    /// The LSN of the page that was read last, or that could not be read.
    pub fn page_lsn(&self) -> u64 {
        self.page_lsn.unwrap_or(self.next)
    }

    /// Describes where and why [`next_record`](Self::next_record) has stopped.
    pub fn problem_at_stop(&self, why: RecordError) -> WalProblem {
        WalProblem::new(self.plan.segment_name(self.page_lsn()), Lsn(self.next), why)
    }

    /// Reads the page at which the reader starts, if a record need not begin there. If the result
    /// is a continuation, [`Self::read_continuation`] must be called next.
    pub fn read_first_page(&mut self) -> Result<PageStart, NoRecord> {
        let start = self.read_page(self.next)?;
        self.next += self.plan.geometry.header_size(self.next);
        Ok(start)
    }

    /// Goes on with the record at `lsn`, which must not be before the current page.
    pub fn skip_to(&mut self, lsn: u64) {
        self.next = lsn;
        self.page_lsn.take_if(|page| lsn >= *page + self.plan.geometry.page_size);
    }

    /// Reads the last `len` bytes of a record into [`Self::joined`]. Returns `false` if the record
    /// turns out to be [lost](PageStart::AfterLostRecord).
    pub fn read_continuation(&mut self, len: usize) -> Result<bool, NoRecord> {
        ensure(len <= MAX_RECORD_SIZE, "a page's header is invalid")?;
        let end = self.join(PageStart::Continuation(len), len)?;
        self.next = end.unwrap_or(self.next);
        Ok(end.is_some())
    }

    /// Reads the next record. It must not be called again after it has failed.
    #[inline]
    pub fn next_record(&mut self) -> Result<Record<'_>, NoRecord> {
        let page_size = self.page.len();
        let mut at = self.next as usize & (page_size - 1);
        if at == 0 || self.page_lsn.is_none() {
            at = self.enter_page()?;
        }
        let (bytes, end) = loop {
            let len = self.page.u32_at(at)? as usize;
            if len == 0 {
                return Err(NO_MORE_RECORDS.into());
            }
            ensure(
                (HEADER_SIZE..=MAX_RECORD_SIZE).contains(&len),
                "a record's length is not between 24 bytes and 1 GiB",
            )?;
            if len <= page_size - at {
                break (&self.page[at..at + len], self.next + align(len) as u64);
            }
            self.joined.clear();
            self.joined.extend_from_slice(&self.page[at..]);
            let start = self.read_page(self.page_lsn() + page_size as u64)?;
            if let Some(end) = self.join(start, len)? {
                break (&self.joined[..], end);
            }
            at = (self.next - self.page_lsn()) as usize;
        };
        let record =
            self.plan.check_record(bytes, [self.next, end], self.previous, &mut self.crc)?;
        (self.previous, self.next) = (Some(record.start.0), record.end.0);
        Ok(Record { is_kept: self.input.is_kept_from(record.start.0), ..record })
    }

    /// Reads the page on which the next record starts, and returns the record's offset in it.
    fn enter_page(&mut self) -> Result<usize, NoRecord> {
        let at = self.next % self.plan.geometry.page_size;
        let start = self.read_page(self.next - at)?;
        let header_size = self.plan.geometry.header_size(self.page_lsn());
        if at == 0 {
            self.next += header_size;
        }
        let at = self.next - self.page_lsn();
        let is_continuation = at == header_size && matches!(start, PageStart::Continuation(_));
        if at < header_size || !at.is_multiple_of(8) || is_continuation {
            return Err(NO_RECORD_HERE.into());
        }
        Ok(at as usize)
    }

    /// Fills `joined` up to `len` bytes from the current page on, which begins with `start`, and
    /// returns the LSN of the record's end. The buffer grows one page at a time, so a wrong length
    /// does not cause a large allocation.
    ///
    /// If the record is lost, this returns `None`, and the next record is the first one on the
    /// current page.
    fn join(&mut self, mut start: PageStart, len: usize) -> Result<Option<u64>, NoRecord> {
        loop {
            let (page_lsn, missing) = (self.page_lsn(), len - self.joined.len());
            let header_size = self.plan.geometry.header_size(page_lsn);
            if start == PageStart::AfterLostRecord {
                self.next = page_lsn + header_size;
                return Ok(None);
            } else if start != PageStart::Continuation(missing) {
                return Err(NOT_CONTINUED.into());
            }
            let part = header_size as usize..self.page.len().min(header_size as usize + missing);
            if self.joined.try_reserve(part.len()).is_err() {
                return Err(self.out_of_memory(len));
            }
            self.joined.extend_from_slice(&self.page[part.clone()]);
            if self.joined.len() == len {
                return Ok(Some(page_lsn + align(part.end) as u64));
            }
            start = self.read_page(page_lsn + self.plan.geometry.page_size)?;
        }
    }

    fn read_page(&mut self, lsn: u64) -> Result<PageStart, NoRecord> {
        self.page_lsn = Some(lsn);
        self.input.read(lsn, &mut self.page)?;
        let start;
        (self.timeline, start) = self.plan.check_page(&self.page, lsn, self.timeline)?;
        Ok(start)
    }

    #[cold]
    fn out_of_memory(&self, len: usize) -> NoRecord {
        let lsn = Lsn(self.next);
        let message = format!("not enough memory for the WAL record of {len} bytes at LSN {lsn}");
        let error = io::Error::new(io::ErrorKind::OutOfMemory, message);
        NoRecord::of_io(error, &self.plan.segment_name(self.page_lsn()))
    }
}
