//! The WAL archive of a repository.
//!
//! | Tool | Path of a segment |
//! |---|---|
//! | pgBackRest | `FIRST16/SEGMENT-SHA1.EXT` |
//! | WAL-G | `SEGMENT.EXT` |
//! | Barman | `FIRST16/SEGMENT`; barman-cloud adds `.EXT` |
//!
//! `FIRST16` is the first 16 digits of the segment's name. All three tools keep the timeline
//! history files in the top folder.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::thread;
use std::time::Duration;

use pagefile::span::Fault;
use pagefile::{FileSpan, ProblemKind, ScanOptions};
use sha1::{Digest, Sha1};

use super::unpack;
use crate::error::is_about_contents;
use crate::source::packing::{Cipher, Compression, Packing};
use crate::source::paths::{is_url, is_wal};
use crate::source::store::Store;

/// A folder of segments is named after the timeline and the high half of the LSN.
const FOLDER_DIGITS: usize = 16;
const TIMELINE_DIGITS: usize = 8;
const SEGMENT_DIGITS: usize = 24;
/// The length of `-SHA1` in the name of a pgBackRest segment.
const CHECKSUM_SUFFIX_LEN: usize = 41;
/// The time in which the upload of a segment is expected to end, once a later one has ended.
const UPLOAD_TIME: Duration = Duration::from_secs(5);

/// The WAL archive of a repository.
#[derive(Clone, Debug, Default)]
pub(crate) struct WalArchive {
    store: Store,
    pub folder: PathBuf,
    /// The names of the first and the last segment that the backup needs, where they are known.
    needed: [Option<String>; 2],
    /// All segments of the timelines after this one are listed too.
    last_timeline: Option<u32>,
    cipher: Option<Cipher>,
    /// The shell command that restores the backup, for messages about unsupported formats.
    pub restore: Option<String>,
    /// If this is set, a file is looked for at `NAME.extension` first, and the archive is listed
    /// only if it is not there. WAL-G keeps all segments in one folder, which can have very many.
    pub expected_extension: Option<&'static str>,
    listing: OnceLock<StoredPaths>,
}

/// The files of an archive, by the names that the server gave them.
#[derive(Clone, Debug, Default)]
struct StoredPaths {
    finished: BTreeMap<String, PathBuf>,
    /// The segments that have a temporary file.
    arriving: BTreeSet<String>,
    /// The segments that pgBackRest refuses to fetch, because it has several files for each.
    duplicates: BTreeSet<String>,
}

/// The parts of a stored file's name.
struct StoredName<'a> {
    /// The name that the server gave the file.
    plain: &'a str,
    checksum: Option<&'a str>,
    extension: &'a str,
}

impl<'a> StoredName<'a> {
    /// Returns `None` for other files, such as a partial segment or a backup history file.
    fn parse(stored: &'a str) -> Option<Self> {
        let lengths = ["00000002.history".len(), SEGMENT_DIGITS];
        let mut splits = lengths.into_iter().filter_map(|len| stored.split_at_checked(len));
        let (plain, rest) = splits.find(|(plain, _)| is_wal(plain))?;
        let (checksum, extension) = rest.split_once('.').unwrap_or((rest, ""));
        let is_valid = matches!(checksum.len(), 0 | CHECKSUM_SUFFIX_LEN)
            && !extension.contains('.')
            && !matches!(extension, "partial" | "tmp");
        is_valid.then(|| Self { plain, checksum: checksum.strip_prefix('-'), extension })
    }
}

impl WalArchive {
    pub fn new(
        store: &Store,
        folder: PathBuf,
        needed: [Option<String>; 2],
        cipher: Option<Cipher>,
    ) -> Self {
        let needed = needed.map(|name| name.filter(|it| it.len() == SEGMENT_DIGITS && is_wal(it)));
        Self { store: store.clone(), folder, needed, cipher, ..Self::default() }
    }

    /// Returns the same archive with all its files from the backup's start on. `timeline` is that of
    /// the backup.
    pub fn to_its_end(&self, timeline: u32) -> Self {
        let (needed, last_timeline) = ([self.needed[0].clone(), None], Some(timeline));
        let (expected_extension, listing) = (None, OnceLock::new());
        Self { needed, last_timeline, expected_extension, listing, ..self.clone() }
    }

    /// Whether the tool was storing this segment when the archive was listed.
    pub(super) fn is_arriving(&self, name: &str) -> bool {
        match self.listing() {
            Ok(listed) if !listed.finished.contains_key(name) => {
                listed.arriving.contains(name) || self.has_arrived(name)
            }
            _ => false,
        }
    }

    /// An object store does not show an upload until it is complete, so this waits for that.
    fn has_arrived(&self, name: &str) -> bool {
        if is_url(&self.folder) {
            thread::sleep(UPLOAD_TIME);
            self.store.forget_listings(&self.folder);
        }
        self.list().is_ok_and(|listed| listed.finished.contains_key(name))
    }

    /// Returns names for [`wal::WalSource::names`].
    pub(super) fn names(&self) -> io::Result<Vec<String>> {
        match &self.needed[0] {
            Some(first) if self.find_expected(first)?.is_some() => Ok(vec![first.clone()]),
            _ => Ok(self.listing()?.finished.keys().cloned().collect()),
        }
    }

