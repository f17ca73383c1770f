//! A compact map of the state of every line pointer in a table.
//!
//! Each page has a 4-byte word. If all its line pointers have the same state, the word is all that
//! it needs. Any other page also has a record, which consists of:
//! - a 2-byte header;
//! - one bit for each line pointer, which is set unless the state is [`RowState::Live`];
//! - two bits for the state of each line pointer whose bit is set. These are left out if all of
//!   those line pointers have the same state.
//!
//! The map has a part for each chunk of the scan. Parts for which there is no memory are written to
//! the temporary file. An index loads those that it needs, and if even that takes too much memory,
//! it reads the words and records of single pages.

use std::sync::{Arc, Mutex, OnceLock};

use heapscan::RowState;
use pagefile::parallel::lock;
use pagefile::{BlockNumber, FileSpan, Scan, Tid};

use super::scratch::{Charge, Kept, Scratch};

const STATES: [RowState; 4] = [RowState::Live, RowState::Marked, RowState::Dead, RowState::Absent];

/// The low bits of a header hold the page's number of line pointers. The bits above them hold a
/// state, or [`MIXED`].
const COUNT_BITS: u32 = 12;
/// In a header, this means that the record lists the states one by one.
const MIXED: u16 = 4;
/// If a page's word has this bit, the rest of the word is the offset of the page's record.
/// Otherwise the word is a header.
const HAS_RECORD: u32 = 1 << 31;
/// The word of a page that was skipped.
const UNKNOWN: u32 = u32::MAX;
const WORD_BYTES: usize = 4;
/// The size of the record of a page with 4,095 line pointers.
const MAX_RECORD_BYTES: u64 = 2 + 512 + 1024;

/// The [`RowState`] of every TID in a table.
#[derive(Debug)]
pub(crate) struct RowMap {
    scratch: Arc<Scratch>,
    parts: Vec<MapPart>,
    /// The part that is still being written: its first block, its words and its records.
    open: (BlockNumber, Vec<u8>, Vec<u8>),
    max_line_pointers: usize,
}

#[derive(Debug)]
struct MapPart {
    first: BlockNumber,
    blocks: BlockNumber,
    /// The words, followed by the records.
    bytes: Kept,
}

impl RowMap {
    pub fn new(scratch: &Arc<Scratch>) -> Self {
        Self {
            scratch: Arc::clone(scratch),
            parts: Vec::new(),
            open: Default::default(),
            max_line_pointers: 0,
        }
    }

    /// Adds the next block, which must have fewer than 4,096 line pointers. `None` means that the
    /// block was skipped.
    #[inline]
    pub fn push(&mut self, block: BlockNumber, states: Option<&[RowState]>) {
        self.max_line_pointers = self.max_line_pointers.max(states.map_or(0, <[_]>::len));
        let (first, words, records) = &mut self.open;
        if words.is_empty() {
            *first = block;
        }
        words.extend(states.map_or(UNKNOWN, |states| encode(states, records)).to_le_bytes());
    }

    /// Appends the map of the blocks that follow this map's blocks.
    pub(super) fn append(&mut self, mut next: Self) {
        self.close_part();
        next.close_part();
        self.parts.append(&mut next.parts);
        self.max_line_pointers = self.max_line_pointers.max(next.max_line_pointers);
    }

    pub fn finish(mut self) -> Arc<Self> {
        self.close_part();
        Arc::new(self)
    }

    fn close_part(&mut self) {
        let (first, mut bytes, records) = std::mem::take(&mut self.open);
        let blocks = (bytes.len() / WORD_BYTES) as BlockNumber;
        bytes.extend(records);
        self.parts.extend((blocks > 0).then(|| MapPart {
            first,
            blocks,
            bytes: self.scratch.keep(bytes),
        }));
    }

    /// Prepares the map for the reading of one index.
    pub fn view(self: &Arc<Self>) -> Arc<RowView> {
        Arc::new(RowView { map: Arc::clone(self), loaded: OnceLock::new() })
    }

