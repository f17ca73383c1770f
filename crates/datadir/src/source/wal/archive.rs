//! The WAL archive of a repository.
//!
//! | Tool | Path of a segment |
//! |---|---|
//! | pgBackRest | `FIRST16/SEGMENT-SHA1.EXT` |
//! | WAL-G | `SEGMENT.EXT` |
//! | Barman | `FIRST16/SEGMENT`; barman-cloud adds `.EXT` |
//!
//! `FIRST16` is the first 16 digits of the segment's name. All three tools keep the timeline
//! history files in the top folder. Barman receives files in the folders `incoming` and `streaming`,
//! and moves them into its archive later.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::thread;
use std::time::Duration;

use pagefile::span::Fault;
use pagefile::{FileSpan, Lsn, ProblemKind, ScanOptions};
use sha1::{Digest, Sha1};

use super::{copy, is_later, server_name, unpack};
use crate::error::{at_path, is_about_contents};
use crate::source::codec::Codec;
use crate::source::packing::{AES_MAGIC, Cipher, Packing};
use crate::source::paths::{FolderListing, is_wal};
use crate::source::store::{Store, is_url};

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
    /// The folders with files that wait to be moved into the archive, in order of preference.
    pub waiting: Vec<PathBuf>,
    /// Whether the tool's own records say that the files belong in this folder.
    pub is_known_to_be_here: bool,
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
    /// The files that are outside the archive and may still grow, and whether each is named as
    /// partial.
    waiting: BTreeMap<String, (bool, PathBuf)>,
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

    /// Like [`Self::new`], for a copy of which only the place where replay starts is known.
    pub fn from_lsn(store: &Store, folder: PathBuf, start: Lsn, cipher: Option<Cipher>) -> Self {
        // Only the digits in the middle, which name a folder, are looked at.
        let first = format!("00000000{:08X}00000000", start.0 >> 32);
        Self::new(store, folder, [Some(first), None], cipher)
    }

    /// Lets an object store begin to list the folders in which the backup's WAL starts.
    pub fn announce(&self) {
        let first = self.needed[0].as_ref().map(|it| self.folder.join(&it[..FOLDER_DIGITS]));
        self.store.announce_folders(first.into_iter().chain([self.folder.clone()]));
    }

    /// Returns whether a folder with these names is an archive, and not a plain folder of WAL files.
    pub fn has_layout(names: &FolderListing) -> bool {
        let is_hexadecimal = |name: &String| name.bytes().all(|it| it.is_ascii_hexdigit());
        let has_checksum =
            |name: &String| StoredName::parse(name).and_then(|it| it.checksum).is_some();
        names.folders.iter().any(|name| name.len() == FOLDER_DIGITS && is_hexadecimal(name))
            || names.files.iter().any(has_checksum)
    }

    /// Returns whether the archive's folder is absent or empty. The archive is then probably
    /// somewhere else, or on a disk that is not mounted.
    pub fn is_elsewhere(&self) -> bool {
        !self.is_known_to_be_here
            && self.store.list_or_empty(&self.folder).is_ok_and(|it| it.is_empty())
    }

    /// Returns the same archive with all its files from the backup's start on, except for partial
    /// ones, which a default restore does not read. `timeline` is that of the backup.
    pub fn to_its_end(&self, timeline: u32) -> Self {
        let (needed, last_timeline) = ([self.needed[0].clone(), None], Some(timeline));
        let (expected_extension, listing) = (None, OnceLock::new());
        Self { needed, last_timeline, expected_extension, listing, ..self.clone() }
    }

    /// Whether the tool was storing this segment when the archive was listed.
    pub(super) fn is_arriving(&self, name: &str) -> bool {
        match self.listing() {
            Ok(listed) if !listed.finished.contains_key(name) => {
                listed.waiting.contains_key(name)
                    || listed.arriving.contains(name)
                    || self.has_arrived(name)
            }
            _ => false,
        }
    }

    /// Returns whether the archive itself has a segment that comes after `name`.
    pub(super) fn goes_past(&self, name: &str) -> bool {
        let all = self.to_its_end(u32::MAX).list();
        all.is_ok_and(|all| all.finished.keys().any(|it| is_later(it, name)))
    }

    /// Returns whether the archive was listed, and has the whole file `name`.
    pub(super) fn has_whole(&self, name: &str) -> bool {
        self.listing.get().is_some_and(|listed| {
            listed.finished.contains_key(name) || listed.waiting.get(name).is_some_and(|it| !it.0)
        })
    }

    /// Returns the path of the file `name`, if there is only a partial one.
    pub(super) fn partial(&self, name: &str) -> Option<&Path> {
        let (is_partial, path) = self.listing.get()?.waiting.get(name)?;
        is_partial.then_some(path)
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
            _ => {
                let StoredPaths { finished, waiting, .. } = self.listing()?;
                Ok(finished.keys().chain(waiting.keys()).cloned().collect())
            }
        }
    }

    fn find_expected(&self, name: &str) -> io::Result<Option<(PathBuf, FileSpan)>> {
        let Some(extension) = self.expected_extension else { return Ok(None) };
        let dot = if extension.is_empty() { "" } else { "." };
        let path = self.folder.join(format!("{name}{dot}{extension}"));
        match self.store.find_without_listing(&path) {
            Ok(file) => Ok(Some((path, file))),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(at_path(&self.folder, error)),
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
        let list = |folder: &Path| self.store.list_or_empty(folder);
        let mut files = StoredPaths::default();
        // These come first, so that a file which is moved in the meantime is seen in the archive.
        for folder in &self.waiting {
            for stored in list(folder)?.files {
                let is_wanted =
                    |&(_, is_partial): &(&str, bool)| !is_partial || self.last_timeline.is_none();
                let Some((name, is_partial)) = server_name(&stored).filter(is_wanted) else {
                    continue;
                };
                if files.waiting.get(name).is_none_or(|known| known.0 && !is_partial) {
                    files.waiting.insert(name.to_owned(), (is_partial, folder.join(&stored)));
                }
            }
        }
        let top = list(&self.folder)?;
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
        let is_needed = |name: &&String| {
            let position = name.get(TIMELINE_DIGITS..);
            let timeline =
                name.get(..TIMELINE_DIGITS).and_then(|it| u32::from_str_radix(it, 16).ok());
            let is_later = self.last_timeline.is_some_and(|last| timeline > Some(last));
            name.len() == FOLDER_DIGITS
                && (is_later || position >= first && (last.is_none() || position <= last))
        };
        let folders = top.folders.iter().filter(is_needed).map(|name| self.folder.join(name));
        self.store.announce_folders(folders.clone());
        for folder in folders {
            add(&folder, &list(&folder)?.files);
        }
        files.waiting.retain(|name, _| !files.finished.contains_key(name));
        Ok(files)
    }

    /// Finds the file that the server called `name`.
    fn find(&self, name: &str) -> io::Result<Option<(PathBuf, FileSpan)>> {
        if let Some(found) = self.find_expected(name)? {
            return Ok(Some(found));
        }
        let listed = self.listing()?;
        if listed.duplicates.contains(name) {
            return Err(Fault::error(ProblemKind::Wal, "the archive has several files for it"));
        } else if let Some((_, path)) = listed.waiting.get(name) {
            return self.take_waiting(name, path);
        }
        let path = listed.finished.get(name);
        path.map(|path| Ok((path.clone(), self.store.find(path)?))).transpose()
    }

    /// A waiting file can be renamed or moved at any moment, so it is copied at once, and is looked
    /// for again if it is gone.
    fn take_waiting(&self, name: &str, path: &Path) -> io::Result<Option<(PathBuf, FileSpan)>> {
        match self.store.find(path).and_then(|file| copy(file.reader(&ScanOptions::new()))) {
            Err(_) if !self.store.exists(path) => {
                let now = Self { listing: OnceLock::new(), ..self.clone() };
                let is_same = now.listing()?.waiting.get(name).is_some_and(|it| it.1 == path);
                if is_same { Ok(None) } else { now.find(name) }
            }
            file => Ok(Some((path.to_owned(), file?))),
        }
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
        let (checksum, extension) =
            stored_name(path).map_or((None, ""), |it| (it.checksum, it.extension));
        // Only Barman compresses a file without saying so in its name.
        if extension.is_empty() && checksum.is_none() && self.cipher.is_none() {
            return packing_of(file, path, restore);
        } else if self.cipher.is_none()
            && !self.is_known_to_be_here
            && checksum.is_some()
            && file.read(0..AES_MAGIC.len() as u64)? == AES_MAGIC
        {
            let message = format!(
                "{} is encrypted, and the archive.info that has its key is not in the folder above \
                 the archive",
                path.display()
            );
            return Err(io::Error::new(io::ErrorKind::Unsupported, message));
        }
        match Codec::of_extension(extension) {
            None if !extension.is_empty() => Err(unsupported(path, extension, restore)),
            compression => Ok(Packing { compression, cipher: self.cipher.clone() }),
        }
    }

    fn unpack(&self, path: &Path, file: FileSpan, options: &ScanOptions) -> io::Result<FileSpan> {
        let packing = self.packing(path, &file)?;
        let file = unpack(file, &packing, options)?;
        if let Some(expected) = stored_name(path).and_then(|it| it.checksum) {
            let mut digest = Sha1::new();
            io::copy(&mut file.reader(&ScanOptions::new()), &mut digest)?;
            if hex::encode(digest.finalize()) != expected {
                return Err(io::Error::other("its SHA-1 differs from the one in its name"));
            }
        }
        Ok(file)
    }
}

fn stored_name(path: &Path) -> Option<StoredName<'_>> {
    StoredName::parse(path.file_name()?.to_str()?)
}

/// Recognizes the compression of a WAL file from its first bytes. `restore` is the shell command
/// that restores the backup.
pub(super) fn packing_of(
    file: &FileSpan,
    path: &Path,
    restore: Option<&str>,
) -> io::Result<Packing> {
    match file.read(0..4)?[..] {
        // This is an OpenPGP packet of version 3 with a session key for a public key. Barman's file
        // names do not show that.
        [0x84, _, 3, _] | [0x85, ..=4, _, 3] => Err(unsupported(path, "GnuPG", restore)),
        _ => Packing::of(file, path),
    }
}

fn unsupported(path: &Path, format: &str, restore: Option<&str>) -> io::Error {
    let mut message = format!("{} uses {format}, which pgscan does not read", path.display());
    message.extend(restore.map(|it| format!("; restore the backup with: {it}")));
    io::Error::new(io::ErrorKind::Unsupported, message)
}
