//! Compares a table with its visibility map.
//!
//! A bit that is wrongly set makes index-only scans return deleted rows, and makes `VACUUM` skip the
//! page. The pass over the table notes which bits must be clear, and the pass over the map notes
//! which are set. The header of a page decides that, and in a deep check its tuples do too, by the
//! rules of `pg_check_visible` and `pg_check_frozen`.

use std::convert::Infallible;
use std::sync::Arc;

use heapscan::{HeapPage, HeapTuple, Verdict, Visibility};
use itertools::Itertools;
use pagefile::format::heap::{HEAP_XMAX_IS_MULTI, HEAP_XMIN_FROZEN};
use pagefile::format::visibility_map::{
    self, BLOCKS_PER_WORD, VISIBILITYMAP_ALL_FROZEN as ALL_FROZEN,
    VISIBILITYMAP_ALL_VISIBLE as ALL_VISIBLE, VISIBILITYMAP_VALID_BITS as BOTH_BITS,
};
use pagefile::format::xact::FIRST_NORMAL_XID;
use pagefile::{BlockNumber, Fold, Fork, ForkKind, ItemState, Page, ProblemKind, Problems, Tid};

use crate::Error;
use crate::plan::scratch::Scratch;
use crate::plan::sorter::Sorter;
use crate::plan::{Plan, Step, Survey, Target};

const MAX_LISTED: usize = 20;
/// In a record, this marks a word of the map, as opposed to one made from the table.
const IS_SET: u128 = 1 << 64;
const INDEX_SHIFT: u32 = 65;

/// The evidence from a table, from its map, or from both.
pub(super) struct MapCheck {
    /// Each record has the position of a word in the map, [`IS_SET`] or not, and the word.
    words: Sorter,
    /// The position of the table's word that is being built, and its bits so far.
    open: (u64, u64),
    /// This is set in a deep check.
    visibility: Option<Box<Visibility>>,
    /// The first pages whose own header says all-visible although a row is not.
    wrong_headers: Vec<BlockNumber>,
}

impl MapCheck {
    /// Returns a check if `fork` is an exact table or its map, and there is something to compare.
    pub fn of(
        target: &Target,
        fork: &Fork,
        scratch: &Arc<Scratch>,
        visibility: impl FnOnce() -> Option<Visibility>,
    ) -> Option<Self> {
        let visibility = match fork.kind() {
            ForkKind::Main => visibility().map(Box::new),
            ForkKind::VisibilityMap => None,
            _ => return None,
        };
        let has_map = target.forks().any(|it| it.kind() == ForkKind::VisibilityMap);
        (has_map || visibility.is_some()).then_some(())?;
        let is_table = target.subject.kind()?.is_table() && target.subject.may_be_heap();
        target
            .fork
            .as_ref()
            .ok()
            .filter(|it| is_table && it.trust().and(fork.trust()).is_exact())?;
        let (words, wrong_headers) = (Sorter::new(scratch), Vec::new());
        Some(Self { words, open: (0, 0), visibility, wrong_headers })
    }

    /// Adds a page of the table. The bits of an all-zero page are left to the search for lost pages.
    #[inline]
    pub fn add_table_page(&mut self, block: BlockNumber, page: Page<'_>) {
        let Some(heap) = HeapPage::parse(page).ok().filter(|_| !page.is_new()) else { return };
        let must_be_clear = match &mut self.visibility {
            _ if !heap.is_all_visible() => BOTH_BITS,
            None => return,
            Some(visibility) => match first_offender(page, visibility) {
                None => return,
                Some((_, ALL_FROZEN)) => ALL_FROZEN,
                Some(_) if self.wrong_headers.len() == MAX_LISTED => BOTH_BITS,
                Some(_) => return self.wrong_headers.push(block),
            },
        };
        let (index, within) =
            (u64::from(block) / BLOCKS_PER_WORD, u64::from(block) % BLOCKS_PER_WORD);
        if index != self.open.0 {
            self.close_word();
        }
        self.open = (index, self.open.1 | u64::from(must_be_clear) << (2 * within));
    }

    fn close_word(&mut self) {
        if let (index, word @ 1..) = std::mem::take(&mut self.open) {
            self.words.push(u128::from(index) << INDEX_SHIFT | u128::from(word));
        }
    }

    pub fn add_map_page(&mut self, block: BlockNumber, page: Page<'_>) {
        for (index, word) in visibility_map::words(block, page).filter(|it| it.1 != 0) {
            self.words.push(u128::from(index) << INDEX_SHIFT | IS_SET | u128::from(word));
        }
    }

    pub fn merge(&mut self, mut next: Self) {
        next.close_word();
        self.words.merge(next.words);
        self.wrong_headers.extend(next.wrong_headers);
        self.wrong_headers.truncate(MAX_LISTED);
    }

    /// Ends the reading of a fork. Returns `None` if there is nothing to compare.
    pub fn finish(mut self) -> Option<Self> {
        self.close_word();
        self.words.end_run();
        self.visibility = None;
        (!self.words.is_empty() || !self.wrong_headers.is_empty()).then_some(self)
    }

    /// Call this after the evidence from both forks is merged.
    fn wrong_pages(mut self, visibility: Option<Visibility>) -> Option<WrongPages> {
        let page = |block, set| WrongPage { block, set, offender: None };
        let mut listed = Vec::from_iter(self.wrong_headers.iter().map(|&block| page(block, 0)));
        let mut more = 0;
        for (index, records) in &self.words.sorted().chunk_by(|record| record >> INDEX_SHIFT) {
            let (mut must_be_clear, mut set) = (0, 0);
            for record in records {
                *if record & IS_SET == 0 { &mut must_be_clear } else { &mut set } |= record as u64;
            }
            let wrong = set & must_be_clear;
            for within in (0..BLOCKS_PER_WORD).take_while(|_| wrong != 0) {
                let block = (index as u64 * BLOCKS_PER_WORD + within) as BlockNumber;
                match (wrong >> (2 * within)) as u8 & BOTH_BITS {
                    0 => {}
                    _ if listed.len() == MAX_LISTED => more += 1,
                    bits => listed.push(page(block, bits)),
                }
            }
        }
        listed.sort_by_key(|it| it.block);
        (!listed.is_empty()).then_some(WrongPages { listed, more, visibility })
    }
}

