//! The relation, file or database that a row of a report is about.

use std::borrow::Cow;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use btree_stats::AccessMethod;
use datadir::{Database, Entry, Kind, Quoted};

/// The relation, file or database that a [`Row`](crate::Row) is about. It is displayed as its name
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
