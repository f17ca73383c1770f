//! A first look at a file that is said to be a relation.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use zerocopy::FromBytes;

use crate::page::RawHeader;
use crate::{ControlError, ControlFile, Layout, OpenCause};

const SAMPLE_BYTES: usize = 512;

/// Returns the layout that the file's pages suggest, if they suggest one.
///
/// A file that does not begin with a page is let through, to be reported as damaged, if there is any
/// sign that it once did.
pub(crate) fn sniff(path: &Path, named_like_a_relation: bool) -> Result<Option<Layout>, OpenCause> {
    let default_block = Layout::default().block_size() as u64;
    let file = File::open(path)?;
    let head = sample(&file, 0)?;
    if let Some(layout) = layout_of(&head) {
        return Ok(Some(layout));
    }
    if let Some(layout) = layout_of(&sample(&file, default_block)?) {
        return Ok(Some(layout));
    }
    match describe(path, &head) {
        Some(what) => Err(OpenCause::NotARelation(what)),
        None if named_like_a_relation => Ok(None),
        None => Err(OpenCause::NotARelation("it does not begin with a page header".to_owned())),
    }
}

fn sample(file: &File, offset: u64) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; SAMPLE_BYTES];
    let len = file.read_at(&mut bytes, offset)?;
    bytes.truncate(len);
    Ok(bytes)
}

fn layout_of(bytes: &[u8]) -> Option<Layout> {
    let (header, _) = RawHeader::ref_from_prefix(bytes).ok()?;
    header.check(header.page_size()).ok()?;
    Layout::with_block_size(header.page_size())
}

fn describe(path: &Path, head: &[u8]) -> Option<String> {
    let is_text = |byte: &u8| !byte.is_ascii_control() || byte.is_ascii_whitespace();
    match ControlFile::parse(head) {
        Ok(control) => {
            Some(format!("it is the control file of a PostgreSQL {} cluster", control.version))
        }
        Err(error @ (ControlError::Unsupported { .. } | ControlError::Crc))
            if path.ends_with("pg_control") =>
        {
            Some(format!("it is a control file, and {error}"))
        }
        Err(_) if head.starts_with(b"PGDMP") => {
            Some("it is a pg_dump archive, which holds no index pages".to_owned())
        }
        // A run of 0xFF is erased flash, not text.
        Err(_) if head.iter().all(is_text) && head.iter().any(u8::is_ascii) => {
            Some("it is a text file".to_owned())
        }
        Err(_) => None,
    }
}
