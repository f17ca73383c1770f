//! Checks the records of one segment without knowing its neighbors, so that any number of segments
//! can be checked at once.

use std::io::{self, Read};
use std::mem;

use pagefile::ScanOptions;
use pagefile::span::stream_failure;

use crate::error::ReplayError;
use crate::fields::{FieldAccess, RecordError, Result};
use crate::format::rmgr;
use crate::point::RecoveryPoint;
use crate::read::records::{PageInput, PageStart};
use crate::read::timelines::SegmentFile;
use crate::read::{Geometry, NoRecord, RecordReader, RecoveryPlan, WalSource};
use crate::record::Record;

/// A damaged compressed file can unpack to more than a segment before its checksum fails. It is read
/// up to this many times the size, so that it is not mistaken for an intact file of the wrong size.
const MAX_READ_SEGMENTS: u64 = 8;

const END_OF_SEGMENT: RecordError = RecordError("the segment ends");
pub(super) const MINIMAL_WAL: RecordError =
    RecordError("the WAL from here on was written with wal_level=minimal");

/// What a segment holds. Only the two records that it shares with its neighbors are unchecked.
#[derive(Debug)]
pub(super) struct SegmentScan {
    pub file: SegmentFile,
    /// The timeline of the first page and what that begins with, unless its header is invalid.
    pub first_page: Option<(u32, PageStart)>,
    /// What the segment has of a record that began before it, and the LSN of that record's end if
    /// it is in this segment.
    pub head: (Vec<u8>, Option<u64>),
    /// The start of the segment's first own record, and the LSN to which that links back.
    pub first_record: Option<(u64, u64)>,
    /// Where the valid records end, without the timeline.
    pub reached: RecoveryPoint,
    /// The timeline in the header of the last valid page. A page keeps the timeline on which it was
    /// begun, so this can be older than that of its records.
    pub last_page_timeline: u32,
    /// The start and the first part of a record that continues in the next segment.
    pub tail: Option<(u64, Vec<u8>)>,
    /// The position and the cause, if the valid records end before the segment does.
    pub fault: Option<(u64, RecordError)>,
    /// Whether a valid page follows that position.
    pub has_pages_after_fault: bool,
}

/// The reason why a file is of no use as a whole. A `restore_command` cannot deliver half a file, so
/// not even its first records count.
#[derive(Debug)]
pub(super) enum Unusable {
    /// It has this many bytes, which a server refuses (`RestoreArchivedFile`).
    WrongSize(u64),
    Unreadable(io::Error),
}

/// Separates the errors that say something about the file `name` from those that do not.
pub(super) fn blame_file(name: &str, error: io::Error) -> Result<io::Error, ReplayError> {
    let ours = match error.kind() {
        io::ErrorKind::Unsupported
        | io::ErrorKind::OutOfMemory
        | io::ErrorKind::PermissionDenied => error,
        _ => match stream_failure(error) {
            Ok(failure) => io::Error::other(failure),
            Err(error) => return Ok(error),
        },
    };
    Err(ReplayError::read(format!("WAL file {name}"), ours))
}

/// The pages of one segment.
struct SegmentInput {
    reader: Box<dyn Read + Send>,
    /// The LSN of the next byte, and that of the segment's end.
    position: u64,
    end: u64,
    failure: Option<io::Error>,
}

impl SegmentInput {
    /// Returns whether there was a whole page.
    fn fill(&mut self, mut page: &mut [u8]) -> bool {
        while !page.is_empty() && self.failure.is_none() {
            match self.reader.read(page) {
                Ok(0) => break,
                Ok(len) => (page, self.position) = (&mut page[len..], self.position + len as u64),
                Err(error) => self.failure = Some(error),
            }
        }
        page.is_empty()
    }
}

impl PageInput for SegmentInput {
    fn read(&mut self, lsn: u64, page: &mut [u8]) -> Result<(), NoRecord> {
        while self.position <= lsn {
            if lsn >= self.end || !self.fill(page) {
                return Err(END_OF_SEGMENT.into());
            }
        }
        Ok(())
    }
}

