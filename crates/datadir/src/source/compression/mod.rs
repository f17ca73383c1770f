//! Recognizes and decompresses gzip, zstd, lz4 and bzip2.

#[cfg(any(feature = "bzip2", feature = "gzip", feature = "lz4", feature = "zstd"))]
mod frames;
mod packing;

use std::io::{self, BufRead, Read};

use pagefile::FileSpan;

pub(crate) use self::packing::Packing;

/// `pzstd` writes one skippable frame before each frame, so even two in a row are rare.
const MAX_LEADING_SKIPPABLE_FRAMES: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Compression {
    Bzip2,
    Gzip,
    /// Deflate with the short zlib header, which pgBackRest uses in bundles.
    Zlib,
    Zstd,
    Lz4,
}

/// A sequential reader of bytes as they are stored.
pub(crate) type Input = Box<dyn BufRead + Send>;

type Decoder = fn(Input) -> Box<dyn Read + Send>;

impl Compression {
    /// Recognizes the compression from the first bytes of the file.
    pub fn of(file: &FileSpan) -> io::Result<Option<Self>> {
        let mut offset = 0;
        for _ in 0..MAX_LEADING_SKIPPABLE_FRAMES {
            let head = file.read(offset..offset + 8)?;
            match head[..] {
                [0x1F, 0x8B, 0x08, ..] if offset == 0 => return Ok(Some(Self::Gzip)),
                [b'B', b'Z', b'h', b'1'..=b'9', b'1', b'A', b'Y', b'&'] if offset == 0 => {
                    return Ok(Some(Self::Bzip2));
                }
                [0x28, 0xB5, 0x2F, 0xFD, ..] => return Ok(Some(Self::Zstd)),
                [0x04, 0x22, 0x4D, 0x18, ..] => return Ok(Some(Self::Lz4)),
                _ => {}
            }
            let Some(size) = head.try_into().ok().and_then(skippable_size) else { break };
            offset += 8 + size;
        }
        Ok(None)
    }

    /// Recognizes the compression from a file name's extension, given without the dot. The error is
    /// the name of a compression that is not supported.
    pub fn of_extension(extension: &str) -> Result<Option<Self>, &str> {
        match extension {
            "" => Ok(None),
            "bz2" => Ok(Some(Self::Bzip2)),
            "gz" => Ok(Some(Self::Gzip)),
            "lz4" => Ok(Some(Self::Lz4)),
            "zst" | "zstd" => Ok(Some(Self::Zstd)),
            "br" => Err("brotli"),
            other => Err(other),
        }
    }

    /// Returns the usual extension of a file with this compression, without the dot.
    pub fn extension(self) -> &'static str {
        match self {
            Self::Bzip2 => "bz2",
            Self::Gzip | Self::Zlib => "gz",
            Self::Zstd => "zst",
            Self::Lz4 => "lz4",
        }
    }

    /// The name of the compression program, which is also the name of the Cargo feature.
    pub fn name(self) -> &'static str {
        match self {
            Self::Bzip2 => "bzip2",
            Self::Gzip | Self::Zlib => "gzip",
            Self::Zstd => "zstd",
            Self::Lz4 => "lz4",
        }
    }

    fn decoder(self) -> Option<Decoder> {
        match self {
            #[cfg(feature = "bzip2")]
            Self::Bzip2 => Some(frames::bzip2),
            #[cfg(feature = "gzip")]
            Self::Gzip => Some(frames::gzip),
            #[cfg(feature = "gzip")]
            Self::Zlib => Some(|input| Box::new(flate2::bufread::ZlibDecoder::new(input))),
            #[cfg(feature = "zstd")]
            Self::Zstd => Some(frames::zstd),
            #[cfg(feature = "lz4")]
            Self::Lz4 => Some(frames::lz4),
            #[allow(unreachable_patterns, reason = "it depends on the features")]
            _ => None,
        }
    }
}

/// If `header` begins a skippable frame, returns the length of the rest of that frame. zstd and lz4
/// share this kind of frame, which holds no compressed data.
fn skippable_size(header: [u8; 8]) -> Option<u64> {
    let [0x50..=0x5F, 0x2A, 0x4D, 0x18, size @ ..] = header else { return None };
    Some(u32::from_le_bytes(size).into())
}
