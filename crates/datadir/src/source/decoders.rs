//! Gives the decoders of several crates one interface, and bounds their memory.
//!
//! A compressed file may consist of any number of frames. Parallel compressors write such files,
//! and so does `cat` when it joins compressed files.

#![allow(dead_code, reason = "which parts are used depends on the features")]

use std::io::{self, BufRead, Read};

/// A sequential reader of bytes as they are stored.
pub(crate) type ByteStream = Box<dyn BufRead + Send>;

pub(crate) type Decoder = fn(ByteStream) -> Box<dyn Read + Send>;

/// If `header` begins a skippable frame, returns the length of the rest of that frame. zstd and lz4
/// share this kind of frame, which holds no compressed data.
pub(super) fn skippable_size(header: [u8; 8]) -> Option<u64> {
    let [0x50..=0x5F, 0x2A, 0x4D, 0x18, size @ ..] = header else { return None };
    Some(u32::from_le_bytes(size).into())
}

/// The decoder of one frame. It must not consume any byte after the end of that frame.
pub(super) trait OneFrame: Read + Sized {
    const HAS_SKIPPABLE_FRAMES: bool = false;

    fn begin(input: ByteStream) -> io::Result<Self>;

    /// Returns the rest of the input, if another frame may follow.
    fn end(self) -> io::Result<Option<ByteStream>> {
        Ok(None)
    }

    /// Replaces an unclear error of the decoder with a clearer one.
    fn explain(&self, error: io::Error) -> io::Error {
        error
    }
}

enum Frames<F> {
    Before(ByteStream),
    Within(F),
    Ended,
}

pub(super) fn frames<F: OneFrame + Send + 'static>(input: ByteStream) -> Box<dyn Read + Send> {
    Box::new(Frames::<F>::Before(input))
}

