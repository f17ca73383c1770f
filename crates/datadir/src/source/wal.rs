//! Finds a copy's WAL: in its `pg_wal`, in a `pg_wal.tar` beside it, in its repository, or in a
//! folder that the user names.
//!
//! The WAL archive of a repository has these paths:
//!
//! | Tool | Path of a segment |
//! |---|---|
//! | pgBackRest | `FIRST16/SEGMENT-SHA1.EXT` |
//! | WAL-G | `SEGMENT.EXT` |
//! | Barman | `FIRST16/SEGMENT`; barman-cloud adds `.EXT` |
//!
//! `FIRST16` is the first 16 digits of the segment's name. All three tools keep the timeline
//! history files in the top folder.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use pagefile::span::{Fault, Splice, Spool};
use pagefile::{FileSpan, Files, ProblemKind, ScanOptions};
use sha1::{Digest, Sha1};
use wal::WalSource;

use crate::error::{OpenCause, is_about_contents};
use crate::options::OpenOptions;
use crate::source::packing::{Cipher, Compression, Packing};
use crate::source::paths::is_wal;
use crate::source::store::Store;
use crate::source::tar::{Archive, Subtree};

/// The largest WAL segment size that `initdb` allows.
const MAX_SEGMENT_BYTES: u64 = 1 << 30;
/// A segment of the default size is unpacked in memory, and a larger one to a temporary file.
const MAX_MEMORY_BYTES: usize = 16 << 20;

/// The WAL from several places. Each file may be compressed by itself.
///
/// If several places have a file of the same name, a finished file is preferred, and then the place
/// that was added first.
#[derive(Debug, Default)]
pub(crate) struct BackupWal {
    /// Each folder, and whether its files have been prefetched.
    folders: Vec<(Arc<dyn Files>, Cell<bool>)>,
    /// For each name: whether the file is unfinished, the index of its folder, and its path there.
    files: BTreeMap<String, (bool, usize, PathBuf)>,
    /// The WAL archive of a repository, for the names that no folder has.
    archive: Option<(WalArchive, Vec<String>)>,
    /// The reason why one of the places cannot be read, if there is one.
    failure: Option<String>,
    options: ScanOptions,
}

impl BackupWal {
    pub fn new(options: &ScanOptions) -> Self {
        Self { options: options.clone(), ..Self::default() }
    }

    /// Adds a folder or a tar archive, which must exist.
    pub fn add_path(&mut self, path: &Path, options: &OpenOptions) -> Result<(), OpenCause> {
        if options.store.is_folder(path) {
            return Ok(self.add_folder(options.store.folder(path), Path::new(""))?);
        }
        match Archive::open(path, options) {
            Ok(archive) => {
                if !archive.problems.is_empty() {
                    self.add_failure(archive.problems.to_string());
                }
                self.add_folder(Arc::new(Subtree::wal(archive)), Path::new(""))?;
            }
            Err(OpenCause::NotADataDirectory(why)) => self.add_failure(why),
            Err(error) => return Err(error),
        }
        Ok(())
    }

    pub fn add_folder(&mut self, files: Arc<dyn Files>, folder: &Path) -> io::Result<()> {
        for stored in files.list(folder)? {
            let Some((name, is_partial)) = stored.to_str().and_then(server_name) else { continue };
            let file = (is_partial, self.folders.len(), folder.join(&stored));
            if self.files.get(name).is_none_or(|known| file < *known) {
                self.files.insert(name.to_owned(), file);
            }
        }
        self.folders.push((files, Cell::new(false)));
        Ok(())
    }

    pub fn add_archive(&mut self, archive: WalArchive) -> io::Result<()> {
        let names = archive.names()?;
        self.archive = Some((archive, names));
        Ok(())
    }

    /// Records why a place cannot be read. Only the first reason is kept.
    pub fn add_failure(&mut self, why: String) {
        self.failure.get_or_insert(why);
    }

    fn find(&self, name: &str, folder: usize, path: &Path) -> io::Result<FileSpan> {
        let (files, is_prefetched) = &self.folders[folder];
        if files.find(path)?.is_packed() && !is_prefetched.replace(true) {
            // The later segments will be needed too, so copy them all in one pass.
            let later = self.files.iter().filter(|(other, (_, at, _))| {
                *at == folder && (other.ends_with(".history") || other.get(8..) >= name.get(8..))
            });
            let paths: Vec<_> = later.map(|(_, (.., path))| path.clone()).collect();
            files.prefetch(&paths, &self.options)?;
        }
        files.find(path)
    }
}

