//! The result of a job.

use std::collections::HashMap;
use std::fmt::Display;
use std::sync::Arc;

use datadir::{Database, Entry};
use pagefile::{Cluster, IoReport, Problems};

use crate::{Input, Subject, Warning, WarningKind};

/// The result of a job. `T` is the type of the figures for one relation.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report<T> {
    /// The state of the cluster, or `None` for a single file without a usable control file.
    pub cluster: Option<Cluster>,
    /// The label of the backup that was read, if the input is a repository or a directory of
    /// backups.
    pub backup: Option<String>,
    /// One row for each relation. They are ordered by database, schema and name, unless the job's
    /// documentation says otherwise.
    pub rows: Vec<Row<T>>,
    /// The partitioned tables and indexes that were selected. They have no rows of their own, so
    /// that a sum over the rows counts each partition once.
    pub partitioned: Vec<Arc<Entry>>,
    /// The warnings, one sentence each. [`typed_warnings`](Self::typed_warnings) also gives their
    /// kinds.
    pub warnings: Vec<String>,
    /// The I/O counters, without the reading of the catalogs. It is `None` if nothing was scanned.
    pub io: Option<IoReport>,
    /// The kinds are keyed by text and not by position, because callers can change `warnings`.
    warning_kinds: HashMap<String, WarningKind>,
}

/// The result for one relation.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Row<T> {
    /// The relation, file or database that the row is about.
    pub subject: Subject,
    /// The size of the main fork, in bytes.
    pub size: u64,
    /// Whether the relation was read, skipped or found damaged.
    pub status: Status,
    /// The job's figures. Statistics are only present if the status is [`Status::Ok`]. But
    /// [`verify`](crate::Job::verify), [`page`](crate::Job::page) and
    /// [`report`](crate::Job::report) can give figures for other rows too, so always check the
    /// status.
    pub figures: Option<T>,
}

/// Whether a relation was read, skipped or found damaged.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Status {
    /// The relation was read, and the job found no damage.
    Ok,
    /// The relation was not read.
    #[non_exhaustive]
    Skipped {
        /// Why the relation was not read.
        reason: String,
    },
    /// The relation is damaged or unreadable.
    Damaged(Problems),
}

impl Status {
    pub(crate) fn skipped(reason: String) -> Self {
        Self::Skipped { reason }
    }
}

impl<T> Report<T> {
    pub(crate) fn new(input: &Input) -> Self {
        Self {
            cluster: input.cluster().cloned(),
            backup: input.backup.clone(),
            rows: Vec::new(),
            partitioned: Vec::new(),
            warnings: Vec::new(),
            io: None,
            warning_kinds: HashMap::new(),
        }
    }

    pub(crate) fn warn(&mut self, kind: WarningKind, message: impl Display) {
        self.add_warnings([Warning::new(kind, message)]);
    }

    pub(crate) fn add_warnings(&mut self, warnings: impl IntoIterator<Item = Warning>) {
        for Warning { kind, message } in warnings {
            self.warning_kinds.insert(message.clone(), kind);
            self.warnings.push(message);
        }
    }

    /// Returns the same warnings as [`warnings`](Self::warnings), each with its kind.
    pub fn typed_warnings(&self) -> Vec<Warning> {
        let kind = |text| self.warning_kinds.get(text).cloned().unwrap_or(WarningKind::Other);
        self.warnings.iter().map(|text| Warning::new(kind(text), text)).collect()
    }

    /// Returns whether any row is damaged or unreadable.
    pub fn found_damage(&self) -> bool {
        self.rows.iter().any(|row| matches!(row.status, Status::Damaged(_)))
    }

    /// Replaces the figures of each row. `convert` gets the row's subject, size and current
    /// figures.
    pub fn map<U>(
        self,
        mut convert: impl FnMut(&Subject, u64, Option<T>) -> Option<U>,
    ) -> Report<U> {
        let Self { cluster, backup, rows, partitioned, warnings, io, warning_kinds } = self;
        let row = |Row { subject, size, status, figures }| {
            let figures = convert(&subject, size, figures);
            Row { subject, size, status, figures }
        };
        Report {
            cluster,
            backup,
            rows: rows.into_iter().map(row).collect(),
            partitioned,
            warnings,
            io,
            warning_kinds,
        }
    }

    /// Groups the rows by database, in the order of the databases' names. The shared catalogs come
    /// first, under `None`.
    pub fn by_database(&self) -> Vec<(Option<&Database>, Vec<&Row<T>>)> {
        let mut groups: HashMap<_, (Option<&Database>, Vec<_>)> = HashMap::new();
        for row in &self.rows {
            let database = row.subject.database().map(|it| &**it);
            groups.entry(database.map(|it| it.oid)).or_insert((database, Vec::new())).1.push(row);
        }
        let mut groups: Vec<_> = groups.into_values().collect();
        groups.sort_by_key(|(database, _)| database.map(|it| &it.name));
        groups
    }

    /// Returns each of [`partitioned`](Self::partitioned) with the rows of its partitions at any
    /// depth.
    pub fn by_parent(&self) -> Vec<(&Entry, Vec<&Row<T>>)> {
        let mut partitions: HashMap<_, Vec<_>> = HashMap::new();
        for row in &self.rows {
            for parent in row.subject.entry().into_iter().flat_map(|entry| entry.ancestors()) {
                partitions.entry(Arc::as_ptr(parent)).or_default().push(row);
            }
        }
        let parents = self.partitioned.iter();
        parents.map(|it| (&**it, partitions.remove(&Arc::as_ptr(it)).unwrap_or_default())).collect()
    }
}
