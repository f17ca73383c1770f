//! The fields of the control file that WAL replay reads and writes.

use super::{ClusterState, ControlError, ControlFile, Fields, STATE};
use crate::Lsn;
use crate::release::{ControlLayout, RecoveryFields, Release};

const CHECKPOINT_LSN: usize = 32;
const CHECKPOINT_TIMELINE: usize = 48;

impl RecoveryFields {
    pub(super) fn read(fields: Fields<'_>, at: &ControlLayout) -> Self {
        Self {
            checkpoint: Lsn(fields.u64(CHECKPOINT_LSN)),
            timeline: fields.u32(CHECKPOINT_TIMELINE),
            min_recovery_point: Lsn(fields.u64(at.min_recovery_point)),
            min_recovery_timeline: fields.u32(at.min_recovery_point_tli),
            backup_start: Lsn(fields.u64(at.backup_start_point)),
            backup_end: Lsn(fields.u64(at.backup_end_point)),
            wal_segment_size: fields.u32(at.xlog_seg_size),
            wal_page_size: fields.u32(at.xlog_blcksz),
            wal_log_hints: fields.flag(at.wal_log_hints),
            xid_epoch: (fields.u64(at.next_xid) >> 32) as u32,
            oldest_xid: fields.u32(at.oldest_xid),
            oldest_multi: fields.u32(at.oldest_multi),
        }
    }
}

#[doc(hidden)]
impl ControlFile {
    /// Returns the bytes of a control file as they would be after recovery and a clean shutdown,
    /// with these counters. The position and time of the checkpoint are not changed.
    ///
    /// # Errors
    /// The same as for [`parse`](Self::parse).
    pub fn after_recovery(
        bytes: &[u8],
        next_xid: u32,
        next_multi: u32,
        next_multi_offset: u64,
    ) -> Result<Vec<u8>, ControlError> {
        let before = Self::parse(bytes)?;
        let Release { control: at, multixacts, .. } = Release::nearest(before.version);
        // The epoch changes if the counter has wrapped around between the two values.
        let old_xid = Fields(bytes).u64(at.next_xid);
        let full_xid =
            old_xid.wrapping_add_signed((next_xid.wrapping_sub(before.next_xid) as i32).into());

        let mut bytes = bytes.to_vec();
        let mut put = |at: usize, value: &[u8]| bytes[at..][..value.len()].copy_from_slice(value);
        put(STATE, &(ClusterState::ShutDown as u32).to_le_bytes());
        put(at.next_xid, &full_xid.to_le_bytes());
        put(at.next_multi, &next_multi.to_le_bytes());
        put(at.next_multi_offset, &next_multi_offset.to_le_bytes()[..multixacts.offset_size]);
        for lsn in [at.min_recovery_point, at.backup_start_point, at.backup_end_point] {
            put(lsn, &[0; 8]);
        }
        put(at.min_recovery_point_tli, &[0; 4]);
        put(at.backup_end_required, &[0]);
        let crc = crc32c::crc32c(&bytes[..at.crc]);
        bytes[at.crc..][..4].copy_from_slice(&crc.to_le_bytes());
        Ok(bytes)
    }
}
