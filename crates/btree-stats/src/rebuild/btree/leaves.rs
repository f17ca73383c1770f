//! Summaries of B-tree leaves, which keep only what determines the size of a new index.
//!
//! The entries of a leaf are read as *runs*. A run is all the rows of the leaf that have the same
//! key.
//!
//! Keys are compared as bytes. Deduplication does the same (`_bt_keep_natts_fast`). Suffix
//! truncation uses the operator class (`_bt_keep_natts`), but its result differs only for the rare
//! values that are equal without being identical, such as 1.0 and 1.00.

use std::mem;
use std::ops::Range;

use pagefile::format::btree::{BtreePage, BtreeRole, LeafTuple, is_plain};
use pagefile::format::index_tuple::{
    HEADER_SIZE, HEADER_SIZE_WITH_NULLS, IndexTuple, TID_SIZE, decode_header,
};
use pagefile::format::page::{ALIGNMENT, align};
use pagefile::{
    BlockNumber, Column, IndexDescriptor, ItemState, LINE_POINTER_SIZE, Page, Tid, ValueError,
};

use crate::IndexPageError;
use crate::rebuild::model::{OptionalDeadRows, hash_of, is_dead};

/// The summary of a leaf, with what is needed to join its runs to those of its siblings.
#[derive(Clone, Debug, Default)]
pub(super) struct Leaf {
    pub block: BlockNumber,
    pub left: Option<BlockNumber>,
    pub right: Option<BlockNumber>,
    /// The fingerprints of the leaf's first and last keys.
    pub first_key: u64,
    pub last_key: u64,
    /// Whether the last key continued on the next leaf at the time of the split. `_bt_findsplitloc`
    /// avoids splitting between equal keys. When it cannot, the high key gets a heap TID, and that
    /// is what this flag records.
    pub continues_on_next_leaf: bool,
    /// The size of the high key, if that is a better estimate of the next pivot than the next key
    /// is.
    pub next_pivot: Option<u16>,
    runs: Range<u32>,
}

/// The leaves that are waiting to be packed, in block order.
#[derive(Clone, Debug, Default)]
pub(super) struct Leaves {
    leaves: Vec<Leaf>,
    runs: Vec<KeyRun>,
}

impl Leaves {
    /// Returns the memory that the summaries take, in bytes.
    pub fn bytes(&self) -> usize {
        size_of_val(&self.leaves[..]) + size_of_val(&self.runs[..])
    }

    /// Adds a leaf or a half-dead page. A half-dead page has no entries, but it is a link in the
    /// chain of siblings.
    pub fn push(
        &mut self,
        block: BlockNumber,
        input: LeafInput<'_>,
    ) -> Result<LeafTotals, IndexPageError> {
        let (start, node) = (self.runs.len(), input.node);
        let (left, right) = (node.left_sibling(), node.right_sibling());
        let mut leaf = Leaf { block, left, right, ..Leaf::default() };
        let contents = match node.role {
            BtreeRole::Leaf => summarise(input, &mut leaf, &mut self.runs)
                .inspect_err(|_| self.runs.truncate(start))?,
            _ => LeafTotals::default(),
        };
        self.leaves.push(Leaf { runs: start as u32..self.runs.len() as u32, ..leaf });
        Ok(contents)
    }

    /// Appends the leaves of later blocks.
    pub fn append(&mut self, later: Self) {
        let shift = self.runs.len() as u32;
        let shifted = |it: Leaf| Leaf { runs: it.runs.start + shift..it.runs.end + shift, ..it };
        self.leaves.extend(later.leaves.into_iter().map(shifted));
        self.runs.extend(later.runs);
    }

    /// Calls `visit` once for each leaf, and removes them all. The leaves come in key order as far
    /// as the links between them allow.
    pub fn drain(&mut self, mut visit: impl FnMut(&Leaf, &[KeyRun])) {
        let leaves = &self.leaves;
        let find = |block: Option<_>| leaves.binary_search_by_key(&block?, |it| it.block).ok();
        let mut visited = vec![false; leaves.len()];
        let starts = (0..leaves.len()).filter(|&at| find(leaves[at].left).is_none());
        // Broken links can leave some leaves out of every chain, so afterwards every leaf is tried
        // as a start.
        for start in starts.chain(0..leaves.len()) {
            let mut next = Some(start);
            while let Some(at) = next.filter(|&at| !mem::replace(&mut visited[at], true)) {
                let leaf = &leaves[at];
                visit(leaf, &self.runs[leaf.runs.start as usize..leaf.runs.end as usize]);
                next = find(leaf.right);
            }
        }
        self.leaves.clear();
        self.runs.clear();
    }
}

