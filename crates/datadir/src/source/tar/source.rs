//! Sequential readers for compressed and uncompressed archives.

use std::io::{self, Read};

use pagefile::span::Filler;
use pagefile::{FileSpan, ScanOptions};

/// Skipped bytes are decompressed in steps of this size, which fit in the CPU's cache.
const SKIP_BYTES: usize = 128 << 10;

/// A reader that can skip forwards. Skipping past the end is an error.
pub(super) trait Source: Read {
    fn position(&self) -> u64;
    fn skip_to(&mut self, offset: u64) -> io::Result<()>;
}

/// An uncompressed archive. Skipping reads nothing.
pub(super) struct Plain {
    file: FileSpan,
    filler: Filler,
    position: u64,
}

impl Plain {
    pub fn new(file: FileSpan, options: &ScanOptions) -> Self {
        Self { file, filler: Filler::new(options.clone()), position: 0 }
    }
}

impl Read for Plain {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let len = (self.file.size() - self.position).min(bytes.len() as u64) as usize;
        self.filler.fill(&self.file, self.position, &mut bytes[..len])?;
        self.position += len as u64;
        Ok(len)
    }
}

impl Source for Plain {
    fn position(&self) -> u64 {
        self.position
    }

    fn skip_to(&mut self, offset: u64) -> io::Result<()> {
        self.position = offset.min(self.file.size());
        if offset > self.position { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(()) }
    }
}

/// The output of a decoder. It is not buffered, so that damage later in the archive does not affect
/// the members before it.
pub(super) struct Decoded {
    decoder: Box<dyn Read + Send>,
    position: u64,
    scratch: Vec<u8>,
}

impl Decoded {
    pub fn new(decoder: Box<dyn Read + Send>) -> Self {
        Self { decoder, position: 0, scratch: vec![0; SKIP_BYTES] }
    }
}

impl Read for Decoded {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.decoder.read(bytes).inspect(|&len| self.position += len as u64)
    }
}

impl Source for Decoded {
    fn position(&self) -> u64 {
        self.position
    }

    fn skip_to(&mut self, offset: u64) -> io::Result<()> {
        while self.position < offset {
            let len = (offset - self.position).min(SKIP_BYTES as u64) as usize;
            match self.decoder.read(&mut self.scratch[..len])? {
                0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                len => self.position += len as u64,
            }
        }
        Ok(())
    }
}
