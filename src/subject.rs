//! What a row is about.

use std::borrow::Cow;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use btree_stats::AccessMethod;
use datadir::{Database, Entry, Kind, Quoted};

/// What a [`Row`](crate::Row) is about. It displays as its name or, if it has none, its path.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Subject {
    /// A relation of the catalogs.
    Relation(Arc<Entry>),
    /// A relation that is known only by its file, or an archive that is damaged.
    #[non_exhaustive]
    File {
        /// Its first segment: within the data directory if there is one, else as it was named.
        path: PathBuf,
        /// The database in whose folder it lies.
        database: Option<Arc<Database>>,
        /// `None` if that cannot be told.
        kind: Option<Kind>,
        /// For an index.
        access_method: Option<AccessMethod>,
    },
    /// A database that cannot be read, or not all of it. `None` stands for the list of databases.
    Database(Option<Arc<Database>>),
}

impl Subject {
    /// Its row in the catalogs.
    pub fn entry(&self) -> Option<&Arc<Entry>> {
        match self {
            Self::Relation(entry) => Some(entry),
            _ => None,
        }
    }

    /// `None` for a shared catalog or a lone file.
    pub fn database(&self) -> Option<&Arc<Database>> {
        match self {
            Self::Relation(entry) => entry.database.as_ref(),
            Self::File { database, .. } | Self::Database(database) => database.as_ref(),
        }
    }

    /// What kind of relation it is.
    pub fn kind(&self) -> Option<Kind> {
        match self {
            Self::Relation(entry) => Some(entry.kind),
            Self::File { kind, .. } => *kind,
            Self::Database(_) => None,
        }
    }

    /// Its first segment.
    pub fn path(&self) -> Option<&Path> {
        match self {
            Self::Relation(entry) => entry.path.as_deref(),
            Self::File { path, .. } => Some(path),
            Self::Database(_) => None,
        }
    }

    /// The name of its access method.
    pub fn access_method(&self) -> Option<Cow<'_, str>> {
        match self {
            Self::Relation(entry) => entry.access_method.as_deref().map(Cow::from),
            Self::File { kind: Some(Kind::Table), .. } => Some("heap".into()),
            Self::File { access_method, .. } => access_method.map(|it| it.to_string().into()),
            Self::Database(_) => None,
        }
    }

    /// Whether its access method is `heap`, or it has none that is known.
    pub(crate) fn may_be_heap(&self) -> bool {
        self.access_method().is_none_or(|method| method == "heap")
    }

    /// Why rows cannot be read from its pages, if it is a table with another access method.
    pub(crate) fn why_not_heap(&self) -> Option<String> {
        let method = self.access_method().filter(|method| method != "heap")?;
        Some(format!("its access method is {method}, not heap"))
    }

    /// Why its files do not hold PostgreSQL's pages, if that is so.
    pub(crate) fn why_opaque(&self) -> Option<String> {
        let mut methods = self.entry()?.lineage().filter_map(|it| it.access_method.as_deref());
        let is_opaque = |name: &&str| name.starts_with("tde_heap") || *name == "orioledb";
        let method = methods.find(is_opaque)?;
        Some(format!(
            "its table's access method, {method}, encrypts or replaces PostgreSQL's pages"
        ))
    }

    /// Its access method, if it is an index.
    pub(crate) fn index_method(&self) -> Option<AccessMethod> {
        let name = self.access_method().filter(|_| self.kind() == Some(Kind::Index));
        name.map(|name| AccessMethod::from_name(&name))
    }

    /// Rows are ordered by database, schema and name. What has none comes first.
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