/// A leaf, with the facts that decide what becomes of its entries.
#[derive(Clone, Copy)]
pub(super) struct LeafInput<'a> {
    pub page: Page<'a>,
    pub node: BtreePage<'a>,
    pub truncation: &'a Truncation,
    pub dead: &'a OptionalDeadRows,
}

fn summarise(
    input: LeafInput<'_>,
    leaf: &mut Leaf,
    runs: &mut Vec<KeyRun>,
) -> Result<LeafTotals, IndexPageError> {
    let LeafInput { page, node, truncation, .. } = input;
    let high_key = node.high_key()?;
    let high_key_size = high_key.map(|key| aligned_size(key.base()));
    if high_key_size.is_some_and(|size| size > max_item_size(page)) {
        return Err(IndexPageError::Tuple(1));
    }
    let (contents, ends) = find_runs(input, high_key_size, runs)?;
    if let Some((first, last)) = ends {
        (leaf.first_key, leaf.last_key) = (fingerprint(first), fingerprint(last));
        leaf.continues_on_next_leaf =
            high_key.is_some_and(|key| key.heap_tid().is_some() && are_equal(key.base(), last));
    }
    if !matches!(truncation, Truncation::Nothing) {
        // Fingerprints detect equal keys across leaves, but not if `INCLUDE` columns make the
        // tuples differ. In that case the high key shows whether the pivot needs a heap TID.
        let has_include = matches!(truncation, Truncation::Columns { has_include: true, .. });
        let keeps_tid = has_include && high_key.is_some_and(|key| key.heap_tid().is_some());
        let heap_tid = if keeps_tid { ALIGNMENT } else { 0 };
        leaf.next_pivot = high_key_size.map(|size| (size + heap_tid) as u16);
    }
    Ok(contents)
}

/// A run, or `repeat` consecutive runs that have different keys but the same sizes and number of
/// rows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct KeyRun {
    /// The size of a plain tuple with this key.
    pub size: u16,
    /// The size of the pivot between this run and the previous one.
    pub pivot: u16,
    pub rows: u16,
    pub repeat: u16,
}

/// The totals of the entries in one or more leaves. The sizes include line pointers.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct LeafTotals {
    pub rows: u64,
    pub live_bytes: u64,
    pub dead_bytes: u64,
}

impl LeafTotals {
    pub fn add(&mut self, other: Self) {
        self.rows += other.rows;
        self.live_bytes += other.live_bytes;
        self.dead_bytes += other.dead_bytes;
    }
}

/// The first and last live entries of a leaf, if it has any.
type Ends<'a> = Option<(IndexTuple<'a>, IndexTuple<'a>)>;

/// Appends the runs of a leaf to `runs`. Entries that are marked dead and rows that are in `dead`
/// are left out. The pivot of the first run depends on another leaf, so its size is only an
/// estimate.
fn find_runs<'a>(
    input: LeafInput<'a>,
    high_key_size: Option<usize>,
    runs: &mut Vec<KeyRun>,
) -> Result<(LeafTotals, Ends<'a>), IndexPageError> {
    // Each case gets its own specialised loop, because a scan spends most of its time here.
    match input.truncation {
        Truncation::Nothing | Truncation::Unknown => {
            let sample = high_key_size.filter(|_| matches!(input.truncation, Truncation::Unknown));
            let pivot = |_, key| Some(sample.unwrap_or(aligned_size(key)));
            find_uniform(input, u64::MAX, runs, pivot)
                .map_or_else(|| find_any(input, true, runs, pivot), Ok)
        }
        Truncation::Columns { keys, has_include } => {
            let pivot = |left, right| pivot_size(keys, left, right).ok();
            let first_column = keys[0].fixed_size().map(|size| u64::MAX >> (64 - 8 * size.min(8)));
            first_column
                .and_then(|mask| find_uniform(input, mask, runs, pivot))
                .map_or_else(|| find_any(input, !has_include, runs, pivot), Ok)
        }
    }
}

