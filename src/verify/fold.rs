//! The checks that `verify` makes on each page, once its header and checksum are valid.

use std::fmt;
use std::ops::Range;

use btree_stats::{AccessMethod, IndexFold};
use datadir::Kind;
use heapscan::HeapPage;
use pagefile::format::visibility_map::all_visible_blocks;
use pagefile::{BlockNumber, Findings, Fold, Fork, ForkKind, MajorVersion, Page, ProblemKind};

use super::heap::check_sequence;
use super::index::{EntryCheck, StructureCheck, StructureOutcome};
use crate::Subject;
use crate::plan::Target;

/// Checks the structure of a fork. In a deep check, it also passes each page to the fold `D`.
pub(crate) struct VerifyFold<D> {
    structure: Structure,
    deep: Option<D>,
    /// Visits the entries of an index, and holds the highest table block that they point to.
    references: Option<Box<(EntryCheck, Option<BlockNumber>)>>,
    zero_pages: Vec<Range<BlockNumber>>,
    /// The number of pages that the scan skipped before they reached this fold. The scan also calls
    /// `skip` for a page that `add` has rejected, so `add` subtracts one for each of those.
    unread_pages: i64,
}

/// The kind of pages that a fork must have, with the state of their check.
enum Structure {
    Unknown,
    /// Tuples are checked only if there are no checksums, which are cheaper and detect more.
    Heap {
        checks_tuples: bool,
    },
    Sequence,
    VisibilityMap {
        table_blocks: BlockNumber,
        found: Option<AllVisible>,
    },
    Index(Box<(Option<IndexFold>, StructureCheck)>),
}

/// The blocks that a visibility map marks as all-visible.
#[derive(Default)]
pub(super) struct AllVisible {
    /// The last such block. It can be past the table's end.
    pub last: u64,
    /// One bit for each block of the table.
    bits: Vec<u64>,
}

impl AllVisible {
    pub fn contains(&self, block: BlockNumber) -> bool {
        self.bits.get(block as usize / 64).is_some_and(|word| word >> (block % 64) & 1 == 1)
    }

    fn set_bits(&mut self, word: usize, bits: u64) {
        self.bits.resize(self.bits.len().max(word + 1), 0);
        self.bits[word] |= bits;
    }
}

/// The results of reading a fork, apart from its problems.
pub(super) struct ForkSummary {
    pub zero_pages: Vec<Range<BlockNumber>>,
    /// Whether any page could not be read, or had an invalid header or checksum.
    pub has_unread_pages: bool,
    pub all_visible: Option<AllVisible>,
    pub highest_reference: Option<BlockNumber>,
    pub outcome: Option<StructureOutcome>,
}

impl ForkSummary {
    pub fn is_empty(&self) -> bool {
        self.zero_pages.is_empty()
            && !self.has_unread_pages
            && self.all_visible.is_none()
            && self.highest_reference.is_none()
            && self.outcome.is_none()
    }
}

/// Returns the reason why the links of an index cannot be checked, or `None` if they can.
pub(super) fn why_no_structure(subject: &Subject) -> Option<String> {
    let method = subject.index_method()?;
    match subject.entry().map(|entry| entry.index.as_deref()) {
        Some(None) => Some("pg_index has no row for the index".to_owned()),
        Some(Some(index)) if !index.valid => {
            Some("the index is invalid, so its build may not have finished".to_owned())
        }
        _ if method == AccessMethod::Other => {
            Some("the access method is not built into PostgreSQL".to_owned())
        }
        _ => None,
    }
}

impl<D> VerifyFold<D> {
    pub(super) fn new(
        Target { subject, fork: main, .. }: &Target,
        fork: &Fork,
        version: MajorVersion,
        references: Option<EntryCheck>,
        deep: Option<D>,
    ) -> Self {
        let index = || {
            let method = subject.index_method().filter(|_| why_no_structure(subject).is_none())?;
            Some(Box::new((IndexFold::new(method, version), StructureCheck::new(method, fork)?)))
        };
        let structure = match (subject.kind(), fork.kind()) {
            (Some(Kind::Index), ForkKind::Main | ForkKind::Init) => {
                index().map_or(Structure::Unknown, Structure::Index)
            }
            (Some(Kind::Sequence), ForkKind::Main | ForkKind::Init) => Structure::Sequence,
            (None | Some(Kind::Index), _) => Structure::Unknown,
            _ if !subject.may_be_heap() => Structure::Unknown,
            (_, ForkKind::VisibilityMap) if fork.trust().is_exact() => Structure::VisibilityMap {
                table_blocks: main.as_ref().map_or(0, |main| main.block_count()),
                found: None,
            },
            (_, ForkKind::Main) if deep.is_none() => {
                Structure::Heap { checks_tuples: !fork.verifies_checksums() }
            }
            _ => Structure::Unknown,
        };
        let references = references.map(|check| Box::new((check, None)));
        Self { structure, deep, references, zero_pages: Vec::new(), unread_pages: 0 }
    }

