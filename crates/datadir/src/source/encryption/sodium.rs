//! Decrypts libsodium's XChaCha20-Poly1305 secret stream, with the chunk size that WAL-G uses.

use std::io::{self, Read};
use std::mem;

use orion::hazardous::aead::streaming::{
    ABYTES, Nonce, SecretKey, StreamTag, StreamXChaCha20Poly1305,
};

use super::chunks::{self, Decrypt};
use crate::source::compression::Input;

pub(super) fn decrypt(mut input: Input, key: &[u8; 32]) -> io::Result<Input> {
    let mut header = [0; 24];
    input.read_exact(&mut header)?;
    let stream = StreamXChaCha20Poly1305::new(&SecretKey::from(*key), &Nonce::from(header));
    Ok(chunks::reader(input, SecretStream { stream, plain: Vec::new() }))
}

struct SecretStream {
    stream: StreamXChaCha20Poly1305,
    plain: Vec<u8>,
}

impl Decrypt for SecretStream {
    const CHUNK_BYTES: usize = 8192 + ABYTES;

    fn decrypt(&mut self, chunk: &mut Vec<u8>, is_last: bool) -> io::Result<()> {
        self.plain.resize(chunk.len().saturating_sub(ABYTES), 0);
        let tag = self.stream.open_chunk(chunk, None, &mut self.plain);
        let tag = tag.map_err(|_| io::Error::other("a chunk fails libsodium's authentication"))?;
        if is_last && tag != StreamTag::Finish {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        mem::swap(chunk, &mut self.plain);
        Ok(())
    }
}
