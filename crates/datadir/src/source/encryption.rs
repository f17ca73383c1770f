//! Decrypts the files of pgBackRest and WAL-G.

use std::io::{self, BufRead, Read};
use std::mem;

use aes::Aes256;
use aes::cipher::block_padding::{NoPadding, Pkcs7};
use aes::cipher::{BlockDecryptMut, KeyIvInit};
use crypto_secretstream::{Header, Key, PullStream, Stream, Tag};
use sha1::{Digest, Sha1};

const KEY_BYTES: usize = 32;
const BLOCK_BYTES: usize = 16;
const AES_CHUNK_BYTES: usize = 64 << 10;
const SODIUM_CHUNK_BYTES: usize = 8192 + Stream::ABYTES;

/// Decrypts AES-256-CBC in the format of `openssl enc -md sha1`, after the magic string: a salt,
/// and the padded ciphertext.
pub(super) fn decrypt_aes<R: BufRead>(
    mut input: R,
    passphrase: &[u8],
) -> io::Result<impl BufRead + use<R>> {
    let mut salt = [0; 8];
    input.read_exact(&mut salt)?;
    // Derive the key and the IV as OpenSSL's `EVP_BytesToKey` does, with one round.
    let (mut derived, mut last) = (Vec::new(), 0);
    while derived.len() < KEY_BYTES + BLOCK_BYTES {
        let digest = Sha1::new_with_prefix(&derived[last..]).chain_update(passphrase);
        last = derived.len();
        derived.extend(digest.chain_update(salt).finalize());
    }
    let key: [u8; KEY_BYTES] = *derived.first_chunk().expect("32 bytes");
    let mut iv: [u8; BLOCK_BYTES] = *derived[KEY_BYTES..].first_chunk().expect("16 bytes");
    Ok(chunk_reader(input, AES_CHUNK_BYTES, move |chunk, is_last| {
        let cipher = cbc::Decryptor::<Aes256>::new(&key.into(), &iv.into());
        // The initialization vector of the next chunk is the last block of this one.
        iv = *chunk.last_chunk().ok_or(io::ErrorKind::UnexpectedEof)?;
        let plain = match is_last {
            true => cipher.decrypt_padded_mut::<Pkcs7>(chunk),
            false => cipher.decrypt_padded_mut::<NoPadding>(chunk),
        };
        let len = plain.map_err(|_| io::Error::other("its end cannot be decrypted"))?.len();
        chunk.truncate(len);
        Ok(())
    }))
}

/// Decrypts libsodium's XChaCha20-Poly1305 secret stream, with the chunk size that WAL-G uses.
pub(super) fn decrypt_sodium<R: BufRead>(
    mut input: R,
    key: &[u8; 32],
) -> io::Result<impl BufRead + use<R>> {
    let mut header = [0; 24];
    input.read_exact(&mut header)?;
    let mut stream = PullStream::init(Header::from(header), &Key::from(*key));
    Ok(chunk_reader(input, SODIUM_CHUNK_BYTES, move |chunk, is_last| {
        match stream.pull(chunk, &[]) {
            Err(_) => Err(io::Error::other("a chunk fails libsodium's authentication")),
            Ok(tag) if is_last && tag != Tag::Final => Err(io::ErrorKind::UnexpectedEof.into()),
            Ok(_) => Ok(()),
        }
    }))
}

/// Reads `input` in chunks of `size` encrypted bytes. `decrypt` decrypts a chunk in place, and is
/// told whether it is the last one, which may be shorter.
fn chunk_reader(
    input: impl BufRead,
    size: usize,
    decrypt: impl FnMut(&mut Vec<u8>, bool) -> io::Result<()>,
) -> impl BufRead {
    Chunks { input, size, decrypt, chunk: Vec::new(), consumed: 0, has_ended: false }
}

struct Chunks<R, D> {
    input: R,
    size: usize,
    decrypt: D,
    chunk: Vec<u8>,
    consumed: usize,
    has_ended: bool,
}

impl<R: BufRead, D: FnMut(&mut Vec<u8>, bool) -> io::Result<()>> BufRead for Chunks<R, D> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        while self.consumed == self.chunk.len() && !self.has_ended {
            // The chunk is taken out, so that no encrypted bytes are left in it after an error.
            let mut chunk = mem::take(&mut self.chunk);
            chunk.clear();
            self.consumed = 0;
            (&mut self.input).take(self.size as u64).read_to_end(&mut chunk)?;
            let is_last = self.input.fill_buf()?.is_empty();
            (self.decrypt)(&mut chunk, is_last)?;
            (self.chunk, self.has_ended) = (chunk, is_last);
        }
        Ok(&self.chunk[self.consumed..])
    }

    fn consume(&mut self, bytes: usize) {
        self.consumed += bytes;
    }
}

impl<R: BufRead, D: FnMut(&mut Vec<u8>, bool) -> io::Result<()>> Read for Chunks<R, D> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let len = self.fill_buf()?.read(bytes)?;
        self.consume(len);
        Ok(len)
    }
}
