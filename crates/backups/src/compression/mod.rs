//! Compressed files, as containers that are read forwards.

#[cfg(any(feature = "bzip2", feature = "gzip", feature = "lz4", feature = "zstd"))]
mod frames;
mod packing;
mod skippable;

use std::io::{self, BufRead, Read};

use pagefile::FileSpan;

pub(crate) use self::packing::Packing;

/// pzstd puts one before each frame, so even two in a row are rare.
const MAX_LEADING_SKIPPABLE_FRAMES: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Compression {
    Bzip2,
    Gzip,
    /// Deflate with zlib's short header, which pgBackRest uses within bundles.
    Zlib,
    Zstd,
    Lz4,
}

/// Stored bytes, in order.
pub(crate) type Input = Box<dyn BufRead + Send>;

type Decoder = fn(Input) -> Box<dyn Read + Send>;

impl Compression {
    /// Goes by the file's first bytes.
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
            let Some(size) = head.try_into().ok().and_then(skippable::size) else { break };
            offset += 8 + size;
        }
        Ok(None)
    }

    /// Goes by the end of a file's name, without the dot. The error names one that we do not read.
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

    /// The name of its program, and of this crate's feature.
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
