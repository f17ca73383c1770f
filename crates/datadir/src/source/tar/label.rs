//! Reads the label of an archived backup, without the first pass over the whole archive.

use std::io::Read;
use std::path::Path;

use pagefile::{BackupLabel, FileSpan, ScanOptions};

use super::format::{ArchiveReader, packing_of};
use super::tree::components;
use super::walk::{Walk, WalkStep};

const MAX_LABEL_BYTES: u64 = 4096;

/// Returns the label, if it is among the first `max_members` of the archive at `path`.
pub(crate) fn label_in(file: FileSpan, path: &Path, max_members: usize) -> Option<BackupLabel> {
    let packing = packing_of(&file, path).ok()??;
    let bytes = if packing.is_plain() { file } else { packing.unpacked(file, path).ok()? };
    let mut walk = Walk::new(ArchiveReader::open(&bytes, &ScanOptions::new()).ok()?, false);
    for _ in 0..max_members {
        let WalkStep::Member(member) = walk.step().ok()? else { break };
        if components(&member.name).next_back() == Some(BackupLabel::PATH.as_bytes()) {
            let (size, mut text) = (member.end - walk.source.position, Vec::new());
            walk.source.take(size.min(MAX_LABEL_BYTES)).read_to_end(&mut text).ok()?;
            return Some(BackupLabel::new(&text));
        }
    }
    None
}
