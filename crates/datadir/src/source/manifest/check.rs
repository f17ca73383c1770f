//! Checks the presence, size and checksum of every listed file, as `pg_verifybackup` does.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use pagefile::readstream::Error;
use pagefile::span::{Filler, read_in_stored_order, stream_failure};
use pagefile::{FileSpan, Files, Problem, ScanOptions};

use super::files::{DigestState, HashedRange, ManifestFiles, ManifestState};
use crate::error::io_problem;

/// Limits the search for unlisted files, because symbolic links can form a loop.
const MAX_DEPTH: usize = 8;
/// The maximum number of unlisted files that are reported for one check.
const MAX_UNLISTED: usize = 10_000;

/// The manifests of a backup and of its prior backups, from
/// [`DataDir::manifests`](crate::DataDir::manifests). They list each file with its size and its
/// checksum.
///
/// ```no_run
/// use datadir::DataDir;
/// use datadir::pagefile::ScanOptions;
///
/// let backup = DataDir::open("/backups/last-night")?;
/// let check = backup.manifests().start_check();
/// let options = check.scan_options(&ScanOptions::new());
/// // Scan any relations with `options` here. The check does not read their bytes again.
/// for (_, problem) in check.finish(None, &options)?.problems {
///     println!("{problem}");
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Default)]
pub struct Manifests {
    /// The newest comes first.
    found: Vec<ManifestState>,
    /// Allows one check at a time, because all checks share the same checksum state.
    in_use: Mutex<()>,
}

/// A running check of the files, from [`Manifests::start_check`]. While it exists, every byte that
/// is read from a listed file is added to that file's checksum.
#[derive(Debug)]
pub struct FileCheck<'a> {
    manifests: &'a Manifests,
    _turn: MutexGuard<'a, ()>,
}

/// The result of [`FileCheck::finish`].
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct CheckedFiles {
    /// The problems, each with the path of its file within the data directory. The path is `None`
    /// if the manifest itself is damaged. A problem in `INCREMENTAL.16402` has the path of `16402`.
    pub problems: Vec<(Option<PathBuf>, Problem)>,
    /// The full paths of the files that are in a backup but not in its manifest.
    pub unlisted: Vec<PathBuf>,
    /// The number of listed files that were checked.
    pub files: u64,
    /// The reason why the check is incomplete or was not made.
    pub not_checked: Option<String>,
}

impl Manifests {
    pub(crate) fn new(found: Vec<ManifestState>) -> Self {
        Self { found, in_use: Mutex::default() }
    }

    /// Starts a check. Call this before the pages are scanned, so that no file is read twice.
    ///
    /// Only one check can run at a time, so this waits until any other [`FileCheck`] is dropped.
    pub fn start_check(&self) -> FileCheck<'_> {
        let turn = self.in_use.lock().unwrap_or_else(PoisonError::into_inner);
        self.usable().for_each(|listed| listed.digests.start());
        FileCheck { manifests: self, _turn: turn }
    }

    /// Returns a function that tells whether the newest backup's manifest lists a path. It returns
    /// `None` if that backup has no usable manifest.
    pub(crate) fn lister(&self) -> Option<impl Fn(&Path) -> bool + Send + Sync + use<>> {
        let Some(ManifestState::Usable(listed)) = self.found.first().cloned() else { return None };
        Some(move |path: &Path| listed.digests.list.position(path).is_some())
    }

    fn usable(&self) -> impl Iterator<Item = &ManifestFiles> {
        self.found.iter().filter_map(|found| match found {
            ManifestState::Usable(listed) => Some(&**listed),
            _ => None,
        })
    }
}

impl FileCheck<'_> {
    /// Adjusts `options` for the scans that run during the check. A SHA checksum can only be
    /// computed if each file is read in order.
    pub fn scan_options(&self, options: &ScanOptions) -> ScanOptions {
        let needs_order = |listed: &ManifestFiles| {
            let mut files = (0..listed.digests.list.len()).map(|at| listed.digests.list.get(at));
            files.find_map(|file| file.checksum).is_some_and(|(algorithm, _)| !algorithm.can_join())
        };
        options.clone().segments_in_order(self.manifests.usable().any(needs_order))
    }

    /// Returns the listed files that are in compressed archives. A [scan](pagefile::Scan::watch)
    /// that watches them saves [`finish`](Self::finish) a pass. `only` is as for that call.
    pub fn packed_files(&self, only: Option<&dyn Fn(&Path) -> bool>) -> Vec<FileSpan> {
        let files = self.manifests.usable().flat_map(|listed| {
            let paths = (0..listed.digests.list.len()).map(|at| listed.digests.list.get(at).path);
            let wanted =
                paths.filter(move |path| only.is_none_or(|only| only(&logical_path(path))));
            wanted.filter_map(|path| listed.find(path).ok())
        });
        files.filter(FileSpan::is_packed).collect()
    }

    /// Reads whatever the scans did not read, and compares the files with the manifests.
    ///
    /// If `only` is given, it selects the files to check by their paths within the data directory,
    /// and no file is reported as unlisted.
    ///
    /// # Errors
    /// Fails if a read stream fails as a whole. Damage is not an error.
    pub fn finish(
        self,
        only: Option<&dyn Fn(&Path) -> bool>,
        options: &ScanOptions,
    ) -> Result<CheckedFiles, Error> {
        let mut checked = CheckedFiles::default();
        let none = [ManifestState::None];
        let all = if self.manifests.found.is_empty() { &none[..] } else { &self.manifests.found };
        for (age, found) in all.iter().enumerate() {
            let reason = match found {
                ManifestState::None if age == 0 => "the copy has no manifest",
                ManifestState::None => "a prior backup has no manifest",
                ManifestState::NoChecksums(reason) => reason,
                ManifestState::Stale(_) => {
                    "a server has run on the copy since its manifest was written"
                }
                ManifestState::Damaged(problem) => {
                    checked.problems.push((None, problem.clone()));
                    "the manifest is damaged"
                }
                ManifestState::Usable(listed) if check(listed, only, options, &mut checked)? => {
                    continue;
                }
                ManifestState::Usable(_) => {
                    "the manifest has no checksums, so only the files' sizes were checked"
                }
            };
            checked.not_checked.get_or_insert_with(|| reason.to_owned());
        }
        Ok(checked)
    }
}

