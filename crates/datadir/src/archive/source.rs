//! The bytes of a tar archive, compressed or not.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;

use pagefile::packed::Unpacked;

/// They are read forwards, and running out of them is an error.
pub(super) trait Source: Read {
    fn position(&self) -> u64;
    fn skip_to(&mut self, offset: u64) -> io::Result<()>;
}

impl Source for Unpacked<'_> {
    fn position(&self) -> u64 {
        self.position()
    }

    fn skip_to(&mut self, offset: u64) -> io::Result<()> {
        self.skip_to(offset)
    }
}

/// An archive that is not compressed, of which only the headers need be read.
pub(super) struct Plain {
    file: File,
    size: u64,
    position: u64,
}

impl Plain {
    pub fn new(file: File) -> io::Result<Self> {
        Ok(Self { size: file.metadata()?.len(), file, position: 0 })
    }
}

impl Read for Plain {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.file.read_at(bytes, self.position).inspect(|&len| self.position += len as u64)
    }
}

impl Source for Plain {
    fn position(&self) -> u64 {
        self.position
    }

    fn skip_to(&mut self, offset: u64) -> io::Result<()> {
        self.position = offset.min(self.size);
        if offset > self.size { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(()) }
    }
}
