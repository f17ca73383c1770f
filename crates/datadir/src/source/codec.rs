//! The table of compression methods, which serves archives, repositories and WAL.

use std::io;
use std::path::Path;

use pagefile::FileSpan;

use super::decoders::{Decoder, skippable_size};

/// One compression method.
#[derive(Debug)]
pub(crate) struct Codec {
    /// The usual name, which is also the name of the Cargo feature.
    pub name: &'static str,
    /// The extensions of its files, without the dot. The backup tools write the first.
    pub extensions: &'static [&'static str],
    /// The extensions that stand for both tar and this method.
    pub tar_extensions: &'static [&'static str],
    /// Recognizes a file by its first eight bytes. Without this, only the extension can tell.
    has_magic: Option<fn(&[u8]) -> bool>,
    /// The shell command that decompresses standard input.
    pub command: &'static str,
    /// This is `None` if the feature is off.
    pub decoder: Option<Decoder>,
}

macro_rules! decoder {
    ($feature:literal, $frame:ident) => {{
        #[cfg(feature = $feature)]
        let decoder = Some(super::decoders::frames::<super::decoders::$frame> as Decoder);
        #[cfg(not(feature = $feature))]
        let decoder = None;
        decoder
    }};
}

pub(crate) static CODECS: [Codec; 8] = [
    Codec {
        name: "zstd",
        extensions: &["zst", "zstd"],
        tar_extensions: &["tzst"],
        has_magic: Some(|head| head.starts_with(b"\x28\xB5\x2F\xFD")),
        command: "zstd -dc --long=31",
        decoder: decoder!("zstd", Zstd),
    },
    Codec {
        name: "lz4",
        extensions: &["lz4"],
        tar_extensions: &[],
        has_magic: Some(|head| head.starts_with(b"\x04\x22\x4D\x18")),
        command: "lz4 -dc",
        decoder: decoder!("lz4", Lz4),
    },
    Codec {
        name: "gzip",
        extensions: &["gz", "gzip"],
        tar_extensions: &["tgz"],
        has_magic: Some(|head| head.starts_with(b"\x1F\x8B\x08")),
        command: "gzip -dc",
        decoder: decoder!("gzip", Gzip),
    },
    Codec {
        name: "bzip2",
        extensions: &["bz2"],
        tar_extensions: &["tbz2"],
        has_magic: Some(|head| {
            matches!(head, [b'B', b'Z', b'h', b'1'..=b'9', b'1', b'A', b'Y', b'&'])
        }),
        command: "bzip2 -dc",
        decoder: decoder!("bzip2", Bzip2),
    },
    Codec {
        name: "xz",
        extensions: &["xz"],
        tar_extensions: &["txz"],
        has_magic: Some(|head| head.starts_with(b"\xFD7zXZ\0")),
        command: "xz -dc",
        decoder: decoder!("xz", Xz),
    },
    // The usual first bytes of lzma are also those of a page whose LSN begins with 5D.
    Codec {
        name: "lzma",
        extensions: &["lzma"],
        tar_extensions: &[],
        has_magic: None,
        command: "xz -dc --format=lzma",
        decoder: decoder!("lzma", Lzma),
    },
    Codec {
        name: "brotli",
        extensions: &["br"],
        tar_extensions: &[],
        has_magic: None,
        command: "brotli -dc",
        decoder: decoder!("brotli", Brotli),
    },
    Codec {
        name: "snappy",
        extensions: &["snappy", "sz"],
        tar_extensions: &[],
        has_magic: Some(|head| head == b"\xFF\x06\0\0sNaP"),
        command: "snzip -dc",
        decoder: decoder!("snappy", Snappy),
    },
];

/// Deflate with the short header of zlib, which pgBackRest uses in bundles in place of gzip.
static ZLIB: Codec = Codec {
    name: "gzip",
    extensions: &[],
    tar_extensions: &[],
    has_magic: None,
    command: "pigz -dzc",
    decoder: decoder!("gzip", Zlib),
};

/// `pzstd` writes one skippable frame before each frame, so even two in a row are rare.
const MAX_LEADING_SKIPPABLE_FRAMES: usize = 16;

impl Codec {
    /// Recognizes the compression of the file at `path`. Its name counts only for a method that has
    /// no magic number, because people rename files and Barman gives its WAL no extension.
    pub fn of(file: &FileSpan, path: &Path) -> io::Result<Option<&'static Self>> {
        let mut offset = 0;
        for _ in 0..MAX_LEADING_SKIPPABLE_FRAMES {
            let head = file.read(offset..offset + 8)?;
            if let Some(codec) = CODECS.iter().find(|it| it.has_magic.is_some_and(|is| is(&head))) {
                return Ok(Some(codec));
            }
            let Some(size) = head.try_into().ok().and_then(skippable_size) else { break };
            offset += 8 + size;
        }
        let named = path.extension().and_then(|it| Self::of_extension(it.to_str()?));
        Ok(named.filter(|it| it.has_magic.is_none() && file.size() > 0))
    }

    /// Returns the method that an extension stands for, given without the dot.
    pub fn of_extension(extension: &str) -> Option<&'static Self> {
        CODECS.iter().find(|it| it.extensions.contains(&extension))
    }

    /// Returns the method that pgBackRest uses for its raw form, which has less overhead.
    pub fn raw(&'static self) -> &'static Self {
        if self.name == ZLIB.name { &ZLIB } else { self }
    }
}
