//! The state of a prepared transaction, as `twophase.c` writes it to the WAL and to a file in
//! `pg_twophase`. The file also ends with the CRC-32C of the state.

use std::io;
use std::ops::Range;

use super::page::align;
use super::xact::Xid;
use crate::release::Release;

/// The directory that has a file for each transaction that was prepared at the last checkpoint.
pub const DIRECTORY: &str = "pg_twophase";
/// The first field of every state.
const TWOPHASE_MAGIC: u32 = 0x57F9_4534;
/// The limit allows four million subtransactions.
const MAX_SUBTRANSACTION_BYTES: u64 = 16 << 20;
const CRC_CHUNK_BYTES: u64 = 1 << 20;

/// Returns the transaction ID in the name of a state file. Since PostgreSQL 17, the name has 16
/// digits and begins with the epoch.
pub fn xid_in_name(name: &str) -> Option<Xid> {
    let xid = u64::from_str_radix(name, 16).ok().filter(|_| matches!(name.len(), 8 | 16))?;
    Some(xid as Xid)
}

/// The fields of `TwoPhaseFileHeader` that say which transactions are prepared.
#[derive(Clone, Debug)]
pub struct TwoPhaseHeader {
    magic: u32,
    /// The size of the file, with its CRC.
    total_len: u32,
    /// The prepared transaction.
    pub xid: Xid,
    /// The bytes of the state that hold the IDs of its subtransactions.
    pub subtransactions: Range<u64>,
    /// The bytes of the state that list the files which a commit would delete. Each file is a
    /// `RelFileLocator` of 12 bytes.
    pub dropped_files: Range<u64>,
}

impl TwoPhaseHeader {
    /// Reads the header at the start of `state`. Returns `None` if `state` is too short.
    pub fn parse(state: &[u8], release: &Release) -> Option<Self> {
        let header = state.get(..release.prepared_header)?;
        let word = |at: usize| Some(u32::from_le_bytes(*header.get(at..)?.first_chunk()?));
        // The header ends with `gidlen`, `origin_lsn` and `origin_timestamp`. The padded name (GID)
        // of the transaction follows it.
        let name_len = word(header.len() - 18)? as u16;
        let start = (header.len() + align(name_len.into())) as u64;
        let subtransactions = start..start + u64::from(word(28)?) * size_of::<Xid>() as u64;
        let start = align(subtransactions.end as usize) as u64;
        let dropped_files = start..start + u64::from(word(32)?) * 12;
        let (magic, total_len, xid) = (word(0)?, word(4)?, word(8)?);
        Some(Self { magic, total_len, xid, subtransactions, dropped_files })
    }
}

/// Returns the contents of the file that holds `state`.
pub fn file_contents(state: &[u8]) -> Vec<u8> {
    [state, &crc32c::crc32c(state).to_le_bytes()].concat()
}

/// Validates the file of transaction `xid` as `ReadTwoPhaseFile` does, and returns the IDs of its
/// subtransactions. `read` returns the part of a range that is within the file's `size` bytes.
///
/// # Errors
/// If the file is damaged, or `read` fails.
pub fn check_file(
    size: u64,
    read: impl Fn(Range<u64>) -> io::Result<Vec<u8>>,
    xid: Xid,
    release: &Release,
) -> io::Result<Vec<Xid>> {
    let damaged = || io::Error::other("the file is not the state of a prepared transaction");
    let header = TwoPhaseHeader::parse(&read(0..release.prepared_header as u64)?, release);
    let header = header.ok_or_else(damaged)?;
    let len = header.subtransactions.end - header.subtransactions.start;
    if header.magic != TWOPHASE_MAGIC || header.xid != xid || len > MAX_SUBTRANSACTION_BYTES {
        return Err(damaged());
    }
    if u64::from(header.total_len) != size || !has_right_crc(size, &read)? {
        return Err(io::Error::other("the file is damaged: its length or its CRC is wrong"));
    }
    let bytes = read(header.subtransactions)?;
    let xids = bytes.as_chunks().0.iter().copied().map(u32::from_le_bytes);
    if bytes.len() as u64 == len { Ok(xids.collect()) } else { Err(damaged()) }
}

/// Checks that the last four bytes of the file are the CRC-32C of all the bytes before them.
fn has_right_crc(size: u64, read: impl Fn(Range<u64>) -> io::Result<Vec<u8>>) -> io::Result<bool> {
    let (end, mut crc) = (size.saturating_sub(4), 0);
    for start in (0..end).step_by(CRC_CHUNK_BYTES as usize) {
        crc = crc32c::crc32c_append(crc, &read(start..end.min(start + CRC_CHUNK_BYTES))?);
    }
    Ok(read(end..size)? == crc.to_le_bytes())
}
