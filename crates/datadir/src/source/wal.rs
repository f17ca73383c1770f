//! Finds a copy's WAL: in its `pg_wal`, in a `pg_wal.tar` beside it, in its repository, or in a
//! folder that the user names.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, io};

use pagefile::span::Fault;
use pagefile::{FileSpan, Files, ProblemKind, ScanOptions};

use crate::source::compression::{Compression, Packing};
use crate::source::error::Error;
use crate::source::options::Options;
use crate::source::repository::WalArchive;
use crate::source::spool::Spool;
use crate::source::tar::{Archive, Subtree, is_wal};

/// The largest WAL segment size that `initdb` allows.
pub(crate) const MAX_SEGMENT_BYTES: u64 = 1 << 30;

/// WAL segments and timeline history files, by the names that the server gave them.
pub trait WalFiles: fmt::Debug + Send + Sync {
    /// Returns names that show whether the backup's WAL is present. For a repository, the list may
    /// be as short as the first segment that the backup needs, and [`Self::open`] finds more.
    ///
    /// # Errors
    /// If there is a WAL archive, but no name can be read from it.
    fn names(&self) -> io::Result<Vec<String>>;

    /// Returns the unpacked contents of a file, which can be read in any order.
    ///
    /// # Errors
    /// [`io::ErrorKind::NotFound`] if there is no such file.
    fn open(&self, name: &str) -> io::Result<FileSpan>;
}

/// A place that may hold WAL. It is not read until the WAL is needed.
#[derive(Clone, Debug)]
pub(crate) enum WalPlace {
    /// A folder among a copy's files. It need not exist.
    Folder(Arc<dyn Files>, PathBuf),
    /// A folder or a tar archive, which must exist.
    Path(PathBuf),
    /// The WAL archive of a repository.
    Archive(WalArchive),
    /// The reason why the WAL archive of a repository cannot be used.
    Lost(String),
}

/// The WAL from several places. Each file may be compressed by itself.
#[derive(Debug)]
pub(crate) struct WalFolders {
    folders: Vec<Arc<dyn Files>>,
    /// For each name, the index of its folder and its path within that folder.
    files: BTreeMap<String, (usize, PathBuf)>,
    /// The WAL archive of a repository, for the names that no folder has.
    archive: Option<(WalArchive, Vec<String>)>,
    /// The reason why one of the places cannot be read, if there is one.
    failure: Option<String>,
    spool: Spool,
    options: ScanOptions,
}

impl WalFolders {
    /// Lists the places. If several have a file of the same name, the earliest place is used.
    pub fn open(places: &[WalPlace], options: &Options) -> Result<Self, Error> {
        let (mut folders, mut candidates, mut failure) = (Vec::new(), Vec::new(), None);
        let mut archive = None;
        for place in places {
            let (files, folder): (Arc<dyn Files>, _) = match place {
                WalPlace::Folder(files, folder) => (Arc::clone(files), folder.as_path()),
                WalPlace::Archive(found) => {
                    let found = found.clone();
                    let names = found.names()?;
                    archive = Some((found, names));
                    continue;
                }
                WalPlace::Lost(why) => {
                    failure.get_or_insert_with(|| why.clone());
                    continue;
                }
                WalPlace::Path(path) if options.storage.is_folder(path) => {
                    (options.storage.folder(path), Path::new(""))
                }
                WalPlace::Path(path) => {
                    match Archive::open_all(std::slice::from_ref(path), options).remove(0) {
                        Ok(archive) => {
                            let problems = Some(&archive.problems).filter(|it| !it.is_empty());
                            failure = failure.or(problems.map(ToString::to_string));
                            (Arc::new(Subtree::wal(archive)), Path::new(""))
                        }
                        Err(Error::NotADataDirectory(why)) => {
                            failure.get_or_insert(why);
                            continue;
                        }
                        Err(error) => return Err(error),
                    }
                }
            };
            match files.list(folder) {
                Ok(names) => candidates.extend(names.iter().filter_map(|stored| {
                    let (name, is_partial) = server_name(stored.to_str()?)?;
                    Some((is_partial, folders.len(), folder.join(stored), name.to_owned()))
                })),
                Err(error) if matches!(place, WalPlace::Path(_)) => return Err(error.into()),
                // Many copies have no `pg_wal`, or only a link to that of the original.
                Err(_) => {}
            }
            folders.push(files);
        }
        // Sort the best candidate for each name last, so that it replaces the others in the map.
        candidates.sort_unstable_by(|a, b| b.cmp(a));
        let mut files = BTreeMap::new();
        files.extend(candidates.into_iter().map(|(_, folder, path, name)| (name, (folder, path))));
        Ok(Self {
            folders,
            files,
            archive,
            failure,
            spool: Spool::default(),
            options: options.scan.clone(),
        })
    }

    fn find(&self, name: &str, folder: usize, path: &Path) -> io::Result<FileSpan> {
        let files = &self.folders[folder];
        if files.find(path)?.is_packed() {
            // The later segments will be needed too, so copy them all in one pass.
            let later = self.files.iter().filter(|(other, (at, _))| {
                *at == folder && (other.ends_with(".history") || other.get(8..) >= name.get(8..))
            });
            files.prefetch(
                &later.map(|(_, (_, path))| path.clone()).collect::<Vec<_>>(),
                &self.options,
            )?;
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

impl WalFiles for WalFolders {
    fn names(&self) -> io::Result<Vec<String>> {
        let archived = self.archive.iter().flat_map(|(_, names)| names);
        let names: BTreeSet<_> = self.files.keys().chain(archived).cloned().collect();
        match &self.failure {
            Some(why) if names.is_empty() => Err(Fault::error(ProblemKind::Wal, why)),
            _ => Ok(names.into_iter().collect()),
        }
    }

    fn open(&self, name: &str) -> io::Result<FileSpan> {
        let Some((folder, path)) = self.files.get(name) else {
            if let Some((archive, _)) = &self.archive
                && let Some(file) = archive.open(name, &self.spool, &self.options)?
            {
                return Ok(file);
            }
            return Err(match &self.failure {
                Some(why) if !name.ends_with(".history") => Fault::error(ProblemKind::Wal, why),
                _ => io::ErrorKind::NotFound.into(),
            });
        };
        let file = self.find(name, *folder, path)?;
        let packing = Packing { compression: Compression::of(&file)?, cipher: None };
        // Replay reads each page image separately, so a remote file is copied too.
        if packing.is_plain() && !file.is_remote() {
            return Ok(file);
        }
        let mut plain = packing.unpack(Box::new(file.reader(&self.options)))?;
        self.spool.copy_all(MAX_SEGMENT_BYTES, &mut plain)
    }
}
