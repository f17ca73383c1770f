//! The bytes of a tar archive, compressed or not.

use std::io::{self, Read};

use pagefile::span::Filler;
use pagefile::{FileSpan, ScanOptions};

/// Bytes that nobody wants are unpacked in steps of this size, which stay in the CPU's cache.
const SKIP_BYTES: usize = 128 << 10;

/// They are read forwards, and running out of them is an error.
pub(super) trait Source: Read {
    fn position(&self) -> u64;
    fn skip_to(&mut self, offset: u64) -> io::Result<()>;
}

/// An archive that is not compressed, of which only the headers need be read.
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

/// A decoder's output. It is never asked for more than is wanted, so that damage further on does not
/// cost the members before it.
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
