//! Finds and lists files in the local file system or in an object store.
//!
//! A path such as `s3://BUCKET/KEY` names an object or a prefix. Such paths are joined and split
//! like any other, so the code for a backup format does not need to know where the files are.

mod address;
#[cfg(feature = "cloud")]
mod cloud;

use std::any::Any;
use std::collections::HashMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};
use std::{fs, io};

use pagefile::parallel::lock;
use pagefile::{Directory, FileSpan, Files, ScanOptions};

pub(crate) use self::address::{Address, Cloud, is_url};
use crate::error::{OpenCause, OpenError, at_path, over_limit};
use crate::source::paths::FolderListing;

/// Finds files by their full paths. Clones share their connections and cached listings.
#[derive(Clone, Debug, Default)]
pub(crate) struct Store {
    #[cfg(feature = "cloud")]
    cloud: Arc<cloud::Client>,
    /// The local paths that [`Self::remember`] has seen.
    remembered: Arc<Mutex<Vec<PathBuf>>>,
    /// The parts of the backups that are open, by their paths.
    opened: Arc<Mutex<HashMap<PathBuf, Weak<dyn Any + Send + Sync>>>>,
}

impl Store {
    /// Returns a clone for which it does not matter if the backups that were opened so far expire.
    pub fn for_another_backup(&self) -> Self {
        Self { remembered: Arc::default(), ..self.clone() }
    }

    /// Returns what was [shared](Self::share) for this path, if it is still in use.
    pub fn shared<T: Any + Send + Sync>(&self, path: &Path) -> Option<Arc<T>> {
        lock(&self.opened).get(path)?.upgrade()?.downcast().ok()
    }

    /// Offers a part of this backup to the others that have it, such as an unpacked catalog, or a
    /// parent whose opening takes a pass over its archives.
    pub fn share<T: Any + Send + Sync>(&self, path: &Path, opened: T) -> Arc<T> {
        let opened = Arc::new(opened);
        lock(&self.opened).insert(path.to_owned(), Arc::<T>::downgrade(&opened));
        opened
    }

    /// Fails if a request to an object store has failed after all retries. `path` is the one that the user gave.
    ///
    /// Most code treats an unreadable file as damaged, so after such a failure neither a result nor
    /// another error is reliable.
    #[cfg_attr(not(feature = "cloud"), expect(unused_variables, reason = "nothing can fail"))]
    pub fn check(&self, path: &Path) -> Result<(), OpenError> {
        #[cfg(feature = "cloud")]
        if let Some(why) = self.cloud.failure.get().cloned() {
            return Err(OpenError::new(path, OpenCause::Remote(why)));
        }
        Ok(())
    }

    /// Notes what a finished backup's folder holds, which does not change until the backup expires.
    pub fn remember(&self, folder: &Path) {
        let entries = fs::read_dir(folder).into_iter().flatten().flatten();
        lock(&self.remembered).extend(entries.map(|entry| entry.path()));
    }

    /// Like [`Self::check`], but also fails if a backup has been removed since it was
    /// [remembered](Self::remember). Its files would all seem to be lost.
    pub fn check_at_end(&self, path: &Path) -> Result<(), OpenError> {
        let is_gone = |it: &&PathBuf| {
            it.symlink_metadata().is_err_and(|error| error.kind() == io::ErrorKind::NotFound)
        };
        match lock(&self.remembered).iter().find(is_gone) {
            Some(gone) => Err(OpenError::new(path, OpenCause::Removed(gone.clone()))),
            None => self.check(path),
        }
    }

    /// Lets an object store begin to fetch the start of these files, which will probably be read.
    #[cfg_attr(not(feature = "cloud"), expect(unused_variables, reason = "all files are local"))]
    pub fn announce_files(&self, paths: impl IntoIterator<Item = PathBuf>) {
        #[cfg(feature = "cloud")]
        paths.into_iter().take_while(|it| is_url(it)).for_each(|it| self.cloud.announce_file(&it));
    }

    /// Like [`Self::announce_files`], for folders that will probably be listed.
    #[cfg_attr(not(feature = "cloud"), expect(unused_variables, reason = "all files are local"))]
    pub fn announce_folders(&self, paths: impl IntoIterator<Item = PathBuf>) {
        #[cfg(feature = "cloud")]
        paths
            .into_iter()
            .take_while(|it| is_url(it))
            .for_each(|it| self.cloud.announce_folder(&it));
    }

    pub fn find(&self, path: &Path) -> io::Result<FileSpan> {
        #[cfg(feature = "cloud")]
        if is_url(path) {
            return self.cloud.find(path);
        }
        Directory::new("").find(path)
    }

