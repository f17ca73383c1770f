//! Presents a backup's files, and compares each with the manifest when it is opened.
//!
//! Computes the checksums of listed files from the bytes that a scan reads anyway.
//!
//! The reads come in any order. A read that begins where a known piece of the file ends extends
//! that piece, and any other read starts a new one. A file is verified as soon as one piece covers
//! all of it. [`FileCheck::finish`](super::FileCheck::finish) reads the other files at the end.
//!
//! Only `verify` does this. Other commands compute the checksum of a file only if page checksums
//! cannot vouch for it, and then read the file once more.

use std::collections::HashMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::{fmt, io, mem};

use pagefile::span::{Fault, Filler, Observer, copy_error};
use pagefile::{FileSpan, Files, Problem, ProblemKind, ScanOptions, Warning, WarningKind};

use super::list::{FileList, Hasher};
use crate::source::paths::{MAX_STATUS_FILE_BYTES, STATUS_FOLDERS, distinct};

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
    pub fn new(
        stored: Arc<dyn Files>,
        list: Arc<FileList>,
        is_ignored: fn(&Path) -> bool,
        options: &ScanOptions,
    ) -> Self {
        // The caller's progress callback is left out, because it counts the bytes of another task.
        let options = ScanOptions::new().stream_options(options.per_stream().clone());
        let digests = Arc::new(Digests { list, options, ..Digests::default() });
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
                if is_status && file.size() <= MAX_STATUS_FILE_BYTES {
                    self.digests.check_once(at, &file)?;
                }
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
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            // If a tablespace was moved, one error about the tablespace is more useful than one for
            // each of its files.
            Err(error) if names.is_empty() || is_tablespace(directory) => return Err(error),
            Err(_) => {}
        }
        Ok(distinct(names))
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
                let message =
                    format!("{problem}; without the manifest, missing files may go unnoticed");
                Some(Warning::new(WarningKind::DamagedManifest, message))
            }
            Self::None | Self::NoChecksums(_) | Self::Usable(_) => None,
        }
    }
}

/// A scan reads a full segment in 64 chunks. With many more pieces, it is cheaper to read the file
/// again.
const MAX_PIECES: usize = 256;

#[derive(Default)]
pub(super) struct Digests {
    pub list: Arc<FileList>,
    /// This is set only during `verify`, so that other commands do not compute checksums.
    is_on: AtomicBool,
    state: Mutex<DigestState>,
    /// The results of [`Self::check_once`], so that no file is read for it twice.
    results: Mutex<HashMap<usize, Arc<OnceLock<io::Result<()>>>>>,
    /// The options for the reads of [`Self::check_once`].
    options: ScanOptions,
}

#[derive(Default)]
pub(crate) struct DigestState {
    /// For each file of the list, whether its checksum has been found to match.
    pub is_verified: Vec<bool>,
    pub pieces: HashMap<usize, Vec<HashedRange>>,
}

pub(crate) struct HashedRange {
    pub start: u64,
    pub end: u64,
    pub hasher: Hasher,
}

impl Digests {
    /// Reads the file at this index of the list, and compares it with its checksum. Later calls
    /// return the same result.
    ///
    /// A packed file is accepted unread, because it could take a pass over its whole archive.
    pub fn check_once(&self, at: usize, file: &FileSpan) -> io::Result<()> {
        let Some((algorithm, expected)) = self.list.get(at).checksum else { return Ok(()) };
        if file.is_packed() {
            return Ok(());
        }
        let results = || self.results.lock().unwrap_or_else(PoisonError::into_inner);
        let result = Arc::clone(results().entry(at).or_default());
        let check = || {
            let (mut hasher, mut filler) = (algorithm.start(), Filler::new(self.options.clone()));
            hasher.read(file, 0..file.size(), &mut filler, &self.options)?;
            algorithm.compare(&hasher.finish(), expected)
        };
        result.get_or_init(check).as_ref().copied().map_err(copy_error)
    }

    /// Clears the state, and begins to hash the bytes that are read.
    pub fn start(&self) {
        *self.state() =
            DigestState { is_verified: vec![false; self.list.len()], pieces: HashMap::new() };
        self.is_on.store(true, Ordering::Relaxed);
    }

    /// Stops hashing, and returns the state.
    pub fn stop(&self) -> DigestState {
        self.is_on.store(false, Ordering::Relaxed);
        mem::take(&mut self.state())
    }

    fn state(&self) -> MutexGuard<'_, DigestState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Observer for Digests {
    fn observe(&self, file: usize, offset: u64, bytes: &[u8]) {
        if !self.is_on.load(Ordering::Relaxed) {
            return;
        }
        let listed = self.list.get(file);
        let Some((algorithm, expected)) = listed.checksum else { return };
        let mut piece = {
            let mut state = self.state();
            if state.is_verified.get(file) != Some(&false) {
                return;
            }
            let pieces = state.pieces.entry(file).or_default();
            match pieces.iter().rposition(|piece| piece.end == offset) {
                Some(at) => pieces.swap_remove(at),
                None if pieces.len() < MAX_PIECES && (offset == 0 || algorithm.can_join()) => {
                    HashedRange { start: offset, end: offset, hasher: algorithm.start() }
                }
                None => return,
            }
        };
        piece.hasher.update(bytes);
        piece.end += bytes.len() as u64;

        let mut state = self.state();
        if (piece.start, piece.end) != (0, listed.size) {
            return state.pieces.entry(file).or_default().push(piece);
        }
        // If the checksum does not match, the final check reads the file again and reports it.
        state.pieces.remove(&file);
        if let Some(is_verified) = state.is_verified.get_mut(file) {
            *is_verified = *piece.hasher.finish() == *expected;
        }
    }

    fn confirm(&self, file: usize, whole: &FileSpan) -> io::Result<()> {
        // `verify` checks every file anyway, and must not report one twice.
        if self.is_on.load(Ordering::Relaxed) { Ok(()) } else { self.check_once(file, whole) }
    }
}

impl fmt::Debug for Digests {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Digests").field("files", &self.list.len()).finish_non_exhaustive()
    }
}
