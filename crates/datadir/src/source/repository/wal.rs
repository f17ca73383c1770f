//! Reads the WAL archive of a repository.
//!
//! | Tool | Path of a segment |
//! |---|---|
//! | pgBackRest | `FIRST16/SEGMENT-SHA1.EXT` |
//! | WAL-G | `SEGMENT.EXT` |
//! | Barman | `FIRST16/SEGMENT`; barman-cloud adds `.EXT` |
//!
//! `FIRST16` is the first 16 digits of the segment's name. All three tools keep the timeline
//! history files in the top folder.

use std::collections::BTreeMap;
use std::io::{self, BufRead};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use pagefile::span::Fault;
use pagefile::{FileSpan, ProblemKind, ScanOptions};
use sha1::{Digest, Sha1};

use crate::source::compression::{Compression, Packing};
use crate::source::encryption::Cipher;
use crate::source::error::is_about_contents;
use crate::source::spool::Spool;
use crate::source::storage::Storage;
use crate::source::tar::is_wal;
use crate::source::wal::MAX_SEGMENT_BYTES;

/// A folder of segments is named after the timeline and the high half of the LSN.
const FOLDER_DIGITS: usize = 16;
const TIMELINE_DIGITS: usize = 8;
const SEGMENT_DIGITS: usize = 24;
/// The length of `-SHA1` in the name of a pgBackRest segment.
const CHECKSUM_SUFFIX_LEN: usize = 41;

#[derive(Clone, Debug)]
pub(crate) struct WalArchive {
    storage: Storage,
    pub folder: PathBuf,
    /// The names of the first and the last segment that the backup needs, where they are known.
    needed: [Option<String>; 2],
    cipher: Option<Cipher>,
    /// The shell command that restores the backup, for messages about unsupported formats.
    restore: Option<String>,
    /// If the path of a file can be predicted, the extension that it probably has.
    expected_extension: Option<&'static str>,
    listing: OnceLock<Listing>,
}

/// The paths of stored files, by the names that the server gave them.
type Listing = BTreeMap<String, PathBuf>;

/// The parts of a stored file's name.
struct Name<'a> {
    /// The name that the server gave the file.
    plain: &'a str,
    checksum: Option<&'a str>,
    extension: &'a str,
}

impl<'a> Name<'a> {
    /// Returns `None` for other files, such as a partial segment or a backup history file.
    fn parse(stored: &'a str) -> Option<Self> {
        let lengths = ["00000002.history".len(), SEGMENT_DIGITS];
        let mut splits = lengths.into_iter().filter_map(|len| stored.split_at_checked(len));
        let (plain, rest) = splits.find(|(plain, _)| is_wal(plain))?;
        let (checksum, extension) = rest.split_once('.').unwrap_or((rest, ""));
        let is_valid = matches!(checksum.len(), 0 | CHECKSUM_SUFFIX_LEN)
            && !extension.contains('.')
            && extension != "partial";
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
        let needed = needed.map(|name| name.filter(|it| it.len() == SEGMENT_DIGITS && is_wal(it)));
        Self {
            storage: storage.clone(),
            folder,
            needed,
            cipher,
            restore: None,
            expected_extension: None,
            listing: OnceLock::new(),
        }
    }

    pub fn restored_by(self, command: &str) -> Self {
        Self { restore: Some(command.to_owned()), ..self }
    }

    /// Looks for each file at `NAME.extension` first, and lists the archive only if it is not
    /// there. WAL-G keeps all segments in one folder, which can have hundreds of thousands.
    pub fn with_expected_extension(self, extension: &'static str) -> Self {
        Self { expected_extension: Some(extension), ..self }
    }

    /// Returns names for [`WalFiles::names`](crate::source::WalFiles::names).
    pub fn names(&self) -> io::Result<Vec<String>> {
        match &self.needed[0] {
            Some(first) if self.find_expected(first)?.is_some() => Ok(vec![first.clone()]),
            _ => Ok(self.listing()?.keys().cloned().collect()),
        }
    }

    fn find_expected(&self, name: &str) -> io::Result<Option<(PathBuf, FileSpan)>> {
        let Some(extension) = self.expected_extension else { return Ok(None) };
        let dot = if extension.is_empty() { "" } else { "." };
        let path = self.folder.join(format!("{name}{dot}{extension}"));
        match self.storage.find_without_listing(&path) {
            Ok(file) => Ok(Some((path, file))),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error),
        }
    }

    fn listing(&self) -> io::Result<&Listing> {
        match self.listing.get() {
            Some(listing) => Ok(listing),
            None => self.list().map(|listing| self.listing.get_or_init(|| listing)),
        }
    }

    /// Lists the timeline history files, and the segments in the folders that the backup needs.
    fn list(&self) -> io::Result<Listing> {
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

    /// Returns the unpacked contents of the file that the server called `name`, if there is one.
    pub fn open(
        &self,
        name: &str,
        spool: &Spool,
        options: &ScanOptions,
    ) -> io::Result<Option<FileSpan>> {
        let (path, file) = match self.find_expected(name)? {
            Some(found) => found,
            None => match self.listing()?.get(name) {
                Some(path) => (path.clone(), self.storage.find(path)?),
                None => return Ok(None),
            },
        };
        self.unpack(&path, file, spool, options).map(Some).map_err(|error| match error.kind() {
            io::ErrorKind::Unsupported => error,
            _ if is_about_contents(&error) => {
                Fault::error(ProblemKind::Wal, format!("{} is damaged: {error}", path.display()))
            }
            _ => error,
        })
    }

    fn unpack(
        &self,
        path: &Path,
        file: FileSpan,
        spool: &Spool,
        options: &ScanOptions,
    ) -> io::Result<FileSpan> {
        let name = path.file_name().and_then(|name| Name::parse(name.to_str()?));
        let name = name.ok_or(io::ErrorKind::NotFound)?;
        let compression = match (name.extension, &self.cipher) {
            ("", None) => match unsupported_format(&file.read(0..16)?) {
                Some(format) => return Err(self.unsupported(path, format)),
                None => Compression::of(&file)?,
            },
            (extension, _) => {
                Compression::of_extension(extension).map_err(|it| self.unsupported(path, it))?
            }
        };
        let file = match (Packing { compression, cipher: self.cipher.clone() }) {
            // Replay reads each page image separately, so a remote file is copied too.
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
                return Err(io::Error::other("its SHA-1 differs from the one in its name"));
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

/// Recognizes unsupported formats by their first bytes, because Barman's file names do not show
/// them. No plain segment matches, as its second byte is 0xD0 or 0xD1.
fn unsupported_format(head: &[u8]) -> Option<&'static str> {
    match head {
        [0xFD, b'7', b'z', b'X', b'Z', 0, ..] => Some("xz"),
        [0xFF, 6, 0, 0, b's', b'N', ..] => Some("snappy"),
        // This is an OpenPGP packet of version 3 with a session key for a public key.
        [0x84, _, 3, ..] | [0x85, ..=4, _, 3, ..] => Some("GnuPG"),
        _ => None,
    }
}
