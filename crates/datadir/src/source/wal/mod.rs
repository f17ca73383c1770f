//! Finds a copy's WAL: in its `pg_wal`, in a `pg_wal.tar` beside it, in its repository, or in a
//! folder that the user names.

mod archive;

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use pagefile::span::{Fault, Splice, Spool, copy_error};
use pagefile::{FileSpan, Files, ProblemKind, ScanOptions};
use wal::WalSource;

pub(crate) use self::archive::WalArchive;
use self::archive::packing_of;
use crate::error::OpenCause;
use crate::options::OpenOptions;
use crate::source::codec::Codec;
use crate::source::packing::Packing;
use crate::source::paths::is_wal;
use crate::source::store::Address;
use crate::source::tar::{Archive, Subtree};

/// The largest WAL segment size that `initdb` allows.
const MAX_SEGMENT_BYTES: u64 = 1 << 30;
/// A segment of the default size is unpacked in memory, and a larger one to a temporary file.
const MAX_MEMORY_BYTES: usize = 16 << 20;

type Prefetched = OnceLock<io::Result<()>>;

/// The WAL from several places. Each file may be compressed by itself.
///
/// If several places have a file of the same name, a finished file is preferred, and then the place
/// that was added first.
#[derive(Debug, Default)]
pub(crate) struct BackupWal {
    /// Each folder, and the result of prefetching its files.
    folders: Vec<(Arc<dyn Files>, Prefetched)>,
    /// For each name: whether the file is unfinished, the index of its folder, and its path there.
    files: BTreeMap<String, (bool, usize, PathBuf)>,
    /// The WAL archives of backup tools with their names, for the names that are not in `files`.
    archives: Vec<(WalArchive, Vec<String>)>,
    /// One more file, for a name that no other place has.
    last_resort: Option<(String, FileSpan)>,
    /// Whether the place that the user has named has any WAL file.
    pub has_named_files: bool,
    /// Whether a backup tool is still receiving the backup's last segment, so that its archive cannot
    /// have a later one.
    pub is_receiving_the_end: bool,
    /// The reason why one of the places cannot be read, if there is one.
    pub failure: Option<String>,
    options: ScanOptions,
}

impl BackupWal {
    /// Starts with the folder, tar archive or WAL archive that the user has named, if there is one.
    /// `as_archive` recognizes the last kind.
    pub fn of_wal_dir(
        options: &OpenOptions,
        as_archive: impl FnOnce(&Path) -> Result<Option<WalArchive>, OpenCause>,
    ) -> Result<Self, OpenCause> {
        let mut wal = Self { options: options.scan.clone(), ..Self::default() };
        let Some(named) = &options.wal_dir else { return Ok(wal) };
        if let Some(address) = Address::of(named) {
            address.check_feature()?;
        }
        let added = as_archive(named).and_then(|archive| match archive {
            Some(archive) => Ok(wal.add_archive(archive)?),
            None => wal.add_path(named, options),
        });
        match added {
            // Without the path, the message would seem to be about the copy.
            Err(OpenCause::Io(error)) => {
                return Err(OpenCause::CannotReplay(format!("{}: {error}", named.display())));
            }
            Err(OpenCause::DamagedRepository(why)) => wal.add_failure(why),
            added => added?,
        }
        wal.has_named_files = !wal.is_empty();
        Ok(wal)
    }

    /// Forgets the files whose names end in `.partial`, which no `restore_command` is asked for.
    pub fn without_partial_files(mut self) -> Self {
        self.files.retain(|_, (is_partial, ..)| !*is_partial);
        self
    }

    fn archived(&self) -> impl Iterator<Item = &String> {
        self.archives.iter().flat_map(|(_, names)| names)
    }

    /// Whether the folders and the archives have no WAL file at all.
    pub fn is_empty(&self) -> bool {
        self.files.is_empty() && self.archived().next().is_none()
    }

    pub fn has(&self, name: &str) -> bool {
        self.files.contains_key(name) || self.archived().any(|it| it == name)
    }

    /// Returns whether a finished segment comes after `name`.
    pub fn goes_past(&self, name: &str) -> bool {
        self.files.iter().any(|(other, (is_partial, ..))| !is_partial && is_later(other, name))
            || self.archives.iter().any(|it| it.0.goes_past(name))
    }

    /// Returns the path of the segment `name`, if a backup tool is still receiving it.
    pub fn partial_in_archive(&self, name: &str) -> Option<&Path> {
        let archive = self.archives.iter().find(|it| it.1.iter().any(|it| it == name));
        archive.filter(|_| !self.files.contains_key(name))?.0.partial(name)
    }

