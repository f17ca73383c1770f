//! Decompresses a file that consists of any number of frames.
//!
//! Parallel compressors write such files, and so does `cat` when it joins compressed files.

use std::io::{self, BufRead, Read};

use super::{Input, skippable_size};

/// The decoder of one frame. It must not consume any byte after the end of that frame.
trait Frame: Read + Sized {
    fn begin(input: Input) -> io::Result<Self>;
    fn end(self) -> io::Result<Input>;

    /// Replaces an unclear error of the decoder with a clearer one.
    fn explain(error: io::Error) -> io::Error {
        error
    }
}

enum Frames<F> {
    Between(Input),
    Within(F),
    Ended,
}

impl<F: Frame> Read for Frames<F> {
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
fn find_frame(input: &mut Input) -> io::Result<bool> {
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
pub(super) fn bzip2(input: Input) -> Box<dyn Read + Send> {
    Box::new(Frames::<bzip2::bufread::BzDecoder<_>>::Between(input))
}

#[cfg(feature = "bzip2")]
impl Frame for bzip2::bufread::BzDecoder<Input> {
    fn begin(input: Input) -> io::Result<Self> {
        Ok(Self::new(input))
    }

    fn end(self) -> io::Result<Input> {
        Ok(self.into_inner())
    }
}

#[cfg(feature = "gzip")]
pub(super) fn gzip(input: Input) -> Box<dyn Read + Send> {
    Box::new(Frames::<flate2::bufread::GzDecoder<_>>::Between(input))
}

#[cfg(feature = "gzip")]
impl Frame for flate2::bufread::GzDecoder<Input> {
    fn begin(input: Input) -> io::Result<Self> {
        Ok(Self::new(input))
    }

    fn end(self) -> io::Result<Input> {
        Ok(self.into_inner())
    }
}

#[cfg(feature = "zstd")]
pub(super) fn zstd(input: Input) -> Box<dyn Read + Send> {
    Box::new(Frames::<zstd::Decoder<'static, _>>::Between(input))
}

#[cfg(feature = "zstd")]
impl Frame for zstd::Decoder<'static, Input> {
    fn begin(input: Input) -> io::Result<Self> {
        // This is the maximum of `zstd --long`. A frame uses only as much memory as its own window
        // needs.
        const WINDOW_LOG: u32 = 31;
        let mut decoder = Self::with_buffer(input)?.single_frame();
        decoder.window_log_max(WINDOW_LOG)?;
        Ok(decoder)
    }

    fn end(self) -> io::Result<Input> {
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

#[cfg(feature = "lz4")]
pub(super) fn lz4(input: Input) -> Box<dyn Read + Send> {
    Box::new(Frames::<lz4_flex::frame::FrameDecoder<_>>::Between(input))
}

/// Notices when the input ends too early. If it ends between two blocks, `lz4_flex` treats that as
/// the regular end of the frame.
#[cfg(feature = "lz4")]
struct EofDetector {
    input: Input,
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
impl Frame for lz4_flex::frame::FrameDecoder<EofDetector> {
    fn begin(input: Input) -> io::Result<Self> {
        Ok(Self::new(EofDetector { input, has_hit_eof: false }))
    }

    fn end(self) -> io::Result<Input> {
        let EofDetector { input, has_hit_eof } = self.into_inner();
        if has_hit_eof { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(input) }
    }
}