impl<F: OneFrame> Read for Frames<F> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        loop {
            if let Self::Within(frame) = self {
                match frame.read(bytes).map_err(|error| frame.explain(error))? {
                    0 if !bytes.is_empty() => {}
                    len => return Ok(len),
                }
            }
            match std::mem::replace(self, Self::Ended) {
                Self::Before(mut input) => {
                    if !F::HAS_SKIPPABLE_FRAMES || find_frame::<F>(&mut input)? {
                        *self = Self::Within(F::begin(input)?);
                    }
                }
                Self::Within(frame) => {
                    if let Some(mut input) = frame.end()?
                        && find_frame::<F>(&mut input)?
                    {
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
fn find_frame<F: OneFrame>(input: &mut ByteStream) -> io::Result<bool> {
    loop {
        match input.fill_buf()? {
            [] => return Ok(false),
            bytes @ [0, ..] => {
                let zeros = bytes.iter().take_while(|&&byte| byte == 0).count();
                input.consume(zeros);
            }
            [0x50..=0x5F, ..] if F::HAS_SKIPPABLE_FRAMES => {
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
pub(super) type Bzip2 = bzip2::bufread::BzDecoder<ByteStream>;

#[cfg(feature = "bzip2")]
impl OneFrame for Bzip2 {
    fn begin(input: ByteStream) -> io::Result<Self> {
        Ok(Self::new(input))
    }

    fn end(self) -> io::Result<Option<ByteStream>> {
        Ok(Some(self.into_inner()))
    }
}

#[cfg(feature = "gzip")]
pub(super) type Gzip = flate2::bufread::GzDecoder<ByteStream>;

#[cfg(feature = "gzip")]
impl OneFrame for Gzip {
    fn begin(input: ByteStream) -> io::Result<Self> {
        Ok(Self::new(input))
    }

    fn end(self) -> io::Result<Option<ByteStream>> {
        Ok(Some(self.into_inner()))
    }
}

#[cfg(feature = "gzip")]
pub(super) type Zlib = flate2::bufread::ZlibDecoder<ByteStream>;

#[cfg(feature = "gzip")]
impl OneFrame for Zlib {
    fn begin(input: ByteStream) -> io::Result<Self> {
        Ok(Self::new(input))
    }
}

#[cfg(feature = "zstd")]
pub(super) type Zstd = zstd::Decoder<'static, ByteStream>;

#[cfg(feature = "zstd")]
impl OneFrame for Zstd {
    const HAS_SKIPPABLE_FRAMES: bool = true;

    fn begin(input: ByteStream) -> io::Result<Self> {
        // This is the maximum of `zstd --long`. A frame uses only as much memory as its own window
        // needs.
        const WINDOW_LOG: u32 = 31;
        let mut decoder = Self::with_buffer(input)?.single_frame();
        decoder.window_log_max(WINDOW_LOG)?;
        Ok(decoder)
    }

    fn end(self) -> io::Result<Option<ByteStream>> {
        Ok(Some(self.finish()))
    }

    fn explain(&self, error: io::Error) -> io::Error {
        match error.kind() {
            kind @ io::ErrorKind::OutOfMemory => {
                io::Error::new(kind, "there is no memory for zstd's window")
            }
            _ => error,
        }
    }
}

/// Notices when the input ends too early, for a decoder that does not say so.
pub(super) struct EofDetector {
    input: ByteStream,
    has_hit_eof: bool,
}

impl Read for EofDetector {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let len = self.input.read(bytes)?;
        self.has_hit_eof |= len == 0 && !bytes.is_empty();
        Ok(len)
    }
}

#[cfg(feature = "lz4")]
pub(super) type Lz4 = lz4_flex::frame::FrameDecoder<EofDetector>;

#[cfg(feature = "lz4")]
impl OneFrame for Lz4 {
    const HAS_SKIPPABLE_FRAMES: bool = true;

    fn begin(input: ByteStream) -> io::Result<Self> {
        Ok(Self::new(EofDetector { input, has_hit_eof: false }))
    }

    /// If the input ends between two blocks, `lz4_flex` takes that for the end of the frame.
    fn end(self) -> io::Result<Option<ByteStream>> {
        let EofDetector { input, has_hit_eof } = self.into_inner();
        if has_hit_eof { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(Some(input)) }
    }
}

/// Makes the error for a file that may be sound, but would take too much memory.
fn too_large(what: &str, megabytes: u64) -> io::Error {
    let message = format!("its {what} is larger than {megabytes} MB, which is pgscan's limit");
    io::Error::new(io::ErrorKind::Unsupported, message)
}

/// This is four times the dictionary of `xz -9`.
const MAX_DICTIONARY_MEGABYTES: u64 = 256;

pub(super) type Xz = Liblzma<true>;
pub(super) type Lzma = Liblzma<false>;

/// The decoder of xz, or of its forerunner lzma.
pub(super) struct Liblzma<const IS_XZ: bool>(
    #[cfg(any(feature = "lzma", feature = "xz"))] liblzma::bufread::XzDecoder<ByteStream>,
);

#[cfg(any(feature = "lzma", feature = "xz"))]
impl<const IS_XZ: bool> Read for Liblzma<IS_XZ> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.0.read(bytes)
    }
}

#[cfg(any(feature = "lzma", feature = "xz"))]
impl<const IS_XZ: bool> OneFrame for Liblzma<IS_XZ> {
    fn begin(input: ByteStream) -> io::Result<Self> {
        // The decoder's own state counts towards this limit.
        let memory = (MAX_DICTIONARY_MEGABYTES + 1) << 20;
        let stream = match IS_XZ {
            true => liblzma::stream::Stream::new_stream_decoder(memory, 0)?,
            false => liblzma::stream::Stream::new_lzma_decoder(memory)?,
        };
        Ok(Self(liblzma::bufread::XzDecoder::new_stream(input, stream)))
    }

    fn end(self) -> io::Result<Option<ByteStream>> {
        Ok(IS_XZ.then(|| self.0.into_inner()))
    }

    fn explain(&self, error: io::Error) -> io::Error {
        use liblzma::stream::Error::{Mem, MemLimit};
        match error.get_ref().and_then(|it| it.downcast_ref()) {
            Some(MemLimit) => too_large("dictionary", MAX_DICTIONARY_MEGABYTES),
            Some(Mem) => {
                io::Error::new(io::ErrorKind::OutOfMemory, "there is no memory for its dictionary")
            }
            _ => error,
        }
    }
}

#[cfg(feature = "brotli")]
pub(super) type Brotli = brotli_decompressor::Decompressor<EofDetector>;

#[cfg(feature = "brotli")]
impl OneFrame for Brotli {
    fn begin(mut input: ByteStream) -> io::Result<Self> {
        /// The first byte of `brotli --large_window`, which RFC 7932 does not allow.
        const LARGE_WINDOW: u8 = 0x11;
        if input.fill_buf()?.first() == Some(&LARGE_WINDOW) {
            return Err(too_large("window", 16));
        }
        Ok(Self::new(EofDetector { input, has_hit_eof: false }, 64 << 10))
    }

    fn explain(&self, error: io::Error) -> io::Error {
        if self.get_ref().has_hit_eof { io::ErrorKind::UnexpectedEof.into() } else { error }
    }
}

/// The framed format, whose chunks have a checksum and at most 64 kB. It has no end mark, so only
/// the contents can show that a file is cut off between two chunks.
#[cfg(feature = "snappy")]
pub(super) type Snappy = snap::read::FrameDecoder<ByteStream>;

#[cfg(feature = "snappy")]
impl OneFrame for Snappy {
    fn begin(input: ByteStream) -> io::Result<Self> {
        Ok(Self::new(input))
    }
}
