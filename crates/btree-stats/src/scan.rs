//! Identifies an index from its first page, reads it, and returns its statistics.

use std::fmt;
use std::path::{Path, PathBuf};

use pagefile::format::access_method_of;
use pagefile::readstream::{self, IoMethod};
use pagefile::{Findings, Folded, IoReport, OpenError, Page, Problems, Relation, ScanOptions};

use crate::{AccessMethod, Inconsistency, IndexFold, IndexStats};

/// The reason why there are no statistics for an index.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The file could not be opened as a relation.
    #[error(transparent)]
    Open(#[from] OpenError),
    /// The read stream could not start, or failed as a whole.
    #[error(transparent)]
    Stream(#[from] readstream::Error),
    /// The file is empty.
    #[error(
        "{}: the file is empty, but an index always has a metapage; it may be an empty table, an \
         index that was dropped or never built, or a failed copy", .0.display()
    )]
    Empty(PathBuf),
    /// The file belongs to a table or a sequence.
    #[error("{}: this is the file of a {owner}, not of an index", path.display())]
    #[non_exhaustive]
    NotAnIndex {
        /// The path of the file.
        path: PathBuf,
        /// The kind of relation that the file belongs to.
        owner: PageOwner,
    },
    /// This crate has no statistics for the index's access method.
    #[error("{}: there are no statistics for {access_method} indexes", path.display())]
    #[non_exhaustive]
    Unsupported {
        /// The path of the file.
        path: PathBuf,
        /// The index's access method.
        access_method: AccessMethod,
    },
    /// The index is damaged, so any figures would be wrong.
    #[error("{0}")]
    Damaged(Problems),
}

/// The result of [`scan_index`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct IndexReport {
    /// The kind of index, or `None` if its first page is too damaged to identify.
    pub access_method: Option<AccessMethod>,
    /// The statistics, or `None` if there are problems or the access method has no statistics.
    pub stats: Option<IndexStats>,
    /// The problems and warnings that were found.
    pub findings: Findings,
    /// The I/O statistics, or `None` if only the first page was read to identify the index.
    pub io: Option<IoReport>,
}

/// Returns the statistics of the index whose first segment is `path`.
///
/// The version and the checksum setting come from the data directory that contains the file. A file
/// outside a data directory is assumed to be from the newest version, and its checksums are not
/// verified. To choose these settings, or to learn what was assumed, open a [`Relation`] and call
/// [`scan_index`].
///
/// # Errors
/// If the file is unreadable, is damaged, or is not a B-tree, hash or GIN index.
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

/// Identifies an index's access method from its first page, and then reads the index.
///
/// # Errors
/// [`Error::Empty`], [`Error::NotAnIndex`] or [`Error::Stream`]. Damage is not an error: it is
/// reported in the findings.
pub fn scan_index(relation: &Relation, options: &ScanOptions) -> Result<IndexReport, Error> {
    let (fork, path) = (relation.fork(), || relation.path().to_owned());
    if fork.block_count() == 0 && fork.findings().problems.is_empty() {
        return Err(Error::Empty(path()));
    }
    let method = match PageOwner::read(relation, options)? {
        Some(PageOwner::Index(method)) => method,
        Some(owner) => return Err(Error::NotAnIndex { path: path(), owner }),
        None => {
            // There will be no statistics, but read the rest to show how far the damage extends.
            let (Folded { mut findings, .. }, io) = fork.scan(options, || ())?;
            let mut known = findings.problems.listed().iter().chain(findings.doubts.listed());
            if !known.any(|problem| problem.block == Some(0)) {
                findings.push(Inconsistency::ZeroFirstPage.in_fork(fork), fork.trust());
            }
            return Ok(IndexReport { access_method: None, stats: None, findings, io: Some(io) });
        }
    };
    let access_method = Some(method);
    let Some(empty) = IndexFold::new(method, relation.version()) else {
        let findings = fork.findings().clone();
        return Ok(IndexReport { access_method, stats: None, findings, io: None });
    };
    let (Folded { fold, mut findings, .. }, io) = fork.scan(options, || empty.clone())?;
    let stats = fold.finish(fork, &mut findings);
    Ok(IndexReport { access_method, stats, findings, io: Some(io) })
}

/// The kind of relation that a first page belongs to. It is displayed as `btree index` or `table`,
/// for example.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PageOwner {
    /// An index.
    Index(AccessMethod),
    /// A table, a materialized view or a TOAST table.
    Table,
    /// A sequence.
    Sequence,
}

impl fmt::Display for PageOwner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Index(method) => write!(f, "{method} index"),
            Self::Table => f.write_str("table"),
            Self::Sequence => f.write_str("sequence"),
        }
    }
}

impl PageOwner {
    /// Identifies the relation from its block 0, which must not be all zeros.
    pub fn of(first: Page<'_>) -> Self {
        match access_method_of(first) {
            Some(method) => Self::Index(method),
            None if first.special().is_empty() => Self::Table,
            None => Self::Sequence,
        }
    }

    /// Identifies a relation by reading its first page. Returns `None` if that page is missing,
    /// damaged or all zeros.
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
