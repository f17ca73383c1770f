//! Recognizes an archive and its headers by their contents.

use std::io;
use std::path::Path;

use pagefile::FileSpan;
use tar::Header;

use crate::source::compression::{Compression, Packing};
use crate::source::storage::Storage;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Format {
    Tar,
    Compressed(Compression),
}

impl Format {
    /// Returns `None` if the file is neither a tar archive nor compressed.
    pub fn of(file: &FileSpan) -> io::Result<Option<Self>> {
        if file.read(0..BLOCK as u64)?.first_chunk().is_some_and(is_tar) {
            return Ok(Some(Self::Tar));
        }
        Ok(Compression::of(file)?.map(Self::Compressed))
    }

    pub fn of_path(storage: &Storage, path: &Path) -> io::Result<Option<Self>> {
        Self::of(&storage.find(path)?)
    }

    pub fn packing(self) -> Packing {
        match self {
            Self::Tar => Packing::default(),
            Self::Compressed(compression) => {
                Packing { compression: Some(compression), cipher: None }
            }
        }
    }

    /// Returns the name of the program that writes this format.
    pub fn name(self) -> &'static str {
        match self {
            Self::Tar => "tar",
            Self::Compressed(compression) => compression.name(),
        }
    }
}

/// Headers and data are padded to blocks of this size.
pub(super) const BLOCK: usize = 512;

/// No real file is this large, and sums of sizes below it cannot overflow.
pub(super) const MAX_MEMBER_BYTES: u64 = 1 << 62;

/// The error for a header that has a valid checksum but impossible contents.
#[derive(Debug, thiserror::Error)]
#[error("a tar header is not valid")]
pub(super) struct InvalidHeader;

impl From<InvalidHeader> for io::Error {
    fn from(error: InvalidHeader) -> Self {
        Self::other(error)
    }
}

/// Returns whether this can be the first block of an archive. The header's checksum may be wrong.
pub(super) fn is_tar(block: &[u8; BLOCK]) -> bool {
    let header = Header::from_byte_slice(block);
    header.as_ustar().is_some() || header.as_gnu().is_some() || is_header(block)
}

/// Returns whether the block has the checksum of a header.
pub(super) fn is_header(block: &[u8; BLOCK]) -> bool {
    let header = Header::from_byte_slice(block);
    header.cksum().is_ok_and(|stored| {
        let mut resealed = header.clone();
        resealed.set_cksum();
        resealed.cksum().is_ok_and(|computed| computed == stored)
    })
}
