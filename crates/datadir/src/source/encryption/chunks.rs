//! A reader for ciphers that work on one chunk at a time.

use std::io::{self, BufRead, Read};

use crate::source::compression::Input;

pub(super) trait Decrypt: Send + 'static {
    /// The encrypted size of every chunk except the last.
    const CHUNK_BYTES: usize;

    /// Decrypts a chunk in place.
    fn decrypt(&mut self, chunk: &mut Vec<u8>, is_last: bool) -> io::Result<()>;
}

pub(super) fn reader(input: Input, cipher: impl Decrypt) -> Input {
    Box::new(Chunks { input, cipher, chunk: Vec::new(), consumed: 0, has_ended: false })
}

struct Chunks<D> {
    input: Input,
    cipher: D,
    chunk: Vec<u8>,
    consumed: usize,
    has_ended: bool,
}

impl<D: Decrypt> Chunks<D> {
    fn next_chunk(&mut self) -> io::Result<()> {
        (&mut self.input).take(D::CHUNK_BYTES as u64).read_to_end(&mut self.chunk)?;
        let is_last = self.input.fill_buf()?.is_empty();
        self.cipher.decrypt(&mut self.chunk, is_last)?;
        self.has_ended = is_last;
        Ok(())
    }
}

impl<D: Decrypt> BufRead for Chunks<D> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        while self.consumed == self.chunk.len() && !self.has_ended {
            self.chunk.clear();
            self.consumed = 0;
            self.next_chunk().inspect_err(|_| self.chunk.clear())?;
        }
        Ok(&self.chunk[self.consumed..])
    }

    fn consume(&mut self, bytes: usize) {
        self.consumed += bytes;
    }
}

impl<D: Decrypt> Read for Chunks<D> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let len = self.fill_buf()?.read(bytes)?;
        self.consume(len);
        Ok(len)
    }
}
