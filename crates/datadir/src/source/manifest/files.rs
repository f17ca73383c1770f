//! Presents a backup's files, and compares each with the manifest when it is opened.

use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use pagefile::span::Fault;
use pagefile::{FileSpan, Files, Problem, ProblemKind, ScanOptions, Warning, WarningKind};

use super::digests::Digests;
use super::list::FileList;
use crate::source::paths::{MAX_STATUS_FILE_BYTES, STATUS_FOLDERS};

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
    pub(super) manifest: Option<(&'static str, FileSpan)>,
}

impl ManifestFiles {
    /// See [`Digests::checks_itself`].
    pub fn new(
        stored: Arc<dyn Files>,
        list: Arc<FileList>,
        checks_itself: Vec<bool>,
        is_ignored: fn(&Path) -> bool,
        options: &ScanOptions,
    ) -> Self {
        let digests = Arc::new(Digests::new(list, checks_itself, options));
        Self { stored, digests, is_ignored, manifest: None }
    }

    /// Finds the file at this index of the list, and checks its size.
    pub(super) fn find_listed(&self, at: usize) -> io::Result<FileSpan> {
        let listed = self.digests.list.get(at);
        match self.stored.find(listed.path) {
            Ok(file) if file.size() == listed.size => Ok(file),
            Ok(file) => {
                let (size, expected) = (file.size(), listed.size);
                let why = format!("the file has {size} bytes, but the manifest says {expected}");
                Err(Fault::error(ProblemKind::FileLength, why))
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => Err(Fault::error(
                ProblemKind::Missing,
                "the file is missing, but the manifest lists it",
            )),
            Err(error) => Err(error),
        }
    }
}

impl Files for ManifestFiles {
    fn find(&self, path: &Path) -> io::Result<FileSpan> {
        match (self.digests.list.position(path), &self.manifest) {
            (Some(at), _) => {
                let file = self.find_listed(at)?;
                // The files in `pg_xact` and similar folders have no page checksums, and a changed
                // bit in one makes rows count wrongly as live or dead. They are small, so every
                // command can afford to check them. A packed one is copied to temporary space
                // before it is used, and is checked when it is opened there.
                let is_status = STATUS_FOLDERS.iter().any(|folder| path.starts_with(folder));
                if is_status && file.size() <= MAX_STATUS_FILE_BYTES && !file.is_packed() {
                    return self.digests.check_once(at, &file).map(|()| file);
                }
                Ok(file.observed(self.digests.clone(), at))
            }
            (None, Some((name, file))) if path == Path::new(name) => Ok(file.clone()),
            (None, _) => self.stored.find(path),
        }
    }

    fn list(&self, directory: &Path) -> io::Result<Vec<OsString>> {
        let listed = self.digests.list.names_in(directory);
        let mut names = match self.stored.list(directory) {
            Ok(stored) => stored,
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            // If a tablespace was moved, one error about the tablespace is more useful than one for
            // each of its files.
            Err(error) if listed.is_empty() || is_tablespace(directory) => return Err(error),
            Err(_) => Vec::new(),
        };
        let mut known: foldhash::HashSet<_> = names.iter().map(OsString::as_os_str).collect();
        let missing = listed.into_iter().filter(|name| known.insert(name));
        names.extend(Vec::from_iter(missing.map(ToOwned::to_owned)));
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

/// Whether a copy has a manifest, and whether it can be used.
#[derive(Clone, Debug)]
pub(crate) enum ManifestState {
    None,
    /// The backup tool records no checksums. The text says what was checked instead.
    NoChecksums(&'static str),
    /// A server has run on the copy since this manifest was written.
    Stale(PathBuf),
    Damaged(Problem),
    Usable(Arc<ManifestFiles>),
}

impl ManifestState {
    pub fn warning(&self) -> Option<Warning> {
        match self {
            Self::Stale(path) => {
                let why = "a server has run on the copy since it was written";
                let message = format!("{} is ignored, because {why}", path.display());
                Some(Warning::new(WarningKind::StaleManifest, message))
            }
            Self::Damaged(problem) => {
                let message = format!(
                    "{problem}; without the manifest, missing or changed files may go unnoticed"
                );
                Some(Warning::new(WarningKind::DamagedManifest, message).not_verified())
            }
            Self::None | Self::NoChecksums(_) | Self::Usable(_) => None,
        }
    }
}