    #[inline]
    fn part_with(&self, block: BlockNumber) -> Option<(usize, &MapPart)> {
        let holding = |at: usize| {
            let part = self.parts.get(at)?;
            (block.wrapping_sub(part.first) < part.blocks).then_some((at, part))
        };
        // Nearly all parts are whole chunks, so a shift usually finds the right one.
        holding((block / Scan::CHUNK_BLOCKS) as usize)
            .or_else(|| holding(self.parts.partition_point(|it| it.first <= block).checked_sub(1)?))
    }
}

/// A map, with those of its spilled parts that one index has loaded.
#[derive(Debug)]
pub(crate) struct RowView {
    map: Arc<RowMap>,
    /// A slot for each part.
    loaded: OnceLock<Box<[OnceLock<LoadedPart>]>>,
}

/// It is `None` if there was no memory.
type LoadedPart = Option<(Vec<u8>, Charge)>;

impl RowView {
    /// The highest number of line pointers on any page.
    pub fn max_line_pointers(&self) -> usize {
        self.map.max_line_pointers
    }

    /// Returns a reader for one fold.
    pub fn lookup(self: &Arc<Self>) -> RowLookup {
        RowLookup {
            map: Arc::clone(&self.map),
            view: Arc::clone(self),
            last_page: Mutex::default(),
        }
    }

    fn load(&self, at: usize, file: &FileSpan) -> Option<&[u8]> {
        let RowMap { scratch, parts, .. } = &*self.map;
        let slots = self.loaded.get_or_init(|| parts.iter().map(|_| OnceLock::new()).collect());
        let loaded = slots[at].get_or_init(|| {
            let charge = scratch.loaded.charge(file.size() as usize)?;
            Some((scratch.read(file, 0..file.size()), charge))
        });
        Some(&loaded.as_ref()?.0)
    }
}

#[derive(Debug)]
pub(crate) struct RowLookup {
    map: Arc<RowMap>,
    view: Arc<RowView>,
    /// The block that was last read from the file, with its word and record. Neighbouring entries of
    /// an index often point to the same page.
    last_page: Mutex<Option<(BlockNumber, u32, Vec<u8>)>>,
}

impl RowLookup {
    /// Returns the state of `tid`, or `None` if its page could not be read or the visibility of the
    /// page's rows could not be determined.
    #[inline]
    pub fn get(&self, tid: Tid) -> Option<RowState> {
        let Some((at, part)) = self.map.part_with(tid.block) else { return Some(RowState::Absent) };
        let bytes = match &part.bytes {
            Kept::Memory(bytes, _) => bytes,
            Kept::File(file) => match self.view.load(at, file) {
                Some(bytes) => bytes,
                None => return self.get_from_file(part, file, tid),
            },
        };
        let word = u32::from_le_bytes(*bytes.get(part.word_at(tid.block)..)?.first_chunk()?);
        decode(word, || bytes.get(part.record_at(word)..), tid.offset)
    }

    #[cold]
    fn get_from_file(&self, part: &MapPart, file: &FileSpan, tid: Tid) -> Option<RowState> {
        let read =
            |start: usize, len| self.map.scratch.read(file, start as u64..start as u64 + len);
        let mut last = lock(&self.last_page);
        if last.as_ref().is_none_or(|(block, ..)| *block != tid.block) {
            let word = u32::from_le_bytes(
                *read(part.word_at(tid.block), WORD_BYTES as u64).first_chunk()?,
            );
            let has_record = word != UNKNOWN && word & HAS_RECORD != 0;
            let record =
                if has_record { read(part.record_at(word), MAX_RECORD_BYTES) } else { Vec::new() };
            *last = Some((tid.block, word, record));
        }
        let (_, word, record) = last.as_ref()?;
        decode(*word, || Some(record), tid.offset)
    }
}

impl MapPart {
    fn word_at(&self, block: BlockNumber) -> usize {
        WORD_BYTES * (block - self.first) as usize
    }

    fn record_at(&self, word: u32) -> usize {
        WORD_BYTES * self.blocks as usize + (word ^ HAS_RECORD) as usize
    }
}

