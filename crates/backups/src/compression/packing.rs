//! How a stored file was made from its plain bytes: compressed, and then encrypted.

use std::fs;
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use pagefile::span::Container;
use pagefile::{FileSpan, ScanOptions};

use super::{Compression, Input};
use crate::encryption::Cipher;
use crate::error::Error;

/// The size given to unpacked bytes, whose real size only a pass would tell.
const UNKNOWN_SIZE: u64 = u64::MAX >> 1;

#[derive(Clone, Debug, Default)]
pub(crate) struct Packing {
    pub compression: Option<Compression>,
    pub cipher: Option<Cipher>,
}

impl Packing {
    pub fn is_plain(&self) -> bool {
        self.compression.is_none() && self.cipher.is_none()
    }

    /// Whether this build can decompress it.
    pub fn check_feature(&self) -> Result<(), Error> {
        let lacking = self.compression.filter(|it| it.decoder().is_none());
        lacking.map_or(Ok(()), |it| Err(Error::FeatureOff(it.name())))
    }

    /// Input that stops short gives [`io::ErrorKind::UnexpectedEof`].
    pub fn unpack(&self, input: Input) -> io::Result<Box<dyn Read + Send>> {
        let input = match &self.cipher {
            Some(cipher) => cipher.decrypt(input)?,
            None => input,
        };
        let Some(compression) = self.compression else { return Ok(input) };
        let decoder = compression.decoder().ok_or_else(|| {
            let name = compression.name();
            let message = format!("it is compressed with {name}, which this build cannot read");
            io::Error::new(io::ErrorKind::Unsupported, message)
        })?;
        Ok(decoder(input))
    }

    /// The unpacked bytes of `file`, which messages call `path`. Slice the span to what it holds.
    pub fn unpacked(self, file: FileSpan, path: &Path) -> Result<FileSpan, Error> {
        self.check_feature()?;
        let container = Packed { file, path: path.to_owned(), stamp: stamp(path), packing: self };
        Ok(FileSpan::packed(Arc::new(container), UNKNOWN_SIZE))
    }
}

#[derive(Debug)]
struct Packed {
    file: FileSpan,
    path: PathBuf,
    /// The offsets that one pass has found are of no use in another file of the same name.
    stamp: Option<Stamp>,
    packing: Packing,
}

/// A local file's size and the time of its last change.
type Stamp = (u64, i64, i64);

fn stamp(path: &Path) -> Option<Stamp> {
    fs::metadata(path).ok().map(|it| (it.len(), it.mtime(), it.mtime_nsec()))
}

impl Container for Packed {
    fn stored_size(&self) -> u64 {
        self.file.size()
    }

    fn is_remote(&self) -> bool {
        self.file.is_remote()
    }

    fn open(&self, options: &ScanOptions) -> io::Result<Box<dyn Read + Send>> {
        if stamp(&self.path) != self.stamp {
            return Err(io::Error::other("the archive has changed since it was opened"));
        }
        self.packing.unpack(Box::new(self.file.reader(options)))
    }
}
