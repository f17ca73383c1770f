//! Reads `pg_twophase`, which has a file for each transaction that was prepared at the last
//! checkpoint.

use std::collections::HashSet;
use std::io;
use std::path::Path;

use pagefile::format::two_phase::{DIRECTORY, TWOPHASE_MAGIC, TwoPhaseHeader, xid_in_name};
use pagefile::format::xact::Xid;
use pagefile::release::Release;
use pagefile::{FileSpan, Files, Problem, ProblemKind};

/// The limit allows four million subtransactions.
const MAX_SUBTRANSACTION_BYTES: u64 = 16 << 20;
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
        let Some(xid) = name.to_str().and_then(xid_in_name) else { continue };
        xids.insert(xid);
        let path = directory.join(name);
        match subtransactions(files, &path, xid, release) {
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
fn subtransactions(
    files: &dyn Files,
    path: &Path,
    xid: Xid,
    release: &Release,
) -> io::Result<Vec<Xid>> {
    let damaged = || io::Error::other("the file is not the state of a prepared transaction");
    let file = files.find(path)?;
    let header = TwoPhaseHeader::parse(&file.read(0..release.prepared_header as u64)?, release);
    let header = header.ok_or_else(damaged)?;
    let len = header.subtransactions.end - header.subtransactions.start;
    if header.magic != TWOPHASE_MAGIC || header.xid != xid || len > MAX_SUBTRANSACTION_BYTES {
        return Err(damaged());
    }
    if u64::from(header.total_len) != file.size() || !has_right_crc(&file)? {
        return Err(io::Error::other("the file is damaged: its length or its CRC is wrong"));
    }
    let bytes = file.read(header.subtransactions)?;
    let xids = bytes.as_chunks().0.iter().copied().map(u32::from_le_bytes);
    if bytes.len() as u64 == len { Ok(xids.collect()) } else { Err(damaged()) }
}

/// Checks that the last four bytes of the file are the CRC-32C of all the bytes before them.
fn has_right_crc(file: &FileSpan) -> io::Result<bool> {
    let (end, mut crc) = (file.size().saturating_sub(4), 0);
    for start in (0..end).step_by(CRC_CHUNK_BYTES as usize) {
        crc = crc32c::crc32c_append(crc, &file.read(start..end.min(start + CRC_CHUNK_BYTES))?);
    }
    Ok(file.read(end..file.size())? == crc.to_le_bytes())
}
