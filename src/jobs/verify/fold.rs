//! The checks that the first pass makes on each page, once its header and checksum are valid.

use std::fmt;
use std::ops::Range;

use btree_stats::check::{StructureCheck, StructureOutcome};
use btree_stats::{AccessMethod, IndexFold};
use datadir::Kind;
use heapscan::HeapPage;
use heapscan::check::{all_visible_blocks, check_sequence};
use pagefile::{BlockNumber, Findings, Fold, Fork, ForkKind, MajorVersion, Page, ProblemKind};

use crate::Subject;

/// Checks the structure of a fork. In a deep check, it also passes each page to the fold `D`.
pub(super) struct VerifyFold<D> {
    structure: Structure,
    deep: Option<D>,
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
    /// Holds the last block of the table that the map marks as all-visible.
    VisibilityMap(Option<u64>),
    Index(Box<(Option<IndexFold>, StructureCheck)>),
}

/// The results of the first pass over a fork, apart from its problems.
pub(super) struct ForkSummary {
    pub zero_pages: Vec<Range<BlockNumber>>,
    /// Whether any page could not be read, or had an invalid header or checksum.
    pub has_unread_pages: bool,
    pub last_all_visible: Option<u64>,
    pub outcome: Option<Box<StructureOutcome>>,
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
    pub fn new(subject: &Subject, fork: &Fork, version: MajorVersion, deep: Option<D>) -> Self {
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
            (_, ForkKind::VisibilityMap) => Structure::VisibilityMap(None),
            (_, ForkKind::Main) if deep.is_none() => {
                Structure::Heap { checks_tuples: !fork.verifies_checksums() }
            }
            _ => Structure::Unknown,
        };
        Self { structure, deep, zero_pages: Vec::new(), unread_pages: 0 }
    }

    /// Adds the problems that can be reported without a second pass to `findings`.
    pub fn finish(self, fork: &Fork, findings: &mut Findings) -> (ForkSummary, Option<D>) {
        let Self { structure, deep, zero_pages, unread_pages } = self;
        let (mut last_all_visible, mut outcome) = (None, None);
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
                    Some(_) if fork.may_have_changed() => {
                        outcome = Some(StructureOutcome::NotVerified)
                    }
                    Some(problem) => findings.problems.push(problem),
                    None => {}
                }
            }
            Structure::VisibilityMap(last) => last_all_visible = last,
            _ => {}
        }
        let outcome = outcome.filter(|it| !matches!(it, StructureOutcome::Sound)).map(Box::new);
        let has_unread_pages = unread_pages > 0;
        (ForkSummary { zero_pages, has_unread_pages, last_all_visible, outcome }, deep)
    }

    fn add_zero_pages(&mut self, blocks: Range<BlockNumber>) {
        match self.zero_pages.last_mut() {
            Some(last) if last.end == blocks.start => last.end = blocks.end,
            _ => self.zero_pages.push(blocks),
        }
    }
}

/// An error from any of the folds that check a page.
pub(super) struct PageProblem(ProblemKind, String);

impl PageProblem {
    #[cold]
    fn invalid(error: impl fmt::Display) -> Self {
        Self(ProblemKind::InvalidPage, error.to_string())
    }
}

impl fmt::Display for PageProblem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.1)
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
                    checked.map_err(|error| PageProblem(error.kind(), error.to_string()))?;
                }
            }
            Structure::Sequence if block == 0 && !page.is_new() => {
                check_sequence(page).map_err(PageProblem::invalid)?;
            }
            Structure::VisibilityMap(last) => {
                *last = all_visible_blocks(block, page).next_back().or(*last);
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
        let added = self.deep.as_mut().map_or(Ok(()), |deep| deep.add(block, page));
        added.map_err(|error| PageProblem(D::problem_kind(&error), error.to_string()))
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
            (Structure::VisibilityMap(last), Structure::VisibilityMap(next)) => {
                *last = next.or(*last);
            }
            _ => {}
        }
        if let Some((deep, next)) = self.deep.as_mut().zip(next.deep) {
            deep.merge(next);
        }
    }

    fn problem_kind(problem: &PageProblem) -> ProblemKind {
        problem.0
    }
}
