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

/// Where the segments and timeline history files of a cluster's WAL are kept.
pub trait WalSource {
    /// The names of the files, as the server gave them. Other names are ignored.
    ///
    /// # Errors
    /// If they cannot be listed. [`io::ErrorKind::NotFound`] counts as an empty list.
    fn names(&self) -> io::Result<Vec<String>>;

    /// The contents of a file, such as `000000010000000000000002` or `00000002.history`.
    ///
    /// A segment is read once from start to end. Its page images are read again later, one at a
    /// time, so it should allow cheap random access.
    ///
    /// # Errors
    /// [`io::ErrorKind::NotFound`] if there is no such file.
    fn open(&self, name: &str) -> io::Result<FileSpan>;
}

/// Uncompressed WAL files in one directory, such as a copy's `pg_wal`.
#[derive(Clone, Debug)]
pub struct WalDirectory {
    files: Arc<dyn Files>,
    directory: PathBuf,
}

impl WalDirectory {
    /// The WAL in `directory`, which is a path within `files`.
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
