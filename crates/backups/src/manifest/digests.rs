//! Computing the checksums of listed files from whatever parts of them a scan reads.
//!
//! The parts come in any order. Each continues the piece that ends where it begins, or starts a new
//! one. A file is settled as soon as one piece covers it; the others are finished at the end.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{fmt, mem};

use pagefile::span::Observer;

use super::algorithm::Hasher;
use super::list::FileList;

/// A segment that is read in chunks has 64. One in more pieces is cheaper to read again.
const MAX_PIECES: usize = 256;

pub(super) struct Digests {
    pub list: Arc<FileList>,
    /// Only `verify` pays for checksums.
    is_on: AtomicBool,
    state: Mutex<State>,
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
    pub fn new(list: Arc<FileList>) -> Self {
        Self { list, is_on: AtomicBool::new(false), state: Mutex::default() }
    }

    /// Forgets all that was seen, and begins to look.
    pub fn start(&self) {
        *self.state() = State { is_verified: vec![false; self.list.len()], pieces: HashMap::new() };
        self.is_on.store(true, Ordering::Relaxed);
    }

    /// Returns what was seen since the start.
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
        // A file that does not match is read once more at the end, which reports it.
        state.pieces.remove(&file);
        if let Some(is_verified) = state.is_verified.get_mut(file) {
            *is_verified = *piece.hasher.finish() == *expected;
        }
    }
}

impl fmt::Debug for Digests {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Digests").field("files", &self.list.len()).finish_non_exhaustive()
    }
}