    /// Like [`Self::find`], but refuses a file of metadata that is larger than `max_bytes`.
    pub fn find_at_most(&self, path: &Path, max_bytes: u64) -> io::Result<FileSpan> {
        // Such a file is often read more than once, and an announced one is kept.
        self.announce_files([path.to_owned()]);
        let file = self.find(path)?;
        if file.size() > max_bytes {
            return Err(over_limit(format!("it is larger than {} MB", max_bytes >> 20)));
        }
        Ok(file)
    }

    /// Like [`Self::find`], for a file in a folder that is too large to list.
    pub fn find_without_listing(&self, path: &Path) -> io::Result<FileSpan> {
        #[cfg(feature = "cloud")]
        if is_url(path) {
            return self.cloud.find_without_listing(path);
        }
        self.find(path)
    }

    /// Lists a folder in sorted order. Names that are not UTF-8 are omitted, because no backup tool
    /// creates them.
    pub fn list(&self, path: &Path) -> io::Result<FolderListing> {
        #[cfg(feature = "cloud")]
        if is_url(path) {
            return self.cloud.list(path);
        }
        let mut listing = FolderListing::default();
        // The folder may be far below the path that the user gave.
        let named = |error: io::Error| match error.kind() {
            io::ErrorKind::PermissionDenied => at_path(path, error),
            _ => error,
        };
        for entry in fs::read_dir(Path::new(".").join(path)).map_err(named)? {
            let entry = entry?;
            let kind = entry.file_type()?;
            let is_folder = kind.is_dir() || (kind.is_symlink() && entry.path().is_dir());
            let names = if is_folder { &mut listing.folders } else { &mut listing.files };
            names.extend(entry.file_name().into_string());
        }
        listing.files.sort_unstable();
        listing.folders.sort_unstable();
        Ok(listing)
    }

    /// Lets the next listing of this folder, and of those below it, show the latest changes.
    #[cfg_attr(not(feature = "cloud"), expect(unused_variables, reason = "nothing is cached"))]
    pub fn forget_listings(&self, folder: &Path) {
        #[cfg(feature = "cloud")]
        self.cloud.forget_listings(folder);
    }

    /// Like [`Self::list`], but a folder that does not exist is empty, as in an object store.
    pub fn list_or_empty(&self, path: &Path) -> io::Result<FolderListing> {
        match self.list(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(FolderListing::default()),
            listing => listing,
        }
    }

    /// Adds up the sizes of the files in a folder and below it. Links are not followed.
    pub fn size_of_folder(&self, path: &Path) -> io::Result<u64> {
        let (mut size, mut waiting) = (0, vec![path.to_owned()]);
        while let Some(folder) = waiting.pop() {
            let FolderListing { files, folders } = self.list(&folder)?;
            let is_stored_here = |path: &PathBuf| is_url(path) || !path.is_symlink();
            self.announce_folders(folders.iter().map(|it| folder.join(it)));
            waiting.extend(folders.iter().map(|it| folder.join(it)).filter(is_stored_here));
            for file in files.iter().map(|it| folder.join(it)).filter(is_stored_here) {
                size += self.find(&file)?.size();
            }
        }
        Ok(size)
    }

    pub fn is_folder(&self, path: &Path) -> bool {
        if is_url(path) { self.list(path).is_ok() } else { path.is_dir() }
    }

    /// Returns whether the path exists. That is true for an object but not for a prefix.
    pub fn exists(&self, path: &Path) -> bool {
        if is_url(path) { self.find(path).is_ok() } else { path.exists() }
    }

    /// Returns the files under `root`.
    pub fn folder(&self, root: impl Into<PathBuf>) -> Arc<dyn Files> {
        match root.into() {
            root if is_url(&root) => Arc::new(CloudFolder { store: self.clone(), root }),
            root => Arc::new(Directory::new(root)),
        }
    }
}

/// The objects under a prefix.
#[derive(Debug)]
struct CloudFolder {
    store: Store,
    root: PathBuf,
}

impl Files for CloudFolder {
    fn find(&self, path: &Path) -> io::Result<FileSpan> {
        self.store.find(&self.full_path(path))
    }

    fn list(&self, directory: &Path) -> io::Result<Vec<OsString>> {
        // An object store has no empty folders, so these may be absent from a complete data directory.
        const OFTEN_EMPTY: [&str; 3] = ["pg_subtrans", "pg_tblspc", "pg_twophase"];
        let FolderListing { files, folders } = match self.full_path(directory) {
            path if OFTEN_EMPTY.iter().any(|it| directory == Path::new(it)) => {
                self.store.list_or_empty(&path)?
            }
            path => self.store.list(&path)?,
        };
        Ok(files.into_iter().chain(folders).map(OsString::from).collect())
    }

    fn full_path(&self, path: &Path) -> PathBuf {
        self.root.join(path)
    }

    fn prefetch(&self, paths: &[PathBuf], _: &ScanOptions) -> io::Result<()> {
        self.store.announce_files(paths.iter().map(|it| self.full_path(it)));
        Ok(())
    }
}
