//! Computes the checksums of listed files from the bytes that a job reads anyway.
//!
//! The reads come in any order. A read that begins where a known piece of the file ends extends
//! that piece, and any other read starts a new one. A file is compared with the manifest as soon as
//! one piece covers all of it. For the other files, [`Digests::complete`] joins the pieces and reads
//! the gaps between them.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, OnceLock};
use std::{fmt, io};

use pagefile::parallel::lock;
use pagefile::span::{Filler, Observer, copy_error};
use pagefile::{FileSpan, ScanOptions};

use super::list::{Algorithm, FileList, Hasher};

/// A scan reads a full segment in 64 chunks. With many more pieces, it is cheaper to read the file
/// again.
const MAX_PIECES: usize = 256;

#[derive(Default)]
pub(super) struct Digests {
    pub list: Arc<FileList>,
    /// For each file of the list, whether its source checks the stored bytes when the file is read
    /// to its end. It is empty if no file is checked like that.
    pub checks_itself: Vec<bool>,
    state: Mutex<DigestState>,
    /// The results of [`Self::check_once`], so that no file is read for it twice.
    results: Mutex<HashMap<usize, Arc<OnceLock<io::Result<()>>>>>,
    /// The options for the reads of [`Self::check_once`].
    options: ScanOptions,
}

/// What the running checks have seen. They share it, and it is dropped when the last one ends.
#[derive(Default)]
struct DigestState {
    running_checks: usize,
    /// Whether to hash the files that check themselves too.
    is_thorough: bool,
    /// For each file of the list, whether it has been compared.
    is_compared: Vec<bool>,
    failures: BTreeMap<usize, io::Error>,
    unfinished: HashMap<usize, Unfinished>,
}

#[derive(Default)]
struct Unfinished {
    pieces: Vec<HashedRange>,
    /// Whether a reader has asked for the file to be [confirmed](Observer::confirm).
    is_suspect: bool,
}

struct HashedRange {
    start: u64,
    end: u64,
    hasher: Hasher,
}

impl Digests {
    pub fn new(list: Arc<FileList>, checks_itself: Vec<bool>, options: &ScanOptions) -> Self {
        // The caller's progress callback is left out, because it counts the bytes of another task.
        let options = ScanOptions::new().stream_options(options.per_stream().clone());
        Self { list, checks_itself, options, ..Self::default() }
    }

    /// Reads the file at this index of the list, and compares it with its checksum. Later calls
    /// return the same result.
    ///
    /// A packed file is accepted unread, because it could take a pass over its whole archive.
    pub fn check_once(&self, at: usize, file: &FileSpan) -> io::Result<()> {
        let Some((algorithm, expected)) = self.list.get(at).checksum else { return Ok(()) };
        if file.is_packed() {
            return Ok(());
        }
        let result = Arc::clone(lock(&self.results).entry(at).or_default());
        let check = || {
            let (mut hasher, mut filler) = (algorithm.start(), Filler::new(self.options.clone()));
            hasher.read(file, 0..file.size(), &mut filler, &self.options)?;
            algorithm.compare(&hasher.finish(), expected)
        };
        result.get_or_init(check).as_ref().copied().map_err(copy_error)
    }

    /// Begins to hash the bytes that are read, until [`Self::stop`] is called as often.
    pub fn start(&self, is_thorough: bool) {
        let mut state = lock(&self.state);
        if state.running_checks == 0 {
            (state.is_thorough, state.is_compared) = (is_thorough, vec![false; self.list.len()]);
        }
        state.running_checks += 1;
    }

    pub fn stop(&self) {
        let mut state = lock(&self.state);
        state.running_checks -= 1;
        if state.running_checks == 0 {
            *state = DigestState::default();
        }
    }

    /// Returns how to hash a file and what must come out, unless there is nothing left to compare.
    fn wanted(&self, at: usize, state: &DigestState) -> Option<(Algorithm, &[u8])> {
        match state.is_compared.get(at)? {
            true => None,
            false if !state.is_thorough && self.checks_itself.get(at) == Some(&true) => {
                Some((Algorithm::None, &[]))
            }
            false => self.list.get(at).checksum,
        }
    }