    /// Adds the problems that can be reported without a second pass to `findings`.
    pub(super) fn finish(self, fork: &Fork, findings: &mut Findings) -> (ForkSummary, Option<D>) {
        let Self { structure, deep, references, zero_pages, unread_pages } = self;
        let (mut all_visible, mut outcome) = (None, None);
        match structure {
            Structure::Index(index) => {
                let (stats, structure) = *index;
                if let Some(stats) = stats {
                    stats.finish(fork, findings);
                }
                outcome = Some(structure.finish(fork, &zero_pages, findings));
            }
            Structure::Sequence if findings.problems.is_empty() => {
                let problem = match zero_pages.first() {
                    _ if fork.block_count() == 0 => Some(
                        fork.problem(None, "the file is empty, but a sequence always has a page")
                            .with_kind(ProblemKind::FileLength),
                    ),
                    Some(Range { start: 0, .. }) => {
                        Some(fork.problem(0, "the sequence's page is all zeros"))
                    }
                    _ => None,
                };
                match problem {
                    Some(_) if !fork.trust().is_exact() => {
                        outcome = Some(StructureOutcome::NotVerified)
                    }
                    Some(problem) => findings.problems.push(problem.if_exact()),
                    None => {}
                }
            }
            Structure::VisibilityMap { found, .. } => all_visible = found,
            _ => {}
        }
        let outcome = outcome.filter(|it| !matches!(it, StructureOutcome::Sound));
        let (has_unread_pages, highest_reference) =
            (unread_pages > 0, references.and_then(|it| it.1));
        (
            ForkSummary { zero_pages, has_unread_pages, all_visible, highest_reference, outcome },
            deep,
        )
    }

    fn add_zero_pages(&mut self, blocks: Range<BlockNumber>) {
        match self.zero_pages.last_mut() {
            Some(last) if last.end == blocks.start => last.end = blocks.end,
            _ => self.zero_pages.push(blocks),
        }
    }
}

/// An error from any of the folds that check a page.
pub(crate) struct PageProblem {
    kind: ProblemKind,
    message: String,
    needs_exact_copy: bool,
}

impl PageProblem {
    #[cold]
    fn invalid(error: impl fmt::Display) -> Self {
        Self { kind: ProblemKind::InvalidPage, message: error.to_string(), needs_exact_copy: false }
    }
}

impl fmt::Display for PageProblem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl<D: Fold> VerifyFold<D> {
    #[inline]
    fn check(&mut self, block: BlockNumber, page: Page<'_>) -> Result<(), PageProblem> {
        match &mut self.structure {
            Structure::Heap { checks_tuples } => {
                let heap = HeapPage::parse(page).map_err(PageProblem::invalid)?;
                if *checks_tuples {
                    let checked = heap.tuples().try_for_each(|it| it.map(drop));
                    checked.map_err(|error| PageProblem {
                        kind: error.kind(),
                        ..PageProblem::invalid(error)
                    })?;
                }
            }
            Structure::Sequence if block == 0 && !page.is_new() => {
                check_sequence(page).map_err(PageProblem::invalid)?;
            }
            Structure::VisibilityMap { table_blocks, found } => {
                all_visible_blocks(block, page).for_each(|visible| {
                    let found = found.get_or_insert_default();
                    found.last = visible;
                    if visible < u64::from(*table_blocks) {
                        found.set_bits(visible as usize / 64, 1 << (visible % 64));
                    }
                });
            }
            Structure::Index(index) => {
                let (stats, structure) = &mut **index;
                structure.add(block, page).map_err(PageProblem::invalid)?;
                if let Some(stats) = stats {
                    stats.add(block, page).map_err(PageProblem::invalid)?;
                }
            }
            Structure::Unknown | Structure::Sequence => {}
        }
        if let Some((check, highest)) = self.references.as_deref_mut() {
            let added = check.add(block, page, |entry| {
                *highest = entry.rows().map(|row| row.block).max().max(*highest)
            });
            // A deep check finds the same problem, and describes it better.
            added.or_else(|error| {
                if self.deep.is_some() { Ok(()) } else { Err(PageProblem::invalid(error)) }
            })?;
        }
        let added = self.deep.as_mut().map_or(Ok(()), |deep| deep.add(block, page));
        added.map_err(|error| PageProblem {
            kind: D::problem_kind(&error),
            needs_exact_copy: D::needs_exact_copy(&error),
            message: error.to_string(),
        })
    }
}

impl<D: Fold> Fold for VerifyFold<D> {
    type Error = PageProblem;

    #[inline]
    fn add(&mut self, block: BlockNumber, page: Page<'_>) -> Result<(), PageProblem> {
        self.check(block, page).inspect_err(|_| self.unread_pages -= 1)?;
        if page.is_new() {
            self.add_zero_pages(block..block + 1);
        }
        Ok(())
    }

    fn skip(&mut self, block: BlockNumber) {
        self.unread_pages += 1;
        if let Structure::Index(index) = &mut self.structure {
            index.0.iter_mut().for_each(|stats| stats.skip(block));
            index.1.skip(block);
        }
        self.deep.iter_mut().for_each(|deep| deep.skip(block));
    }

    fn merge(&mut self, next: Self) {
        self.unread_pages += next.unread_pages;
        next.zero_pages.into_iter().for_each(|blocks| self.add_zero_pages(blocks));
        match (&mut self.structure, next.structure) {
            (Structure::Index(index), Structure::Index(next)) => {
                let (next_stats, next_structure) = *next;
                if let Some((stats, next)) = index.0.as_mut().zip(next_stats) {
                    stats.merge(next);
                }
                index.1.merge(next_structure);
            }
            (
                Structure::VisibilityMap { found, .. },
                Structure::VisibilityMap { found: Some(next), .. },
            ) => {
                let found = found.get_or_insert_default();
                found.last = next.last;
                next.bits
                    .into_iter()
                    .enumerate()
                    .for_each(|(word, bits)| found.set_bits(word, bits));
            }
            _ => {}
        }
        if let Some((references, next)) = self.references.as_mut().zip(next.references) {
            references.1 = references.1.max(next.1);
        }
        if let Some((deep, next)) = self.deep.as_mut().zip(next.deep) {
            deep.merge(next);
        }
    }

    fn problem_kind(problem: &PageProblem) -> ProblemKind {
        problem.kind
    }

    fn needs_exact_copy(problem: &PageProblem) -> bool {
        problem.needs_exact_copy
    }
}
