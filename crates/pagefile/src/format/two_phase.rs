//! The state of a prepared transaction, as `twophase.c` writes it to the WAL and to a file in
//! `pg_twophase`. The file also ends with the CRC-32C of the state.

use std::ops::Range;

use super::xact::Xid;
use crate::release::Release;

/// The directory that has a file for each transaction that was prepared at the last checkpoint.
pub const DIRECTORY: &str = "pg_twophase";
/// The first field of every state.
pub const TWOPHASE_MAGIC: u32 = 0x57F9_4534;

/// Returns the transaction ID in the name of a state file. Since PostgreSQL 17, the name has 16
/// digits and begins with the epoch.
pub fn xid_in_name(name: &str) -> Option<Xid> {
    let xid = u64::from_str_radix(name, 16).ok().filter(|_| matches!(name.len(), 8 | 16))?;
    Some(xid as Xid)
}

/// The fields of `TwoPhaseFileHeader` that say which transactions are prepared.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TwoPhaseHeader {
    /// This should be [`TWOPHASE_MAGIC`].
    pub magic: u32,
    /// The size of the file, with its CRC.
    pub total_len: u32,
    /// The prepared transaction.
    pub xid: Xid,
    /// The bytes of the state that hold the IDs of its subtransactions.
    pub subtransactions: Range<u64>,
}

impl TwoPhaseHeader {
    /// Reads the header at the start of `state`. Returns `None` if `state` is too short.
    pub fn parse(state: &[u8], release: &Release) -> Option<Self> {
        let header = state.get(..release.prepared_header)?;
        let word = |at: usize| Some(u32::from_le_bytes(*header.get(at..)?.first_chunk()?));
        // The header ends with `gidlen`, `origin_lsn` and `origin_timestamp`. The padded name (GID)
        // of the transaction follows it.
        let name_len = word(header.len() - 18)? as u16;
        let start = header.len() as u64 + u64::from(name_len).next_multiple_of(8);
        let subtransactions = start..start + u64::from(word(28)?) * size_of::<Xid>() as u64;
        Some(Self { magic: word(0)?, total_len: word(4)?, xid: word(8)?, subtransactions })
    }
}
