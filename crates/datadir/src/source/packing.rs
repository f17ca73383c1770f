//! Turns a stored file back into its original bytes.
//!
//! A file is "packed" if it is compressed, encrypted or both. Compression is applied first.

use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;
use std::{fmt, fs};

use pagefile::span::Container;
use pagefile::{FileSpan, ScanOptions};

use super::codec::Codec;
pub(crate) use super::decoders::ByteStream;
#[cfg(feature = "encryption")]
use super::encryption::{decrypt_aes, decrypt_sodium};
use crate::error::OpenCause;

/// The size that an unpacked span claims to have. The real size is known only after reading it all.
const UNKNOWN_SIZE: u64 = u64::MAX >> 1;

#[derive(Clone, Debug, Default)]
pub(crate) struct Packing {
    pub compression: Option<&'static Codec>,
    pub cipher: Option<Cipher>,
}

impl Packing {
    /// Recognizes the compression of a file that is not encrypted.
    pub fn of(file: &FileSpan, path: &Path) -> io::Result<Self> {
        Ok(Self { compression: Codec::of(file, path)?, cipher: None })
    }

    pub fn is_plain(&self) -> bool {
        self.compression.is_none() && self.cipher.is_none()
    }

    /// Fails if this build lacks the feature for the compression.
    pub fn check_feature(&self) -> Result<(), OpenCause> {
        let missing = self.compression.filter(|it| it.decoder.is_none());
        missing.map_or(Ok(()), |it| Err(OpenCause::FeatureOff(it.name)))
    }

    /// Returns a reader of the original bytes. If the input is cut off, reading fails with
    /// [`io::ErrorKind::UnexpectedEof`].
    pub fn unpack(&self, input: ByteStream) -> io::Result<Box<dyn Read + Send>> {
        let input = match &self.cipher {
            Some(cipher) => cipher.decrypt(input)?,
            None => input,
        };
        let Some(compression) = self.compression else { return Ok(input) };
        let decoder = compression.decoder.ok_or_else(|| {
            let name = compression.name;
            let message = format!("it is compressed with {name}, which this build cannot read");
            io::Error::new(io::ErrorKind::Unsupported, message)
        })?;
        Ok(decoder(input))
    }

    /// Returns the original bytes of `file`, which is stored at `path`. The span's size is not the
    /// real one, so the caller must slice it.
    pub fn unpacked(self, file: FileSpan, path: &Path) -> Result<FileSpan, OpenCause> {
        self.check_feature()?;
        let container = Packed { file, path: path.to_owned(), stamp: stamp(path), packing: self };
        Ok(FileSpan::packed(Arc::new(container), UNKNOWN_SIZE))
    }
}

#[derive(Debug)]
struct Packed {
    file: FileSpan,
    path: PathBuf,
    /// Detects that the file was replaced. The offsets from an earlier pass would then be wrong.
    stamp: Option<(u64, SystemTime)>,
    packing: Packing,
}

/// Returns the size and the modification time of a local file.
fn stamp(path: &Path) -> Option<(u64, SystemTime)> {
    fs::metadata(path).and_then(|it| Ok((it.len(), it.modified()?))).ok()
}

impl Container for Packed {
    fn stored(&self) -> &FileSpan {
        &self.file
    }

    fn open(&self, options: &ScanOptions) -> io::Result<Box<dyn Read + Send>> {
        if stamp(&self.path) != self.stamp {
            return Err(io::Error::other("the archive has changed since it was opened"));
        }
        self.packing.unpack(Box::new(self.file.reader(options)))
    }
}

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
    pub fn check_feature() -> Result<(), OpenCause> {
        if cfg!(feature = "encryption") {
            return Ok(());
        }
        Err(OpenCause::Unsupported(
            "it is encrypted, and this build lacks the feature encryption".into(),
        ))
    }

    /// Reads the header of `input`, and returns a reader of the decrypted bytes.
    #[cfg(feature = "encryption")]
    pub fn decrypt(&self, mut input: ByteStream) -> io::Result<ByteStream> {
        if let Self::Aes { has_magic: true, .. } = self {
            let mut magic = [0; 8];
            input.read_exact(&mut magic)?;
            if magic != AES_MAGIC {
                return Err(io::Error::other("it does not begin like an encrypted file"));
            }
        }
        Ok(match self {
            Self::Aes { passphrase, .. } => Box::new(decrypt_aes(input, passphrase)?),
            Self::Sodium(key) => Box::new(decrypt_sodium(input, key)?),
        })
    }

    #[cfg(not(feature = "encryption"))]
    pub fn decrypt(&self, _: ByteStream) -> io::Result<ByteStream> {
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
