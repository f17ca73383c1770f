//! The WAL archive of a repository.
//!
//! | Tool | A segment is |
//! |---|---|
//! | pgBackRest | `FIRST16/SEGMENT-SHA1.EXT` |
//! | WAL-G | `SEGMENT.EXT` |
//! | Barman | `FIRST16/SEGMENT`, with an extension only in the cloud |
//!
//! The histories of timelines lie at the top in all three.

use std::collections::BTreeMap;
use std::io::{self, BufRead};
use std::path::{Path, PathBuf};

use pagefile::span::Fault;
use pagefile::{FileSpan, ProblemKind, ScanOptions};
use sha1::{Digest, Sha1};

use crate::compression::{Compression, Packing};
use crate::encryption::Cipher;
use crate::error::is_about_contents;
use crate::spool::Spool;
use crate::storage::Storage;
use crate::tar::is_wal;
use crate::wal::MAX_SEGMENT_BYTES;

/// A timeline and the high half of a position, which name a folder of segments.
const FOLDER_DIGITS: usize = 16;
const TIMELINE_DIGITS: usize = 8;

#[derive(Clone, Debug)]
pub(crate) struct WalArchive {
    storage: Storage,
    pub folder: PathBuf,
    /// The names of the first and the last segment that the backup needs, where they are known.
    needed: [Option<String>; 2],
    cipher: Option<Cipher>,
    /// The line for the shell that gets the WAL if we cannot.
    restore: Option<String>,
}

/// The parts of a stored file's name.
struct Name<'a> {
    /// As the server called it.
    plain: &'a str,
    checksum: Option<&'a str>,
    extension: &'a str,
}

impl<'a> Name<'a> {
    /// `None` for anything else, such as a partial segment or a backup's history.
    fn parse(stored: &'a str) -> Option<Self> {
        let lengths = ["00000002.history".len(), 24];
        let mut splits = lengths.into_iter().filter_map(|len| stored.split_at_checked(len));
        let (plain, rest) = splits.find(|(plain, _)| is_wal(plain))?;
        let (checksum, extension) = rest.split_once('.').unwrap_or((rest, ""));
        let is_valid =
            matches!(checksum.len(), 0 | 41) && !extension.contains('.') && extension != "partial";
        is_valid.then(|| Self { plain, checksum: checksum.strip_prefix('-'), extension })
    }
}

impl WalArchive {
    pub fn new(
        storage: &Storage,
        folder: PathBuf,
        needed: [Option<String>; 2],
        cipher: Option<Cipher>,
    ) -> Self {
        let needed = needed.map(|name| name.filter(|it| it.len() == 24 && is_wal(it)));
        Self { storage: storage.clone(), folder, needed, cipher, restore: None }
    }

    pub fn restored_by(self, command: &str) -> Self {
        Self { restore: Some(command.to_owned()), ..self }
    }

    /// The paths of the histories, and of the segments in the folders that the backup needs.
    pub fn list(&self) -> io::Result<BTreeMap<String, PathBuf>> {
        let top = self.storage.list_or_empty(&self.folder)?;
        let mut files = BTreeMap::new();
        let mut add = |folder: &Path, names: &[String]| {
            for stored in names {
                files.extend(
                    Name::parse(stored).map(|it| (it.plain.to_owned(), folder.join(stored))),
                );
            }
        };
        add(&self.folder, &top.files);
        let [first, last] =
            self.needed.each_ref().map(|it| it.as_ref()?.get(TIMELINE_DIGITS..FOLDER_DIGITS));
        for name in top.folders.iter().filter(|name| name.len() == FOLDER_DIGITS) {
            let position = name.get(TIMELINE_DIGITS..);
            if position >= first && (last.is_none() || position <= last) {
                let folder = self.folder.join(name);
                add(&folder, &self.storage.list_or_empty(&folder)?.files);
            }
        }
        Ok(files)
    }

    /// The plain bytes of a file that [`Self::list`] has named.
    pub fn open(&self, path: &Path, spool: &Spool, options: &ScanOptions) -> io::Result<FileSpan> {
        self.unpack(path, spool, options).map_err(|error| match error.kind() {
            io::ErrorKind::Unsupported => error,
            _ if is_about_contents(&error) => {
                Fault::error(ProblemKind::Wal, format!("{} is damaged: {error}", path.display()))
            }
            _ => error,
        })
    }

    fn unpack(&self, path: &Path, spool: &Spool, options: &ScanOptions) -> io::Result<FileSpan> {
        let name = path.file_name().and_then(|name| Name::parse(name.to_str()?));
        let name = name.ok_or(io::ErrorKind::NotFound)?;
        let file = self.storage.find(path)?;
        let compression = match (name.extension, &self.cipher) {
            ("", None) => match unread_format(&file.read(0..16)?) {
                Some(format) => return Err(self.unsupported(path, format)),
                None => Compression::of(&file)?,
            },
            (extension, _) => {
                Compression::of_extension(extension).map_err(|it| self.unsupported(path, it))?
            }
        };
        let file = match (Packing { compression, cipher: self.cipher.clone() }) {
            // Replay comes back for each page image, which must not cost a request.
            packing if packing.is_plain() && !file.is_remote() => file,
            packing => spool.copy_all(
                MAX_SEGMENT_BYTES,
                &mut packing.unpack(Box::new(file.reader(options)))?,
            )?,
        };
        if let Some(expected) = name.checksum {
            let (mut reader, mut digest) = (file.reader(&ScanOptions::new()), Sha1::new());
            while let bytes @ [_, ..] = reader.fill_buf()? {
                digest.update(bytes);
                let len = bytes.len();
                reader.consume(len);
            }
            if hex::encode(digest.finalize()) != expected {
                return Err(io::Error::other("it does not have the SHA-1 that its name gives"));
            }
        }
        Ok(file)
    }

    fn unsupported(&self, path: &Path, format: &str) -> io::Error {
        let restore = self.restore.as_ref().map(|it| format!("; restore the backup with: {it}"));
        let message = format!(
            "{} uses {format}, which pgscan does not read{}",
            path.display(),
            restore.unwrap_or_default()
        );
        io::Error::new(io::ErrorKind::Unsupported, message)
    }
}

/// Barman's names do not show how a segment is stored. A plain one has 0xD1 or 0xD0 as its second byte.
fn unread_format(head: &[u8]) -> Option<&'static str> {
    match head {
        [0xFD, b'7', b'z', b'X', b'Z', 0, ..] => Some("xz"),
        [0xFF, 6, 0, 0, b's', b'N', ..] => Some("snappy"),
        // A packet with a session key for a public key, in version 3.
        [0x84, _, 3, ..] | [0x85, ..=4, _, 3, ..] => Some("GnuPG"),
        _ => None,
    }
}
