//! Turns a stored file back into its original bytes.
//!
//! A file is "packed" if it is compressed, encrypted or both. Compression is applied first.
//!
//! A compressed file may consist of any number of frames. Parallel compressors write such files,
//! and so does `cat` when it joins compressed files.

#![cfg_attr(
    not(any(feature = "bzip2", feature = "gzip", feature = "lz4", feature = "zstd")),
    expect(dead_code, reason = "nothing decompresses")
)]

use std::io::{self, BufRead, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;
use std::{fmt, fs};

use pagefile::span::Container;
use pagefile::{FileSpan, ScanOptions};

#[cfg(feature = "encryption")]
use super::encryption::{decrypt_aes, decrypt_sodium};
use crate::error::OpenCause;

/// The size that an unpacked span claims to have. The real size is known only after reading it all.
const UNKNOWN_SIZE: u64 = u64::MAX >> 1;

#[derive(Clone, Debug, Default)]
pub(crate) struct Packing {
    pub compression: Option<Compression>,
    pub cipher: Option<Cipher>,
}

impl Packing {
    /// Recognizes the compression of a file that is not encrypted.
    pub fn of(file: &FileSpan) -> io::Result<Self> {
        Ok(Self { compression: Compression::of(file)?, cipher: None })
    }

    pub fn is_plain(&self) -> bool {
        self.compression.is_none() && self.cipher.is_none()
    }

    /// Fails if this build lacks the feature for the compression.
    pub fn check_feature(&self) -> Result<(), OpenCause> {
        let missing = self.compression.filter(|it| it.decoder().is_none());
        missing.map_or(Ok(()), |it| Err(OpenCause::FeatureOff(it.name())))
    }

    /// Returns a reader of the original bytes. If the input is cut off, reading fails with
    /// [`io::ErrorKind::UnexpectedEof`].
    pub fn unpack(&self, input: ByteStream) -> io::Result<Box<dyn Read + Send>> {
        let input = match &self.cipher {
            Some(cipher) => cipher.decrypt(input)?,
            None => input,
        };
        let Some(compression) = self.compression else { return Ok(input) };
        let decoder = compression.decoder().ok_or_else(|| {
            let name = compression.name();
            let message = format!("it is compressed with {name}, which this build cannot read");
            io::Error::new(io::ErrorKind::Unsupported, message)
        })?;
        Ok(decoder(input))
    }

    /// Returns the original bytes of `file`, which is stored at `path`. The span's size is not the
    /// real one, so the caller must slice it.
    pub fn unpacked(self, file: FileSpan, path: &Path) -> Result<FileSpan, OpenCause> {
        self.check_feature()?;
        let container = Packed { file, path: path.to_owned(), stamp: stamp(path), packing: self };
        Ok(FileSpan::packed(Arc::new(container), UNKNOWN_SIZE))
    }
}

#[derive(Debug)]
struct Packed {
    file: FileSpan,
    path: PathBuf,
    /// Detects that the file was replaced. The offsets from an earlier pass would then be wrong.
    stamp: Option<(u64, SystemTime)>,
    packing: Packing,
}

/// Returns the size and the modification time of a local file.
fn stamp(path: &Path) -> Option<(u64, SystemTime)> {
    fs::metadata(path).and_then(|it| Ok((it.len(), it.modified()?))).ok()
}

impl Container for Packed {
    fn stored(&self) -> &FileSpan {
        &self.file
    }

    fn open(&self, options: &ScanOptions) -> io::Result<Box<dyn Read + Send>> {
        if stamp(&self.path) != self.stamp {
            return Err(io::Error::other("the archive has changed since it was opened"));
        }
        self.packing.unpack(Box::new(self.file.reader(options)))
    }
}

/// The first bytes of a file that `openssl enc` has written.
pub(crate) const AES_MAGIC: &[u8] = b"Salted__";

/// A cipher with its key.
#[derive(Clone)]
#[cfg_attr(not(feature = "encryption"), expect(dead_code, reason = "nothing decrypts"))]
pub(crate) enum Cipher {
    /// AES-256-CBC. In pgBackRest's raw form, the data does not begin with [`AES_MAGIC`].
    Aes { passphrase: Arc<[u8]>, has_magic: bool },
    /// libsodium's secret stream.
    Sodium([u8; 32]),
}

impl Cipher {
    /// Fails if this build cannot decrypt. Call it first, so that nobody is asked for a useless
    /// key.
    pub fn check_feature() -> Result<(), OpenCause> {
        if cfg!(feature = "encryption") {
            return Ok(());
        }
        Err(OpenCause::Unsupported(
            "it is encrypted, and this build lacks the feature encryption".into(),
        ))
    }

    /// Reads the header of `input`, and returns a reader of the decrypted bytes.
    #[cfg(feature = "encryption")]
    pub fn decrypt(&self, mut input: ByteStream) -> io::Result<ByteStream> {
        if let Self::Aes { has_magic: true, .. } = self {
            let mut magic = [0; 8];
            input.read_exact(&mut magic)?;
            if magic != AES_MAGIC {
                return Err(io::Error::other("it does not begin like an encrypted file"));
            }
        }
        Ok(match self {
            Self::Aes { passphrase, .. } => Box::new(decrypt_aes(input, passphrase)?),
            Self::Sodium(key) => Box::new(decrypt_sodium(input, key)?),
        })
    }

    #[cfg(not(feature = "encryption"))]
    pub fn decrypt(&self, _: ByteStream) -> io::Result<ByteStream> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

/// This is written by hand so that it never shows the key.
impl fmt::Debug for Cipher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Aes { .. } => "Aes",
            Self::Sodium(_) => "Sodium",
        })
    }
}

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
        match error.kind() {
            kind @ io::ErrorKind::OutOfMemory => {
                io::Error::new(kind, "there is no memory for zstd's window")
            }
            _ => error,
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
