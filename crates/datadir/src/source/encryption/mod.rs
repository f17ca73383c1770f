//! Decrypts the files of pgBackRest and WAL-G.

#[cfg(feature = "encryption")]
mod aes;
#[cfg(feature = "encryption")]
mod chunks;
#[cfg(feature = "encryption")]
mod sodium;

use std::sync::Arc;
use std::{fmt, io};

use crate::source::compression::Input;
use crate::source::error::Error;

/// The first bytes of a file that `openssl enc` has written.
pub(crate) const AES_MAGIC: &[u8] = b"Salted__";

/// A cipher with its key.
#[derive(Clone)]
#[cfg_attr(not(feature = "encryption"), expect(dead_code, reason = "nothing decrypts"))]
pub(crate) enum Cipher {
    /// AES-256-CBC. In pgBackRest's raw form, the data does not begin with [`AES_MAGIC`].
    Aes { passphrase: Arc<[u8]>, has_magic: bool },
    /// libsodium's secret stream.
    Sodium([u8; 32]),
}

impl Cipher {
    /// Fails if this build cannot decrypt. Call it first, so that nobody is asked for a useless
    /// key.
    pub fn check_feature() -> Result<(), Error> {
        if cfg!(feature = "encryption") {
            return Ok(());
        }
        Err(Error::Unsupported(
            "it is encrypted, and this build lacks the feature encryption".into(),
        ))
    }

    /// Reads the header of `input`, and returns a reader of the decrypted bytes.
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

/// This is written by hand so that it never shows the key.
impl fmt::Debug for Cipher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Aes { .. } => "Aes",
            Self::Sodium(_) => "Sodium",
        })
    }
}
