//! How a cluster's files are reached, whether they lie in a directory or in an archive.

use std::ffi::OsString;
use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::{fmt, io};

use crate::packed::Member;

/// More than a control file, a relation map or a backup label has.
const SMALL_FILE_BYTES: u64 = 64 << 10;

/// Keeps [`Files`] from being implemented outside pgscan, so that it can gain methods.
pub trait Sealed {}

/// The files of a data directory, by their paths within it, such as `base/5/16418`.
///
/// [`Directory`] has those of the file system, and the `datadir` crate those of an archive. The trait
/// is sealed.
pub trait Files: Sealed + fmt::Debug + Send + Sync {
    /// Measures a file, and says where its bytes lie.
    ///
    /// # Errors
    /// [`io::ErrorKind::NotFound`] if there is none; another kind if it is not a regular file.
    fn find(&self, path: &Path) -> io::Result<FileSpan>;

    /// The names in a directory, in any order.
    ///
    /// # Errors
    /// If it is missing or cannot be read.
    fn list(&self, directory: &Path) -> io::Result<Vec<OsString>>;

    /// What to call a file in a message. It need not exist.
    fn full_path(&self, path: &Path) -> PathBuf;

    /// The first 64 kB of a file that should be smaller.
    ///
    /// # Errors
    /// If it cannot be found or read.
    fn read_small(&self, path: &Path) -> io::Result<Vec<u8>> {
        self.find(path)?.read(0..SMALL_FILE_BYTES)
    }
}

/// Where the bytes of one file lie: in a file of their own, or within an archive.
#[derive(Clone, Debug)]
pub struct FileSpan(pub(crate) Place);

#[derive(Clone, Debug)]
pub(crate) enum Place {
    Own { path: PathBuf, size: u64 },
    Within(Member),
}

impl FileSpan {
    /// Only a regular file will do: opening a pipe could hang.
    fn of(path: PathBuf) -> io::Result<Self> {
        let metadata = fs::metadata(&path)?;
        if !metadata.is_file() {
            return Err(io::Error::other("not a regular file"));
        }
        Ok(Self(Place::Own { path, size: metadata.len() }))
    }

    /// Its length in bytes.
    pub fn size(&self) -> u64 {
        match self.0 {
            Place::Own { size, .. } | Place::Within(Member { size, .. }) => size,
        }
    }

    /// Reads as much of a range as the file has.
    ///
    /// # Errors
    /// If it cannot be opened or read, or has shrunk.
    pub fn read(&self, range: Range<u64>) -> io::Result<Vec<u8>> {
        let start = range.start.min(self.size());
        let mut bytes = vec![0; range.end.min(self.size()).saturating_sub(start) as usize];
        match &self.0 {
            Place::Own { path, .. } => File::open(path)?.read_exact_at(&mut bytes, start)?,
            Place::Within(member) => member.read_exact_at(&mut bytes, start)?,
        }
        Ok(bytes)
    }
}

/// [`Files`] in the file system.
#[derive(Clone, Debug)]
pub struct Directory {
    root: PathBuf,
    redirects: Vec<(PathBuf, PathBuf)>,
}

impl Directory {
    /// The files under `root`.
    pub fn new(root: impl Into<PathBuf>) -> Self {
        Self { root: root.into(), redirects: Vec::new() }
    }

    /// Looks in `place` for what should lie under `directory`, as if that were a link to it.
    #[doc(hidden)]
    pub fn redirect(&mut self, directory: impl Into<PathBuf>, place: impl Into<PathBuf>) {
        self.redirects.push((directory.into(), place.into()));
    }
}

impl Sealed for Directory {}

impl Files for Directory {
    fn find(&self, path: &Path) -> io::Result<FileSpan> {
        FileSpan::of(self.full_path(path))
    }

    fn list(&self, directory: &Path) -> io::Result<Vec<OsString>> {
        let entries = fs::read_dir(Path::new(".").join(self.full_path(directory)))?;
        entries.map(|entry| Ok(entry?.file_name())).collect()
    }

    fn full_path(&self, path: &Path) -> PathBuf {
        let redirected = |(directory, place): &(PathBuf, PathBuf)| {
            Some(place.join(path.strip_prefix(directory).ok()?))
        };
        self.redirects.iter().find_map(redirected).unwrap_or_else(|| self.root.join(path))
    }
}
