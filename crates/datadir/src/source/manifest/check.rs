//! Compares files with the manifest: those that a job has read or, as `pg_verifybackup` does, all.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::{Path, PathBuf};

use pagefile::readstream::Error;
use pagefile::span::{read_in_stored_order, stream_failure};
use pagefile::{FileSpan, Files, Problem, ScanOptions};

use super::files::{ManifestFiles, ManifestState};
use crate::SharedChecks;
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
/// let check = backup.manifests().start_check(true);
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
    /// The damaged files of the backup tool whose spare copies were read instead.
    pub(crate) damaged_originals: Vec<Problem>,
}

/// A running check of the files, from [`Manifests::start_check`]. While it exists, every byte that
/// is read from a listed file is added to that file's checksum.
#[derive(Debug)]
pub struct FileCheck<'a> {
    manifests: &'a Manifests,
}

/// The result of [`FileCheck::finish`].
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct CheckedFiles {
    /// The problems, each with the path of its file within the data directory. The path is `None`
    /// if the manifest itself is damaged. A problem in `INCREMENTAL.16402` has the path of `16402`.
    pub problems: Vec<(Option<PathBuf>, Problem)>,
    /// The files that are in a backup but not in its manifest, by their paths within the data
    /// directory.
    pub unlisted: Vec<PathBuf>,
    /// The number of listed files that were checked.
    pub files: u64,
    /// The reason why the check is incomplete or was not made.
    pub not_checked: Option<String>,
}

impl Manifests {
    pub(crate) fn new(found: Vec<ManifestState>) -> Self {
        Self { found, damaged_originals: Vec::new() }
    }

    /// Starts a check. Call this before the pages are scanned, so that no file is read twice.
    ///
    /// pgBackRest also has a checksum of each compressed file, which costs less and is always
    /// verified. Unless `is_thorough` is set, such a file is not hashed again after unpacking.
    pub fn start_check(&self, is_thorough: bool) -> FileCheck<'_> {
        self.usable().for_each(|listed| listed.digests.start(is_thorough));
        FileCheck { manifests: self }
    }

    /// Whether the backup has a list of its files. A file that is simply not found was then never
    /// part of the backup.
    pub fn has_file_list(&self) -> bool {
        matches!(self.found.first(), Some(ManifestState::Usable(_) | ManifestState::NoChecksums(_)))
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
        let needs_order = self.manifests.usable().any(|listed| listed.digests.needs_order());
        options.clone().segments_in_order(needs_order)
    }

    /// Accepts the files that have already matched another backup's manifest, so that they are not
    /// read for this check.
    pub fn accept_shared(&self, shared: &SharedChecks) {
        for listed in self.manifests.usable().filter(|_| !shared.intact_files.is_empty()) {
            for at in 0..listed.digests.list.len() {
                if identity(listed, at).is_some_and(|it| shared.intact_files.contains(&it)) {
                    listed.digests.record(at, Ok(()));
                }
            }
        }
    }

    /// Adds the files that have matched the manifest to `shared`, if `is_sound` accepts their paths
    /// within the data directory.
    pub fn share(&self, shared: &mut SharedChecks, is_sound: &dyn Fn(&Path) -> bool) {
        for listed in self.manifests.usable() {
            let digests = &listed.digests;
            let intact = (0..digests.list.len()).filter(|&at| digests.has_matched(at));
            let sound = intact.filter(|&at| is_sound(&logical_path(digests.list.get(at).path)));
            shared.intact_files.extend(sound.filter_map(|at| identity(listed, at)));
        }
    }

    /// Returns the listed files that are in compressed archives. A [scan](pagefile::Scan::watch)
    /// that watches them saves [`finish`](Self::finish) a pass. `only` is as for that call.
    pub fn packed_files(&self, only: Option<&dyn Fn(&Path) -> bool>) -> Vec<FileSpan> {
        let files = self.manifests.usable().flat_map(|listed| {
            let left = (0..listed.digests.list.len()).filter(|&at| !listed.digests.is_compared(at));
            let paths = left.map(|at| listed.digests.list.get(at).path);
            let wanted =
                paths.filter(move |path| only.is_none_or(|only| only(&logical_path(path))));
            wanted.filter_map(|path| listed.find(path).ok())
        });
        files.filter(FileSpan::is_packed).collect()
    }

    /// Compares the files that have been read, and returns the problems as [`CheckedFiles`] does.
    ///
    /// If only a part of a file was read, the rest is read now, unless `can_skip` accepts its path
    /// and the part had no all-zero page.
    ///
    /// # Errors
    /// Fails if a read stream fails as a whole. Damage is not an error.
    pub fn compare_read(
        &self,
        can_skip: &dyn Fn(&Path) -> bool,
        options: &ScanOptions,
    ) -> Result<Vec<(Option<PathBuf>, Problem)>, Error> {
        let mut problems = Vec::new();
        for listed in self.manifests.usable() {
            let mut files = listed.digests.unfinished();
            files.retain(|&(at, is_due)| {
                is_due || !can_skip(&logical_path(listed.digests.list.get(at).path))
            });
            files.sort_unstable();
            problems.extend(compare(listed, files.into_iter().map(|(at, _)| at), options)?);
        }
        Ok(problems)
    }

    /// Reads whatever the scans did not read, and compares all files with the manifests.
    ///
    /// If `only` is given, it selects the files to check by their paths within the data directory.
    ///
    /// # Errors
    /// Fails if a read stream fails as a whole. Damage is not an error.
    pub fn finish(
        &self,
        only: Option<&dyn Fn(&Path) -> bool>,
        options: &ScanOptions,
    ) -> Result<CheckedFiles, Error> {
        let mut checked = CheckedFiles::default();
        let originals = self.manifests.damaged_originals.iter();
        checked.problems.extend(originals.map(|problem| (None, problem.clone())));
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
        self.manifests.usable().for_each(|listed| listed.digests.stop());
    }
}

