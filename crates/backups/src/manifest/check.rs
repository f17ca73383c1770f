//! Checking every listed file's presence, size and checksum, as `pg_verifybackup` does.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, BufRead};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use pagefile::readstream::Error;
use pagefile::span::{Fault, Filler, stream_failure};
use pagefile::{FileSpan, Files, Problem, ProblemKind, ScanOptions, parallel};

use super::algorithm::Hasher;
use super::digests::{Piece, State};
use super::files::Listed;
use super::usable::Found;
use crate::storage::is_url;

/// The files that one thread takes at a time, unless they are packed or large.
const BATCH_FILES: usize = 64;
const BATCH_BYTES: u64 = 16 << 20;
const STEP_BYTES: u64 = 128 << 10;
/// Links can lead round in a circle.
const MAX_DEPTH: usize = 8;
const MAX_UNLISTED: usize = 10_000;

/// The manifests of a backup and of its prior backups, the newest first.
#[derive(Debug, Default)]
pub struct Manifests {
    found: Vec<Found>,
    /// Two checks at once would take each other's results.
    in_use: Mutex<()>,
}

/// A check that is under way. While it lives, every listed byte that anyone reads counts towards its
/// file's checksum.
#[derive(Debug)]
pub struct FileCheck<'a> {
    manifests: &'a Manifests,
    _turn: MutexGuard<'a, ()>,
}

/// What a [`FileCheck`] found.
#[derive(Debug, Default)]
pub struct CheckedFiles {
    /// Each with the file's path within the data directory, or `None` for a damaged manifest. The
    /// path of `INCREMENTAL.16402` is that of `16402`.
    pub problems: Vec<(Option<PathBuf>, Problem)>,
    /// The full paths of files that a backup has and its manifest does not list.
    pub unlisted: Vec<PathBuf>,
    /// The listed files that were looked for.
    pub files: u64,
    /// Why the check is incomplete, or was not made at all.
    pub not_checked: Option<String>,
}

impl Manifests {
    pub(crate) fn new(found: Vec<Found>) -> Self {
        Self { found, in_use: Mutex::default() }
    }

    /// Starts a check. Call this before the pages are scanned, so that no file is read twice.
    pub fn start_check(&self) -> FileCheck<'_> {
        let turn = self.in_use.lock().unwrap_or_else(PoisonError::into_inner);
        self.usable().for_each(|listed| listed.digests.start());
        FileCheck { manifests: self, _turn: turn }
    }

    /// Tells whether the newest backup's manifest lists a path, if it has one that can be used.
    pub fn lister(&self) -> Option<impl Fn(&Path) -> bool + Send + Sync + use<>> {
        let Some(Found::Usable(listed)) = self.found.first().cloned() else { return None };
        Some(move |path: &Path| listed.digests.list.position(path).is_some())
    }

    fn usable(&self) -> impl Iterator<Item = &Listed> {
        self.found.iter().filter_map(|found| match found {
            Found::Usable(listed) => Some(&**listed),
            _ => None,
        })
    }
}

