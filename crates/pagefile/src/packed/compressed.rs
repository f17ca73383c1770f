//! One pass over a compressed file.
//!
//! The file is read through a read stream, so the I/O method, `O_DIRECT`, the rate limit and
//! cancellation mean what they do for a relation.

use std::fs::{self, File};
use std::io::{self, BufRead, Read};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use readstream::{BlockNumber, Error, FileStorage, ReadStream};

use crate::{IoReport, ScanOptions};

/// The usual page, so that a combine limit keeps its meaning.
const BLOCK_BYTES: usize = 8192;
/// What a decoder is given, and asked for when its output is not wanted. It stays in the CPU's cache.
const STEP_BYTES: usize = 128 << 10;

/// Turns compressed bytes into plain ones. Input that stops short is
/// [`io::ErrorKind::UnexpectedEof`].
pub type Decoder = for<'a> fn(&'a mut dyn BufRead) -> Box<dyn Read + 'a>;

/// A compressed file.
#[derive(Debug)]
pub struct Compressed {
    path: PathBuf,
    storage: Arc<FileStorage>,
    stamp: Stamp,
    decoder: Decoder,
}

/// Offsets that one pass has found are of no use in another file of the same name.
#[derive(Debug, PartialEq, Eq)]
struct Stamp {
    size: u64,
    modified: (i64, i64),
}

impl Stamp {
    fn of(path: &Path) -> io::Result<Self> {
        let metadata = fs::metadata(path)?;
        Ok(Self { size: metadata.len(), modified: (metadata.mtime(), metadata.mtime_nsec()) })
    }
}

impl Compressed {
    /// Measures the file.
    ///
    /// # Errors
    /// If it is missing or is not a regular file.
    pub fn open(path: &Path, decoder: Decoder) -> io::Result<Self> {
        let (stamp, storage) = (Stamp::of(path)?, FileStorage::open(path, BLOCK_BYTES)?);
        Ok(Self { path: path.to_owned(), storage: Arc::new(storage), stamp, decoder })
    }

    /// Lends `consume` the decompressed bytes. Progress is told in bytes of the file.
    ///
    /// # Errors
    /// If the read stream cannot be opened or fails as a whole, whatever `consume` made of that.
    pub fn read<T>(
        &self,
        options: &ScanOptions,
        consume: impl FnOnce(&mut Unpacked<'_>) -> T,
    ) -> Result<(T, IoReport), Error> {
        let blocks = 0..(self.stamp.size / BLOCK_BYTES as u64) as BlockNumber;
        let stream = options.per_stream().clone().full_scan(true).sequential(true);
        let mut input = Input {
            file: self,
            options,
            stream: stream.open(Arc::clone(&self.storage), blocks)?,
            buffer: Vec::with_capacity(STEP_BYTES),
            consumed: 0,
            position: 0,
            failure: None,
        };
        let decoder = (self.decoder)(&mut input);
        let result = consume(&mut Unpacked { decoder, position: 0, scratch: Vec::new() });
        match input.failure {
            None | Some(Error::Block(_)) => Ok((result, IoReport::of(&input.stream))),
            Some(error) => Err(error),
        }
    }
}

/// The compressed bytes.
struct Input<'a> {
    file: &'a Compressed,
    options: &'a ScanOptions,
    /// Of the whole blocks.
    stream: ReadStream<Range<BlockNumber>>,
    buffer: Vec<u8>,
    consumed: usize,
    /// Of the buffer's end.
    position: u64,
    /// It is told once the bytes before it have been consumed.
    failure: Option<Error>,
}

impl Input<'_> {
    fn refill(&mut self) -> io::Result<()> {
        let Compressed { path, stamp, .. } = self.file;
        if self.position == 0 && Stamp::of(path)? != *stamp {
            return Err(io::Error::other("the archive has changed since it was opened"));
        }
        self.options.report_progress(self.position, stamp.size);
        self.buffer.clear();
        self.consumed = 0;
        while self.failure.is_none() && self.buffer.len() < STEP_BYTES {
            match self.stream.next_page() {
                Ok(Some(page)) => self.buffer.extend_from_slice(&page),
                Ok(None) => break,
                Err(error) => self.failure = Some(error),
            }
        }
        if self.buffer.is_empty() {
            match &self.failure {
                Some(Error::Block(error)) => {
                    return Err(io::Error::other(error.cause().to_string()));
                }
                Some(error) => return Err(io::Error::other(error.to_string())),
                None => {}
            }
            let mut tail = vec![0; (stamp.size - self.position) as usize];
            File::open(path)?.read_exact_at(&mut tail, self.position)?;
            self.buffer = tail;
        }
        self.position += self.buffer.len() as u64;
        Ok(())
    }
}

impl BufRead for Input<'_> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.consumed == self.buffer.len() {
            self.refill()?;
        }
        Ok(&self.buffer[self.consumed..])
    }

    fn consume(&mut self, bytes: usize) {
        self.consumed += bytes;
    }
}

impl Read for Input<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let len = self.fill_buf()?.read(bytes)?;
        self.consume(len);
        Ok(len)
    }
}

/// The decompressed bytes, which can be passed over but not gone back to.
///
/// The decoder is never asked for more than is wanted. A call that fails delivers nothing, so a wrong
/// checksum at the end would otherwise take the last members with it.
pub struct Unpacked<'a> {
    decoder: Box<dyn Read + 'a>,
    position: u64,
    scratch: Vec<u8>,
}

impl Unpacked<'_> {
    /// The bytes that have been read or passed over.
    pub fn position(&self) -> u64 {
        self.position
    }

    /// Passes over what lies before `offset`.
    ///
    /// # Errors
    /// If that cannot be decompressed, or there is less.
    ///
    /// # Panics
    /// If `offset` has been passed.
    pub fn skip_to(&mut self, offset: u64) -> io::Result<()> {
        assert!(offset >= self.position, "a compressed file is read forwards");
        self.scratch.resize(STEP_BYTES, 0);
        while self.position < offset {
            let len = (offset - self.position).min(STEP_BYTES as u64) as usize;
            match self.decoder.read(&mut self.scratch[..len])? {
                0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                len => self.position += len as u64,
            }
        }
        Ok(())
    }

    pub(crate) fn read_exact_at(&mut self, bytes: &mut [u8], offset: u64) -> io::Result<()> {
        self.skip_to(offset)?;
        self.read_exact(bytes)
    }
}

impl Read for Unpacked<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.decoder.read(bytes).inspect(|&len| self.position += len as u64)
    }
}

impl std::fmt::Debug for Unpacked<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Unpacked").field("position", &self.position).finish_non_exhaustive()
    }
}