impl Drop for FileCheck<'_> {
    fn drop(&mut self) {
        self.manifests.usable().for_each(|listed| drop(listed.digests.stop()));
    }
}

/// Removes the prefix `INCREMENTAL.`, because the rest of pgscan sees only the combined files.
fn logical_path(path: &Path) -> PathBuf {
    let name = path.file_name().and_then(|name| name.to_str()?.strip_prefix("INCREMENTAL."));
    name.map_or_else(|| path.to_owned(), |name| path.with_file_name(name))
}

/// Checks the files of one manifest. Returns whether all of them have a checksum.
fn check(
    listed: &ManifestFiles,
    only: Option<&dyn Fn(&Path) -> bool>,
    options: &ScanOptions,
    checked: &mut CheckedFiles,
) -> Result<bool, Error> {
    let (list, DigestState { is_verified, pieces }) = (&listed.digests.list, listed.digests.stop());
    let is_wanted = |&at: &usize| only.is_none_or(|only| only(&logical_path(list.get(at).path)));
    let mut left: Vec<_> = (0..list.len()).filter(is_wanted).collect();
    checked.files += left.len() as u64;
    let has_checksums = left.iter().all(|&at| list.get(at).checksum.is_some());
    left.retain(|&at| !is_verified[at]);

    let (mut failures, mut found, pieces) = (BTreeMap::new(), Vec::new(), Mutex::new(pieces));
    for at in left {
        match listed.find_listed(at) {
            Ok(file) => found.push(((at, file.clone()), file)),
            Err(error) => _ = failures.insert(at, stream_failure(error).map_or_else(Ok, Err)?),
        }
    }
    let outcomes = read_in_stored_order(found, options, |&(at, ref file), filler| {
        let seen = pieces.lock().unwrap_or_else(PoisonError::into_inner).remove(&at);
        check_file(listed, at, file, seen.unwrap_or_default(), filler, options)
            .map_err(|it| (at, it))
    });
    for (at, error) in outcomes.into_iter().filter_map(Result::err) {
        failures.insert(at, stream_failure(error).map_or_else(Ok, Err)?);
    }
    for (at, error) in failures {
        let path = list.get(at).path;
        let problem = io_problem(listed.full_path(path), &error);
        checked.problems.push((Some(logical_path(path)), problem));
    }
    if only.is_none() {
        let mut budget = MAX_UNLISTED + list.len();
        find_unlisted(listed, Path::new(""), &mut checked.unlisted, &mut budget);
    }
    Ok(has_checksums)
}

fn check_file(
    listed: &ManifestFiles,
    at: usize,
    file: &FileSpan,
    mut seen: Vec<HashedRange>,
    filler: &mut Filler,
    options: &ScanOptions,
) -> io::Result<()> {
    let Some((algorithm, expected)) = listed.digests.list.get(at).checksum else { return Ok(()) };
    seen.sort_unstable_by_key(|piece| (piece.start, std::cmp::Reverse(piece.end)));
    let (mut hasher, mut position) = (algorithm.start(), 0);
    for piece in seen {
        if piece.start >= position && piece.end <= file.size() {
            hasher.read(file, position..piece.start, filler, options)?;
            hasher.join(piece.hasher, piece.end - piece.start);
            position = piece.end;
        }
    }
    hasher.read(file, position..file.size(), filler, options)?;
    algorithm.compare(&hasher.finish(), expected)
}

/// Collects the files under `directory` that the manifest does not list. `budget` is the number of
/// folders that may still be entered.
fn find_unlisted(
    listed: &ManifestFiles,
    directory: &Path,
    unlisted: &mut Vec<PathBuf>,
    budget: &mut usize,
) {
    let mut names = listed.stored.list(directory).unwrap_or_default();
    names.sort_unstable();
    for path in names.into_iter().map(|name| directory.join(name)) {
        if listed.digests.list.position(&path).is_some() || (listed.is_ignored)(&path) {
            continue;
        } else if unlisted.len() == MAX_UNLISTED || *budget == 0 {
            return;
        } else if listed.stored.find(&path).is_ok() {
            unlisted.push(listed.full_path(&path));
        } else if path.iter().count() < MAX_DEPTH {
            *budget -= 1;
            find_unlisted(listed, &path, unlisted, budget);
        }
    }
}
