//! Decrypts the files of pgBackRest and WAL-G.

use std::io::{self, BufRead, Read};
use std::mem;

use aes::Aes256;
use aes::cipher::block_padding::{NoPadding, Pkcs7};
use aes::cipher::{BlockDecryptMut, KeyIvInit};
use orion::hazardous::aead::streaming::{
    ABYTES, Nonce, SecretKey, StreamTag, StreamXChaCha20Poly1305,
};
use sha1::{Digest, Sha1};

use crate::source::compression::ByteStream;

const KEY_BYTES: usize = 32;
const BLOCK_BYTES: usize = 16;

/// Decrypts AES-256-CBC in the format of `openssl enc -md sha1`, after the magic string: a salt,
/// and the padded ciphertext.
pub(super) fn decrypt_aes(mut input: ByteStream, passphrase: &[u8]) -> io::Result<ByteStream> {
    let mut salt = [0; 8];
    input.read_exact(&mut salt)?;
    // Derive the key and the IV as OpenSSL's `EVP_BytesToKey` does, with one round.
    let (mut derived, mut last) = (Vec::new(), 0);
    while derived.len() < KEY_BYTES + BLOCK_BYTES {
        let digest = Sha1::new_with_prefix(&derived[last..]).chain_update(passphrase);
        last = derived.len();
        derived.extend(digest.chain_update(salt).finalize());
    }
    let (key, iv) = (&derived[..KEY_BYTES], &derived[KEY_BYTES..][..BLOCK_BYTES]);
    let (key, iv) = (key.try_into().expect("32 bytes"), iv.try_into().expect("16 bytes"));
    Ok(chunk_reader(input, Cbc { key, iv }))
}

struct Cbc {
    key: [u8; KEY_BYTES],
    /// The initialization vector of the next chunk, which is the last block of the previous one.
    iv: [u8; BLOCK_BYTES],
}

impl Decrypt for Cbc {
    const CHUNK_BYTES: usize = 64 << 10;

    fn decrypt(&mut self, chunk: &mut Vec<u8>, is_last: bool) -> io::Result<()> {
        let cipher = cbc::Decryptor::<Aes256>::new(&self.key.into(), &self.iv.into());
        self.iv = *chunk.last_chunk().ok_or(io::ErrorKind::UnexpectedEof)?;
        let plain = match is_last {
            true => cipher.decrypt_padded_mut::<Pkcs7>(chunk),
            false => cipher.decrypt_padded_mut::<NoPadding>(chunk),
        };
        let len = plain.map_err(|_| io::Error::other("its end cannot be decrypted"))?.len();
        chunk.truncate(len);
        Ok(())
    }
}

/// Decrypts libsodium's XChaCha20-Poly1305 secret stream, with the chunk size that WAL-G uses.
pub(super) fn decrypt_sodium(mut input: ByteStream, key: &[u8; 32]) -> io::Result<ByteStream> {
    let mut header = [0; 24];
    input.read_exact(&mut header)?;
    let stream = StreamXChaCha20Poly1305::new(&SecretKey::from(*key), &Nonce::from(header));
    Ok(chunk_reader(input, SecretStream { stream, plain: Vec::new() }))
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

/// A cipher that works on one chunk at a time.
trait Decrypt: Send + 'static {
    /// The encrypted size of every chunk except the last.
    const CHUNK_BYTES: usize;

    /// Decrypts a chunk in place.
    fn decrypt(&mut self, chunk: &mut Vec<u8>, is_last: bool) -> io::Result<()>;
}

fn chunk_reader(input: ByteStream, cipher: impl Decrypt) -> ByteStream {
    Box::new(Chunks { input, cipher, chunk: Vec::new(), consumed: 0, has_ended: false })
}

struct Chunks<D> {
    input: ByteStream,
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
