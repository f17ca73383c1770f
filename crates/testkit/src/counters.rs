//! Moving a cluster's counters forward, to reach the end of a segment without a million transactions.

use std::fs::{self, File};

use crate::{Cluster, account, process};

const SEGMENT_BYTES: u64 = 32 * 8192;
const XIDS_PER_SEGMENT: u64 = SEGMENT_BYTES * 4;
const MEMBERS_PER_SEGMENT: u64 = 32 * 409 * 4;

/// The next values that a server will give out.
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
    /// Restarts the server with these counters, as after `pg_resetwal`.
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
            account::give_to_server(&path);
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

    /// After a clean shutdown, a server takes its counters from the control file alone.
    fn patch_control_file(&self, counters: Counters) {
        const CRC: usize = 308;
        assert_eq!(self.installation().major(), 19, "these offsets are those of 19");
        let path = self.data_dir().join("global/pg_control");
        let mut bytes = fs::read(&path).expect("cannot read the control file");
        bytes[72..76].copy_from_slice(&counters.next_xid.to_le_bytes());
        bytes[84..88].copy_from_slice(&counters.next_multi.to_le_bytes());
        bytes[88..96].copy_from_slice(&counters.next_multi_offset.to_le_bytes());
        let crc = crc32c::crc32c(&bytes[..CRC]);
        bytes[CRC..CRC + 4].copy_from_slice(&crc.to_le_bytes());
        fs::write(path, bytes).expect("cannot write the control file");
    }
}