/// Adds a problem for each page that is wrongly marked. `checks` has the finished checks with their
/// targets, in order. With `visibility`, such a table is read again to name the rows.
pub(super) fn compare(
    plan: &Plan<'_>,
    survey: &mut Survey,
    checks: Vec<(usize, MapCheck)>,
    visibility: Option<Visibility>,
) -> Result<(), Error> {
    let (mut steps, mut found) = (Vec::new(), Vec::new());
    for (target, checks) in &checks.into_iter().chunk_by(|&(target, _)| target) {
        let both = checks.map(|(_, check)| check).reduce(|mut table, map| {
            table.merge(map);
            table
        });
        if let Some(wrong) = both.and_then(|it| it.wrong_pages(visibility.clone()))
            && let Ok(fork) = &survey.targets[target].fork
        {
            steps.push(Step { target, fork: Arc::clone(fork), after: None });
            found.push(wrong);
        }
    }
    if visibility.is_some() {
        let again = plan.read(&steps, Vec::new(), |at| found[at].clone(), |_, fold, _| fold)?;
        survey.add_io(again.io);
        found = again.steps.into_iter().map(|(fold, _)| fold).collect();
    }
    for (Step { target, fork, .. }, wrong) in steps.iter().zip(found) {
        survey.targets[*target].findings.problems.append(wrong.problems(fork));
    }
    Ok(())
}

/// Returns the first item that is not visible to every transaction, with both bits. If there is none,
/// returns the first that is not frozen, with [`ALL_FROZEN`].
#[inline]
fn first_offender(page: Page<'_>, visibility: &mut Visibility) -> Option<(u16, u8)> {
    let (heap, mut unfrozen) = (HeapPage::parse(page).ok()?, None);
    for (pointer, number) in page.line_pointers().zip(1..) {
        let tuple = match pointer.state() {
            ItemState::Normal => heap.tuple_at(number, pointer).ok()?,
            ItemState::Dead => return Some((number, BOTH_BITS)),
            ItemState::Unused | ItemState::Redirect => continue,
        };
        if matches!(visibility.verdict(tuple), Ok(Verdict::Dead | Verdict::Prepared)) {
            return Some((number, BOTH_BITS));
        } else if unfrozen.is_none() && needs_freezing(tuple) {
            unfrozen = Some((number, ALL_FROZEN));
        }
    }
    unfrozen
}

/// Follows `heap_tuple_needs_eventual_freeze`.
#[inline]
fn needs_freezing(tuple: HeapTuple<'_>) -> bool {
    let first_xmax = if tuple.infomask() & HEAP_XMAX_IS_MULTI == 0 { FIRST_NORMAL_XID } else { 1 };
    tuple.infomask() & HEAP_XMIN_FROZEN != HEAP_XMIN_FROZEN && tuple.xmin() >= FIRST_NORMAL_XID
        || tuple.xmax() >= first_xmax
}

#[derive(Clone, Copy)]
struct WrongPage {
    block: BlockNumber,
    /// The bits that are wrongly set in the map. It is 0 if the page's own header is wrong.
    set: u8,
    offender: Option<(u16, u8)>,
}

/// The pages that are wrongly marked. As a fold, it finds a row on each that shows this.
#[derive(Clone)]
struct WrongPages {
    listed: Vec<WrongPage>,
    more: u64,
    visibility: Option<Visibility>,
}

impl WrongPages {
    fn problems(&self, table: &Fork) -> Problems {
        let mut problems = Problems::default();
        let mut push = |block, message: String| {
            problems.push(
                table.problem(block, message).with_kind(ProblemKind::VisibilityMap).if_exact(),
            );
        };
        for &WrongPage { block, set, offender } in &self.listed {
            let claim = match set {
                0 => "the page's header marks it as all-visible",
                ALL_FROZEN => "the visibility map marks the page as all-frozen",
                ALL_VISIBLE => "the visibility map marks the page as all-visible",
                _ => "the visibility map marks the page as all-visible and all-frozen",
            };
            let truth = match offender.map(|(offset, bits)| (Tid { block, offset }, bits)) {
                Some((row, BOTH_BITS)) => format!("the row at {row} is not visible"),
                Some((row, _)) if set & ALL_FROZEN != 0 => {
                    format!("the row at {row} is not frozen")
                }
                _ => "its header shows that it has changed since".to_owned(),
            };
            push(
                Some(block),
                format!("{claim}, but {truth}; queries or VACUUM can go wrong there"),
            );
        }
        if self.more > 0 {
            push(None, format!("the visibility map is wrong for {} more pages", self.more));
        }
        problems
    }
}

impl Fold for WrongPages {
    type Error = Infallible;

    fn add(&mut self, block: BlockNumber, page: Page<'_>) -> Result<(), Infallible> {
        if let Some((wrong, visibility)) =
            self.listed.iter_mut().find(|it| it.block == block).zip(self.visibility.as_mut())
        {
            wrong.offender = first_offender(page, visibility);
        }
        Ok(())
    }

    fn merge(&mut self, next: Self) {
        self.listed
            .iter_mut()
            .zip(next.listed)
            .for_each(|(it, next)| it.offender = it.offender.or(next.offender));
    }
}
