//! Recognizes and decompresses gzip, zstd, lz4 and bzip2.
//!
//! A file may consist of any number of frames. Parallel compressors write such files, and so does
//! `cat` when it joins compressed files.

#![cfg_attr(
    not(any(feature = "bzip2", feature = "gzip", feature = "lz4", feature = "zstd")),
    expect(dead_code, reason = "nothing decompresses")
)]

use std::io::{self, BufRead, Read};

use pagefile::FileSpan;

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
pub(crate) type ByteStream = Box<dyn BufRead + Send>;

type Decoder = fn(ByteStream) -> Box<dyn Read + Send>;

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

    pub fn decoder(self) -> Option<Decoder> {
        match self {
            #[cfg(feature = "bzip2")]
            Self::Bzip2 => Some(frames::<bzip2::bufread::BzDecoder<_>>),
            #[cfg(feature = "gzip")]
            Self::Gzip => Some(frames::<flate2::bufread::GzDecoder<_>>),
            #[cfg(feature = "gzip")]
            Self::Zlib => Some(|input| Box::new(flate2::bufread::ZlibDecoder::new(input))),
            #[cfg(feature = "zstd")]
            Self::Zstd => Some(frames::<zstd::Decoder<'static, _>>),
            #[cfg(feature = "lz4")]
            Self::Lz4 => Some(frames::<lz4_flex::frame::FrameDecoder<_>>),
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

/// The decoder of one frame. It must not consume any byte after the end of that frame.
trait OneFrame: Read + Sized {
    fn begin(input: ByteStream) -> io::Result<Self>;
    fn end(self) -> io::Result<ByteStream>;

    /// Replaces an unclear error of the decoder with a clearer one.
    fn explain(error: io::Error) -> io::Error {
        error
    }
}

enum Frames<F> {
    Between(ByteStream),
    Within(F),
    Ended,
}

fn frames<F: OneFrame + Send + 'static>(input: ByteStream) -> Box<dyn Read + Send> {
    Box::new(Frames::<F>::Between(input))
}

impl<F: OneFrame> Read for Frames<F> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        loop {
            if let Self::Within(frame) = self {
                match frame.read(bytes).map_err(F::explain)? {
                    0 if !bytes.is_empty() => {}
                    len => return Ok(len),
                }
            }
            match std::mem::replace(self, Self::Ended) {
                Self::Within(frame) => *self = Self::Between(frame.end()?),
                Self::Between(mut input) => {
                    if find_frame(&mut input)? {
                        *self = Self::Within(F::begin(input)?);
                    }
                }
                Self::Ended => return Ok(0),
            }
        }
    }
}

/// Advances to the next frame that holds data, and returns whether there is one. It skips skippable
/// frames, and the zeros with which tapes and `dd` pad a file.
fn find_frame(input: &mut ByteStream) -> io::Result<bool> {
    loop {
        match input.fill_buf()? {
            [] => return Ok(false),
            bytes @ [0, ..] => {
                let zeros = bytes.iter().take_while(|&&byte| byte == 0).count();
                input.consume(zeros);
            }
            [0x50..=0x5F, ..] => {
                let mut header = [0; 8];
                input.read_exact(&mut header)?;
                let size = skippable_size(header).ok_or_else(|| io::Error::other("not a frame"))?;
                if io::copy(&mut (&mut *input).take(size), &mut io::sink())? < size {
                    return Err(io::ErrorKind::UnexpectedEof.into());
                }
            }
            _ => return Ok(true),
        }
    }
}

#[cfg(feature = "bzip2")]
impl OneFrame for bzip2::bufread::BzDecoder<ByteStream> {
    fn begin(input: ByteStream) -> io::Result<Self> {
        Ok(Self::new(input))
    }

    fn end(self) -> io::Result<ByteStream> {
        Ok(self.into_inner())
    }
}

#[cfg(feature = "gzip")]
impl OneFrame for flate2::bufread::GzDecoder<ByteStream> {
    fn begin(input: ByteStream) -> io::Result<Self> {
        Ok(Self::new(input))
    }

    fn end(self) -> io::Result<ByteStream> {
        Ok(self.into_inner())
    }
}

#[cfg(feature = "zstd")]
impl OneFrame for zstd::Decoder<'static, ByteStream> {
    fn begin(input: ByteStream) -> io::Result<Self> {
        // This is the maximum of `zstd --long`. A frame uses only as much memory as its own window
        // needs.
        const WINDOW_LOG: u32 = 31;
        let mut decoder = Self::with_buffer(input)?.single_frame();
        decoder.window_log_max(WINDOW_LOG)?;
        Ok(decoder)
    }

    fn end(self) -> io::Result<ByteStream> {
        Ok(self.finish())
    }

    fn explain(error: io::Error) -> io::Error {
        match error.kind() == io::ErrorKind::OutOfMemory {
            true => {
                io::Error::new(io::ErrorKind::OutOfMemory, "there is no memory for zstd's window")
            }
            false => error,
        }
    }
}

/// Notices when the input ends too early. If it ends between two blocks, `lz4_flex` treats that as
/// the regular end of the frame.
#[cfg(feature = "lz4")]
struct EofDetector {
    input: ByteStream,
    has_hit_eof: bool,
}

#[cfg(feature = "lz4")]
impl Read for EofDetector {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let len = self.input.read(bytes)?;
        self.has_hit_eof |= len == 0 && !bytes.is_empty();
        Ok(len)
    }
}

#[cfg(feature = "lz4")]
impl OneFrame for lz4_flex::frame::FrameDecoder<EofDetector> {
    fn begin(input: ByteStream) -> io::Result<Self> {
        Ok(Self::new(EofDetector { input, has_hit_eof: false }))
    }

    fn end(self) -> io::Result<ByteStream> {
        let EofDetector { input, has_hit_eof } = self.into_inner();
        if has_hit_eof { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(input) }
    }
}
