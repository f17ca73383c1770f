//! From a relation to its statistics.

use std::path::Path;

use pagefile::readstream::{self, IoMethod};
use pagefile::{BlockNumber, IoReport, Page, Problem, Problems, Relation, Scan, ScanOptions};

use crate::identify::{Kind, identify};
use crate::{
    AccessMethod, BtreeFold, BtreeStats, Error, HashFold, HashStats, IndexFold, IndexPageError,
};

/// The statistics of an index of either kind.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum IndexStats {
    /// What `pgstatindex` gives.
    Btree(BtreeStats),
    /// What `pgstathashindex` gives.
    Hash(HashStats),
}

/// All that [`scan_index`] found.
#[derive(Debug)]
#[non_exhaustive]
pub struct IndexScan {
    /// The kind of index; `None` if its first page is too damaged to tell.
    pub access_method: Option<AccessMethod>,
    /// `None` if there are problems, or if this access method has no statistics.
    pub stats: Option<IndexStats>,
    /// The damage found.
    pub problems: Problems,
    /// Signs of damage that can have a harmless cause, such as a copy taken from a running server.
    pub doubts: Vec<Problem>,
    /// The reading that it took; `None` if only the first page was looked at.
    pub io: Option<IoReport>,
}

/// The statistics of the index whose first segment is `path`.
///
/// The version and checksum setting are those of the cluster around the file. A lone file is taken
/// to be from the newest version, and its checksums are not verified. To choose, or to learn what
/// was assumed, open a [`Relation`] and call [`scan_index`].
///
/// # Errors
/// If the file is unreadable, is no B-tree or hash index, or is damaged.
pub fn index_stats(path: impl AsRef<Path>) -> Result<IndexStats, Error> {
    let relation = Relation::open(path)?;
    match scan_index(&relation, &ScanOptions::new())? {
        IndexScan { stats: Some(stats), .. } => Ok(stats),
        IndexScan { access_method: Some(method), problems, .. } if problems.is_empty() => {
            Err(Error::Unsupported(relation.path().to_owned(), method))
        }
        IndexScan { problems, .. } => Err(Error::Damaged(problems)),
    }
}

/// Reads an index, telling its access method from its first page.
///
/// # Errors
/// [`Error::Empty`], [`Error::NotAnIndex`] or [`Error::Stream`]. Damage is a finding, not an error.
pub fn scan_index(relation: &Relation, options: &ScanOptions) -> Result<IndexScan, Error> {
    let (fork, path) = (relation.fork(), || relation.path().to_owned());
    if fork.block_count() == 0 && fork.problems().is_empty() {
        return Err(Error::Empty(path()));
    }
    match first_page_kind(relation, options)? {
        Ok(Kind::Table) => Err(Error::NotAnIndex(path(), "table")),
        Ok(Kind::Sequence) => Err(Error::NotAnIndex(path(), "sequence")),
        Ok(Kind::Index(method @ AccessMethod::Btree)) => {
            let version = relation.version();
            let scan = fork.scan(options, || BtreeFold::new(version))?;
            Ok(conclude(relation, method, scan, IndexStats::Btree))
        }
        Ok(Kind::Index(method @ AccessMethod::Hash)) => {
            Ok(conclude(relation, method, fork.scan(options, HashFold::new)?, IndexStats::Hash))
        }
        Ok(Kind::Index(method)) => Ok(IndexScan {
            access_method: Some(method),
            stats: None,
            problems: fork.problems().clone(),
            doubts: Vec::new(),
            io: None,
        }),
        Err(first) => {
            // There will be no figures, but the user wants to know how far the damage goes.
            let Scan { mut problems, io, .. } = fork.scan(options, || ())?;
            if !problems.listed().iter().any(|problem| problem.block == Some(0)) {
                problems.push(first);
            }
            Ok(IndexScan {
                access_method: None,
                stats: None,
                problems,
                doubts: Vec::new(),
                io: Some(io),
            })
        }
    }
}

/// The kind of relation, or what is wrong with its first page.
fn first_page_kind(
    relation: &Relation,
    options: &ScanOptions,
) -> Result<Result<Kind, Problem>, Error> {
    let one_read = options.stream_options().clone().io_method(IoMethod::Sync);
    match one_read.open(relation.storage(), 0..1)?.next_page() {
        Ok(bytes) => {
            // The stream has checked the header.
            let page = bytes.as_deref().and_then(|bytes| Page::parse(bytes).ok());
            let kind = page.filter(|page| !page.is_new()).map(identify);
            Ok(kind.ok_or_else(|| relation.fork().problem(0, "the first page is all zeros")))
        }
        Err(readstream::Error::Block(error)) => Ok(Err(error.into())),
        Err(error) => Err(error.into()),
    }
}

fn conclude<F: IndexFold>(
    relation: &Relation,
    method: AccessMethod,
    Scan { fold, mut problems, io, .. }: Scan<F>,
    wrap: fn(F::Stats) -> IndexStats,
) -> IndexScan {
    let problem = |block: BlockNumber, error: IndexPageError| relation.fork().problem(block, error);
    let (mut stats, mut doubts) = (None, Vec::new());
    // A fold that lacks some pages has a wrong idea of where the index ends.
    if problems.is_empty() {
        let may_have_grown = relation.cluster().is_some_and(|cluster| !cluster.consistent);
        match (fold.finish(), fold.contradiction()) {
            (Err(error), _) => problems.push(problem(0, error)),
            (Ok(_), Some((block, error))) if !may_have_grown => {
                problems.push(problem(block, error))
            }
            (Ok(finished), doubt) => {
                stats = Some(wrap(finished));
                doubts.extend(doubt.map(|(block, error)| problem(block, error)));
                doubts.extend(
                    fold.sign_of_lost_pages().map(|sign| relation.fork().problem(None, sign)),
                );
            }
        }
    }
    IndexScan { access_method: Some(method), stats, problems, doubts, io: Some(io) }
}
