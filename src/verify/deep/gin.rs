//! Compares a GIN index with its table.
//!
//! Every row has at least one entry, because `ginExtractEntries` adds a placeholder for a NULL or an
//! empty value. Only a server knows how many it has, so sums cannot be used. Each entry sets its
//! row's bit instead, and a live row without a bit is missing from the index.

use std::collections::HashSet;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use btree_stats::IndexPageError;
use heapscan::RowState;
use pagefile::format::gin::{self, GinMetaData, GinOpaque, GinRole, PostingList};
use pagefile::format::index_tuple::IndexTuple;
use pagefile::{BlockNumber, Fold, Page, ProblemKind, Tid};

use super::sums::DanglingEntries;
use crate::plan::row_map::{RowLookup, RowView};
use crate::plan::scratch::{Charge, Scratch};
use crate::plan::sorter::Sorter;
use crate::verify::index::kind_of;

/// The bits for this many blocks of the table are allocated together.
const PART_BLOCKS: usize = 1024;

/// It is `None` if there was no memory.
type Part = Option<(Box<[AtomicU64]>, Charge)>;

/// A bit for each line pointer of a table. All chunks of an index share it, because each can refer to
/// any row.
pub(super) struct SeenRows {
    scratch: Arc<Scratch>,
    map: Arc<RowView>,
    block_count: BlockNumber,
    bits_per_block: usize,
    parts: Box<[OnceLock<Part>]>,
}

impl SeenRows {
    pub fn new(map: Arc<RowView>, block_count: BlockNumber, scratch: &Arc<Scratch>) -> Self {
        let parts = (0..block_count).step_by(PART_BLOCKS).map(|_| OnceLock::new()).collect();
        let (scratch, bits_per_block) = (Arc::clone(scratch), map.max_line_pointers());
        Self { scratch, map, block_count, bits_per_block, parts }
    }

    /// Returns the word and the mask of a row's bit, or `None` if it has none.
    #[inline]
    fn bit(&self, Tid { block, offset }: Tid) -> Option<(&AtomicU64, u64)> {
        let (part, block) = (block as usize / PART_BLOCKS, block as usize % PART_BLOCKS);
        let within = usize::from(offset).checked_sub(1).filter(|&it| it < self.bits_per_block)?;
        let (words, _) = self.parts.get(part)?.get_or_init(|| self.allocate()).as_ref()?;
        let at = block * self.bits_per_block + within;
        Some((words.get(at / 64)?, 1 << (at % 64)))
    }

    fn allocate(&self) -> Part {
        let blocks = PART_BLOCKS.min(self.block_count as usize);
        let words = (blocks * self.bits_per_block).div_ceil(64);
        let charge = self.scratch.keys.charge(8 * words)?;
        Some(((0..words).map(|_| AtomicU64::new(0)).collect(), charge))
    }
}

pub(crate) struct GinFold {
    /// This is `None` if the table could not be read.
    rows: Option<(Arc<SeenRows>, RowLookup)>,
    /// The rows for whose bits there was no memory.
    overflow: Sorter,
    /// For each page with entries that point to no row: whether it is in the entry tree, the first
    /// such entry with its row, and their number.
    dangling: Vec<(bool, Tid, Tid, u64)>,
    /// The first pages of the pending list and of the posting trees.
    starts: Vec<BlockNumber>,
    /// For each page of those, its first child, or else its right sibling.
    links: Vec<(BlockNumber, BlockNumber)>,
    /// Whether the index was built before PostgreSQL 9.1, and so has no placeholders.
    is_version_0: bool,
    pub has_skipped: bool,
}

impl GinFold {
    pub(super) fn new(rows: Option<Arc<SeenRows>>, scratch: &Arc<Scratch>) -> Self {
        let (dangling, starts, links, is_version_0, has_skipped) = Default::default();
        let rows = rows.map(|rows| (Arc::clone(&rows), rows.map.lookup()));
        let overflow = Sorter::new(scratch);
        Self { rows, overflow, dangling, starts, links, is_version_0, has_skipped }
    }

    #[inline]
    fn visit(&mut self, place: Tid, role: GinRole, row: Tid) {
        let Some((seen, map)) = &self.rows else { return };
        let bit = seen.bit(row);
        if bit.is_some_and(|(word, mask)| word.load(Relaxed) & mask != 0) {
            return;
        }
        match (map.get(row), bit, self.dangling.last_mut()) {
            (Some(RowState::Absent), _, Some((_, first, _, count)))
                if first.block == place.block =>
            {
                *count += 1;
            }
            (Some(RowState::Absent), ..) => {
                self.dangling.push((role == GinRole::EntryLeaf, place, row, 1));
            }
            (_, Some((word, mask)), _) => _ = word.fetch_or(mask, Relaxed),
            (_, None, _) => self.overflow.push(row.to_number().into()),
        }
    }

