//! Finds and lists files in the local file system or in S3.
//!
//! A path that begins with `s3://` names an object or a prefix. Such paths are joined and split
//! like any other, so the code for a backup format does not need to know where the files are.

#[cfg(feature = "s3")]
mod object;
#[cfg(feature = "s3")]
mod s3;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use pagefile::{Directory, FileSpan, Files, Sealed};

const SCHEME: &str = "s3://";

/// Returns whether `path` names an object or a prefix in S3.
pub fn is_url(path: &Path) -> bool {
    path.as_os_str().as_encoded_bytes().starts_with(SCHEME.as_bytes())
}

/// Finds files by their full paths. Clones share their S3 connections and cached listings.
#[derive(Clone, Debug, Default)]
pub struct Storage {
    #[cfg(feature = "s3")]
    s3: Arc<s3::Client>,
}

/// The names in a folder.
#[derive(Debug, Default)]
pub(crate) struct Listing {
    pub files: Vec<String>,
    pub folders: Vec<String>,
}

impl Listing {
    pub fn has_file(&self, name: &str) -> bool {
        self.files.iter().any(|it| it == name)
    }

    pub fn has_folder(&self, name: &str) -> bool {
        self.folders.iter().any(|it| it == name)
    }
}

impl Storage {
    /// Returns the message of the first S3 request that failed after all retries. Every later
    /// request fails at once.
    ///
    /// Most code treats an unreadable file as damaged. Check this before reporting damage, so that
    /// a network failure is not blamed on the backup.
    pub fn failure(&self) -> Option<String> {
        #[cfg(feature = "s3")]
        return self.s3.failure();
        #[cfg(not(feature = "s3"))]
        None
    }

    pub(crate) fn find(&self, path: &Path) -> io::Result<FileSpan> {
        #[cfg(feature = "s3")]
        if is_url(path) {
            return self.s3.find(path);
        }
        Directory::new("").find(path)
    }

    /// Like [`Self::find`], for a file in a folder that is too large to list.
    pub(crate) fn find_without_listing(&self, path: &Path) -> io::Result<FileSpan> {
        #[cfg(feature = "s3")]
        if is_url(path) {
            return self.s3.find_without_listing(path);
        }
        self.find(path)
    }

    /// Lists a folder in sorted order. Names that are not UTF-8 are omitted, because no backup tool
    /// creates them.
    pub(crate) fn list(&self, path: &Path) -> io::Result<Listing> {
        #[cfg(feature = "s3")]
        if is_url(path) {
            return self.s3.list(path);
        }
        let mut listing = Listing::default();
        for entry in fs::read_dir(Path::new(".").join(path))? {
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

    /// Like [`Self::list`], but a folder that does not exist is empty, as it would be in S3.
    pub(crate) fn list_or_empty(&self, path: &Path) -> io::Result<Listing> {
        match self.list(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Listing::default()),
            listing => listing,
        }
    }

    pub(crate) fn is_folder(&self, path: &Path) -> bool {
        if is_url(path) { self.list(path).is_ok() } else { path.is_dir() }
    }

    /// Returns whether the path exists. In S3, that is true for an object but not for a prefix.
    pub(crate) fn exists(&self, path: &Path) -> bool {
        if is_url(path) { self.find(path).is_ok() } else { path.exists() }
    }

    /// Returns the files under `root`.
    pub(crate) fn folder(&self, root: impl Into<PathBuf>) -> Arc<dyn Files> {
        match root.into() {
            root if is_url(&root) => Arc::new(Prefix { storage: self.clone(), root }),
            root => Arc::new(Directory::new(root)),
        }
    }
}

/// The objects under a prefix.
#[derive(Debug)]
struct Prefix {
    storage: Storage,
    root: PathBuf,
}

impl Sealed for Prefix {}

impl Files for Prefix {
    fn find(&self, path: &Path) -> io::Result<FileSpan> {
        self.storage.find(&self.full_path(path))
    }

    fn list(&self, directory: &Path) -> io::Result<Vec<OsString>> {
        // S3 cannot store empty folders, so these may be absent from a complete data directory.
        const OFTEN_EMPTY: [&str; 3] = ["pg_subtrans", "pg_tblspc", "pg_twophase"];
        let Listing { files, folders } = match self.full_path(directory) {
            path if OFTEN_EMPTY.iter().any(|it| directory == Path::new(it)) => {
                self.storage.list_or_empty(&path)?
            }
            path => self.storage.list(&path)?,
        };
        Ok(files.into_iter().chain(folders).map(OsString::from).collect())
    }

    fn full_path(&self, path: &Path) -> PathBuf {
        self.root.join(path)
    }
}
