//! A compact map of the state of every line pointer in a table.
//!
//! Each page has a 4-byte word. If all its line pointers have the same state, the word is all that
//! it needs. Any other page also has a record, which consists of:
//! - a 2-byte header;
//! - one bit for each line pointer, which is set unless the state is [`RowState::Live`];
//! - two bits for the state of each line pointer whose bit is set. These are left out if all of
//!   those line pointers have the same state.

use heapscan::RowState;
use pagefile::{BlockNumber, Tid};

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
/// The map is divided into parts so that record offsets stay small, and so that two maps can be
/// joined without copying.
const MAX_PART_BLOCKS: usize = 1 << 16;

/// The [`RowState`] of every TID in a table.
#[derive(Clone, Debug, Default)]
pub(crate) struct RowMap {
    parts: Vec<Part>,
}

/// The part of the map for a range of consecutive blocks.
#[derive(Clone, Debug)]
struct Part {
    first: BlockNumber,
    /// One word for each block.
    pages: Vec<u32>,
    records: Vec<u8>,
}

impl RowMap {
    /// Returns the state of `tid`, or `None` if its page could not be read or the visibility of the
    /// page's rows could not be determined.
    #[inline]
    pub fn get(&self, tid: Tid) -> Option<RowState> {
        let Some((part, word)) = self.page(tid.block) else { return Some(RowState::Absent) };
        let (header, record) = match word {
            UNKNOWN => return None,
            _ if word & HAS_RECORD == 0 => (word as u16, None),
            _ => {
                let (header, bits) = part.records[(word ^ HAS_RECORD) as usize..].split_at(2);
                (u16::from_le_bytes([header[0], header[1]]), Some(bits))
            }
        };
        let (count, state) = (usize::from(header) % (1 << COUNT_BITS), header >> COUNT_BITS);
        let index = usize::from(tid.offset).wrapping_sub(1);
        Some(match record {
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

    /// Returns the size of the map in memory, in bytes.
    pub fn bytes(&self) -> usize {
        let bytes = |part: &Part| size_of::<Part>() + 4 * part.pages.len() + part.records.len();
        self.parts.iter().map(bytes).sum()
    }

    #[inline]
    fn page(&self, block: BlockNumber) -> Option<(&Part, u32)> {
        let word = |index: usize| {
            let part = self.parts.get(index)?;
            Some((part, *part.pages.get(block.checked_sub(part.first)? as usize)?))
        };
        // Each part comes from one chunk of a scan, so nearly all parts have the same size and a
        // division usually finds the right one.
        let guess = block / self.parts.first()?.pages.len() as BlockNumber;
        word(guess as usize)
            .or_else(|| word(self.parts.partition_point(|it| it.first <= block).checked_sub(1)?))
    }

    /// Adds the next block, which must have fewer than 4,096 line pointers. `None` means that the
    /// block was skipped.
    pub(super) fn push(&mut self, block: BlockNumber, states: Option<&[RowState]>) {
        if self.parts.last().is_none_or(|part| part.pages.len() == MAX_PART_BLOCKS) {
            self.parts.push(Part { first: block, pages: Vec::new(), records: Vec::new() });
        }
        let last = self.parts.len() - 1;
        let part = &mut self.parts[last];
        let word = states.map_or(UNKNOWN, |states| encode(states, &mut part.records));
        part.pages.push(word);
    }

    /// Appends the map of the blocks that follow this map's blocks.
    pub(super) fn append(&mut self, next: Self) {
        for mut part in next.parts {
            part.records.shrink_to_fit();
            self.parts.push(part);
        }
    }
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
        let mut rng = fastrand::Rng::with_seed(1);
        let (mut map, mut pages) = (RowMap::default(), Vec::new());
        for _ in 0..40 {
            let mut part = RowMap::default();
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
        for (states, block) in pages.iter().zip(0..) {
            for offset in 0..310_u16 {
                let state = |states: &Vec<RowState>| {
                    *states.get(usize::from(offset).wrapping_sub(1)).unwrap_or(&RowState::Absent)
                };
                let tid = Tid { block, offset };
                assert_eq!(map.get(tid), states.as_ref().map(state), "{tid}");
            }
        }
    }
}
