//! Advances a cluster's transaction and multixact counters, so that a test can reach the end of a
//! segment without running a million transactions.

use std::fs::{self, File};

use crate::{Cluster, process};

const SEGMENT_BYTES: u64 = 32 * 8192;
const XIDS_PER_SEGMENT: u64 = SEGMENT_BYTES * 4;
/// A segment has 32 pages, and a page has 409 groups of 4 members.
pub(crate) const MEMBERS_PER_SEGMENT: u64 = 32 * 409 * 4;

/// The next values that a server will assign.
#[derive(Clone, Copy, Debug)]
pub struct Counters {
    /// The next transaction id.
    pub next_xid: u32,
    /// The next multixact id.
    pub next_multi: u32,
    /// The next position in `pg_multixact/members`.
    pub next_multi_offset: u64,
}

impl Cluster {
    /// Sets the counters as `pg_resetwal` does, and restarts the server.
    pub fn set_counters(&mut self, counters: Counters) {
        let Counters { next_xid, next_multi, next_multi_offset } = counters;
        let (offset_size, digits) =
            if self.installation().major() >= 19 { (8, 15) } else { (4, 4) };
        self.stop();
        for segment in [
            format!("pg_xact/{:04X}", u64::from(next_xid) / XIDS_PER_SEGMENT),
            format!(
                "pg_multixact/offsets/{:04X}",
                u64::from(next_multi) * offset_size / SEGMENT_BYTES
            ),
            format!("pg_multixact/members/{:0digits$X}", next_multi_offset / MEMBERS_PER_SEGMENT),
        ] {
            let path = self.data_dir().join(segment);
            let file = File::options().append(true).create(true).open(&path);
            file.and_then(|file| file.set_len(SEGMENT_BYTES)).expect("cannot extend a segment");
            process::give_to_server(&path);
        }
        if self.installation().has("pg_resetwal") {
            let mut reset = self.installation().command("pg_resetwal");
            reset.args(["-x", &next_xid.to_string(), "-m", &format!("{next_multi},1")]);
            process::run(reset.args(["-O", &next_multi_offset.to_string()]).arg(self.data_dir()));
        } else {
            self.patch_control_file(counters);
        }
        self.start();
        let ask = "CHECKPOINT; SELECT next_xid, next_multixact_id FROM pg_control_checkpoint()";
        assert_eq!(self.sql(ask), format!("0:{next_xid}|{next_multi}"));
    }

    /// Does the work of `pg_resetwal` if that is not installed. After a clean shutdown, the server
    /// takes its counters from the control file only.
    fn patch_control_file(&self, counters: Counters) {
        // Offsets in `ControlFileData`.
        const NEXT_XID: usize = 72;
        const NEXT_MULTI: usize = 84;
        const NEXT_MULTI_OFFSET: usize = 88;
        const CRC: usize = 308;
        assert_eq!(self.installation().major(), 19, "these offsets are for PostgreSQL 19 only");
        let path = self.data_dir().join("global/pg_control");
        let mut bytes = fs::read(&path).expect("cannot read the control file");
        bytes[NEXT_XID..][..4].copy_from_slice(&counters.next_xid.to_le_bytes());
        bytes[NEXT_MULTI..][..4].copy_from_slice(&counters.next_multi.to_le_bytes());
        bytes[NEXT_MULTI_OFFSET..][..8].copy_from_slice(&counters.next_multi_offset.to_le_bytes());
        let crc = crc32c::crc32c(&bytes[..CRC]);
        bytes[CRC..CRC + 4].copy_from_slice(&crc.to_le_bytes());
        fs::write(path, bytes).expect("cannot write the control file");
    }
}
