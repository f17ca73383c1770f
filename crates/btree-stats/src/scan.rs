//! From a relation to its statistics.

use std::path::Path;

use pagefile::readstream::{self, IoMethod};
use pagefile::{Findings, Folded, IoReport, Page, Relation, ScanOptions};

use crate::error::Inconsistency;
use crate::{AccessMethod, Error, IndexFold, IndexStats, PageOwner};

/// All that [`scan_index`] found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct IndexReport {
    /// The kind of index; `None` if its first page is too damaged to tell.
    pub access_method: Option<AccessMethod>,
    /// `None` if there are problems, or if this access method has no statistics.
    pub stats: Option<IndexStats>,
    /// The damage found.
    pub findings: Findings,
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
/// If the file is unreadable, is no B-tree, hash or GIN index, or is damaged.
pub fn index_stats(path: impl AsRef<Path>) -> Result<IndexStats, Error> {
    let relation = Relation::open(path)?;
    let IndexReport { stats, access_method, findings, io } =
        scan_index(&relation, &ScanOptions::new())?;
    stats.ok_or_else(|| match access_method {
        _ if !findings.problems.is_empty() => Error::Damaged(findings.problems),
        Some(access_method) if io.is_none() => {
            Error::Unsupported { path: relation.path().to_owned(), access_method }
        }
        _ => Error::Damaged(findings.doubts),
    })
}

/// Reads an index, telling its access method from its first page.
///
/// # Errors
/// [`Error::Empty`], [`Error::NotAnIndex`] or [`Error::Stream`]. Damage is a finding, not an error.
pub fn scan_index(relation: &Relation, options: &ScanOptions) -> Result<IndexReport, Error> {
    let (fork, path) = (relation.fork(), || relation.path().to_owned());
    if fork.block_count() == 0 && fork.findings().problems.is_empty() {
        return Err(Error::Empty(path()));
    }
    let method = match PageOwner::read(relation, options)? {
        Some(PageOwner::Index(method)) => method,
        Some(owner) => return Err(Error::NotAnIndex { path: path(), owner }),
        None => {
            // There will be no figures, but the user wants to know how far the damage goes.
            let (Folded { mut findings, .. }, io) = fork.scan(options, || ())?;
            let mut known = findings.problems.listed().iter().chain(findings.doubts.listed());
            if !known.any(|problem| problem.block == Some(0)) {
                let problem = fork.problem(0, Inconsistency::ZeroFirstPage);
                findings.push(problem, fork.may_have_changed());
            }
            return Ok(IndexReport { access_method: None, stats: None, findings, io: Some(io) });
        }
    };
    let access_method = Some(method);
    let Some(empty) = IndexFold::new(method, relation.version()) else {
        let findings = fork.findings().clone();
        return Ok(IndexReport { access_method, stats: None, findings, io: None });
    };
    let (Folded { fold, mut findings, .. }, io) =
        empty.part_to_read(fork).scan(options, || empty.clone())?;
    let stats = fold.finish(fork, &mut findings);
    Ok(IndexReport { access_method, stats, findings, io: Some(io) })
}

impl PageOwner {
    /// Reads a relation's first page. `None` if that is missing, damaged or all zeros.
    ///
    /// # Errors
    /// If a stream cannot be opened with these options.
    pub fn read(
        relation: &Relation,
        options: &ScanOptions,
    ) -> Result<Option<Self>, readstream::Error> {
        let one_read = options.per_stream().clone().io_method(IoMethod::Sync);
        match one_read.open(relation.storage(), 0..1)?.next_page() {
            Ok(bytes) => {
                let page = bytes.as_deref().and_then(|bytes| Page::parse(bytes).ok());
                Ok(page.filter(|page| !page.is_new()).map(Self::of))
            }
            Err(readstream::Error::Block(_)) => Ok(None),
            Err(error) => Err(error),
        }
    }
}
