//! Compressed files, as containers that are read forwards.

#[cfg(any(feature = "gzip", feature = "lz4", feature = "zstd"))]
mod frames;
mod skippable;

use std::fs;
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use pagefile::span::{Container, SpanReader};
use pagefile::{FileSpan, ScanOptions};

use crate::error::Error;

/// pzstd puts one before each frame, so even two in a row are rare.
const MAX_LEADING_SKIPPABLE_FRAMES: usize = 16;
/// The size given to unpacked bytes, whose real size only a pass would tell.
const UNKNOWN_SIZE: u64 = u64::MAX >> 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Compression {
    Gzip,
    Zstd,
    Lz4,
}

/// Input that stops short gives [`io::ErrorKind::UnexpectedEof`].
type Decoder = fn(SpanReader) -> Box<dyn Read + Send>;

impl Compression {
    /// Goes by the file's first bytes.
    pub fn of(file: &FileSpan) -> io::Result<Option<Self>> {
        let mut offset = 0;
        for _ in 0..MAX_LEADING_SKIPPABLE_FRAMES {
            let head = file.read(offset..offset + 8)?;
            match head[..] {
                [0x1F, 0x8B, 0x08, ..] if offset == 0 => return Ok(Some(Self::Gzip)),
                [0x28, 0xB5, 0x2F, 0xFD, ..] => return Ok(Some(Self::Zstd)),
                [0x04, 0x22, 0x4D, 0x18, ..] => return Ok(Some(Self::Lz4)),
                _ => {}
            }
            let Some(size) = head.try_into().ok().and_then(skippable::size) else { break };
            offset += 8 + size;
        }
        Ok(None)
    }

    /// The name of its program, and of this crate's feature.
    pub fn name(self) -> &'static str {
        match self {
            Self::Gzip => "gzip",
            Self::Zstd => "zstd",
            Self::Lz4 => "lz4",
        }
    }

    /// The unpacked bytes of `file`, which messages call `path`. Slice the span to what it holds.
    pub fn unpacked(self, file: FileSpan, path: &Path) -> Result<FileSpan, Error> {
        let decoder = self.decoder().ok_or(Error::FeatureOff(self.name()))?;
        let container = Compressed { file, path: path.to_owned(), stamp: stamp(path), decoder };
        Ok(FileSpan::packed(Arc::new(container), UNKNOWN_SIZE))
    }

    fn decoder(self) -> Option<Decoder> {
        match self {
            #[cfg(feature = "gzip")]
            Self::Gzip => Some(frames::gzip),
            #[cfg(feature = "zstd")]
            Self::Zstd => Some(frames::zstd),
            #[cfg(feature = "lz4")]
            Self::Lz4 => Some(frames::lz4),
            #[allow(unreachable_patterns, reason = "it depends on the features")]
            _ => None,
        }
    }
}

#[derive(Debug)]
struct Compressed {
    file: FileSpan,
    path: PathBuf,
    /// The offsets that one pass has found are of no use in another file of the same name.
    stamp: Option<Stamp>,
    decoder: Decoder,
}

/// A local file's size and the time of its last change.
type Stamp = (u64, i64, i64);

fn stamp(path: &Path) -> Option<Stamp> {
    fs::metadata(path).ok().map(|it| (it.len(), it.mtime(), it.mtime_nsec()))
}

impl Container for Compressed {
    fn stored_size(&self) -> u64 {
        self.file.size()
    }

    fn open(&self, options: &ScanOptions) -> io::Result<Box<dyn Read + Send>> {
        if stamp(&self.path) != self.stamp {
            return Err(io::Error::other("the archive has changed since it was opened"));
        }
        Ok((self.decoder)(self.file.reader(options)))
    }
}