/// Returns a hash of where a listed file is stored and of the checksum that it must have.
fn identity(listed: &ManifestFiles, at: usize) -> Option<u64> {
    let (_, checksum) = listed.digests.list.get(at).checksum?;
    let place = listed.find_listed(at).ok()?.fingerprint()?;
    Some(BuildHasherDefault::<DefaultHasher>::new().hash_one((place, checksum)))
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
    let list = &listed.digests.list;
    let is_wanted = |path: &Path| only.is_none_or(|only| only(&logical_path(path)));
    let mut left: Vec<_> = (0..list.len()).filter(|&at| is_wanted(list.get(at).path)).collect();
    checked.files += left.len() as u64;
    let has_checksums = left.iter().all(|&at| list.get(at).checksum.is_some());
    left.retain(|&at| !listed.digests.is_compared(at));
    checked.problems.extend(compare(listed, left.into_iter(), options)?);

    let (mut unlisted, mut budget) = (Vec::new(), MAX_UNLISTED + list.len());
    find_unlisted(listed, Path::new(""), &mut unlisted, &mut budget);
    checked.unlisted.extend(unlisted.iter().filter(|it| is_wanted(it)).map(|it| logical_path(it)));
    Ok(has_checksums)
}

/// Compares these files too, and returns the problems of all that have been compared.
fn compare(
    listed: &ManifestFiles,
    files: impl Iterator<Item = usize>,
    options: &ScanOptions,
) -> Result<Vec<(Option<PathBuf>, Problem)>, Error> {
    let digests = &listed.digests;
    let find = |at| match listed.find_listed(at) {
        Ok(file) => Some(((at, file.clone()), file)),
        Err(error) => {
            digests.record(at, Err(error));
            None
        }
    };
    read_in_stored_order(files.filter_map(find), options, |(at, file), filler| {
        digests.complete(*at, file, filler, options);
    });
    let describe = |(at, error)| {
        let (path, error) =
            (digests.list.get(at).path, stream_failure(error).map_or_else(Ok, Err)?);
        Ok((Some(logical_path(path)), io_problem(listed.full_path(path), &error)))
    };
    digests.failures().into_iter().map(describe).collect()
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
            unlisted.push(path);
        } else if path.iter().count() < MAX_DEPTH {
            *budget -= 1;
            find_unlisted(listed, &path, unlisted, budget);
        }
    }
}
