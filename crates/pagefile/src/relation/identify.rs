//! Checks whether a file is a relation file, and identifies other files that users may give by
//! mistake.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use zerocopy::FromBytes;

use crate::page::RawHeader;
use crate::{ControlError, ControlFile, ForkKind, Layout};

const SAMPLE_BYTES: usize = 512;

/// The error in opening a relation. The `datadir` crate uses it for data directories, with its own
/// type of cause. It displays as `path: cause`.
#[derive(Debug, thiserror::Error)]
#[error("{}: {cause}", path.display())]
#[non_exhaustive]
pub struct OpenError<C = OpenCause> {
    /// The path that was given.
    pub path: PathBuf,
    /// The reason why the path cannot be opened.
    pub cause: C,
}

impl<C> OpenError<C> {
    /// Creates an error from a path and a cause.
    pub fn new(path: impl Into<PathBuf>, cause: C) -> Self {
        Self { path: path.into(), cause }
    }
}

/// The reason why a file cannot be opened as a relation.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum OpenCause {
    /// The file could not be read.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// The path is a directory.
    #[error("this is a directory; name one relation file in it")]
    Directory,
    /// The file is not the first segment of its relation.
    #[error("this is segment {segment} of a relation; name its first segment, {}, to read all segments", first.display())]
    #[non_exhaustive]
    LaterSegment {
        /// The file's segment number.
        segment: u32,
        /// The path of the first segment.
        first: PathBuf,
    },
    /// The file is not the main fork of its relation.
    #[error("this is a relation's {fork}; name its main fork, {}", main.display())]
    #[non_exhaustive]
    SideFork {
        /// The fork that the file belongs to.
        fork: ForkKind,
        /// The path of the main fork.
        main: PathBuf,
    },
    /// The file is not a relation file. The text says what it is instead.
    #[error("not a PostgreSQL relation file: {0}")]
    NotARelation(String),
    /// Checksum verification was requested, but the relation has no checksums. This is known from
    /// the control file or, if there is none, from the first page.
    #[error("checksums cannot be verified, as its pages have none")]
    NoChecksums,
}

/// The facts from the first valid page header.
#[derive(Clone, Copy)]
pub(super) struct FirstHeader {
    pub layout: Layout,
    pub has_checksum: bool,
}

/// Reads the first page header, or the second if the first is invalid. A file without a valid
/// header is accepted if it is named like a relation and is not recognized as something else. It is
/// then reported as damaged later.
pub(super) fn identify(
    path: &Path,
    named_like_a_relation: bool,
) -> Result<Option<FirstHeader>, OpenCause> {
    let file = File::open(path)?;
    let head = sample(&file, 0)?;
    if let Some(first_header) = read_header(&head) {
        return Ok(Some(first_header));
    }
    if let Some(what) = describe_by_magic(&head) {
        return Err(OpenCause::NotARelation(format!("it is {what}")));
    }
    if let Some(first_header) = read_header(&sample(&file, Layout::default().block_size() as u64)?)
    {
        return Ok(Some(first_header));
    }
    match describe(path, &head) {
        Some(what) => Err(OpenCause::NotARelation(what)),
        None if named_like_a_relation => Ok(None),
        None => Err(OpenCause::NotARelation("it does not begin with a page header".to_owned())),
    }
}

fn describe_by_magic(head: &[u8]) -> Option<&'static str> {
    Some(match head {
        [b'P', b'G', b'D', b'M', b'P', ..] => "a pg_dump archive, which holds no pages",
        [0x0D, 0x1F, 0xAE, 0xD3, ..] => {
            "a part of an incremental backup; name the backup's directory, with its prior backups"
        }
        [0x1F, 0x8B, 0x08, ..] | [0x28, 0xB5, 0x2F, 0xFD, ..] | [0x04, 0x22, 0x4D, 0x18, ..] => {
            "compressed"
        }
        [0xFD, b'7', b'z', b'X', b'Z', 0, ..] => "compressed with xz; run `xz -dk` on it first",
        [b'B', b'Z', b'h', _, b'1', b'A', b'Y', b'&', ..] => {
            "compressed with bzip2; run `bzip2 -dk` on it first"
        }
        _ if head.starts_with(b"--\n-- PostgreSQL database ") => {
            "a pg_dump script, which holds no pages"
        }
        _ if head.get(257..262) == Some(b"ustar") => "a tar archive",
        _ => return None,
    })
}

fn sample(file: &File, offset: u64) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; SAMPLE_BYTES];
    let len = file.read_at(&mut bytes, offset)?;
    bytes.truncate(len);
    Ok(bytes)
}

fn read_header(bytes: &[u8]) -> Option<FirstHeader> {
    let (header, _) = RawHeader::ref_from_prefix(bytes).ok()?;
    header.check(header.page_size()).ok()?;
    let layout = Layout::with_block_size(header.page_size())?;
    Some(FirstHeader { layout, has_checksum: header.checksum().is_some() })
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
        // Bytes that are all 0xFF come from erased flash storage, and are not text.
        Err(_) if head.iter().all(is_text) && head.iter().any(u8::is_ascii) => {
            Some("it is a text file".to_owned())
        }
        Err(_) => None,
    }
}
