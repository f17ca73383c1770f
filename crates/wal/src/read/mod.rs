//! Finds the WAL that a copy needs, and reads its records in order.

mod plan;
mod records;
mod segments;

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use pagefile::{FileSpan, Files};

pub(crate) use self::plan::Plan;
pub(crate) use self::records::{Reader, Stop};
pub(crate) use self::segments::Segments;

/// A place that holds the segments and timeline history files of a cluster's WAL.
///
/// [`WalDirectory`] reads them from one directory. Implement this trait to combine several
/// directories, or to map other file names to the server's.
pub trait WalSource {
    /// Lists the files, under the names that the server gave them. Replay ignores other names.
    ///
    /// # Errors
    /// Fails if the files cannot be listed. Replay treats [`io::ErrorKind::NotFound`] as an empty
    /// list.
    fn names(&self) -> io::Result<Vec<String>>;

    /// Opens a file, such as `000000010000000000000002` or `00000002.history`.
    ///
    /// Replay reads a segment once from start to end. Later it reads single page images from the
    /// segment again, so random access should be cheap.
    ///
    /// # Errors
    /// Fails with [`io::ErrorKind::NotFound`] if there is no such file.
    fn open(&self, name: &str) -> io::Result<FileSpan>;
}

/// Uncompressed WAL files in one directory, such as a copy's `pg_wal`.
#[derive(Clone, Debug)]
pub struct WalDirectory {
    files: Arc<dyn Files>,
    directory: PathBuf,
}

impl WalDirectory {
    /// Reads the WAL from `directory`, which is a path within `files`.
    pub fn new(files: Arc<dyn Files>, directory: impl Into<PathBuf>) -> Self {
        Self { files, directory: directory.into() }
    }
}

impl WalSource for WalDirectory {
    fn names(&self) -> io::Result<Vec<String>> {
        let names = self.files.list(&self.directory)?;
        Ok(names.into_iter().filter_map(|name| name.into_string().ok()).collect())
    }

    fn open(&self, name: &str) -> io::Result<FileSpan> {
        self.files.find(&self.directory.join(name))
    }
}
