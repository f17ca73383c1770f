//! Telling an archive by its content, and decompressing it.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use pagefile::packed::Decoder;
use pagefile::{Directory, Files};

use super::walk::{BLOCK, is_tar};

/// pzstd puts one before each frame, so even two in a row are rare.
const MOST_LEADING_SKIPPABLE_FRAMES: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Format {
    Tar,
    Gzip,
    Zstd,
    Lz4,
}

impl Format {
    /// `None` if the file is anything else.
    pub fn of(path: &Path) -> io::Result<Option<Self>> {
        let (size, file) = (Directory::new("").find(path)?.size(), File::open(path)?);
        let mut offset = 0;
        for _ in 0..MOST_LEADING_SKIPPABLE_FRAMES {
            let mut head = [0; BLOCK];
            let len = size.saturating_sub(offset).min(BLOCK as u64) as usize;
            file.read_exact_at(&mut head[..len], offset)?;
            return Ok(match head {
                _ if offset == 0 && len == BLOCK && is_tar(&head) => Some(Self::Tar),
                [0x1F, 0x8B, 0x08, ..] if offset == 0 => Some(Self::Gzip),
                [0x28, 0xB5, 0x2F, 0xFD, ..] => Some(Self::Zstd),
                [0x04, 0x22, 0x4D, 0x18, ..] => Some(Self::Lz4),
                [a, b, c, d, e, f, g, h, ..] => match skippable_size([a, b, c, d, e, f, g, h]) {
                    Some(size) => {
                        offset += 8 + size;
                        continue;
                    }
                    None => None,
                },
            });
        }
        Ok(None)
    }

    /// The name of its program, and of this crate's feature.
    pub fn name(self) -> &'static str {
        match self {
            Self::Tar => "tar",
            Self::Gzip => "gzip",
            Self::Zstd => "zstd",
            Self::Lz4 => "lz4",
        }
    }

    /// `None` if it is not compressed, or its feature is off.
    pub fn decoder(self) -> Option<Decoder> {
        match self {
            #[cfg(feature = "gzip")]
            Self::Gzip => Some(super::frames::gzip),
            #[cfg(feature = "zstd")]
            Self::Zstd => Some(super::frames::zstd),
            #[cfg(feature = "lz4")]
            Self::Lz4 => Some(super::frames::lz4),
            _ => None,
        }
    }
}

/// zstd and lz4 share a kind of frame that holds no data. This is the length of what follows its header.
pub(super) fn skippable_size(header: [u8; 8]) -> Option<u64> {
    let [0x50..=0x5F, 0x2A, 0x4D, 0x18, size @ ..] = header else { return None };
    Some(u32::from_le_bytes(size).into())
}
