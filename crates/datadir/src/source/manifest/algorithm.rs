//! The checksum algorithms that manifests use.

use std::io::{self, BufRead};
use std::ops::Range;

use crc_fast::CrcAlgorithm::Crc32Iscsi;
use pagefile::span::{Fault, Filler};
use pagefile::{FileSpan, ProblemKind, ScanOptions};
use sha1::Sha1;
use sha2::digest::DynDigest;
use sha2::{Sha224, Sha256, Sha384, Sha512};

/// The size of the reads from a packed file.
const STEP_BYTES: u64 = 128 << 10;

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
    /// The algorithms that `backup_manifest` can name.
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

    /// The length of a checksum in bytes.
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

    /// Returns whether a file's checksum can be computed from the checksums of its parts.
    pub fn can_join(self) -> bool {
        self == Self::Crc32c
    }

    /// Fails with a [`Fault`] if a file's `computed` checksum is not the `expected` one.
    pub fn compare(self, computed: &[u8], expected: &[u8]) -> io::Result<()> {
        if computed == expected {
            return Ok(());
        }
        let (name, computed, expected) =
            (self.name(), hex::encode(computed), hex::encode(expected));
        let message = format!(
            "the file has changed since the backup: its {name} is {computed}, but the \
             manifest says {expected}"
        );
        Err(Fault::error(ProblemKind::FileChecksum, message))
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
                // The internal state of a CRC is the complement of its value so far.
                let mut digest = crc_fast::Digest::new_with_init_state(Crc32Iscsi, (!*crc).into());
                digest.update(bytes);
                *crc = digest.finalize() as u32;
            }
            Self::Sha(digest) => digest.update(bytes),
        }
    }

    /// Reads a range of a file, and hashes its bytes.
    pub fn read(
        &mut self,
        file: &FileSpan,
        range: Range<u64>,
        filler: &mut Filler,
        options: &ScanOptions,
    ) -> io::Result<()> {
        // A reader of its own would decompress a packed file's archive again from the start, and it
        // costs too much to set up for a short range.
        if file.is_packed() || range.end - range.start <= STEP_BYTES {
            let mut buffer = vec![0; (range.end - range.start).min(STEP_BYTES) as usize];
            for start in range.clone().step_by(STEP_BYTES as usize) {
                let bytes = &mut buffer[..(range.end - start).min(STEP_BYTES) as usize];
                filler.fill(file, start, bytes)?;
                self.update(bytes);
            }
            return Ok(());
        }
        let mut reader = file.slice(range).reader(options);
        while let bytes @ [_, ..] = reader.fill_buf()? {
            self.update(bytes);
            let len = bytes.len();
            reader.consume(len);
        }
        Ok(())
    }

    /// Appends the result of `next`, which has hashed the following `len` bytes. If the algorithm
    /// cannot join checksums, `next` must have begun at the start of the file.
    pub fn join(&mut self, next: Self, len: u64) {
        match (self, next) {
            (Self::Crc(crc @ 1..), Self::Crc(next)) => {
                *crc =
                    crc_fast::checksum_combine(Crc32Iscsi, (*crc).into(), next.into(), len) as u32;
            }
            (first, next) => *first = next,
        }
    }

    /// Returns the checksum in the byte order in which a little-endian server writes it.
    pub fn finish(self) -> Box<[u8]> {
        match self {
            Self::Crc(crc) => crc.to_le_bytes().into(),
            Self::Sha(digest) => digest.finalize(),
        }
    }
}