/// Returns the server's name for a stored WAL file, and whether `pg_receivewal` or a promotion left
/// the file unfinished.
fn server_name(stored: &str) -> Option<(&str, bool)> {
    let unfinished = stored.strip_suffix(".partial");
    let name = unfinished.unwrap_or(stored);
    let suffixes = [".gz", ".lz4", ".zst", ".zstd", ".bz2", ".xz"];
    let name = suffixes.iter().find_map(|suffix| name.strip_suffix(suffix)).unwrap_or(name);
    let (name, is_partial) = name.strip_suffix(".partial").map_or((name, false), |it| (it, true));
    is_wal(name).then_some((name, is_partial || unfinished.is_some()))
}

/// Returns the original bytes of a WAL file. An unpacked copy takes memory or temporary space only
/// until its span is dropped, because a backup can have many gigabytes of WAL.
fn unpack(file: FileSpan, packing: &Packing, options: &ScanOptions) -> io::Result<FileSpan> {
    // Replay reads each page image separately, so a remote file is copied too.
    if packing.is_plain() && !file.is_remote() {
        return Ok(file);
    }
    let (mut plain, mut head) = (packing.unpack(Box::new(file.reader(options)))?, Vec::new());
    head.try_reserve_exact(MAX_MEMORY_BYTES + 1)?;
    if (&mut plain).take(MAX_MEMORY_BYTES as u64 + 1).read_to_end(&mut head)? > MAX_MEMORY_BYTES {
        return copy_to_temporary_file(&mut Read::chain(&head[..], plain), MAX_SEGMENT_BYTES);
    }
    head.shrink_to_fit();
    Ok(FileSpan::from_bytes(head))
}

fn copy_to_temporary_file(source: &mut dyn Read, max_bytes: u64) -> io::Result<FileSpan> {
    let (spool, mut copy, mut buffer) = (Spool::default(), Splice::new(), Vec::new());
    while source.take(128 << 10).read_to_end(&mut buffer)? > 0 {
        if copy.size() + buffer.len() as u64 > max_bytes {
            return Err(io::Error::other(format!("it unpacks to more than {max_bytes} bytes")));
        }
        spool.append_to(&mut copy, &buffer)?;
        buffer.clear();
    }
    Ok(copy.finish())
}

impl WalSource for BackupWal {
    /// For a repository, the list may be as short as the first segment that the backup needs, and
    /// `open` finds more.
    fn names(&self) -> io::Result<Vec<String>> {
        let archived = self.archive.iter().flat_map(|(_, names)| names);
        let names: BTreeSet<_> = self.files.keys().chain(archived).cloned().collect();
        match &self.failure {
            Some(why) if names.is_empty() => Err(Fault::error(ProblemKind::Wal, why)),
            _ => Ok(names.into_iter().collect()),
        }
    }

    fn open(&self, name: &str) -> io::Result<FileSpan> {
        let Some((_, folder, path)) = self.files.get(name) else {
            if let Some((archive, _)) = &self.archive
                && let Some(file) = archive.open(name, &self.options)?
            {
                return Ok(file);
            }
            return Err(match &self.failure {
                Some(why) if !name.ends_with(".history") => Fault::error(ProblemKind::Wal, why),
                _ => io::ErrorKind::NotFound.into(),
            });
        };
        let file = self.find(name, *folder, path)?;
        let packing = Packing::of(&file)?;
        unpack(file, &packing, &self.options)
    }
}

/// A folder of segments is named after the timeline and the high half of the LSN.
const FOLDER_DIGITS: usize = 16;
const TIMELINE_DIGITS: usize = 8;
const SEGMENT_DIGITS: usize = 24;
/// The length of `-SHA1` in the name of a pgBackRest segment.
const CHECKSUM_SUFFIX_LEN: usize = 41;