/// A fast path for the most common kind of leaf, which takes a quarter of the time of [`find_any`].
/// It requires that no entry is marked dead or has a posting list, that all have the same size, and
/// that each differs from the previous one within `mask` of its first eight bytes. Returns `None`
/// for any other leaf.
#[inline]
fn find_uniform<'a>(
    LeafInput { page, node, dead, .. }: LeafInput<'a>,
    mask: u64,
    runs: &mut Vec<KeyRun>,
    pivot_size: impl Fn(IndexTuple<'a>, IndexTuple<'a>) -> Option<usize>,
) -> Option<(LeafTotals, Ends<'a>)> {
    let numbers = node.data_items();
    let tuple = |number| IndexTuple::at(page, number).ok();
    let (first, second) = (tuple(numbers.start)?, tuple(numbers.start + 1)?);
    let (size, count) = (first.bytes().len(), numbers.len());
    let all_bytes = (count * (aligned_size(first) + LINE_POINTER_SIZE)) as u64;
    let is_possible = size <= max_item_size(page) && all_bytes <= page.bytes().len() as u64;
    if !is_possible || !is_plain(first) || first.has_nulls() {
        return None;
    }
    let mut previous = !u64::from_le_bytes(*first.data().first_chunk()?);
    for pointer in page.line_pointers().skip(usize::from(numbers.start) - 1) {
        if pointer.state() != ItemState::Normal || pointer.size() != size {
            return None;
        }
        let (header, data) = page.item_at(pointer)?.split_first_chunk()?;
        let word = u64::from_le_bytes(*data.first_chunk()?);
        if decode_header(*header).1 != first.info() || (word ^ previous) & mask == 0 {
            return None;
        }
        previous = word;
    }
    let (size, pivot) = (aligned_size(first) as u16, pivot_size(first, second)? as u16);
    let (mut rows, mut ends) = (count as u64, Some((first, tuple(numbers.end - 1)?)));
    if dead.is_some() {
        let pointers = page.line_pointers().skip(usize::from(numbers.start) - 1);
        let mut live = pointers.zip(numbers).filter_map(|(pointer, number)| {
            let tid = Tid::from_bytes(*page.item_at(pointer)?.first_chunk()?);
            (!is_dead(dead, tid)).then_some(number)
        });
        (rows, ends) = match live.next() {
            None => (0, None),
            Some(first) => {
                let (rows, last) = live.fold((1, first), |(rows, _), number| (rows + 1, number));
                (rows, Some((tuple(first)?, tuple(last)?)))
            }
        };
    }
    runs.extend((rows > 0).then_some(KeyRun { size, pivot, rows: 1, repeat: rows as u16 }));
    let live_bytes = rows * (u64::from(size) + LINE_POINTER_SIZE as u64);
    Some((LeafTotals { rows, live_bytes, dead_bytes: all_bytes - live_bytes }, ends))
}

#[inline]
fn find_any<'a>(
    LeafInput { page, node, dead, .. }: LeafInput<'a>,
    joins_equals: bool,
    runs: &mut Vec<KeyRun>,
    pivot_size: impl Fn(IndexTuple<'a>, IndexTuple<'a>) -> Option<usize>,
) -> Result<(LeafTotals, Ends<'a>), IndexPageError> {
    let (mut contents, mut ends, max_size) = (LeafTotals::default(), None, max_item_size(page));
    // `run` is the current run, which may still grow. `group` collects the runs before it that have
    // the same sizes and number of rows.
    let (mut group, mut run) = (KeyRun::default(), KeyRun::default());
    let mut end_run = |run: KeyRun| {
        if (run.size, run.pivot, run.rows) == (group.size, group.pivot, group.rows) {
            group.repeat += run.repeat;
        } else if let done @ KeyRun { repeat: 1.., .. } = mem::replace(&mut group, run) {
            runs.push(done);
        }
    };
    let numbers = node.data_items();
    for (pointer, number) in page.line_pointers().skip(usize::from(numbers.start) - 1).zip(numbers)
    {
        let bytes = (align(pointer.size()) + LINE_POINTER_SIZE) as u64;
        if pointer.is_dead() {
            contents.dead_bytes += bytes;
            continue;
        }
        let malformed = IndexPageError::Tuple(number);
        let item = page.item_at(pointer).filter(|item| item.len() <= max_size);
        let entry = item.and_then(IndexTuple::parse).and_then(LeafTuple::parse).ok_or(malformed)?;
        let (key, all_rows) = (entry.base(), entry.tids().len() as u16);
        let rows = match dead {
            None => all_rows,
            Some(dead) => entry.tids().filter(|&tid| !dead.contains(tid)).count() as u16,
        };
        if rows == 0 {
            contents.dead_bytes += bytes;
            continue;
        }
        let dead_bytes = u64::from(all_rows - rows) * TID_SIZE as u64;
        contents.dead_bytes += dead_bytes;
        contents.live_bytes += bytes - dead_bytes;
        contents.rows += u64::from(rows);
        let (first, previous) = ends.unwrap_or((key, key));
        if joins_equals && ends.is_some() && are_equal(previous, key) {
            // This can overflow only if items overlap, and such a page is rejected below.
            run.rows = run.rows.saturating_add(rows);
        } else {
            end_run(run);
            let pivot = pivot_size(previous, key).ok_or(malformed)? as u16;
            run = KeyRun { size: aligned_size(key) as u16, pivot, rows, repeat: 1 };
        }
        ends = Some((first, key));
    }
    end_run(run);
    end_run(KeyRun::default());
    if contents.live_bytes + contents.dead_bytes > page.bytes().len() as u64 {
        return Err(IndexPageError::Overlap);
    }
    Ok((contents, ends))
}

