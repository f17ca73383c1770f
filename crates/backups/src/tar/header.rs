//! Telling a tar header from other bytes.

use std::io;

use tar::Header;

/// Headers and data take whole blocks of this size.
pub(super) const BLOCK: usize = 512;

/// A header has the right checksum, but impossible contents.
#[derive(Debug, thiserror::Error)]
#[error("a tar header is not valid")]
pub(super) struct InvalidHeader;

impl From<InvalidHeader> for io::Error {
    fn from(error: InvalidHeader) -> Self {
        Self::other(error)
    }
}

/// Whether an archive begins so, even if its first header is damaged.
pub(super) fn is_tar(block: &[u8; BLOCK]) -> bool {
    let header = Header::from_byte_slice(block);
    header.as_ustar().is_some() || header.as_gnu().is_some() || is_header(block)
}

pub(super) fn is_header(block: &[u8; BLOCK]) -> bool {
    let header = Header::from_byte_slice(block);
    header.cksum().is_ok_and(|stored| {
        let mut resealed = header.clone();
        resealed.set_cksum();
        resealed.cksum().is_ok_and(|computed| computed == stored)
    })
}