    /// Adds an unpacked file, if it could be opened.
    pub fn add_file(&mut self, name: &str, file: io::Result<FileSpan>) {
        self.last_resort = file.ok().map(|file| (name.to_owned(), file));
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
            if !self.archives.iter().any(|it| it.0.has_whole(name))
                && self.files.get(name).is_none_or(|known| file < *known)
            {
                self.files.insert(name.to_owned(), file);
            }
        }
        self.folders.push((files, OnceLock::new()));
        Ok(())
    }

    pub fn add_archive(&mut self, archive: WalArchive) -> io::Result<()> {
        let names = archive.names()?;
        self.archives.push((archive, names));
        Ok(())
    }

    /// Records why a place cannot be read. Only the first reason is kept.
    pub fn add_failure(&mut self, why: String) {
        self.failure.get_or_insert(why);
    }

    fn find(&self, name: &str, folder: usize, path: &Path) -> io::Result<FileSpan> {
        let (files, prefetched) = &self.folders[folder];
        if files.find(path)?.is_packed() {
            // The later segments will be needed too, so copy them all in one pass.
            let later = self.files.iter().filter(|(other, (_, at, _))| {
                *at == folder && (other.ends_with(".history") || other.get(8..) >= name.get(8..))
            });
            let paths = later.map(|(_, (.., path))| path.clone());
            let prefetch = || files.prefetch(&Vec::from_iter(paths), &self.options);
            prefetched.get_or_init(prefetch).as_ref().map_err(copy_error)?;
        }
        files.find(path)
    }

    /// Finds a file that is in no folder and not in the archive.
    fn find_elsewhere(&self, name: &str) -> io::Result<FileSpan> {
        match (&self.last_resort, &self.failure) {
            (Some((known, file)), _) if known == name => Ok(file.clone()),
            (_, Some(why)) if !name.ends_with(".history") => {
                Err(Fault::error(ProblemKind::Wal, why))
            }
            _ => Err(io::ErrorKind::NotFound.into()),
        }
    }
}

/// Returns the server's name for a stored WAL file, and whether `pg_receivewal` or a promotion left
/// the file unfinished.
fn server_name(stored: &str) -> Option<(&str, bool)> {
    let unfinished = stored.strip_suffix(".partial");
    let name = unfinished.unwrap_or(stored);
    let compressed = name.rsplit_once('.').filter(|it| Codec::of_extension(it.1).is_some());
    let name = compressed.map_or(name, |it| it.0);
    let (name, is_partial) = name.strip_suffix(".partial").map_or((name, false), |it| (it, true));
    is_wal(name).then_some((name, is_partial || unfinished.is_some()))
}

/// Returns whether the segment `a` holds a later position than `b`, whatever their timelines are.
fn is_later(a: &str, b: &str) -> bool {
    !a.contains('.') && a.get(8..) > b.get(8..)
}

/// Returns the original bytes of a WAL file. An unpacked copy takes memory or temporary space only
/// until its span is dropped, because a backup can have many gigabytes of WAL.
fn unpack(file: FileSpan, packing: &Packing, options: &ScanOptions) -> io::Result<FileSpan> {
    // Replay reads each page image separately, so a remote file is copied too.
    if packing.is_plain() && !file.is_remote() {
        return Ok(file);
    }
    copy(packing.unpack(Box::new(file.reader(options)))?)
}

fn copy(mut plain: impl Read) -> io::Result<FileSpan> {
    let mut head = Vec::new();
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
        let others = self.archived().chain(self.last_resort.iter().map(|(name, _)| name));
        let names: BTreeSet<_> = self.files.keys().chain(others).cloned().collect();
        match &self.failure {
            Some(why) if names.is_empty() => Err(Fault::error(ProblemKind::Wal, why)),
            _ => Ok(names.into_iter().collect()),
        }
    }

    fn open(&self, name: &str) -> io::Result<FileSpan> {
        if let Some((_, folder, path)) = self.files.get(name) {
            let file = self.find(name, *folder, path)?;
            let packing = packing_of(&file, path, None)?;
            return unpack(file, &packing, &self.options);
        }
        let archived =
            self.archives.iter().find_map(|it| it.0.open(name, &self.options).transpose());
        archived.unwrap_or_else(|| self.find_elsewhere(name))
    }

    fn stream(&self, name: &str, options: &ScanOptions) -> io::Result<Box<dyn Read + Send>> {
        if let Some((_, folder, path)) = self.files.get(name) {
            let file = self.find(name, *folder, path)?;
            return packing_of(&file, path, None)?.unpack(Box::new(file.reader(options)));
        }
        let archived = self.archives.iter().find_map(|it| it.0.stream(name, options).transpose());
        archived.unwrap_or_else(|| Ok(Box::new(self.find_elsewhere(name)?.reader(options))))
    }

    /// A server, `cp` and `gzip` write a file under its final name. A backup tool uses another name
    /// until the file is complete.
    fn may_be_unfinished(&self, name: &str) -> bool {
        self.files.contains_key(name)
            || self.last_resort.as_ref().is_some_and(|it| it.0 == name)
            || self.archives.iter().any(|it| it.0.is_arriving(name))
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
        let packing = Packing { compression: Codec::of_extension("zst"), cipher: None };
        for size in [100, MAX_MEMORY_BYTES, 2 * MAX_MEMORY_BYTES] {
            let plain: Vec<_> = (0..size).map(|at| (at % 251) as u8).collect();
            let file = FileSpan::from_bytes(zstd::encode_all(&plain[..], 1).unwrap());
            let file = unpack(file, &packing, &ScanOptions::new()).unwrap();
            assert!(file.read(0..u64::MAX).unwrap() == plain, "{size}");
        }
    }
}
