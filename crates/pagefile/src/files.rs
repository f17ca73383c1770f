//! How a cluster's files are reached, whether they lie in a directory or in an archive.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::{fmt, io};

use crate::scan_options::ScanOptions;
use crate::span::FileSpan;

/// More than a control file, a relation map or a backup label has.
const SMALL_FILE_BYTES: u64 = 64 << 10;

/// Keeps [`Files`] from being implemented outside pgscan, so that it can gain methods.
pub trait Sealed {}

/// The files of a data directory, by their paths within it, such as `base/5/16418`.
///
/// [`Directory`](crate::Directory) has those of the file system. The `datadir` crate also gives those of an archive or a
/// backup. The trait is sealed.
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

    /// Makes these files quick to read in any order, if they are not yet: packed ones are copied to
    /// temporary space, all in one pass. A path that is not there is no error.
    ///
    /// # Errors
    /// If the pass fails, or there is no temporary space.
    #[doc(hidden)]
    fn prefetch(&self, paths: &[PathBuf], options: &ScanOptions) -> io::Result<()> {
        let _ = (paths, options);
        Ok(())
    }
}
