//! Sorts any number of 128-bit records in bounded memory.

use std::sync::Arc;
use std::{iter, mem};

use itertools::Itertools;

use super::scratch::{Kept, Scratch};

/// This many records take 4 MiB.
const MAX_UNSORTED: usize = 1 << 18;
/// A merge holds this much of each run.
const PIECE_BYTES: usize = 4096;

/// A set of records. Each full buffer becomes a sorted run, which is kept in memory or in the
/// temporary file. A run stores the differences between its records, seven bits in each byte.
#[derive(Debug)]
pub(crate) struct Sorter {
    scratch: Arc<Scratch>,
    unsorted: Vec<u128>,
    runs: Vec<Kept>,
}

impl Sorter {
    pub fn new(scratch: &Arc<Scratch>) -> Self {
        Self { scratch: Arc::clone(scratch), unsorted: Vec::new(), runs: Vec::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.unsorted.is_empty() && self.runs.is_empty()
    }

    #[inline]
    pub fn push(&mut self, record: u128) {
        self.unsorted.push(record);
        if self.unsorted.len() == MAX_UNSORTED {
            self.end_run();
        }
    }

    pub fn merge(&mut self, other: Self) {
        self.runs.extend(other.runs);
        other.unsorted.into_iter().for_each(|record| self.push(record));
    }

    /// Frees the buffer. Call this before the sorter waits among many others.
    pub fn end_run(&mut self) {
        let mut records = mem::take(&mut self.unsorted);
        records.sort_unstable();
        let (mut bytes, mut previous) = (Vec::new(), 0);
        for record in records.into_iter().dedup() {
            let mut rest = record - mem::replace(&mut previous, record);
            while rest > 0x7F {
                bytes.push(rest as u8 | 0x80);
                rest >>= 7;
            }
            bytes.push(rest as u8);
        }
        self.runs.extend((!bytes.is_empty()).then(|| self.scratch.keep(bytes)));
    }

    /// Returns each record once, in ascending order.
    pub fn sorted(&mut self) -> impl Iterator<Item = u128> {
        self.end_run();
        let records_of = |run| {
            let scratch = &*self.scratch;
            let piece = move |start| scratch.fetch_part(run, start..start + PIECE_BYTES);
            let pieces = (0..).step_by(PIECE_BYTES).map(piece);
            let (mut bytes, mut record) =
                (pieces.take_while(|it| !it.is_empty()).flatten(), 0_u128);
            iter::from_fn(move || {
                for shift in (0..u128::BITS).step_by(7) {
                    let byte: u8 = bytes.next()?;
                    record += u128::from(byte & 0x7F) << shift;
                    if byte < 0x80 {
                        break;
                    }
                }
                Some(record)
            })
        };
        self.runs.iter().map(records_of).kmerge().dedup()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn it_returns_the_same_records_as_a_set_in_memory() {
        let mut rng = fastrand::Rng::with_seed(1);
        for memory in [1 << 30, 100_000, 0] {
            let scratch = Scratch::new(memory);
            let (mut whole, mut model) = (Sorter::new(&scratch), BTreeSet::new());
            for count in [0, 1000, MAX_UNSORTED + 5, 7] {
                let mut part = Sorter::new(&scratch);
                let records = (0..count).map(|_| rng.u128(..) >> rng.u32(..128));
                for record in records.chain([0, u128::MAX]) {
                    part.push(record);
                    model.insert(record);
                }
                whole.merge(part);
            }
            assert!(whole.sorted().eq(model), "{memory}");
        }
    }
}
