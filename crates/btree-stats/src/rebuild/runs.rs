//! Reads the entries of a leaf as *runs*. A run is all the rows of the leaf that have the same key.

use std::mem;

use pagefile::{ItemState, Page, Tid};

use super::keys::{self, Truncation};
use super::{ALIGNMENT, LINE_POINTER_SIZE, OptionalDeadRows, is_dead};
use crate::IndexPageError;
use crate::nbtree::page::BtreePage;
use crate::nbtree::tuple::{Entry, TID_SIZE};
use crate::tuple::IndexTuple;

/// A run, or `repeat` consecutive runs that have different keys but the same sizes and number of
/// rows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Run {
    /// The size of a plain tuple with this key.
    pub size: u16,
    /// The size of the pivot between this run and the previous one.
    pub pivot: u16,
    pub rows: u16,
    pub repeat: u16,
}

/// The totals of the entries in one or more leaves. The sizes include line pointers.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Contents {
    pub rows: u64,
    pub live_bytes: u64,
    pub dead_bytes: u64,
}

impl Contents {
    pub fn add(&mut self, other: Self) {
        self.rows += other.rows;
        self.live_bytes += other.live_bytes;
        self.dead_bytes += other.dead_bytes;
    }
}

/// The first and last live entries of a leaf, if it has any.
pub(super) type Ends<'a> = Option<(IndexTuple<'a>, IndexTuple<'a>)>;

/// Appends the runs of a leaf to `runs`. Entries that are marked dead and rows that are in `dead`
/// are left out. The pivot of the first run depends on another leaf, so its size is only an
/// estimate.
pub(super) fn find<'a>(
    page: Page<'a>,
    node: BtreePage<'a>,
    truncation: &Truncation,
    dead: &OptionalDeadRows,
    high_key_size: Option<usize>,
    runs: &mut Vec<Run>,
) -> Result<(Contents, Ends<'a>), IndexPageError> {
    // Each case gets its own specialised loop, because a scan spends most of its time here.
    match truncation {
        Truncation::Nothing | Truncation::Unknown => {
            let sample = high_key_size.filter(|_| matches!(truncation, Truncation::Unknown));
            let pivot = |_, key| Some(sample.unwrap_or(aligned_size(key)));
            find_uniform(page, node, dead, u64::MAX, runs, pivot)
                .map_or_else(|| find_any(page, node, dead, true, runs, pivot), Ok)
        }
        Truncation::Columns { keys, has_include } => {
            let pivot = |left, right| keys::pivot_size(keys, left, right).ok();
            let first_column = keys[0].fixed_size().map(|size| u64::MAX >> (64 - 8 * size.min(8)));
            first_column
                .and_then(|mask| find_uniform(page, node, dead, mask, runs, pivot))
                .map_or_else(|| find_any(page, node, dead, !has_include, runs, pivot), Ok)
        }
    }
}

/// A fast path for the most common kind of leaf, which takes a quarter of the time of [`find_any`].
/// It requires that no entry is marked dead or has a posting list, that all have the same size, and
/// that each differs from the previous one within `mask` of its first eight bytes. Returns `None`
/// for any other leaf.
#[inline]
fn find_uniform<'a>(
    page: Page<'a>,
    node: BtreePage<'a>,
    dead: &OptionalDeadRows,
    mask: u64,
    runs: &mut Vec<Run>,
    pivot_size: impl Fn(IndexTuple<'a>, IndexTuple<'a>) -> Option<usize>,
) -> Option<(Contents, Ends<'a>)> {
    let numbers = node.data_items();
    let tuple = |number| IndexTuple::at(page, number).ok();
    let (first, second) = (tuple(numbers.start)?, tuple(numbers.start + 1)?);
    let (size, count) = (first.bytes().len(), numbers.len());
    let all_bytes = (count * (aligned_size(first) + LINE_POINTER_SIZE)) as u64;
    let is_possible = size <= max_item_size(page) && all_bytes <= page.bytes().len() as u64;
    if !is_possible || !Entry::is_plain(first) || first.has_nulls() {
        return None;
    }
    let mut previous = !u64::from_le_bytes(*first.data().first_chunk()?);
    for pointer in page.line_pointers().skip(usize::from(numbers.start) - 1) {
        if pointer.state() != ItemState::Normal || pointer.size() != size {
            return None;
        }
        let [_, _, _, _, _, _, low, high, word @ ..] =
            *page.item_at(pointer)?.first_chunk::<16>()?;
        let word = u64::from_le_bytes(word);
        if u16::from_le_bytes([low, high]) != first.info() || (word ^ previous) & mask == 0 {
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
    runs.extend((rows > 0).then_some(Run { size, pivot, rows: 1, repeat: rows as u16 }));
    let live_bytes = rows * (u64::from(size) + LINE_POINTER_SIZE as u64);
    Some((Contents { rows, live_bytes, dead_bytes: all_bytes - live_bytes }, ends))
}

#[inline]
fn find_any<'a>(
    page: Page<'a>,
    node: BtreePage<'_>,
    dead: &OptionalDeadRows,
    joins_equals: bool,
    runs: &mut Vec<Run>,
    pivot_size: impl Fn(IndexTuple<'a>, IndexTuple<'a>) -> Option<usize>,
) -> Result<(Contents, Ends<'a>), IndexPageError> {
    let (mut contents, mut ends, max_size) = (Contents::default(), None, max_item_size(page));
    // `run` is the current run, which may still grow. `group` collects the runs before it that have
    // the same sizes and number of rows.
    let (mut group, mut run) = (Run::default(), Run::default());
    let mut end_run = |run: Run| {
        if (run.size, run.pivot, run.rows) == (group.size, group.pivot, group.rows) {
            group.repeat += run.repeat;
        } else if let done @ Run { repeat: 1.., .. } = mem::replace(&mut group, run) {
            runs.push(done);
        }
    };
    let numbers = node.data_items();
    for (pointer, number) in page.line_pointers().skip(usize::from(numbers.start) - 1).zip(numbers)
    {
        let bytes = (pointer.size().next_multiple_of(ALIGNMENT) + LINE_POINTER_SIZE) as u64;
        if pointer.is_dead() {
            contents.dead_bytes += bytes;
            continue;
        }
        let malformed = IndexPageError::Tuple(number);
        let item = page.item_at(pointer).filter(|item| item.len() <= max_size);
        let entry = item.and_then(IndexTuple::parse).and_then(Entry::parse).ok_or(malformed)?;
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
        if joins_equals && ends.is_some() && keys::are_equal(previous, key) {
            // This can overflow only if items overlap, and such a page is rejected below.
            run.rows = run.rows.saturating_add(rows);
        } else {
            end_run(run);
            let pivot = pivot_size(previous, key).ok_or(malformed)? as u16;
            run = Run { size: aligned_size(key) as u16, pivot, rows, repeat: 1 };
        }
        ends = Some((first, key));
    }
    end_run(run);
    end_run(Run::default());
    if contents.live_bytes + contents.dead_bytes > page.bytes().len() as u64 {
        return Err(IndexPageError::Overlap);
    }
    Ok((contents, ends))
}

#[inline]
pub(super) fn aligned_size(tuple: IndexTuple<'_>) -> usize {
    tuple.bytes().len().next_multiple_of(ALIGNMENT)
}

/// Returns a little more than the server's `BTMaxItemSize`. The limit gives every rebuilt page at
/// least two children, so the tree has a finite height even if the input is damaged.
pub(super) fn max_item_size(page: Page<'_>) -> usize {
    page.bytes().len() / 3
}
