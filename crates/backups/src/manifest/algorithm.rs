//! The checksums that manifests use.

use crc_fast::CrcAlgorithm::Crc32Iscsi;
use sha1::Sha1;
use sha2::digest::DynDigest;
use sha2::{Sha224, Sha256, Sha384, Sha512};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Algorithm {
    Crc32c,
    Sha1,
    Sha224,
    Sha256,
    Sha384,
    Sha512,
}

impl Algorithm {
    /// Those that `backup_manifest` can have.
    pub const ALL: [Self; 5] =
        [Self::Crc32c, Self::Sha224, Self::Sha256, Self::Sha384, Self::Sha512];

    pub fn name(self) -> &'static str {
        match self {
            Self::Crc32c => "CRC32C",
            Self::Sha1 => "SHA-1",
            Self::Sha224 => "SHA224",
            Self::Sha256 => "SHA256",
            Self::Sha384 => "SHA384",
            Self::Sha512 => "SHA512",
        }
    }

    /// The bytes in one of its checksums.
    pub fn len(self) -> usize {
        match self {
            Self::Crc32c => 4,
            Self::Sha1 => 20,
            Self::Sha224 => 28,
            Self::Sha256 => 32,
            Self::Sha384 => 48,
            Self::Sha512 => 64,
        }
    }

    /// Whether the checksums of a file's parts can be joined into that of the whole.
    pub fn can_join(self) -> bool {
        self == Self::Crc32c
    }

    pub fn start(self) -> Hasher {
        match self {
            Self::Crc32c => Hasher::Crc(0),
            Self::Sha1 => Hasher::Sha(Box::new(Sha1::default())),
            Self::Sha224 => Hasher::Sha(Box::new(Sha224::default())),
            Self::Sha256 => Hasher::Sha(Box::new(Sha256::default())),
            Self::Sha384 => Hasher::Sha(Box::new(Sha384::default())),
            Self::Sha512 => Hasher::Sha(Box::new(Sha512::default())),
        }
    }
}

pub(crate) enum Hasher {
    Crc(u32),
    Sha(Box<dyn DynDigest + Send>),
}

impl Hasher {
    pub fn update(&mut self, bytes: &[u8]) {
        match self {
            Self::Crc(crc) => {
                // The register holds the complement of the CRC so far.
                let mut digest = crc_fast::Digest::new_with_init_state(Crc32Iscsi, (!*crc).into());
                digest.update(bytes);
                *crc = digest.finalize() as u32;
            }
            Self::Sha(digest) => digest.update(bytes),
        }
    }

    /// Takes in the hasher of the next `len` bytes. One that cannot be joined must be the first part.
    pub fn join(&mut self, next: Self, len: u64) {
        match (self, next) {
            (Self::Crc(crc @ 1..), Self::Crc(next)) => {
                *crc =
                    crc_fast::checksum_combine(Crc32Iscsi, (*crc).into(), next.into(), len) as u32;
            }
            (first, next) => *first = next,
        }
    }

    /// As a little-endian server puts it in a manifest.
    pub fn finish(self) -> Box<[u8]> {
        match self {
            Self::Crc(crc) => crc.to_le_bytes().into(),
            Self::Sha(digest) => digest.finalize(),
        }
    }
}
