//! What a job found.

use std::collections::HashMap;
use std::fmt::Display;
use std::sync::Arc;

use datadir::{Database, Entry};
use pagefile::{Cluster, IoReport, Problems};

use crate::{Subject, Warning, WarningKind};

/// The result of a job, whose figures for one relation are a `T`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report<T> {
    /// The cluster; `None` for a lone file.
    pub cluster: Option<Cluster>,
    /// One for each relation, ordered by database, schema and name unless the job says otherwise.
    pub rows: Vec<Row<T>>,
    /// The partitioned tables and indexes that were selected. They are no rows, so that sums are right.
    pub partitioned: Vec<Arc<Entry>>,
    /// What the reader of the figures should know, one sentence each.
    /// [`typed_warnings`](Self::typed_warnings) adds their kinds.
    pub warnings: Vec<String>,
    /// The reading that it took, beside that of the catalogs; `None` if nothing was scanned.
    pub io: Option<IoReport>,
    /// Found by text and not by position, because callers can change `warnings`.
    warning_kinds: HashMap<String, WarningKind>,
}

/// What was found in one relation.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Row<T> {
    /// The relation.
    pub subject: Subject,
    /// The bytes of its main fork.
    pub size: u64,
    /// Whether it was read.
    pub status: Status,
    /// Statistics are there only if the status is [`Status::Ok`]. Other rows can have figures of
    /// [`verify`](crate::Job::verify), [`page`](crate::Job::page) and [`report`](crate::Job::report),
    /// so go by the status.
    pub figures: Option<T>,
}

/// Whether a relation was read.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Status {
    /// It was, and is sound.
    Ok,
    /// It was not.
    #[non_exhaustive]
    Skipped {
        /// Why not.
        reason: String,
    },
    /// It is damaged or unreadable.
    Damaged(Problems),
}

impl Status {
    pub(crate) fn skipped(reason: String) -> Self {
        Self::Skipped { reason }
    }
}

impl<T> Report<T> {
    pub(crate) fn new(cluster: Option<Cluster>) -> Self {
        Self {
            cluster,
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

    /// Each of [`warnings`](Self::warnings) with its kind, in the same order.
    pub fn typed_warnings(&self) -> Vec<Warning> {
        let kind = |text| self.warning_kinds.get(text).cloned().unwrap_or(WarningKind::Other);
        self.warnings.iter().map(|text| Warning::new(kind(text), text)).collect()
    }

    /// Whether anything is damaged or unreadable.
    pub fn found_damage(&self) -> bool {
        self.rows.iter().any(|row| matches!(row.status, Status::Damaged(_)))
    }

    /// The same rows, with the figures that `convert` makes of each one's subject, size and figures.
    pub fn map<U>(
        self,
        mut convert: impl FnMut(&Subject, u64, Option<T>) -> Option<U>,
    ) -> Report<U> {
        let Self { cluster, rows, partitioned, warnings, io, warning_kinds } = self;
        let row = |Row { subject, size, status, figures }| {
            let figures = convert(&subject, size, figures);
            Row { subject, size, status, figures }
        };
        Report {
            cluster,
            rows: rows.into_iter().map(row).collect(),
            partitioned,
            warnings,
            io,
            warning_kinds,
        }
    }

    /// The rows of each database, by its name. Shared catalogs come first, under `None`.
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

    /// Each of [`partitioned`](Self::partitioned), with the rows of its partitions at any depth.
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
