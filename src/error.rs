//! Why a job could not run.

use std::path::PathBuf;

use pagefile::{BlockNumber, Problems, readstream};

/// Why a job could not run. Damage to a relation or to one database is no error, but a row.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The path is a file, but not a relation's.
    #[error(transparent)]
    File(#[from] pagefile::OpenError),
    /// The path is a directory or an archive, but no data directory that the job can read.
    #[error(transparent)]
    Directory(#[from] datadir::OpenError),
    /// The file is no index's.
    #[error(transparent)]
    Index(#[from] btree_stats::Error),
    /// The file is no table's.
    #[error("{}: this is the file of an index, not of a table", .0.display())]
    NotATable(PathBuf),
    /// A read stream could not start, or failed as a whole.
    #[error(transparent)]
    Stream(#[from] readstream::Error),
    /// Not one database can be named.
    #[error("the list of databases cannot be read: {0}")]
    NoDatabases(Problems),
    /// A file was given, and names to go with it.
    #[error("{}: a single file has no names to match; name the data directory", .0.display())]
    NoNames(PathBuf),
    /// A pattern matches nothing.
    #[error("no {what} matches {pattern}{}", listed("; did you mean ", near, " or ", "?"))]
    #[non_exhaustive]
    NoMatch {
        /// `relation` or `database`.
        what: &'static str,
        /// The pattern, as it was given.
        pattern: String,
        /// Names that are like it.
        near: Vec<String>,
    },
    /// The job is for one relation, but the selection has several, or none.
    #[error("name one relation{}", listed(" out of ", choices, ", ", ""))]
    #[non_exhaustive]
    NotOne {
        /// Those that it has.
        choices: Vec<String>,
    },
    /// The one relation that was named is of another kind than the job needs.
    #[error("{relation} is not {wanted}")]
    #[non_exhaustive]
    WrongKind {
        /// The relation.
        relation: String,
        /// `a table` or `an index`.
        wanted: &'static str,
    },
    /// The table has no index of that name.
    #[error("{table} has no index {pattern}{}", listed("; it has ", indexes, ", ", ""))]
    #[non_exhaustive]
    NoIndex {
        /// The table.
        table: String,
        /// The pattern, as it was given.
        pattern: String,
        /// The indexes that it has.
        indexes: Vec<String>,
    },
    /// A single file was given, but a search needs what the catalogs say of the index.
    #[error("{}: an index can be searched only with its catalogs; name the data directory", .0.display())]
    NoCatalogs(PathBuf),
    /// The index is no valid B-tree, or the order of a column that a key has is not known.
    #[error("{index}: {why}")]
    #[non_exhaustive]
    Unsearchable {
        /// The index.
        index: String,
        /// The reason.
        why: String,
    },
    /// A key or a bound is not written as its columns' types are.
    #[error("{place}: {why}")]
    #[non_exhaustive]
    BadKey {
        /// The list and its line, or the bound.
        place: String,
        /// What is wrong with it.
        why: String,
        /// Whether it is a list that fails on a quote, which
        /// [`KeyFormat::Text`](crate::KeyFormat::Text) would take as an ordinary character.
        has_unclosed_quote: bool,
    },
    /// A pool would hold no block.
    #[error(
        "a pool of {bytes} bytes is smaller than one block of {block_size}; give a size such as 64MB"
    )]
    #[non_exhaustive]
    PoolSize {
        /// Its size.
        bytes: u64,
        /// That of a block.
        block_size: usize,
    },
    /// The system refuses the memory for a pool.
    #[error("there is no memory for a pool of {bytes} bytes; give a smaller size")]
    #[non_exhaustive]
    PoolMemory {
        /// What was asked of it.
        bytes: u64,
    },
    /// The relation has no such block.
    #[error("{subject} has no block {block}: it has {block_count} blocks, counted from 0")]
    #[non_exhaustive]
    NoBlock {
        /// The relation.
        subject: String,
        /// The block asked for.
        block: BlockNumber,
        /// The relation's length.
        block_count: BlockNumber,
    },
    /// A single file was given together with [prior](crate::OpenOptions::prior) backups.
    #[error("{}: a single file cannot be combined with prior backups; name the incremental backup's directory or archive", .0.display())]
    PriorWithFile(PathBuf),
}

fn listed(before: &str, names: &[String], between: &str, after: &str) -> String {
    const MOST: usize = 20;
    match names.split_at_checked(MOST) {
        _ if names.is_empty() => String::new(),
        Some((first, more @ [_, ..])) => {
            format!("{before}{} and {} more{after}", first.join(between), more.len())
        }
        _ => format!("{before}{}{after}", names.join(between)),
    }
}
