//! Finding a copy's WAL: in its `pg_wal`, in a `pg_wal.tar` beside it, in its repository, or in a
//! folder elsewhere.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, io};

use pagefile::span::Fault;
use pagefile::{FileSpan, Files, ProblemKind, ScanOptions};

use crate::compression::{Compression, Packing};
use crate::error::Error;
use crate::options::Options;
use crate::repository::WalArchive;
use crate::spool::Spool;
use crate::tar::{Archive, Subtree, is_wal};

/// The largest segment that `initdb` allows.
pub(crate) const MAX_SEGMENT_BYTES: u64 = 1 << 30;

/// WAL segments and the histories of timelines, by the names that the server gave them.
pub trait WalFiles: fmt::Debug + Send + Sync {
    /// The names. Those from before the backup may be left out.
    ///
    /// # Errors
    /// If there is an archive of WAL, and not one name can be read from it.
    fn names(&self) -> io::Result<Vec<String>>;

    /// A file's plain bytes, which can be read in any order.
    ///
    /// # Errors
    /// [`io::ErrorKind::NotFound`] if there is no such file.
    fn open(&self, name: &str) -> io::Result<FileSpan>;
}

/// A place that may hold WAL. It is not looked at until the WAL is needed.
#[derive(Clone, Debug)]
pub(crate) enum WalPlace {
    /// A folder among a copy's files. It need not exist.
    Folder(Arc<dyn Files>, PathBuf),
    /// A folder or a tar archive, which must exist.
    Path(PathBuf),
    /// That of a repository.
    Archive(WalArchive),
    /// A repository's archive cannot be used, for this reason.
    Lost(String),
}

/// The WAL of several folders. Each file may be compressed by itself.
#[derive(Debug)]
pub(crate) struct WalFolders {
    folders: Vec<Arc<dyn Files>>,
    /// For each name: the position of its folder, and its path there.
    files: BTreeMap<String, (usize, PathBuf)>,
    /// For the names that no folder has: a repository's archive, and the path of each file in it.
    archive: Option<(WalArchive, BTreeMap<String, PathBuf>)>,
    /// Why a place that should hold WAL cannot be read, if one cannot.
    failure: Option<String>,
    spool: Spool,
    options: ScanOptions,
}

impl WalFolders {
    /// Of two files with one name, that of the earlier place is taken.
    pub fn open(places: &[WalPlace], options: &Options) -> Result<Self, Error> {
        let (mut folders, mut candidates, mut failure) = (Vec::new(), Vec::new(), None);
        let mut archive = None;
        for place in places {
            let (files, folder): (Arc<dyn Files>, _) = match place {
                WalPlace::Folder(files, folder) => (Arc::clone(files), folder.as_path()),
                WalPlace::Archive(found) => {
                    archive = Some((found.clone(), found.list()?));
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
                // Many copies leave it out, or have only a link to the original's.
                Err(_) => {}
            }
            folders.push(files);
        }
        // The best candidate for each name comes last, and stays.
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
            // The later ones will be wanted too, and one pass serves them all.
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

/// The name of the WAL file that is stored under this name, and whether `pg_receivewal` or a
/// promotion left it unfinished.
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
        let archived = self.archive.iter().flat_map(|(_, files)| files.keys());
        let names: BTreeSet<_> = self.files.keys().chain(archived).cloned().collect();
        match &self.failure {
            Some(why) if names.is_empty() => Err(Fault::error(ProblemKind::Wal, why)),
            _ => Ok(names.into_iter().collect()),
        }
    }

    fn open(&self, name: &str) -> io::Result<FileSpan> {
        let Some((folder, path)) = self.files.get(name) else {
            if let Some((archive, files)) = &self.archive
                && let Some(path) = files.get(name)
            {
                return archive.open(path, &self.spool, &self.options);
            }
            return Err(match &self.failure {
                Some(why) if !name.ends_with(".history") => Fault::error(ProblemKind::Wal, why),
                _ => io::ErrorKind::NotFound.into(),
            });
        };
        let file = self.find(name, *folder, path)?;
        let packing = Packing { compression: Compression::of(&file)?, cipher: None };
        // Replay comes back for each page image, which must not cost a request.
        if packing.is_plain() && !file.is_remote() {
            return Ok(file);
        }
        let mut plain = packing.unpack(Box::new(file.reader(&self.options)))?;
        self.spool.copy_all(MAX_SEGMENT_BYTES, &mut plain)
    }
}
