//! Checks the links between the pages of an index, for every built-in access method.

use std::ops::Range;
use std::sync::Arc;

use btree_stats::{AccessMethod, Inconsistency, IndexPageError};
use pagefile::{BlockNumber, Findings, Fold, Fork, Page};

use super::btree_links::{BtreeGraph, BtreeLinkSum};
use super::evidence::{LinkSum, ProblemSink};
use super::hash_buckets::{self, HashGraph};
use super::other_methods::for_each_link;

/// The first pass over an index, which determines whether its pages agree with each other.
#[derive(Clone, Debug)]
pub struct StructureCheck {
    method: AccessMethod,
    block_count: BlockNumber,
    links: Links,
    has_first_page: bool,
    has_skipped: bool,
}

#[derive(Clone, Debug)]
enum Links {
    Btree(BtreeLinkSum),
    Hash(LinkSum),
    /// For the other access methods: the highest block that any page links to, and the block of
    /// that page.
    HighestLink(BlockNumber, BlockNumber),
}

/// The result of a [`StructureCheck`].
#[derive(Debug)]
pub enum StructureOutcome {
    /// The pages agree.
    Sound,
    /// The index is damaged, and the findings hold the problems.
    Damaged,
    /// A server was writing to the index while it was copied, and the copy does not show whether
    /// the pages agree.
    NotVerified,
    /// The pages may disagree. Run this second pass to find out.
    NeedsSecondPass(StructureSearch),
}

impl StructureCheck {
    /// Creates an empty fold. Returns `None` for an access method from an extension.
    pub fn new(method: AccessMethod, fork: &Fork) -> Option<Self> {
        let links = match method {
            AccessMethod::Btree => Links::Btree(BtreeLinkSum::default()),
            AccessMethod::Hash => Links::Hash(LinkSum::default()),
            AccessMethod::Other => return None,
            _ => Links::HighestLink(0, 0),
        };
        let block_count = fork.block_count();
        Some(Self { method, block_count, links, has_first_page: false, has_skipped: false })
    }

    /// Returns the result. Call this after every block has been added or skipped. `zero_pages`
    /// lists the blocks that are all zeros, in ascending order.
    pub fn finish(
        self,
        fork: &Fork,
        zero_pages: &[Range<BlockNumber>],
        findings: &mut Findings,
    ) -> StructureOutcome {
        if !findings.problems.is_empty() {
            return StructureOutcome::Damaged;
        }
        let block_count = self.block_count;
        let suspect = |graph| Ok(StructureSearch { block_count, graph, has_skipped: false });
        let evidence = match self.links {
            _ if self.has_skipped => return StructureOutcome::NotVerified,
            _ if block_count == 0 => Err(Inconsistency::Empty),
            _ if !self.has_first_page => Err(Inconsistency::ZeroFirstPage),
            Links::Btree(links) if !links.agree() => suspect(Graph::Btree(BtreeGraph::default())),
            Links::Hash(links) if !links.is_zero() => suspect(Graph::Hash(HashGraph::default())),
            Links::HighestLink(referred, from) if referred >= block_count => {
                Err(Inconsistency::ReferencePastEnd { from, referred, block_count })
            }
            Links::HighestLink(highest, _)
                if zero_pages.first().is_some_and(|it| it.start <= highest) =>
            {
                let (method, zero_pages) = (self.method, zero_pages.into());
                suspect(Graph::ZeroPages { method, zero_pages, links: Vec::new() })
            }
            _ => return StructureOutcome::Sound,
        };
        match evidence {
            _ if !fork.trust().is_exact() => StructureOutcome::NotVerified,
            Ok(search) => StructureOutcome::NeedsSecondPass(search),
            Err(inconsistency) => {
                findings.problems.push(inconsistency.in_fork(fork).if_exact());
                StructureOutcome::Damaged
            }
        }
    }
}

impl Fold for StructureCheck {
    type Error = IndexPageError;

