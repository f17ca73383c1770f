//! Reads `pg_twophase`, which has a file for each transaction that was prepared at the last
//! checkpoint.

use std::collections::HashSet;
use std::io;
use std::path::Path;

use pagefile::release::Release;
use pagefile::{FileSpan, Files, Problem, ProblemKind};

use crate::Xid;

const DIRECTORY: &str = "pg_twophase";
/// `TWOPHASE_MAGIC`.
const MAGIC: u32 = 0x57F9_4534;
// The offsets of fields in `TwoPhaseFileHeader`.
const TOTAL_LENGTH: usize = 4;
const XID: usize = 8;
const SUBTRANSACTION_COUNT: usize = 28;
/// The offset of `gidlen`, counted from the end of the header. Only `origin_lsn` and
/// `origin_timestamp` follow it.
const GID_LENGTH_FROM_END: usize = 18;
const MAX_SUBTRANSACTIONS: u32 = 1 << 22;
const CRC_CHUNK_BYTES: u64 = 1 << 20;

/// Returns the IDs of the prepared transactions and their subtransactions, and a problem for each
/// file that could not be read.
pub(super) fn read(files: &dyn Files, release: &Release) -> (HashSet<Xid>, Vec<Problem>) {
    let (mut xids, mut problems) = (HashSet::new(), Vec::new());
    let directory = Path::new(DIRECTORY);
    let names = files.list(directory).unwrap_or_else(|error| {
        // Many copying tools leave out empty directories.
        if error.kind() != io::ErrorKind::NotFound {
            problems.push(Problem::of_file(files.full_path(directory), error));
        }
        Vec::new()
    });
    for name in names {
        // Since PostgreSQL 17, the file name has 16 digits and begins with the epoch.
        let digits = name.to_str().filter(|name| matches!(name.len(), 8 | 16));
        let Some(xid) = digits.and_then(|it| u64::from_str_radix(it, 16).ok()) else { continue };
        xids.insert(xid as Xid);
        let path = directory.join(name);
        match subtransactions(files, &path, xid as Xid, release.prepared_header) {
            Ok(more) => xids.extend(more),
            Err(error) => {
                let kind = ProblemKind::of_io(&error);
                problems.push(Problem::of_file(files.full_path(&path), error).with_kind(kind));
            }
        }
    }
    (xids, problems)
}

/// Validates a state file as `ReadTwoPhaseFile` does, and returns the IDs of its subtransactions.
/// They follow the header, which has `size` bytes, and the padded name (GID) of the transaction.
fn subtransactions(files: &dyn Files, path: &Path, xid: Xid, size: usize) -> io::Result<Vec<Xid>> {
    let damaged = || io::Error::other("the file is not the state of a prepared transaction");
    let file = files.find(path)?;
    let header = file.read(0..size as u64)?;
    let word = |at: usize| Some(u32::from_le_bytes(*header.get(at..)?.first_chunk()?));
    let (Some(MAGIC), true, Some(count @ ..=MAX_SUBTRANSACTIONS), Some(gid_length)) = (
        word(0),
        word(XID) == Some(xid),
        word(SUBTRANSACTION_COUNT),
        word(size - GID_LENGTH_FROM_END).map(|word| word as u16),
    ) else {
        return Err(damaged());
    };
    if word(TOTAL_LENGTH).map(u64::from) != Some(file.size()) || !has_right_crc(&file)? {
        return Err(io::Error::other("the file is damaged: its length or its CRC is wrong"));
    }
    let start = size as u64 + u64::from(gid_length).next_multiple_of(8);
    let bytes = file.read(start..start + u64::from(count) * 4)?;
    let xids: Vec<_> = bytes.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect();
    if xids.len() == count as usize { Ok(xids) } else { Err(damaged()) }
}

/// Checks that the last four bytes of the file are the CRC-32C of all the bytes before them.
fn has_right_crc(file: &FileSpan) -> io::Result<bool> {
    let (end, mut crc) = (file.size().saturating_sub(4), 0);
    for start in (0..end).step_by(CRC_CHUNK_BYTES as usize) {
        crc = crc32c::crc32c_append(crc, &file.read(start..end.min(start + CRC_CHUNK_BYTES))?);
    }
    Ok(file.read(end..file.size())? == crc.to_le_bytes())
}
