//! The interface to a cluster's files, and its implementation for a directory.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, PoisonError, RwLock};
use std::{fmt, io};

use nix::fcntl::AtFlags;
use nix::sys::stat::{SFlag, fstatat};

use crate::{FileSpan, ScanOptions};

/// Every valid control file, relation map and backup label is smaller than this.
const SMALL_FILE_BYTES: u64 = 64 << 10;

/// The files of a data directory, addressed by relative paths such as `base/5/16418`.
///
/// [`Directory`] implements this trait for the file system. The `datadir` crate
/// also provides the files of archives and backups. For a format of your own, see
/// [`span`](crate::span).
pub trait Files: fmt::Debug + Send + Sync {
    /// Finds a file, and returns its size and the location of its bytes.
    ///
    /// # Errors
    /// Fails with [`io::ErrorKind::NotFound`] if the file does not exist, and with another kind if
    /// it is not a regular file.
    fn find(&self, path: &Path) -> io::Result<FileSpan>;

    /// Lists the names in a directory, in any order.
    ///
    /// # Errors
    /// Fails if the directory is missing or cannot be read.
    fn list(&self, directory: &Path) -> io::Result<Vec<OsString>>;

    /// Returns the path to show for a file in a message. The file does not need to exist.
    fn full_path(&self, path: &Path) -> PathBuf;

    /// Reads a small file. Anything after the first 64 kB is ignored.
    ///
    /// # Errors
    /// Fails if the file cannot be found or read.
    fn read_small(&self, path: &Path) -> io::Result<Vec<u8>> {
        self.find(path)?.read(0..SMALL_FILE_BYTES)
    }

    /// Prepares these files for random access. Files in a compressed archive are copied to
    /// temporary space, all in one pass. Paths that do not exist are ignored.
    ///
    /// # Errors
    /// Fails if the archive cannot be read, or if there is no temporary space.
    fn prefetch(&self, paths: &[PathBuf], options: &ScanOptions) -> io::Result<()> {
        let _ = (paths, options);
        Ok(())
    }
}

/// A directory with at least this many files is kept open after it is listed. Its files are then
/// accessed relative to it, which saves the kernel two lookups of the whole path for each file.
const MIN_FILES_TO_KEEP_OPEN: usize = 2000;
const MAX_OPEN_FOLDERS: usize = 8;

/// The open directories, each with its path relative to the root.
type OpenFolders = Vec<(OsString, Arc<File>)>;

/// The [`Files`] in a directory of the file system.
#[derive(Clone, Debug)]
pub struct Directory {
    root: PathBuf,
    open_folders: Arc<RwLock<OpenFolders>>,
}

impl Directory {
    /// Gives access to the files under `root`.
    pub fn new(root: impl Into<PathBuf>) -> Self {
        Self { root: root.into(), open_folders: Arc::default() }
    }

    /// If the parent directory of `path` is open, returns that directory and the file's name.
    fn open_folder_of<'a>(&self, path: &'a Path) -> Option<(Arc<File>, &'a OsStr)> {
        let folders = self.open_folders.read().unwrap_or_else(PoisonError::into_inner);
        folders.iter().find_map(|(folder, file)| {
            let name =
                path.as_os_str().as_bytes().strip_prefix(folder.as_bytes())?.strip_prefix(b"/")?;
            (!name.contains(&b'/')).then(|| (Arc::clone(file), OsStr::from_bytes(name)))
        })
    }
}

impl Files for Directory {
    fn find(&self, path: &Path) -> io::Result<FileSpan> {
        let full_path = self.full_path(path);
        let (is_regular, span) = match self.open_folder_of(path) {
            Some((folder, name)) => {
                let stat = fstatat(&folder, name, AtFlags::empty())?;
                let kind = SFlag::from_bits_truncate(stat.st_mode) & SFlag::S_IFMT;
                (
                    kind == SFlag::S_IFREG,
                    FileSpan::in_folder(folder, full_path, stat.st_size as u64),
                )
            }
            None => {
                let metadata = fs::metadata(&full_path)?;
                (metadata.is_file(), FileSpan::local(full_path, metadata.len()))
            }
        };
        // Refuse other kinds of files, because opening a named pipe could block forever.
        if is_regular { Ok(span) } else { Err(io::Error::other("not a regular file")) }
    }

    fn list(&self, directory: &Path) -> io::Result<Vec<OsString>> {
        let path = Path::new(".").join(self.full_path(directory));
        let folders = || self.open_folders.write().unwrap_or_else(PoisonError::into_inner);
        // The directory may have been replaced since it was last listed.
        folders().retain(|(folder, _)| folder != directory.as_os_str());
        let names = fs::read_dir(&path)?.map(|entry| Ok(entry?.file_name()));
        let names = names.collect::<io::Result<Vec<_>>>()?;
        let mut folders = folders();
        if names.len() >= MIN_FILES_TO_KEEP_OPEN && folders.len() < MAX_OPEN_FOLDERS {
            folders.extend(File::open(path).ok().map(|file| (directory.into(), Arc::new(file))));
        }
        Ok(names)
    }

    fn full_path(&self, path: &Path) -> PathBuf {
        let mut full =
            PathBuf::with_capacity(self.root.as_os_str().len() + 1 + path.as_os_str().len());
        full.extend([&self.root, path]);
        full
    }
}
