//! Presents a backup's files, and compares each with the manifest when it is opened.

use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use pagefile::span::Fault;
use pagefile::{FileSpan, Files, ProblemKind, ScanOptions, Sealed};

use super::digests::Digests;
use super::list::FileList;
use crate::source::tar::{MAX_STATUS_FILE_BYTES, STATUS_FOLDERS};

/// The files of a backup that has a manifest.
///
/// If a listed file is missing or has another size, finding it fails with a [`Fault`], and never
/// with [`io::ErrorKind::NotFound`]. A missing file still appears in the listing of its folder, so
/// that callers look for it and report the damage.
#[derive(Debug)]
pub(crate) struct ManifestFiles {
    pub(super) stored: Arc<dyn Files>,
    pub(super) digests: Arc<Digests>,
    /// Returns whether a path may exist without being listed.
    pub(super) is_ignored: fn(&Path) -> bool,
    /// The name and the contents of the manifest. It is shown among the files even if it is stored
    /// beside their archive.
    manifest: Option<(&'static str, FileSpan)>,
}

impl ManifestFiles {
    pub fn new(
        stored: Arc<dyn Files>,
        list: Arc<FileList>,
        is_ignored: fn(&Path) -> bool,
        options: &ScanOptions,
    ) -> Self {
        Self { stored, digests: Arc::new(Digests::new(list, options)), is_ignored, manifest: None }
    }

    pub(super) fn with_manifest(self, name: &'static str, file: FileSpan) -> Self {
        Self { manifest: Some((name, file)), ..self }
    }

    /// Finds the file at this index of the list, and checks its size.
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

    /// Verifies the checksum of a file in `pg_xact` or a similar folder, when it is first opened.
    ///
    /// These files have no page checksums, and a changed bit in one makes rows count wrongly as
    /// live or dead. They are small, so every command can afford to check them. A packed one is
    /// copied to temporary space before it is used, and is checked when it is opened there.
    fn verify_status_file(&self, at: usize, file: &FileSpan) -> io::Result<()> {
        let path = self.digests.list.get(at).path;
        let is_status = STATUS_FOLDERS.iter().any(|folder| path.starts_with(folder))
            && file.size() <= MAX_STATUS_FILE_BYTES;
        if is_status { self.digests.check_once(at, file) } else { Ok(()) }
    }
}

impl Sealed for ManifestFiles {}

impl Files for ManifestFiles {
    fn find(&self, path: &Path) -> io::Result<FileSpan> {
        match (self.digests.list.position(path), &self.manifest) {
            (Some(at), _) => {
                let file = self.find_listed(at)?;
                self.verify_status_file(at, &file)?;
                Ok(file.observed(self.digests.clone(), at))
            }
            (None, Some((name, file))) if path == Path::new(name) => Ok(file.clone()),
            (None, _) => self.stored.find(path),
        }
    }

    fn list(&self, directory: &Path) -> io::Result<Vec<OsString>> {
        let mut names = self.digests.list.names_in(directory);
        match self.stored.list(directory) {
            Ok(stored) => names.extend(stored),
            // If a tablespace was moved, one error about the tablespace is more useful than one for
            // each of its files.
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

/// Returns whether this is a tablespace's folder for one version, such as
/// `pg_tblspc/16400/PG_18_202506291`.
fn is_tablespace(directory: &Path) -> bool {
    directory.starts_with("pg_tblspc") && directory.iter().count() == 3
}
