//! A backup's files, held against its manifest.

use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use pagefile::span::Fault;
use pagefile::{FileSpan, Files, ProblemKind, ScanOptions, Sealed};

use super::digests::Digests;
use super::list::FileList;

/// A listed file that is missing or has another size is damage here, and never
/// [`io::ErrorKind::NotFound`]. It also stays in its directory's listing, so that it is looked for.
#[derive(Debug)]
pub(crate) struct Listed {
    pub(super) stored: Arc<dyn Files>,
    pub(super) digests: Arc<Digests>,
    /// Whether the manifest has no need to list a path.
    pub(super) is_ignored: fn(&Path) -> bool,
    /// It is shown among the files, though it may lie beside their archive.
    manifest: Option<(&'static str, FileSpan)>,
}

impl Listed {
    pub fn new(stored: Arc<dyn Files>, list: Arc<FileList>, is_ignored: fn(&Path) -> bool) -> Self {
        Self { stored, digests: Arc::new(Digests::new(list)), is_ignored, manifest: None }
    }

    pub(super) fn with_manifest(self, name: &'static str, file: FileSpan) -> Self {
        Self { manifest: Some((name, file)), ..self }
    }

    /// The file at this position of the list.
    pub(super) fn find_listed(&self, at: usize) -> io::Result<FileSpan> {
        let listed = self.digests.list.get(at);
        match self.stored.find(listed.path) {
            Ok(file) if file.size() == listed.size => Ok(file),
            Ok(file) => Err(Fault::error(
                ProblemKind::FileLength,
                format_args!(
                    "the file has {} bytes, but the manifest says {}",
                    file.size(),
                    listed.size
                ),
            )),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Err(Fault::error(
                ProblemKind::Missing,
                "the file is missing, but the manifest lists it",
            )),
            Err(error) => Err(error),
        }
    }
}

impl Sealed for Listed {}

impl Files for Listed {
    fn find(&self, path: &Path) -> io::Result<FileSpan> {
        match (self.digests.list.position(path), &self.manifest) {
            (Some(at), _) => Ok(self.find_listed(at)?.observed(self.digests.clone(), at)),
            (None, Some((name, file))) if path == Path::new(name) => Ok(file.clone()),
            (None, _) => self.stored.find(path),
        }
    }

    fn list(&self, directory: &Path) -> io::Result<Vec<OsString>> {
        let mut names = self.digests.list.names_in(directory);
        match self.stored.list(directory) {
            Ok(stored) => names.extend(stored),
            // Of a tablespace that was moved, the useful message is that it cannot be reached.
            Err(error) if error.kind() == io::ErrorKind::NotFound && is_tablespace(directory) => {
                return Err(error);
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound && !names.is_empty() => {}
            Err(error) => return Err(error),
        }
        names.sort_unstable();
        names.dedup();
        Ok(names)
    }

    fn full_path(&self, path: &Path) -> PathBuf {
        self.stored.full_path(path)
    }

    fn prefetch(&self, paths: &[PathBuf], options: &ScanOptions) -> io::Result<()> {
        self.stored.prefetch(paths, options)
    }
}

/// Whether it is a tablespace's folder for one version, such as `pg_tblspc/16400/PG_18_202506291`.
fn is_tablespace(directory: &Path) -> bool {
    directory.starts_with("pg_tblspc") && directory.iter().count() == 3
}