    fn find_expected(&self, name: &str) -> io::Result<Option<(PathBuf, FileSpan)>> {
        let Some(extension) = self.expected_extension else { return Ok(None) };
        let dot = if extension.is_empty() { "" } else { "." };
        let path = self.folder.join(format!("{name}{dot}{extension}"));
        match self.store.find_without_listing(&path) {
            Ok(file) => Ok(Some((path, file))),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error),
        }
    }

    fn listing(&self) -> io::Result<&StoredPaths> {
        match self.listing.get() {
            Some(listing) => Ok(listing),
            None => self.list().map(|listing| self.listing.get_or_init(|| listing)),
        }
    }

    /// Lists the timeline history files, and the segments in the folders that the backup needs.
    fn list(&self) -> io::Result<StoredPaths> {
        let top = self.store.list_or_empty(&self.folder)?;
        let mut files = StoredPaths::default();
        let mut add = |folder: &Path, names: &[String]| {
            for stored in names {
                if let Some(name) = StoredName::parse(stored) {
                    let other = files.finished.insert(name.plain.to_owned(), folder.join(stored));
                    if other.is_some() && name.checksum.is_some() {
                        files.duplicates.insert(name.plain.to_owned());
                    }
                } else if stored.ends_with(".tmp") {
                    files.arriving.extend(stored.get(..SEGMENT_DIGITS).map(str::to_owned));
                }
            }
        };
        add(&self.folder, &top.files);
        let [first, last] =
            self.needed.each_ref().map(|it| it.as_ref()?.get(TIMELINE_DIGITS..FOLDER_DIGITS));
        for name in top.folders.iter().filter(|name| name.len() == FOLDER_DIGITS) {
            let position = name.get(TIMELINE_DIGITS..);
            let timeline =
                name.get(..TIMELINE_DIGITS).and_then(|it| u32::from_str_radix(it, 16).ok());
            let is_later = self.last_timeline.is_some_and(|last| timeline > Some(last));
            if is_later || position >= first && (last.is_none() || position <= last) {
                let folder = self.folder.join(name);
                add(&folder, &self.store.list_or_empty(&folder)?.files);
            }
        }
        Ok(files)
    }

    /// Finds the file that the server called `name`.
    fn find(&self, name: &str) -> io::Result<Option<(PathBuf, FileSpan)>> {
        if let Some(found) = self.find_expected(name)? {
            return Ok(Some(found));
        }
        if self.listing()?.duplicates.contains(name) {
            return Err(Fault::error(ProblemKind::Wal, "the archive has several files for it"));
        }
        let path = self.listing()?.finished.get(name);
        path.map(|path| Ok((path.clone(), self.store.find(path)?))).transpose()
    }

    /// Returns the unpacked contents of the file that the server called `name`, if there is one.
    pub(super) fn open(&self, name: &str, options: &ScanOptions) -> io::Result<Option<FileSpan>> {
        let Some((path, file)) = self.find(name)? else { return Ok(None) };
        self.unpack(&path, file, options).map(Some).map_err(|error| match error.kind() {
            kind if kind != io::ErrorKind::Unsupported && is_about_contents(&error) => {
                Fault::error(ProblemKind::Wal, format!("{} is damaged: {error}", path.display()))
            }
            _ => error,
        })
    }

    /// Like [`Self::open`], but unpacks the file while it is read. The SHA-1 in its name is not
    /// verified. A restore does not verify it either, and each record has a CRC of its own.
    pub(super) fn stream(
        &self,
        name: &str,
        options: &ScanOptions,
    ) -> io::Result<Option<Box<dyn Read + Send>>> {
        let Some((path, file)) = self.find(name)? else { return Ok(None) };
        self.packing(&path, &file)?.unpack(Box::new(file.reader(options))).map(Some)
    }

    fn packing(&self, path: &Path, file: &FileSpan) -> io::Result<Packing> {
        let restore = self.restore.as_deref();
        let StoredName { checksum, extension, .. } = stored_name(path)?;
        // Only Barman compresses a file without saying so in its name.
        if extension.is_empty() && checksum.is_none() && self.cipher.is_none() {
            return packing_of(file, path, restore);
        }
        let compression = Compression::of_extension(extension);
        let compression = compression.map_err(|format| unsupported(path, format, restore))?;
        Ok(Packing { compression, cipher: self.cipher.clone() })
    }

    fn unpack(&self, path: &Path, file: FileSpan, options: &ScanOptions) -> io::Result<FileSpan> {
        let packing = self.packing(path, &file)?;
        let file = unpack(file, &packing, options)?;
        if let Some(expected) = stored_name(path)?.checksum {
            let mut digest = Sha1::new();
            io::copy(&mut file.reader(&ScanOptions::new()), &mut digest)?;
            if hex::encode(digest.finalize()) != expected {
                return Err(io::Error::other("its SHA-1 differs from the one in its name"));
            }
        }
        Ok(file)
    }
}

fn stored_name(path: &Path) -> io::Result<StoredName<'_>> {
    let name = path.file_name().and_then(|name| StoredName::parse(name.to_str()?));
    name.ok_or(io::ErrorKind::NotFound.into())
}

/// Recognizes the compression of a WAL file from its first bytes. `restore` is the shell command
/// that restores the backup.
pub(super) fn packing_of(
    file: &FileSpan,
    path: &Path,
    restore: Option<&str>,
) -> io::Result<Packing> {
    match unsupported_format(&file.read(0..16)?) {
        Some(format) => Err(unsupported(path, format, restore)),
        None => Packing::of(file),
    }
}

fn unsupported(path: &Path, format: &str, restore: Option<&str>) -> io::Error {
    let mut message = format!("{} uses {format}, which pgscan does not read", path.display());
    message.extend(restore.map(|it| format!("; restore the backup with: {it}")));
    io::Error::new(io::ErrorKind::Unsupported, message)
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
