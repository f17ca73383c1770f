//! Unpacks one file of a pgBackRest backup.

use std::io::{self, BufRead, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use pagefile::span::{Container, Fault, SpanReader};
use pagefile::{FileSpan, ProblemKind, ScanOptions};
use sha1::{Digest, Sha1};

use super::blocks::BlockReader;
use super::files::BackupSet;
use crate::source::error::is_about_contents;

#[derive(Clone, Debug)]
pub(super) struct Contents {
    pub set: Arc<BackupSet>,
    /// The index of the file in the manifest.
    pub file: usize,
    /// The bytes that the manifest points to. If they end with a block map, that can point to more.
    pub stored: FileSpan,
}

/// Adds the path of the stored file to an error about its contents, because that is the file which
/// the user has to replace.
pub(super) fn damaged(path: &Path, error: io::Error) -> io::Error {
    let path = path.display();
    match error.kind() {
        _ if !is_about_contents(&error) => error,
        io::ErrorKind::UnexpectedEof => {
            Fault::error(ProblemKind::Archive, format!("{path} is cut off"))
        }
        _ => Fault::error(ProblemKind::Archive, format!("{path} is damaged: {error}")),
    }
}

impl Contents {
    pub fn size(&self) -> u64 {
        self.set.files.get(self.file).size
    }

    pub fn stored_path(&self) -> PathBuf {
        let place = &self.set.places[self.file];
        self.set.stored_path(self.file, place.reference, place.bundle)
    }
}

impl Container for Contents {
    fn stored_size(&self) -> u64 {
        self.stored.size()
    }

    fn is_remote(&self) -> bool {
        self.stored.is_remote()
    }

    fn open(&self, options: &ScanOptions) -> io::Result<Box<dyn Read + Send>> {
        let place = &self.set.places[self.file];
        if let Some(blocks) = place.blocks {
            return Ok(Box::new(BlockReader::open(self, blocks, options)?));
        }
        let expected = place.stored_checksum;
        let stored = ChecksumReader {
            input: self.stored.reader(options),
            digest: Sha1::new(),
            hashed: 0,
            expected,
        };
        let (packing, path) =
            (self.set.packing(place.bundle > 0 && self.set.has_raw_bundles), self.stored_path());
        let plain = packing.unpack(Box::new(stored)).map_err(|error| damaged(&path, error))?;
        Ok(Box::new(ExactReader { plain, left: self.size(), path }))
    }
}

/// A reader of stored bytes that fails at their end if they do not have the manifest's checksum.
///
/// pgBackRest's zstd frames have no checksum of their own. The stored bytes are far fewer than the
/// unpacked ones, so every command can afford to hash them.
struct ChecksumReader {
    input: SpanReader,
    digest: Sha1,
    /// The number of bytes in the input's buffer that are already hashed.
    hashed: usize,
    expected: Option<[u8; 20]>,
}

impl BufRead for ChecksumReader {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        let bytes = self.input.fill_buf()?;
        let Some(expected) = self.expected else { return Ok(bytes) };
        if bytes.is_empty() && self.digest.clone().finalize()[..] != expected {
            return Err(io::Error::other(
                "the stored bytes of this file do not have the manifest's SHA-1, so any \
                 of its blocks may be wrong",
            ));
        }
        self.digest.update(&bytes[self.hashed..]);
        self.hashed = bytes.len();
        Ok(bytes)
    }

    fn consume(&mut self, bytes: usize) {
        self.hashed = self.hashed.saturating_sub(bytes);
        self.input.consume(bytes);
    }
}

impl Read for ChecksumReader {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let len = self.fill_buf()?.read(bytes)?;
        self.consume(len);
        Ok(len)
    }
}

/// A reader of unpacked bytes with a known length. Before it returns the last bytes, it reads the
/// input to its end, so that a wrong checksum is never missed.
struct ExactReader {
    plain: Box<dyn Read + Send>,
    left: u64,
    path: PathBuf,
}

impl Read for ExactReader {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let wanted = self.left.min(bytes.len() as u64) as usize;
        let mut read = || {
            let len = self.plain.read(&mut bytes[..wanted])?;
            self.left -= len as u64;
            if (len == 0 && wanted > 0) || (self.left == 0 && self.plain.read(&mut [0])? > 0) {
                return Err(io::Error::other("this file does not unpack to the manifest's size"));
            }
            Ok(len)
        };
        read().map_err(|error| damaged(&self.path, error))
    }
}
