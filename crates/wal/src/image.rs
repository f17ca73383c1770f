//! Restores full-page images. An image may be compressed, and may omit the *hole*, which is the
//! unused space in the middle of the page.

use pagefile::format::pglz;

use crate::fields::{Result, ensure};

/// The values of `wal_compression`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ImageCompression {
    None,
    Pglz,
    Lz4,
    Zstd,
}

impl ImageCompression {
    /// All methods, in the order of their discriminants.
    pub const ALL: [Self; 4] = [Self::None, Self::Pglz, Self::Lz4, Self::Zstd];

    /// Returns the Cargo feature that this method needs, if that feature is off.
    pub fn missing_feature(self) -> Option<&'static str> {
        match self {
            Self::Lz4 if !cfg!(feature = "lz4") => Some("lz4"),
            Self::Zstd if !cfg!(feature = "zstd") => Some("zstd"),
            _ => None,
        }
    }
}

/// Describes how an image is stored in its record.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ImageLayout {
    pub stored_len: u16,
    pub hole_offset: u16,
    /// Only a compressed image stores the length of the hole. For an uncompressed image, the length
    /// is the page size minus `stored_len`.
    pub hole_len: u16,
    pub compression: ImageCompression,
}

impl ImageLayout {
    /// Overwrites `page` with the image. Follows `RestoreBlockImage`.
    pub fn restore(&self, stored: &[u8], page: &mut [u8]) -> Result<()> {
        let len = match self.compression {
            ImageCompression::None => stored.len(),
            _ => page.len().saturating_sub(self.hole_len.into()),
        };
        let hole_start = usize::from(self.hole_offset);
        ensure(hole_start <= len && len <= page.len(), "its page image has an impossible size")?;
        let hole_end = hole_start + page.len() - len;
        if self.compression == ImageCompression::None {
            page[..hole_start].copy_from_slice(&stored[..hole_start]);
            page[hole_end..].copy_from_slice(&stored[hole_start..]);
        } else {
            let written = decompress(self.compression, stored, &mut page[..len]);
            ensure(written == Some(len), "its page image cannot be decompressed")?;
            page.copy_within(hole_start..len, hole_end);
        }
        page[hole_start..hole_end].fill(0);
        Ok(())
    }
}

/// Returns the number of bytes written.
fn decompress(method: ImageCompression, stored: &[u8], out: &mut [u8]) -> Option<usize> {
    match method {
        ImageCompression::Pglz => pglz::decompress(stored, out),
        #[cfg(feature = "lz4")]
        ImageCompression::Lz4 => lz4_flex::block::decompress_into(stored, out).ok(),
        #[cfg(feature = "zstd")]
        ImageCompression::Zstd => zstd::bulk::decompress_to_buffer(stored, out).ok(),
        _ => None,
    }
}
