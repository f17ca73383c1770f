//! The state of every line pointer of a table, in little memory.
//!
//! A page whose pointers are all in one state takes 4 bytes. Any other page adds a record: two bytes
//! of header, a bit for each pointer that is set unless it is [`RowState::Live`], and, only if those
//! others differ among themselves, two bits for each of them.

use pagefile::{BlockNumber, Tid};

/// What an index entry with some TID leads to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RowState {
    /// A live row.
    Live,
    /// A live row that the [`RowVisitor`](super::RowVisitor) has marked.
    Marked,
    /// Only dead rows, or a dead line pointer. `VACUUM` and `REINDEX` drop the entry.
    Dead,
    /// Nothing that an entry may lead to: an unused line pointer, a heap-only tuple, or a place past
    /// the end of the page or of the table.
    Absent,
}

const STATES: [RowState; 4] = [RowState::Live, RowState::Marked, RowState::Dead, RowState::Absent];

/// A header is a page's number of line pointers, and above that a state or [`MIXED`].
const COUNT_BITS: u32 = 12;
const MIXED: u16 = 4;
/// In a page's word: the rest is the offset of its record, and not a header.
const HAS_RECORD: u32 = 1 << 31;
const UNKNOWN: u32 = u32::MAX;
/// This keeps the offsets of records small, and spares copying when maps are joined.
const MAX_PART_BLOCKS: usize = 1 << 16;

/// What each TID of a table leads to.
#[derive(Clone, Debug, Default)]
pub struct RowMap {
    parts: Vec<Part>,
}

/// A run of blocks.
#[derive(Clone, Debug)]
struct Part {
    first: BlockNumber,
    /// A word for each block.
    pages: Vec<u32>,
    records: Vec<u8>,
}

impl RowMap {
    /// `None` if the page could not be read, or its rows could not be judged.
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

    /// The memory that it takes.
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
        // The parts are the chunks of a scan, so they are nearly always of one size.
        let guess = block / self.parts.first()?.pages.len() as BlockNumber;
        word(guess as usize)
            .or_else(|| word(self.parts.partition_point(|it| it.first <= block).checked_sub(1)?))
    }

    /// Adds the next block. It must have fewer than 4,096 line pointers.
    pub(super) fn push(&mut self, block: BlockNumber, states: Option<&[RowState]>) {
        if self.parts.last().is_none_or(|part| part.pages.len() == MAX_PART_BLOCKS) {
            self.parts.push(Part { first: block, pages: Vec::new(), records: Vec::new() });
        }
        let last = self.parts.len() - 1;
        let part = &mut self.parts[last];
        let word = states.map_or(UNKNOWN, |states| encode(states, &mut part.records));
        part.pages.push(word);
    }

    /// Adds the map of the blocks that follow.
    pub(super) fn append(&mut self, next: Self) {
        for mut part in next.parts {
            part.records.shrink_to_fit();
            self.parts.push(part);
        }
    }
}

/// Returns the page's word, and adds its record if it needs one.
fn encode(states: &[RowState], records: &mut Vec<u8>) -> u32 {
    let header = |state: u16| states.len() as u16 | state << COUNT_BITS;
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
    fn it_agrees_with_a_list_of_states() {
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
