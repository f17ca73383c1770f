//! The result of a job: a row for each relation, file or database.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fmt::{self, Display};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use btree_stats::AccessMethod;
use datadir::{Database, Entry, Kind, Quoted};
use pagefile::{Cluster, IoReport, Problems, Trust};

use crate::{Input, Warning, WarningKind};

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
    /// The warnings, starting with those of the input.
    pub warnings: Vec<Warning>,
    /// The I/O counters, without the reading of the catalogs. It is `None` if nothing was scanned.
    pub io: Option<IoReport>,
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
    /// Whether the relation's main fork is what a server would see.
    pub trust: Trust,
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
        let (cluster, warnings) = (input.cluster().cloned(), input.warnings().to_vec());
        Self { cluster, warnings, ..Self::empty(input.backup.clone()) }
    }

    pub(crate) fn empty(backup: Option<String>) -> Self {
        let (rows, partitioned, warnings) = (Vec::new(), Vec::new(), Vec::new());
        Self { cluster: None, backup, rows, partitioned, warnings, io: None }
    }

    pub(crate) fn warn(&mut self, kind: WarningKind, message: impl Display) {
        self.warnings.push(Warning::new(kind, message));
    }

    /// Returns whether any row is damaged or unreadable.
    pub fn found_damage(&self) -> bool {
        self.rows.iter().any(|row| matches!(row.status, Status::Damaged(_)))
    }

    /// Returns the warnings that say which evidence the result needs and lacks. If there are any,
    /// the figures are approximate, and finding no damage proves nothing.
    pub fn not_verified(&self) -> impl Iterator<Item = &Warning> {
        self.warnings.iter().filter(|warning| warning.lacks_evidence)
    }

    /// Declares that this job's result needs the evidence that warnings of this kind miss.
    pub(crate) fn require(&mut self, is_needed: impl Fn(&WarningKind) -> bool) {
        self.warnings.iter_mut().for_each(|it| it.lacks_evidence |= is_needed(&it.kind));
    }

    /// Replaces the figures of each row. `convert` gets the row's subject, size and current
    /// figures.
    pub fn map<U>(
        self,
        mut convert: impl FnMut(&Subject, u64, Option<T>) -> Option<U>,
    ) -> Report<U> {
        let Self { cluster, backup, rows, partitioned, warnings, io } = self;
        let row = |Row { subject, size, status, trust, figures }| {
            let figures = convert(&subject, size, figures);
            Row { subject, size, status, trust, figures }
        };
        Report {
            cluster,
            backup,
            rows: rows.into_iter().map(row).collect(),
            partitioned,
            warnings,
            io,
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

/// The relation, file or database that a [`Row`] is about. It is displayed as its name
/// or, if it has none, as its path.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Subject {
    /// A relation that was found in the catalogs.
    Relation(Arc<Entry>),
    /// A relation that is known only by its file, or another file that is damaged, such as an
    /// archive.
    #[non_exhaustive]
    File {
        /// The path of the first segment. It is relative to the data directory if there is one, and
        /// otherwise as it was given.
        path: PathBuf,
        /// The database whose directory contains the file.
        database: Option<Arc<Database>>,
        /// The kind of relation, or `None` if it is not known.
        kind: Option<Kind>,
        /// The access method, if the file belongs to an index.
        access_method: Option<AccessMethod>,
    },
    /// A database that cannot be read completely. `None` stands for the list of databases.
    Database(Option<Arc<Database>>),
}

impl Subject {
    /// Returns the relation's entry in the catalogs.
    pub fn entry(&self) -> Option<&Arc<Entry>> {
        match self {
            Self::Relation(entry) => Some(entry),
            _ => None,
        }
    }

    /// Returns the database, or `None` for a shared catalog or a single file.
    pub fn database(&self) -> Option<&Arc<Database>> {
        match self {
            Self::Relation(entry) => entry.database.as_ref(),
            Self::File { database, .. } | Self::Database(database) => database.as_ref(),
        }
    }

    /// Returns the kind of relation, if it is known.
    pub fn kind(&self) -> Option<Kind> {
        match self {
            Self::Relation(entry) => Some(entry.kind),
            Self::File { kind, .. } => *kind,
            Self::Database(_) => None,
        }
    }

    /// Returns the path of the first segment file.
    pub fn path(&self) -> Option<&Path> {
        match self {
            Self::Relation(entry) => entry.path.as_deref(),
            Self::File { path, .. } => Some(path),
            Self::Database(_) => None,
        }
    }

    /// Returns the name of the access method.
    pub fn access_method(&self) -> Option<Cow<'_, str>> {
        match self {
            Self::Relation(entry) => entry.access_method.as_deref().map(Cow::from),
            Self::File { kind: Some(Kind::Table), .. } => Some("heap".into()),
            Self::File { access_method, .. } => access_method.map(|it| it.to_string().into()),
            Self::Database(_) => None,
        }
    }

    /// Returns whether the access method is `heap` or is not known.
    pub(crate) fn may_be_heap(&self) -> bool {
        self.access_method().is_none_or(|method| method == "heap")
    }

    /// Returns the reason to skip a table whose access method is not `heap`.
    pub(crate) fn why_not_heap(&self) -> Option<String> {
        let method = self.access_method().filter(|method| method != "heap")?;
        Some(format!("its access method is {method}, not heap"))
    }

    /// Returns the reason to skip a relation whose files do not contain ordinary PostgreSQL pages.
    pub(crate) fn why_opaque(&self) -> Option<String> {
        let mut methods = self.entry()?.lineage().filter_map(|it| it.access_method.as_deref());
        let is_opaque = |name: &&str| name.starts_with("tde_heap") || *name == "orioledb";
        let method = methods.find(is_opaque)?;
        Some(format!(
            "its table's access method, {method}, encrypts or replaces PostgreSQL's pages"
        ))
    }

    /// Returns the access method if this is an index.
    pub(crate) fn index_method(&self) -> Option<AccessMethod> {
        let name = self.access_method().filter(|_| self.kind() == Some(Kind::Index));
        name.map(|name| AccessMethod::from_name(&name))
    }

    /// Returns the sort key of a row: database, schema and name. A row without them comes first.
    pub(crate) fn order(&self) -> (Option<&str>, Option<(&str, &str)>) {
        self.entry().map_or((self.database().map(|it| &*it.name), None), |it| Self::order_of(it))
    }

    pub(crate) fn order_of(entry: &Entry) -> (Option<&str>, Option<(&str, &str)>) {
        (entry.database.as_ref().map(|it| &*it.name), Some((&entry.schema, &entry.name)))
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Relation(entry) => entry.fmt(f),
            Self::File { path, .. } => path.display().fmt(f),
            Self::Database(Some(database)) => write!(f, "database {}", Quoted(&database.name)),
            Self::Database(None) => f.write_str("the list of databases"),
        }
    }
}

/// Returns whether this is a control character, or a character that changes the direction of text.
pub(crate) fn is_control(it: char) -> bool {
    it.is_control() || matches!(it, '\u{202A}'..='\u{202E}' | '\u{2066}'..='\u{2069}')
}

/// Escapes control characters, including line breaks, and characters that change the direction of
/// text.
///
/// A relation's name can contain any character, so use this before printing one to a terminal.
///
/// ```
/// assert_eq!(pgscan::printable("café\n"), "café\\n");
/// ```
pub fn printable(text: &str) -> Cow<'_, str> {
    if !text.contains(is_control) {
        return text.into();
    }
    let escape =
        |it: char| if is_control(it) { it.escape_default().to_string() } else { it.to_string() };
    text.chars().map(escape).collect::<String>().into()
}