    #[inline]
    fn add(&mut self, block: BlockNumber, page: Page<'_>) -> Result<(), IndexPageError> {
        if page.is_new() {
            return Ok(());
        }
        match &mut self.links {
            Links::Btree(links) => links.add(block, page)?,
            Links::Hash(links) => hash_buckets::add_links(links, block, page, self.block_count)?,
            Links::HighestLink(highest_link, from) => {
                let mut highest = 0;
                let note = |link: BlockNumber| highest = highest.max(link);
                for_each_link(self.method, block, page, self.block_count, note)?;
                (*highest_link, *from) = (*highest_link, *from).max((highest, block));
            }
        }
        self.has_first_page |= block == 0;
        Ok(())
    }

    fn skip(&mut self, _: BlockNumber) {
        self.has_skipped = true;
    }

    fn merge(&mut self, next: Self) {
        self.has_first_page |= next.has_first_page;
        self.has_skipped |= next.has_skipped;
        match (&mut self.links, next.links) {
            (Links::Btree(links), Links::Btree(next)) => links.merge(next),
            (Links::Hash(links), Links::Hash(next)) => links.merge(next),
            (Links::HighestLink(link, from), Links::HighestLink(next_link, next_from)) => {
                (*link, *from) = (*link, *from).max((next_link, next_from));
            }
            _ => panic!("folds of different access methods cannot be merged"),
        }
    }
}

/// The second pass over an index, which finds the pages that disagree. It keeps about 32 bytes for
/// each page. Every chunk starts from a clone of the value in the [`StructureOutcome`].
#[derive(Clone, Debug)]
pub struct StructureSearch {
    block_count: BlockNumber,
    graph: Graph,
    has_skipped: bool,
}

#[derive(Clone, Debug)]
enum Graph {
    Btree(BtreeGraph),
    Hash(HashGraph),
    ZeroPages {
        method: AccessMethod,
        zero_pages: Arc<[Range<BlockNumber>]>,
        /// Pairs of a block that is all zeros and a block that links to it.
        links: Vec<(BlockNumber, BlockNumber)>,
    },
}

impl StructureSearch {
    /// Adds the problems that were found to `findings`.
    pub fn finish(self, fork: &Fork, findings: &mut Findings) {
        // If a page could not be read in this pass, its undamaged neighbours would be reported.
        if self.has_skipped {
            return;
        }
        let mut reporter = ProblemSink::new(fork, findings, self.block_count);
        match self.graph {
            Graph::Btree(graph) => graph.report_problems(&mut reporter),
            Graph::Hash(graph) => graph.report_problems(&mut reporter),
            Graph::ZeroPages { links, .. } => {
                links.into_iter().for_each(|(zero, from)| reporter.zero_page(zero, from));
            }
        }
    }
}

impl Fold for StructureSearch {
    type Error = IndexPageError;

    fn add(&mut self, block: BlockNumber, page: Page<'_>) -> Result<(), IndexPageError> {
        match &mut self.graph {
            Graph::Btree(graph) => graph.add(block, page),
            Graph::Hash(graph) => graph.add(block, page),
            Graph::ZeroPages { .. } if page.is_new() => Ok(()),
            Graph::ZeroPages { method, zero_pages, links } => {
                for_each_link(*method, block, page, self.block_count, |link| {
                    let run = zero_pages.get(zero_pages.partition_point(|run| run.end <= link));
                    let is_zero = run.is_some_and(|run| run.contains(&link));
                    if is_zero && links.last() != Some(&(link, block)) {
                        links.push((link, block));
                    }
                })
            }
        }
    }

    fn skip(&mut self, _: BlockNumber) {
        self.has_skipped = true;
    }

    fn merge(&mut self, next: Self) {
        self.has_skipped |= next.has_skipped;
        match (&mut self.graph, next.graph) {
            (Graph::Btree(graph), Graph::Btree(next)) => graph.merge(next),
            (Graph::Hash(graph), Graph::Hash(next)) => graph.merge(next),
            (Graph::ZeroPages { links, .. }, Graph::ZeroPages { links: next, .. }) => {
                links.extend(next);
            }
            _ => panic!("folds of different access methods cannot be merged"),
        }
    }
}