/// The WAL archive of a repository.
#[derive(Clone, Debug, Default)]
pub(crate) struct WalArchive {
    store: Store,
    pub folder: PathBuf,
    /// The names of the first and the last segment that the backup needs, where they are known.
    needed: [Option<String>; 2],
    cipher: Option<Cipher>,
    /// The shell command that restores the backup, for messages about unsupported formats.
    pub restore: Option<String>,
    /// If this is set, a file is looked for at `NAME.extension` first, and the archive is listed
    /// only if it is not there. WAL-G keeps all segments in one folder, which can have very many.
    pub expected_extension: Option<&'static str>,
    listing: OnceLock<StoredPaths>,
}

/// The paths of stored files, by the names that the server gave them.
type StoredPaths = BTreeMap<String, PathBuf>;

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
            && extension != "partial";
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

    /// Returns names for [`WalSource::names`].
    fn names(&self) -> io::Result<Vec<String>> {
        match &self.needed[0] {
            Some(first) if self.find_expected(first)?.is_some() => Ok(vec![first.clone()]),
            _ => Ok(self.listing()?.keys().cloned().collect()),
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
        let mut files = BTreeMap::new();
        let mut add = |folder: &Path, names: &[String]| {
            for stored in names {
                let Some(name) = StoredName::parse(stored) else { continue };
                files.insert(name.plain.to_owned(), folder.join(stored));
            }
        };
        add(&self.folder, &top.files);
        let [first, last] =
            self.needed.each_ref().map(|it| it.as_ref()?.get(TIMELINE_DIGITS..FOLDER_DIGITS));
        for name in top.folders.iter().filter(|name| name.len() == FOLDER_DIGITS) {
            let position = name.get(TIMELINE_DIGITS..);
            if position >= first && (last.is_none() || position <= last) {
                let folder = self.folder.join(name);
                add(&folder, &self.store.list_or_empty(&folder)?.files);
            }
        }
        Ok(files)
    }

    /// Returns the unpacked contents of the file that the server called `name`, if there is one.
    fn open(&self, name: &str, options: &ScanOptions) -> io::Result<Option<FileSpan>> {
        let (path, file) = match self.find_expected(name)? {
            Some(found) => found,
            None => match self.listing()?.get(name) {
                Some(path) => (path.clone(), self.store.find(path)?),
                None => return Ok(None),
            },
        };
        self.unpack(&path, file, options).map(Some).map_err(|error| match error.kind() {
            kind if kind != io::ErrorKind::Unsupported && is_about_contents(&error) => {
                Fault::error(ProblemKind::Wal, format!("{} is damaged: {error}", path.display()))
            }
            _ => error,
        })
    }

    fn unpack(&self, path: &Path, file: FileSpan, options: &ScanOptions) -> io::Result<FileSpan> {
        let name = path.file_name().and_then(|name| StoredName::parse(name.to_str()?));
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
        let file = unpack(file, &Packing { compression, cipher: self.cipher.clone() }, options)?;
        if let Some(expected) = name.checksum {
            let mut digest = Sha1::new();
            io::copy(&mut file.reader(&ScanOptions::new()), &mut digest)?;
            if hex::encode(digest.finalize()) != expected {
                return Err(io::Error::other("its SHA-1 differs from the one in its name"));
            }
        }
        Ok(file)
    }

    fn unsupported(&self, path: &Path, format: &str) -> io::Error {
        let mut message = format!("{} uses {format}, which pgscan does not read", path.display());
        message.extend(self.restore.iter().map(|it| format!("; restore the backup with: {it}")));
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

#[cfg(test)]
#[cfg(feature = "zstd")]
mod tests {
    use super::*;

    #[test]
    fn an_endless_source_is_refused_at_the_limit() {
        let error = copy_to_temporary_file(&mut io::repeat(0), 1 << 20).unwrap_err();
        assert_eq!(error.to_string(), "it unpacks to more than 1048576 bytes");
    }

    #[test]
    fn a_segment_is_whole_on_both_sides_of_the_memory_limit() {
        let packing = Packing { compression: Some(Compression::Zstd), cipher: None };
        for size in [100, MAX_MEMORY_BYTES, 2 * MAX_MEMORY_BYTES] {
            let plain: Vec<_> = (0..size).map(|at| (at % 251) as u8).collect();
            let file = FileSpan::from_bytes(zstd::encode_all(&plain[..], 1).unwrap());
            let file = unpack(file, &packing, &ScanOptions::new()).unwrap();
            assert!(file.read(0..u64::MAX).unwrap() == plain, "{size}");
        }
    }
}