impl FileCheck<'_> {
    /// The options for the scans that go with the check.
    pub fn scan_options(&self, options: &ScanOptions) -> ScanOptions {
        let needs_order = |listed: &Listed| {
            let mut files = (0..listed.digests.list.len()).map(|at| listed.digests.list.get(at));
            files.find_map(|file| file.checksum).is_some_and(|(algorithm, _)| !algorithm.can_join())
        };
        options.clone().segments_in_order(self.manifests.usable().any(needs_order))
    }

    /// Reads what the scans did not, and compares.
    ///
    /// With `only`, just the files whose paths within the data directory it accepts are checked, and
    /// none is reported as unlisted.
    ///
    /// # Errors
    /// If a read stream fails as a whole.
    pub fn finish(
        self,
        only: Option<&dyn Fn(&Path) -> bool>,
        options: &ScanOptions,
    ) -> Result<CheckedFiles, Error> {
        let mut checked = CheckedFiles::default();
        let none = [Found::None];
        let all = if self.manifests.found.is_empty() { &none[..] } else { &self.manifests.found };
        for (age, found) in all.iter().enumerate() {
            let reason = match found {
                Found::None if age == 0 => "the copy has no manifest",
                Found::None => "a prior backup has no manifest",
                Found::NoChecksums(reason) => reason,
                Found::Stale(_) => "a server has run on the copy since its manifest was written",
                Found::Damaged(problem) => {
                    checked.problems.push((None, problem.clone()));
                    "the manifest is damaged"
                }
                Found::Usable(listed) if check(listed, only, options, &mut checked)? => continue,
                Found::Usable(_) => {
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

/// The path by which the rest of pgscan knows a listed file.
fn logical_path(path: &Path) -> PathBuf {
    let name = path.file_name().and_then(|name| name.to_str()?.strip_prefix("INCREMENTAL."));
    name.map_or_else(|| path.to_owned(), |name| path.with_file_name(name))
}

/// Returns whether every file had a checksum.
fn check(
    listed: &Listed,
    only: Option<&dyn Fn(&Path) -> bool>,
    options: &ScanOptions,
    checked: &mut CheckedFiles,
) -> Result<bool, Error> {
    let (list, State { is_verified, pieces }) = (&listed.digests.list, listed.digests.stop());
    let is_wanted = |&at: &usize| only.is_none_or(|only| only(&logical_path(list.get(at).path)));
    let mut left: Vec<_> = (0..list.len()).filter(is_wanted).collect();
    checked.files += left.len() as u64;
    let has_checksums = left.iter().all(|&at| list.get(at).checksum.is_some());
    left.retain(|&at| !is_verified[at]);

    let pieces = Mutex::new(pieces);
    let check_batch = |batch: &Vec<usize>| {
        let mut filler = Filler::new(options.clone());
        let mut failures = Vec::new();
        for &at in batch {
            let seen = pieces.lock().unwrap_or_else(PoisonError::into_inner).remove(&at);
            match check_file(listed, at, seen.unwrap_or_default(), &mut filler, options) {
                Ok(()) => {}
                Err(error) => failures.push((at, stream_failure(error).map_or_else(Ok, Err)?)),
            }
        }
        Ok::<_, Error>(failures)
    };
    let mut failures = BTreeMap::new();
    let is_remote = is_url(&listed.full_path(Path::new("")));
    let threads = if is_remote { options.threads_for_waiting() } else { options.most_threads() };
    for found in parallel::map_each(&batches(listed, left), threads, check_batch) {
        failures.extend(found?);
    }
    for (at, error) in failures {
        let path = list.get(at).path;
        let problem = Problem::of_file(listed.full_path(path), &error);
        checked
            .problems
            .push((Some(logical_path(path)), problem.of_kind(ProblemKind::of_io(&error))));
    }
    if only.is_none() {
        find_unlisted(listed, Path::new(""), &mut checked.unlisted, &mut {
            MAX_UNLISTED + list.len()
        });
    }
    Ok(has_checksums)
}

/// The files of one container make one batch, in their order there, so that one pass serves all.
fn batches(listed: &Listed, files: Vec<usize>) -> Vec<Vec<usize>> {
    let (mut packed, mut plain) = (HashMap::<_, Vec<_>>::new(), Vec::<Vec<usize>>::new());
    let mut bytes = 0_u64;
    for at in files {
        let file = listed.find_listed(at).ok();
        if let Some((container, range)) = file.as_ref().and_then(|it| it.packed_range(0..it.size()))
        {
            packed.entry(Arc::as_ptr(container).addr()).or_default().push((range.start, at));
            continue;
        }
        match plain.last_mut() {
            Some(batch) if batch.len() < BATCH_FILES && bytes < BATCH_BYTES => batch.push(at),
            _ => {
                plain.push(vec![at]);
                bytes = 0;
            }
        }
        bytes = bytes.saturating_add(listed.digests.list.get(at).size);
    }
    let in_order = |mut files: Vec<(u64, usize)>| {
        files.sort_unstable();
        files.into_iter().map(|(_, at)| at).collect()
    };
    packed.into_values().map(in_order).chain(plain).collect()
}

fn check_file(
    listed: &Listed,
    at: usize,
    mut seen: Vec<Piece>,
    filler: &mut Filler,
    options: &ScanOptions,
) -> io::Result<()> {
    let file = listed.find_listed(at)?;
    let Some((algorithm, expected)) = listed.digests.list.get(at).checksum else { return Ok(()) };
    seen.sort_unstable_by_key(|piece| (piece.start, std::cmp::Reverse(piece.end)));
    let (mut hasher, mut position) = (algorithm.start(), 0);
    for piece in seen {
        if piece.start >= position && piece.end <= file.size() {
            read(&file, position..piece.start, &mut hasher, filler, options)?;
            hasher.join(piece.hasher, piece.end - piece.start);
            position = piece.end;
        }
    }
    read(&file, position..file.size(), &mut hasher, filler, options)?;
    let computed = hasher.finish();
    if *computed == *expected {
        return Ok(());
    }
    let (name, computed, expected) =
        (algorithm.name(), hex::encode(computed), hex::encode(expected));
    let message = format!(
        "the file has changed since the backup: its {name} is {computed}, but the manifest says {expected}"
    );
    Err(Fault::error(ProblemKind::FileChecksum, message))
}

fn read(
    file: &FileSpan,
    range: Range<u64>,
    hasher: &mut Hasher,
    filler: &mut Filler,
    options: &ScanOptions,
) -> io::Result<()> {
    // A reader would start a pass of its own over a container, and is not worth it for little.
    if file.is_packed() || range.end - range.start <= STEP_BYTES {
        let mut buffer = vec![0; (range.end - range.start).min(STEP_BYTES) as usize];
        for start in range.clone().step_by(STEP_BYTES as usize) {
            let bytes = &mut buffer[..(range.end - start).min(STEP_BYTES) as usize];
            filler.fill(file, start, bytes)?;
            hasher.update(bytes);
        }
        return Ok(());
    }
    let mut reader = file.slice(range).reader(options);
    while let bytes @ [_, ..] = reader.fill_buf()? {
        hasher.update(bytes);
        let len = bytes.len();
        reader.consume(len);
    }
    Ok(())
}

/// `budget` bounds the folders that are entered.
fn find_unlisted(
    listed: &Listed,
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