#[inline]
fn aligned_size(tuple: IndexTuple<'_>) -> usize {
    align(tuple.bytes().len())
}

/// Returns a little more than the server's `BTMaxItemSize`. The limit gives every rebuilt page at
/// least two children, so the tree has a finite height even if the input is damaged.
fn max_item_size(page: Page<'_>) -> usize {
    page.bytes().len() / 3
}

/// How suffix truncation turns an entry into a pivot.
#[derive(Clone, Debug)]
pub(super) enum Truncation {
    /// The index has one column, so nothing can be truncated.
    Nothing,
    /// A pivot keeps these key columns, up to and including the first that differs from the
    /// previous entry.
    Columns { keys: Vec<Column>, has_include: bool },
    /// The columns are not known, so the sizes of the existing high keys are used as an estimate.
    Unknown,
}

impl Truncation {
    pub fn of(index: Option<&IndexDescriptor>) -> Self {
        let Some(IndexDescriptor { columns, keys, .. }) = index else { return Self::Unknown };
        match columns.get(..keys.len()) {
            None | Some([]) => Self::Unknown,
            Some(_) if columns.len() == 1 => Self::Nothing,
            Some(keys) => {
                Self::Columns { keys: keys.to_vec(), has_include: keys.len() < columns.len() }
            }
        }
    }
}

/// Returns the size of the pivot that separates `right` from the previous entry, `left`. Follows
/// `_bt_truncate`.
fn pivot_size(
    keys: &[Column],
    left: IndexTuple<'_>,
    right: IndexTuple<'_>,
) -> Result<usize, ValueError> {
    // Both tuples have the same layout up to the first byte or NULL flag that differs, so it is
    // enough to walk the columns of one of them.
    let same_bytes = common_prefix(left.data(), right.data());
    let same_nulls = (left.null_bitmap() ^ right.null_bitmap()).trailing_zeros() as usize;
    let (mut values, mut header, mut heap_tid) = (right.values(keys), HEADER_SIZE, ALIGNMENT);
    for column in 0..keys.len() {
        if values.next().transpose()?.flatten().is_none() {
            header = HEADER_SIZE_WITH_NULLS;
        }
        if column == same_nulls || values.position() > same_bytes {
            heap_tid = 0;
            break;
        }
    }
    Ok(header + align(values.position()) + heap_tid)
}

/// Whether two tuples have identical columns. Padding is always zeros, so the bytes can be
/// compared.
#[inline]
fn are_equal(left: IndexTuple<'_>, right: IndexTuple<'_>) -> bool {
    let (ours, theirs) = (&left.bytes()[HEADER_SIZE..], &right.bytes()[HEADER_SIZE..]);
    // Most neighbours differ in their first eight bytes, and then no call to memcmp is needed.
    ours.first_chunk::<8>() == theirs.first_chunk::<8>()
        && left.has_nulls() == right.has_nulls()
        && ours == theirs
}

/// Returns a hash that represents a key after its page has been released. Tuples that [`are_equal`]
/// have the same fingerprint.
fn fingerprint(tuple: IndexTuple<'_>) -> u64 {
    hash_of((tuple.has_nulls(), &tuple.bytes()[HEADER_SIZE..]))
}

fn common_prefix(left: &[u8], right: &[u8]) -> usize {
    let words = left.as_chunks::<8>().0.iter().zip(right.as_chunks::<8>().0);
    let mut same = 0;
    for (ours, theirs) in words {
        let difference = u64::from_le_bytes(*ours) ^ u64::from_le_bytes(*theirs);
        same += difference.trailing_zeros() as usize / 8;
        if difference != 0 {
            break;
        }
    }
    same
}
