//! The ciphers of pgBackRest and WAL-G, as readers.

#[cfg(feature = "encryption")]
mod aes;
#[cfg(feature = "encryption")]
mod chunks;
#[cfg(feature = "encryption")]
mod sodium;

use std::sync::Arc;
use std::{fmt, io};

use crate::compression::Input;
use crate::error::Error;

/// How `openssl enc` begins a file.
pub(crate) const AES_MAGIC: &[u8] = b"Salted__";

/// A cipher with its key.
#[derive(Clone)]
#[cfg_attr(not(feature = "encryption"), expect(dead_code, reason = "nothing decrypts"))]
pub(crate) enum Cipher {
    /// AES-256-CBC. pgBackRest's raw form has no magic.
    Aes { passphrase: Arc<[u8]>, has_magic: bool },
    /// libsodium's secret stream.
    Sodium([u8; 32]),
}

impl Cipher {
    /// Call this before asking for a key.
    pub fn check_feature() -> Result<(), Error> {
        if cfg!(feature = "encryption") {
            return Ok(());
        }
        Err(Error::Unsupported(
            "it is encrypted, and this build lacks the feature encryption".into(),
        ))
    }

    /// The plain bytes of `input`. This reads its header.
    #[cfg(feature = "encryption")]
    pub fn decrypt(&self, input: Input) -> io::Result<Input> {
        match self {
            Self::Aes { passphrase, has_magic } => aes::decrypt(input, passphrase, *has_magic),
            Self::Sodium(key) => sodium::decrypt(input, key),
        }
    }

    #[cfg(not(feature = "encryption"))]
    pub fn decrypt(&self, _: Input) -> io::Result<Input> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

/// It never shows the key.
impl fmt::Debug for Cipher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Aes { .. } => "Aes",
            Self::Sodium(_) => "Sodium",
        })
    }
}
