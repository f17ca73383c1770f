//! What a job found.

use std::path::PathBuf;

use btree_stats::{AccessMethod, IndexStats};
use pagefile::{Cluster, IoReport, Problems};

/// The result of a job.
#[derive(Debug)]
#[non_exhaustive]
pub struct Report {
    /// The cluster; `None` for a lone file.
    pub cluster: Option<Cluster>,
    /// One for each relation.
    pub relations: Vec<RelationReport>,
    /// What the reader of the figures should know, one sentence each.
    pub warnings: Vec<String>,
    /// The reading that it took; `None` if nothing was scanned.
    pub io: Option<IoReport>,
}

/// What was found in one relation.
#[derive(Debug)]
#[non_exhaustive]
pub struct RelationReport {
    /// Its first segment: within the data directory if there is one, else as it was named.
    pub path: PathBuf,
    /// The bytes of its main fork.
    pub size: u64,
    /// `None` if that cannot be told.
    pub access_method: Option<AccessMethod>,
    /// Its figures, or why it has none.
    pub status: Status,
}

/// A relation's figures, or why it has none.
#[derive(Debug)]
#[non_exhaustive]
pub enum Status {
    /// It was read, and is sound.
    Ok(IndexStats),
    /// It was not read, for this reason.
    Skipped(String),
    /// It is damaged or unreadable.
    Damaged(Problems),
}

impl Report {
    /// Whether any relation is damaged or unreadable.
    pub fn found_damage(&self) -> bool {
        self.relations.iter().any(|relation| matches!(relation.status, Status::Damaged(_)))
    }
}