/// Returns the state of a line pointer, given its page's word and record.
#[inline]
fn decode<'a>(
    word: u32,
    record: impl FnOnce() -> Option<&'a [u8]>,
    offset: u16,
) -> Option<RowState> {
    let (header, bits) = match word {
        UNKNOWN => return None,
        _ if word & HAS_RECORD == 0 => (word as u16, None),
        _ => {
            let (header, bits) = record()?.split_first_chunk()?;
            (u16::from_le_bytes(*header), Some(bits))
        }
    };
    let (count, state) = (usize::from(header) % (1 << COUNT_BITS), header >> COUNT_BITS);
    let index = usize::from(offset).wrapping_sub(1);
    Some(match bits {
        _ if index >= count => RowState::Absent,
        Some(bits) if bits[index / 8] >> (index % 8) & 1 == 0 => RowState::Live,
        Some(bits) if state == MIXED => {
            let before = bits[..index / 8].iter().map(|byte| byte.count_ones()).sum::<u32>();
            let rank = (before + (bits[index / 8] % (1 << (index % 8))).count_ones()) as usize;
            STATES[usize::from(bits[count.div_ceil(8) + rank / 4] >> (rank % 4 * 2) & 3)]
        }
        _ => STATES[usize::from(state)],
    })
}

/// Returns the page's word, and appends the page's record to `records` if it needs one.
fn encode(states: &[RowState], records: &mut Vec<u8>) -> u32 {
    let header = |state: u16| states.len() as u16 | state << COUNT_BITS;
    // This is the usual case. Unlike the fold below, this one can be vectorized on every CPU.
    if states.iter().fold(true, |all, &state| all & (state == RowState::Live)) {
        return header(RowState::Live as u16).into();
    }
    let present = states.iter().fold(0_u8, |set, &state| set | 1 << state as u8);
    let only_state = |set: u8| (set.count_ones() <= 1).then(|| set.trailing_zeros() as u16 % 4);
    if let Some(state) = only_state(present) {
        return header(state).into();
    }
    let (start, other_state) = (records.len(), only_state(present & !(1 << RowState::Live as u8)));
    records.extend(header(other_state.unwrap_or(MIXED)).to_le_bytes());
    records.extend(states.chunks(8).map(|eight| {
        eight.iter().rfold(0, |byte, &state| byte << 1 | u8::from(state != RowState::Live))
    }));
    if other_state.is_none() {
        let others = states.iter().filter(|&&state| state != RowState::Live);
        let first = records.len();
        for (rank, &state) in others.enumerate() {
            records.resize(first + rank / 4 + 1, 0);
            records[first + rank / 4] |= (state as u8) << (rank % 4 * 2);
        }
    }
    HAS_RECORD | start as u32
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_map_returns_the_same_states_as_a_plain_list() {
        // The map has about 25 kB. It is in memory; partly there, partly loaded and partly read
        // from the file; and all in the file.
        for (memory, spills) in [(1 << 20, false), (16 << 10, true), (0, true)] {
            assert_eq!(compare_with_list(&Scratch::new(memory)), spills, "{memory}");
        }
    }

    /// Returns whether any part went to the file.
    fn compare_with_list(scratch: &Arc<Scratch>) -> bool {
        let mut rng = fastrand::Rng::with_seed(1);
        let (mut map, mut pages) = (RowMap::new(scratch), Vec::new());
        for _ in 0..40 {
            let mut part = RowMap::new(scratch);
            for _ in 0..rng.usize(1..30) {
                let palette: Vec<_> = (0..rng.u8(1..6)).map(|_| STATES[rng.usize(..4)]).collect();
                let states = (0..rng.usize(..300)).map(|_| palette[rng.usize(..palette.len())]);
                let states = Some(states.collect::<Vec<_>>()).filter(|_| rng.u8(..10) > 0);
                part.push(pages.len() as BlockNumber, states.as_deref());
                pages.push(states);
            }
            map.append(part);
        }
        pages.push(Some(Vec::new()));
        let map = map.finish().view().lookup();
        for (states, block) in pages.iter().zip(0..) {
            for offset in 0..310_u16 {
                let state = |states: &Vec<RowState>| {
                    *states.get(usize::from(offset).wrapping_sub(1)).unwrap_or(&RowState::Absent)
                };
                let tid = Tid { block, offset };
                assert_eq!(map.get(tid), states.as_ref().map(state), "{tid}");
            }
        }
        map.map.parts.iter().any(|part| matches!(part.bytes, Kept::File(_)))
    }
}
