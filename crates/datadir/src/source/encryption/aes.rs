//! Decrypts AES-256-CBC in the format of `openssl enc -md sha1`: a magic string, a salt, and the
//! padded ciphertext.

use std::io::{self, Read};

use aes::Aes256;
use aes::cipher::block_padding::{NoPadding, Pkcs7};
use aes::cipher::{BlockDecryptMut, KeyIvInit};
use sha1::{Digest, Sha1};

use super::AES_MAGIC;
use super::chunks::{self, Decrypt};
use crate::source::compression::Input;

const KEY_BYTES: usize = 32;
const BLOCK_BYTES: usize = 16;

pub(super) fn decrypt(mut input: Input, passphrase: &[u8], has_magic: bool) -> io::Result<Input> {
    let mut field = [0; 8];
    if has_magic {
        input.read_exact(&mut field)?;
        if field != AES_MAGIC {
            return Err(io::Error::other("it does not begin like an encrypted file"));
        }
    }
    input.read_exact(&mut field)?;
    // Derive the key and the IV as OpenSSL's `EVP_BytesToKey` does, with one round.
    let (mut derived, mut last) = (Vec::new(), 0);
    while derived.len() < KEY_BYTES + BLOCK_BYTES {
        let digest = Sha1::new_with_prefix(&derived[last..]).chain_update(passphrase);
        last = derived.len();
        derived.extend(digest.chain_update(field).finalize());
    }
    let (key, iv) = (&derived[..KEY_BYTES], &derived[KEY_BYTES..][..BLOCK_BYTES]);
    let (key, iv) = (key.try_into().expect("32 bytes"), iv.try_into().expect("16 bytes"));
    Ok(chunks::reader(input, Cbc { key, iv }))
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
