//! The errors that stop a job.

use std::path::PathBuf;

use pagefile::{BlockNumber, Problems, readstream};

/// The reason why a job could not run. Damage to a relation or a database is not an error: it is
/// reported in a row of the [`Report`](crate::Report).
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The path cannot be opened as the file of a relation.
    #[error(transparent)]
    File(#[from] pagefile::OpenError),
    /// The path cannot be opened as a data directory, an archive or a repository.
    #[error(transparent)]
    Directory(#[from] datadir::OpenError),
    /// The job needs an index, but the file does not belong to one.
    #[error(transparent)]
    Index(#[from] btree_stats::Error),
    /// The job needs a table, but the file belongs to an index.
    #[error("{}: this is the file of an index, not of a table", .0.display())]
    NotATable(PathBuf),
    /// A read stream could not start, or failed for a reason other than a bad block.
    #[error(transparent)]
    Stream(#[from] readstream::Error),
    /// The temporary file cannot be written, for example because its disk is full.
    #[error(transparent)]
    TemporarySpace(#[from] pagefile::span::TemporarySpace),
    /// The shared catalogs are so damaged that no database can be found.
    #[error("the list of databases cannot be read: {0}")]
    NoDatabases(Problems),
    /// The input is a single file, but the selection has patterns.
    #[error("{}: names cannot be matched in a single file; name the data directory", .0.display())]
    NoNames(PathBuf),
    /// The job needs a repository of backups, but the input is a single file.
    #[error("a single file is not a repository, so it has no backups")]
    NoRepository,
    /// A pattern matches nothing.
    #[error("no {what} matches {pattern}{}", listed("; did you mean ", near, " or ", "?"))]
    #[non_exhaustive]
    NoMatch {
        /// What was searched for: `relation` or `database`.
        what: &'static str,
        /// The pattern, as it was given.
        pattern: String,
        /// Similar names that do exist.
        near: Vec<String>,
    },
    /// The job needs exactly one relation, but the selection has several or none.
    #[error("name one relation{}", listed(" out of ", choices, ", ", ""))]
    #[non_exhaustive]
    NotOne {
        /// The relations that could be meant.
        choices: Vec<String>,
    },
    /// The named relation is not of the kind that the job needs.
    #[error("{relation} is not {wanted}")]
    #[non_exhaustive]
    WrongKind {
        /// The name of the relation.
        relation: String,
        /// The kind that is needed: `a table` or `an index`.
        wanted: &'static str,
    },
    /// The table has no index of that name.
    #[error("{table} has no index {pattern}{}", listed("; it has ", indexes, ", ", ""))]
    #[non_exhaustive]
    NoIndex {
        /// The name of the table.
        table: String,
        /// The pattern, as it was given.
        pattern: String,
        /// The names of the table's indexes.
        indexes: Vec<String>,
    },
    /// The input is a single file, but searching an index needs its definition from the catalogs.
    #[error(
        "{}: the keys of an index can be compared only with its catalogs; name the data directory",
        .0.display()
    )]
    NoCatalogs(PathBuf),
    /// The index is not a valid B-tree, or the sort order of a searched column is not known.
    #[error("{index}: {why}")]
    #[non_exhaustive]
    Unsearchable {
        /// The name of the index.
        index: String,
        /// Why it cannot be searched.
        why: String,
    },
    /// A key or a bound is not a valid value for the columns of the index.
    #[error("{place}: {why}")]
    #[non_exhaustive]
    BadKey {
        /// The name of the key list with the line number, or the name of the bound.
        place: String,
        /// What is wrong with the key.
        why: String,
        /// Whether the cause is an unclosed quote in a key list.
        /// [`KeyFormat::Text`](crate::KeyFormat::Text) would read that quote as an ordinary
        /// character.
        has_unclosed_quote: bool,
    },
    /// A buffer pool would be too small for a single block.
    #[error(
        "a pool of {bytes} bytes is smaller than one block of {block_size} bytes; give a size \
         such as 64MB"
    )]
    #[non_exhaustive]
    PoolSize {
        /// The requested size of the pool.
        bytes: u64,
        /// The size of a block, in bytes.
        block_size: usize,
    },
    /// The memory for a buffer pool cannot be allocated.
    #[error("there is no memory for a pool of {bytes} bytes; give a smaller size")]
    #[non_exhaustive]
    PoolMemory {
        /// The size of the allocation that failed.
        bytes: u64,
    },
    /// The relation has no such block.
    #[error("{subject} has no block {block}: it has {block_count} blocks, counted from 0")]
    #[non_exhaustive]
    NoBlock {
        /// The name of the relation.
        subject: String,
        /// The block that was requested.
        block: BlockNumber,
        /// The number of blocks in the relation.
        block_count: BlockNumber,
    },
    /// A single file was given together with [prior](crate::OpenOptions::prior) backups.
    #[error(
        "{}: a single file cannot be combined with prior backups; name the incremental backup's \
         directory or archive",
        .0.display()
    )]
    PriorWithFile(PathBuf),
}

/// Formats a list of names for a message, and shortens a long one. An empty list gives an empty
/// text.
fn listed(before: &str, names: &[String], between: &str, after: &str) -> String {
    const MAX_NAMES: usize = 20;
    match names.split_at_checked(MAX_NAMES) {
        _ if names.is_empty() => String::new(),
        Some((first, more @ [_, ..])) => {
            format!("{before}{} and {} more{after}", first.join(between), more.len())
        }
        _ => format!("{before}{}{after}", names.join(between)),
    }
}
