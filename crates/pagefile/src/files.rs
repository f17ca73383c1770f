//! The interface to a cluster's files, whether they are in a directory, an archive or a backup.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::{fmt, io};

use crate::scan_options::ScanOptions;
use crate::span::FileSpan;

/// Every valid control file, relation map and backup label is smaller than this.
const SMALL_FILE_BYTES: u64 = 64 << 10;

/// Prevents [`Files`] from being implemented outside pgscan, so that methods can be added to it.
pub trait Sealed {}

/// The files of a data directory, addressed by relative paths such as `base/5/16418`.
///
/// [`Directory`](crate::Directory) implements this trait for the file system. The `datadir` crate
/// also provides the files of archives and backups. The trait is sealed.
pub trait Files: Sealed + fmt::Debug + Send + Sync {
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
    #[doc(hidden)]
    fn prefetch(&self, paths: &[PathBuf], options: &ScanOptions) -> io::Result<()> {
        let _ = (paths, options);
        Ok(())
    }
}