    /// Whether any file's checksum can only be computed in order.
    pub fn needs_order(&self) -> bool {
        let state = lock(&self.state);
        let mut algorithms = (0..self.list.len()).filter_map(|at| self.wanted(at, &state));
        algorithms.any(|(algorithm, _)| !algorithm.can_join())
    }

    pub fn is_compared(&self, at: usize) -> bool {
        lock(&self.state).is_compared[at]
    }

    pub fn has_matched(&self, at: usize) -> bool {
        let state = lock(&self.state);
        state.is_compared[at] && !state.failures.contains_key(&at)
    }

    /// Returns the files that were read and are not yet compared. Each comes with whether it must
    /// be compared in any case: all of it was seen, or a reader has asked for that.
    pub fn unfinished(&self) -> Vec<(usize, bool)> {
        let describe = |(&at, Unfinished { pieces, is_suspect }): (&usize, &Unfinished)| {
            let seen: u64 = pieces.iter().map(|piece| piece.end - piece.start).sum();
            (at, *is_suspect || seen == self.list.get(at).size)
        };
        lock(&self.state).unfinished.iter().map(describe).collect()
    }

    /// Reads what has not been seen of a file, and compares it. `file` must have no observer.
    pub fn complete(&self, at: usize, file: &FileSpan, filler: &mut Filler, options: &ScanOptions) {
        let mut state = lock(&self.state);
        let Some((algorithm, expected)) = self.wanted(at, &state) else { return };
        // The entry stays, so that a check on another thread does not take the file for unread.
        let seen = state.unfinished.get_mut(&at).map(|it| std::mem::take(&mut it.pieces));
        drop(state);
        let mut seen = seen.unwrap_or_default();
        seen.sort_unstable_by_key(|piece| (piece.start, Reverse(piece.end)));
        let compare = || {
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
        };
        self.record(at, compare());
    }

    pub fn record(&self, at: usize, outcome: io::Result<()>) {
        let mut state = lock(&self.state);
        state.unfinished.remove(&at);
        if let Some(is_compared) = state.is_compared.get_mut(at) {
            *is_compared = true;
            state.failures.extend(outcome.err().map(|error| (at, error)));
        }
    }

    /// Returns the files that differ from the manifest or could not be read, in the list's order.
    pub fn failures(&self) -> Vec<(usize, io::Error)> {
        lock(&self.state).failures.iter().map(|(&at, error)| (at, copy_error(error))).collect()
    }
}

impl Observer for Digests {
    fn observe(&self, file: usize, offset: u64, bytes: &[u8]) {
        let (whole, mut state) = ((0, self.list.get(file).size), lock(&self.state));
        let Some((algorithm, expected)) = self.wanted(file, &state) else { return };
        let new_piece = || HashedRange { start: offset, end: offset, hasher: algorithm.start() };
        let mut piece = if (offset, bytes.len() as u64) == whole {
            new_piece()
        } else {
            let pieces = &mut state.unfinished.entry(file).or_default().pieces;
            match pieces.iter().rposition(|piece| piece.end == offset) {
                Some(at) => pieces.swap_remove(at),
                None if pieces.len() < MAX_PIECES && (offset == 0 || algorithm.can_join()) => {
                    new_piece()
                }
                None => return,
            }
        };
        drop(state);
        piece.hasher.update(bytes);
        piece.end += bytes.len() as u64;
        if (piece.start, piece.end) == whole {
            self.record(file, algorithm.compare(&piece.hasher.finish(), expected));
        } else if let Some(unfinished) = lock(&self.state).unfinished.get_mut(&file) {
            unfinished.pieces.push(piece);
        }
    }

    fn confirm(&self, file: usize, whole: &FileSpan) -> io::Result<()> {
        let mut state = lock(&self.state);
        if state.running_checks == 0 {
            drop(state);
            return self.check_once(file, whole);
        }
        if self.wanted(file, &state).is_some() {
            state.unfinished.entry(file).or_default().is_suspect = true;
        }
        Ok(())
    }
}

impl fmt::Debug for Digests {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Digests").field("files", &self.list.len()).finish_non_exhaustive()
    }
}
