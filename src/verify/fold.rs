//! The checks that `verify` makes on each page, once its header and checksum are valid.

use std::fmt;
use std::sync::Arc;

use btree_stats::{AccessMethod, Inconsistency, IndexFold};
use datadir::Kind;
use heapscan::{HeapPage, HeapPageError, Transactions, Visibility};
use pagefile::{BlockNumber, Findings, Fold, Fork, ForkKind, MajorVersion, Page, ProblemKind};

use super::heap::check_sequence;
use super::index::{StructureCheck, StructureOutcome};
use super::visibility_map::MapCheck;
use crate::Subject;

/// Checks the structure of a fork. In a deep check, it also passes each page to the fold `D`.
pub(crate) struct VerifyFold<D> {
    structure: Structure,
    deep: Option<D>,
    /// For a table or its visibility map: the evidence so far, and whether this is the map.
    map: Option<(MapCheck, bool)>,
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
        /// This is set if `pg_xact` has gaps, to find out whether any tuple needs them.
        visibility: Option<Box<Visibility>>,
    },
    Sequence,
    Index(Box<(Option<IndexFold>, StructureCheck)>),
}

/// The results of reading a fork, apart from its problems.
pub(super) struct ForkSummary {
    /// Whether any page could not be read, or had an invalid header or checksum.
    pub has_unread_pages: bool,
    pub outcome: Option<StructureOutcome>,
    pub map: Option<MapCheck>,
}

impl ForkSummary {
    pub fn is_empty(&self) -> bool {
        !self.has_unread_pages && self.outcome.is_none() && self.map.is_none()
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
        subject: &Subject,
        fork: &Fork,
        version: MajorVersion,
        gappy_transactions: Option<&Arc<Transactions>>,
        deep: Option<D>,
        map: Option<MapCheck>,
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
            (_, ForkKind::Main) if deep.is_none() => Structure::Heap {
                checks_tuples: !fork.verifies_checksums() || gappy_transactions.is_some(),
                visibility: gappy_transactions.map(|it| Box::new(Visibility::new(it))),
            },
            _ => Structure::Unknown,
        };
        let map = map.map(|it| (it, fork.kind() == ForkKind::VisibilityMap));
        Self { structure, deep, map, unread_pages: 0 }
    }

    /// Adds the problems that can be reported without a second pass to `findings`.
    pub(super) fn finish(self, fork: &Fork, findings: &mut Findings) -> (ForkSummary, Option<D>) {
        let Self { structure, deep, map, unread_pages } = self;
        let mut outcome = None;
        match structure {
            Structure::Index(index) => {
                let (stats, structure) = *index;
                // The check of the structure finds broken links too, and names the blocks.
                if let Some(stats) = stats
                    && !matches!(stats.stats(), Err(Inconsistency::BrokenLinks { .. }))
                {
                    stats.finish(fork, findings);
                }
                outcome = Some(structure.finish(fork, &fork.zero_pages(), findings));
            }
            Structure::Sequence if findings.problems.is_empty() => {
                let problem = match fork.zero_pages().first().map(|run| run.start) {
                    _ if fork.block_count() == 0 => Some(
                        fork.problem(None, "the file is empty, but a sequence always has a page")
                            .with_kind(ProblemKind::FileLength),
                    ),
                    Some(0) => Some(fork.problem(0, "the sequence's page is all zeros")),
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
            _ => {}
        }
        let outcome = outcome.filter(|it| !matches!(it, StructureOutcome::Sound));
        // A torn page of a map is skipped without any finding.
        let has_findings = !findings.problems.is_empty() || !findings.doubts.is_empty();
        let map = map.and_then(|(map, _)| map.finish());
        (ForkSummary { has_unread_pages: unread_pages > 0 && has_findings, outcome, map }, deep)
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
            Structure::Heap { checks_tuples, visibility } => {
                let heap = HeapPage::parse(page).map_err(PageProblem::invalid)?;
                if *checks_tuples {
                    let checked = heap.tuples().try_for_each(|tuple| {
                        let (number, tuple) = tuple?;
                        let verdict = visibility.as_mut().map(|it| it.verdict(tuple)).transpose();
                        verdict.map(drop).map_err(|error| error.at(number))
                    });
                    checked.map_err(|error: HeapPageError| PageProblem {
                        kind: error.kind(),
                        ..PageProblem::invalid(error)
                    })?;
                }
            }
            Structure::Sequence if block == 0 && !page.is_new() => {
                check_sequence(page).map_err(PageProblem::invalid)?;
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
        added.map_err(|error| PageProblem {
            kind: D::problem_kind(&error),
            needs_exact_copy: D::needs_exact_copy(&error),
            message: error.to_string(),
        })?;
        match &mut self.map {
            Some((map, true)) => map.add_map_page(block, page),
            Some((map, false)) => map.add_table_page(block, page),
            None => {}
        }
        Ok(())
    }
}

impl<D: Fold> Fold for VerifyFold<D> {
    type Error = PageProblem;

    #[inline]
    fn add(&mut self, block: BlockNumber, page: Page<'_>) -> Result<(), PageProblem> {
        self.check(block, page).inspect_err(|_| self.unread_pages -= 1)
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
        if let (Structure::Index(index), Structure::Index(next)) =
            (&mut self.structure, next.structure)
        {
            let (next_stats, next_structure) = *next;
            if let Some((stats, next)) = index.0.as_mut().zip(next_stats) {
                stats.merge(next);
            }
            index.1.merge(next_structure);
        }
        if let Some((deep, next)) = self.deep.as_mut().zip(next.deep) {
            deep.merge(next);
        }
        self.map.iter_mut().zip(next.map).for_each(|((map, _), (next, _))| map.merge(next));
    }

    fn problem_kind(problem: &PageProblem) -> ProblemKind {
        problem.kind
    }

    fn needs_exact_copy(problem: &PageProblem) -> bool {
        problem.needs_exact_copy
    }
}
