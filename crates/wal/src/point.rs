//! How far recovery has come.

use std::time::{Duration, SystemTime};

use pagefile::{ControlFile, Lsn};

use crate::fields::FieldAccess;
use crate::format::{WalFormat, rmgr};
use crate::read::timelines::SegmentFile;
use crate::record::Record;
use crate::transactions::{ABORT, ABORT_PREPARED, COMMIT, COMMIT_PREPARED, TYPE_MASK};

/// A `TimestampTz` counts microseconds from the start of 2000, which is this long after 1970.
const POSTGRES_EPOCH: Duration = Duration::from_secs(946_684_800);

/// A position in the WAL that recovery reaches.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct RecoveryPoint {
    /// The timeline of the last record.
    pub timeline: u32,
    /// The start of the last record. As a `recovery_target_lsn`, it makes a server stop here.
    pub last_record: Lsn,
    /// The end of the last record.
    pub end: Lsn,
    /// The time of the last commit, if there was one since recovery began.
    pub last_commit: Option<SystemTime>,
    /// The time of the last rollback, if there was one since recovery began.
    pub last_rollback: Option<SystemTime>,
}

impl RecoveryPoint {
    /// Returns the name of the segment in which the next record would start.
    pub fn segment_name(&self, control: &ControlFile) -> String {
        let size = u64::from(control.recovery.wal_segment_size).max(1);
        SegmentFile { start: self.end.0 - self.end.0 % size, timeline: self.timeline }.name(size)
    }

    /// Moves the point past a record. The timeline is left to the caller.
    #[inline]
    pub(crate) fn pass(&mut self, record: &Record<'_>, format: &WalFormat) {
        (self.last_record, self.end) = (record.start, record.end);
        let last = match (record.rmgr, record.info & TYPE_MASK) {
            (rmgr::TRANSACTION, COMMIT | COMMIT_PREPARED) => &mut self.last_commit,
            (rmgr::TRANSACTION, ABORT | ABORT_PREPARED) => &mut self.last_rollback,
            _ => return,
        };
        // The main data begins with the time (`getRecordTimestamp`).
        let microseconds = record.decode(format, &mut Vec::new()).and_then(|main| main.u64_at(0));
        let since_2000 =
            microseconds.ok().map(|it| Duration::from_micros((it as i64).max(0) as u64));
        *last = since_2000.map(|it| SystemTime::UNIX_EPOCH + POSTGRES_EPOCH + it).or(*last);
    }

    /// Moves the point to the end of a later stretch of records, if that has any.
    pub(crate) fn advance(&mut self, later: Self) {
        if later.end > self.end {
            let (last_commit, last_rollback) = (
                later.last_commit.or(self.last_commit),
                later.last_rollback.or(self.last_rollback),
            );
            *self = Self { last_commit, last_rollback, ..later };
        }
    }
}