    /// Returns the entries that point to no row.
    ///
    /// The server writes a posting tree or a part of the pending list before it links to it
    /// (`createPostingTree`, `makeSublist`). A crash in between leaves pages that no search and no
    /// `VACUUM` ever reaches, so their entries do not count.
    pub(super) fn dangling(&self) -> DanglingEntries {
        let (mut reached, mut found) = (HashSet::new(), DanglingEntries::default());
        for &(mut block) in self.starts.iter().filter(|_| !self.dangling.is_empty()) {
            while reached.insert(block)
                && let Ok(at) = self.links.binary_search_by_key(&block, |it| it.0)
            {
                block = self.links[at].1;
            }
        }
        for &(is_entry, place, row, count) in &self.dangling {
            if is_entry || reached.contains(&place.block) {
                found.add(place, row, count);
            }
        }
        found
    }

    /// Calls `visit` for each live row that has no entry.
    pub(super) fn for_each_missing(&mut self, mut visit: impl FnMut(Tid)) {
        let Some((seen, map)) = self.rows.as_ref().filter(|_| !self.is_version_0) else { return };
        let mut overflow = self.overflow.sorted().map(|it| Tid::from_number(it as u64)).peekable();
        for block in 0..seen.block_count {
            for row in (1..=seen.bits_per_block as u16).map(|offset| Tid { block, offset }) {
                while overflow.next_if(|&it| it < row).is_some() {}
                let is_seen = match seen.bit(row) {
                    Some((word, mask)) => word.load(Relaxed) & mask != 0,
                    None => overflow.peek() == Some(&row),
                };
                if !is_seen && matches!(map.get(row), Some(RowState::Live | RowState::Marked)) {
                    visit(row);
                }
            }
        }
    }
}

impl Fold for GinFold {
    type Error = IndexPageError;

    fn add(&mut self, block: BlockNumber, page: Page<'_>) -> Result<(), IndexPageError> {
        if page.is_new() {
            return Ok(());
        } else if block == 0 {
            let meta = GinMetaData::of(page)?;
            self.starts.push(meta.head.get());
            self.is_version_0 = meta.gin_version == 0;
            return Ok(());
        }
        let (opaque, malformed) = (GinOpaque::of(page)?, IndexPageError::Tuple);
        let (role, right) = (opaque.role(), opaque.rightlink.get());
        let numbers = 1..=page.line_pointers().len() as u16;
        match role {
            GinRole::Deleted | GinRole::EntryInternal => {}
            GinRole::TreeInternal => {
                let first_child = gin::tree_children(page, 1).and_then(|mut it| it.next());
                self.links.push((block, first_child.ok_or(malformed(1))?));
            }
            GinRole::TreeLeaf => {
                self.links.push((block, right));
                let list = PostingList::of_tree_leaf(page, opaque).ok_or(malformed(1))?;
                let place = Tid { block, offset: 1 };
                list.decode(|row, _| self.visit(place, role, row)).ok_or(malformed(1))?;
            }
            GinRole::Pending => {
                self.links.push((block, right));
                for offset in numbers {
                    self.visit(Tid { block, offset }, role, IndexTuple::at(page, offset)?.tid());
                }
            }
            GinRole::EntryLeaf => {
                for offset in numbers {
                    let entry = IndexTuple::at(page, offset)?;
                    if let Some(root) = gin::posting_tree(entry) {
                        self.starts.push(root);
                        continue;
                    }
                    let (_, list) = PostingList::of_entry(entry).ok_or(malformed(offset))?;
                    let visit = |row, _| self.visit(Tid { block, offset }, role, row);
                    list.decode(visit).ok_or(malformed(offset))?;
                }
            }
        }
        Ok(())
    }

    fn skip(&mut self, _: BlockNumber) {
        self.has_skipped = true;
    }

    fn merge(&mut self, next: Self) {
        self.overflow.merge(next.overflow);
        self.dangling.extend(next.dangling);
        self.starts.extend(next.starts);
        self.links.extend(next.links);
        self.has_skipped |= next.has_skipped;
    }

    fn problem_kind(error: &IndexPageError) -> ProblemKind {
        kind_of(error)
    }
}

#[cfg(test)]
mod tests {
    use pagefile::{Relation, ScanOptions};

    use super::*;
    use crate::plan::row_map::RowMap;

    /// The fixture's index has two keys for each of the rows from (0,1) to (0,50).
    #[test]
    fn the_result_does_not_depend_on_whether_the_bits_fit_in_memory() {
        let index = Relation::open(testkit::fixtures::for_major(18).path("gin")).unwrap().storage();
        for (memory, rows) in [(1 << 20, 40), (0, 40), (1 << 20, 60), (0, 60)] {
            let scratch = Scratch::new(memory);
            let mut map = RowMap::new(&scratch);
            map.push(0, Some(&vec![RowState::Live; rows.into()]));
            let seen = Arc::new(SeenRows::new(map.finish().view(), 1, &scratch));
            let new_fold = || GinFold::new(Some(Arc::clone(&seen)), &scratch);
            let (mut fold, mut missing) =
                (index.scan(&ScanOptions::new(), new_fold).unwrap().0.fold, Vec::new());
            fold.for_each_missing(|row| missing.push(row.offset));
            assert_eq!(missing, Vec::from_iter(51..=rows), "{memory}");
            assert_eq!(
                fold.dangling().count,
                2 * u64::from(50_u16.saturating_sub(rows)),
                "{memory}"
            );
        }
    }
}
