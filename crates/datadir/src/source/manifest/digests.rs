//! Computes the checksums of listed files from the bytes that a scan reads anyway.
//!
//! The reads come in any order. A read that begins where a known piece of the file ends extends
//! that piece, and any other read starts a new one. A file is verified as soon as one piece covers
//! all of it. The module `check` finishes the other files at the end.
//!
//! Only `verify` does this. Other commands compute the checksum of a file only if page checksums
//! cannot vouch for it, and then read the file once more.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::{fmt, io, mem};

use pagefile::span::{Filler, Observer, copy_error};
use pagefile::{FileSpan, ScanOptions};

use super::algorithm::Hasher;
use super::list::FileList;

/// A scan reads a full segment in 64 chunks. With many more pieces, it is cheaper to read the file
/// again.
const MAX_PIECES: usize = 256;

pub(super) struct Digests {
    pub list: Arc<FileList>,
    /// This is set only during `verify`, so that other commands do not compute checksums.
    is_on: AtomicBool,
    state: Mutex<State>,
    /// The results of [`Self::check_once`], so that no file is read for it twice.
    results: Mutex<HashMap<usize, Arc<OnceLock<io::Result<()>>>>>,
    /// The options for the reads of [`Self::check_once`].
    options: ScanOptions,
}

#[derive(Default)]
pub(super) struct State {
    /// For each file of the list, whether its checksum has been found to match.
    pub is_verified: Vec<bool>,
    pub pieces: HashMap<usize, Vec<Piece>>,
}

pub(super) struct Piece {
    pub start: u64,
    pub end: u64,
    pub hasher: Hasher,
}

impl Digests {
    pub fn new(list: Arc<FileList>, options: &ScanOptions) -> Self {
        // The caller's progress callback is left out, because it counts the bytes of another task.
        let options = ScanOptions::new().stream_options(options.per_stream().clone());
        let (is_on, state, results) = Default::default();
        Self { list, is_on, state, results, options }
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
        *self.state() = State { is_verified: vec![false; self.list.len()], pieces: HashMap::new() };
        self.is_on.store(true, Ordering::Relaxed);
    }

    /// Stops hashing, and returns the state.
    pub fn stop(&self) -> State {
        self.is_on.store(false, Ordering::Relaxed);
        mem::take(&mut self.state())
    }

    fn state(&self) -> MutexGuard<'_, State> {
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
                    Piece { start: offset, end: offset, hasher: algorithm.start() }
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
