//! Joins the scans of consecutive segments into one chain of records.

use super::segment::{SegmentScan, check_wal_level};
use crate::fields::{FieldAccess, RecordError};
use crate::point::RecoveryPoint;
use crate::read::RecoveryPlan;
use crate::read::records::{
    NO_RECORD_HERE, NOT_CONTINUED, NOT_LINKED, OTHER_TIMELINE, PageStart, RecordCrc,
};

/// The position and the cause of the chain's end.
pub(super) type Break = (u64, RecordError);

pub(super) struct Chain<'a> {
    plan: &'a RecoveryPlan,
    pub reached: RecoveryPoint,
    last_page_timeline: u32,
    /// The start and the first part of a record that the last segment has left unfinished.
    unfinished: Option<(u64, Vec<u8>)>,
}

impl<'a> Chain<'a> {
    pub fn new(plan: &'a RecoveryPlan, start: RecoveryPoint) -> Self {
        Self { plan, reached: start, last_page_timeline: 0, unfinished: None }
    }

    /// Appends the next segment, as far as its records are valid.
    pub fn append(&mut self, scan: &mut SegmentScan) -> Result<(), Break> {
        let (before, result) = (self.reached.last_record, self.append_records(scan));
        if self.reached.last_record != before {
            // The file of an older timeline can go on after the point at which the newer one forks.
            let planned = self.plan.timelines.at(self.reached.last_record.0);
            self.reached.timeline = planned.min(scan.file.timeline);
        }
        self.last_page_timeline = scan.last_page_timeline;
        result
    }

    fn append_records(&mut self, scan: &mut SegmentScan) -> Result<(), Break> {
        // The chain can start in the middle of its first segment.
        if self.reached.end.0 <= scan.file.start {
            self.enter(scan)?;
            if self.reached.end.0 >= scan.file.start + self.plan.geometry.segment_size {
                return Ok(());
            } else if let Some((start, link)) = scan.first_record
                && link != self.reached.last_record.0
            {
                return Err((start, NOT_LINKED));
            }
        }
        self.reached.advance(scan.reached);
        self.unfinished = scan.tail.take().or(self.unfinished.take());
        scan.fault.map_or(Ok(()), Err)
    }

    /// Checks the record that crosses into the segment.
    fn enter(&mut self, scan: &SegmentScan) -> Result<(), Break> {
        let at = self.unfinished.as_ref().map_or(scan.file.start, |(start, _)| *start);
        let Some((timeline, page_start)) = scan.first_page else { return Ok(()) };
        let (start, mut bytes) = match (self.unfinished.take(), page_start) {
            _ if timeline < self.last_page_timeline => return Err((at, OTHER_TIMELINE)),
            (None, PageStart::NewRecord) | (_, PageStart::AfterLostRecord) => return Ok(()),
            (None, PageStart::Continuation(_)) => return Err((at, NO_RECORD_HERE)),
            (Some((start, bytes)), PageStart::Continuation(missing))
                if bytes.u32_at(0).is_ok_and(|len| len as usize == bytes.len() + missing) =>
            {
                (start, bytes)
            }
            (Some(_), _) => return Err((at, NOT_CONTINUED)),
        };
        bytes.extend(&scan.head.0);
        let Some(end) = scan.head.1 else {
            self.unfinished = Some((start, bytes));
            return Ok(());
        };
        let (previous, crc) = (Some(self.reached.last_record.0), &mut RecordCrc::new());
        let record = self.plan.check_record(&bytes, [start, end], previous, crc);
        let record = record.and_then(|it| check_wal_level(&it, self.plan).map(|()| it));
        self.reached.pass(&record.map_err(|why| (start, why))?, self.plan.rules.format);
        Ok(())
    }
}