impl SegmentScan {
    /// Reads the whole file, and keeps only one page of it in memory at a time. The records before
    /// the LSN `from` are not checked.
    pub fn of(
        file: SegmentFile,
        from: u64,
        plan: &RecoveryPlan,
        wal: &dyn WalSource,
        options: &ScanOptions,
    ) -> Result<Result<Self, Unusable>, ReplayError> {
        let Geometry { segment_size, page_size } = plan.geometry;
        let name = file.name(segment_size);
        let unreadable = |error| blame_file(&name, error).map(|it| Err(Unusable::Unreadable(it)));
        let reader = match wal.stream(&name, options) {
            Ok(reader) => reader,
            Err(error) => return unreadable(error),
        };
        let end = file.start + segment_size;
        let input = SegmentInput { reader, position: file.start, end, failure: None };
        let mut reader = RecordReader::new(plan, input, file.start);
        let mut scan = Self {
            file,
            first_page: None,
            head: (Vec::new(), None),
            first_record: None,
            reached: RecoveryPoint::default(),
            last_page_timeline: 0,
            tail: None,
            fault: None,
            has_pages_after_fault: false,
        };
        match scan.read_records(&mut reader, from, plan) {
            Ok(()) | Err(NoRecord::End(END_OF_SEGMENT)) => {}
            Err(NoRecord::End(why)) => scan.fault = Some((reader.next, why)),
            Err(NoRecord::Failed(error)) => return Err(error),
        }
        scan.last_page_timeline = reader.timeline;

        // A compressed file shows only at its end whether it is intact.
        let (mut input, mut page) = (reader.input, vec![0; page_size as usize]);
        while input.position < file.start + MAX_READ_SEGMENTS * segment_size
            && input.fill(&mut page)
        {
            scan.has_pages_after_fault |= scan.fault.is_some()
                && plan.check_page(&page, input.position - page_size, 0).is_ok();
        }
        match input.failure {
            Some(error) => unreadable(error),
            None if input.position == end => Ok(Ok(scan)),
            None => Ok(Err(Unusable::WrongSize(input.position - file.start))),
        }
    }

    fn read_records(
        &mut self,
        reader: &mut RecordReader<'_, SegmentInput>,
        from: u64,
        plan: &RecoveryPlan,
    ) -> Result<(), NoRecord> {
        let start = reader.read_first_page()?;
        self.first_page = Some((reader.timeline, start));
        if from > self.file.start {
            reader.skip_to(from.max(reader.next));
        } else if let PageStart::Continuation(len) = start {
            let is_whole = reader.read_continuation(len);
            self.head.0 = mem::take(&mut reader.joined);
            match is_whole? {
                true => self.head.1 = Some(reader.next),
                false => self.first_page = Some((reader.timeline, PageStart::AfterLostRecord)),
            }
        }
        while reader.next < reader.input.end {
            match reader.next_record() {
                Ok(record) => {
                    if self.first_record.is_none() {
                        self.first_record = Some((record.start.0, record.previous().0));
                    }
                    if let Err(why) = check_wal_level(&record, plan) {
                        self.fault = Some((record.start.0, why));
                        break;
                    }
                    self.reached.pass(&record, plan.rules.format);
                }
                Err(stop) => {
                    if matches!(stop, NoRecord::End(END_OF_SEGMENT)) {
                        self.tail = Some((reader.next, mem::take(&mut reader.joined)));
                    }
                    return Err(stop);
                }
            }
        }
        Ok(())
    }
}

/// Fails for the record with which a server notes that it now logs too little for a restore. Follows
/// `CheckRequiredParameterValues`.
#[inline]
pub(super) fn check_wal_level(record: &Record<'_>, plan: &RecoveryPlan) -> Result<()> {
    const XLOG_PARAMETER_CHANGE: u8 = 0x60;
    const WAL_LEVEL_MINIMAL: u32 = 0;
    if (record.rmgr, record.info) != (rmgr::XLOG, XLOG_PARAMETER_CHANGE) {
        return Ok(());
    }
    let level = record.decode(plan.rules.format, &mut Vec::new())?.u32_at(20)?;
    if level == WAL_LEVEL_MINIMAL { Err(MINIMAL_WAL) } else { Ok(()) }
}
