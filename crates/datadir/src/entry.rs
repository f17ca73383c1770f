//! A relation, as the catalogs describe it.

use std::path::PathBuf;
use std::sync::Arc;
use std::{fmt, iter};

use pagefile::{Column, ForkKind, IndexDescriptor, Oid};

use crate::catalog::options;
use crate::listing::Segments;
use crate::{Database, Quoted, Tablespace};

/// A relation that has files, or a partitioned one. It displays as `database.schema.name`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Entry {
    /// Its number within its database.
    pub oid: Oid,
    /// `None` for a shared catalog.
    pub database: Option<Arc<Database>>,
    /// Its schema's name.
    pub schema: Arc<str>,
    /// Its name.
    pub name: String,
    /// What it is.
    pub kind: Kind,
    /// Its name in `pg_am`. A sequence has none.
    pub access_method: Option<Arc<str>>,
    /// Whether it is logged.
    pub persistence: Persistence,
    /// Where it lies.
    pub tablespace: Arc<Tablespace>,
    /// What `pg_relation_filepath` gives; `None` if it is partitioned.
    pub path: Option<PathBuf>,
    /// `relpages`: its blocks at the last VACUUM or ANALYZE.
    pub estimated_pages: u32,
    /// `reltuples`: its rows then, or -1 if there has been none (0 until PostgreSQL 13).
    pub estimated_rows: f32,
    /// `relfrozenxid`; 0 if it has none.
    #[doc(hidden)]
    pub frozen_xid: u32,
    /// Its storage parameters, with their values as they were typed.
    pub options: Vec<(String, String)>,
    /// A table's columns, dropped ones too, if they were [asked for](crate::Columns).
    pub columns: Vec<Column>,
    /// For an index. A copy of a running server may lack this for a new one.
    pub index: Option<Box<Index>>,
    /// The partitioned table or index of which it is a partition.
    pub parent: Option<Arc<Entry>>,
    /// The position in `columns` of each default that rows from before `ADD COLUMN` lack, and the
    /// default's size if that is known.
    #[doc(hidden)]
    pub missing_values: Box<[(usize, Option<usize>)]>,
    /// The OID and qualified name of each table that names this one in `INHERITS`.
    #[doc(hidden)]
    pub children: Box<[(Oid, String)]>,
    pub(crate) raw_name: Option<Box<[u8]>>,
    pub(crate) raw_schema: Option<Box<[u8]>>,
    pub(crate) owner: Option<Arc<Entry>>,
    pub(crate) segments: Segments,
}

/// What `pg_index` adds.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Index {
    /// Whether queries may use it. It is not while a concurrent build runs, or after one has failed.
    pub valid: bool,
    /// Whether it is its table's primary key.
    pub primary: bool,
    /// Whether it enforces an exclusion constraint.
    pub exclusion: bool,
    /// `indkey`: the number in the table of each of its columns, or 0 for an expression.
    #[doc(hidden)]
    pub table_columns: Vec<i16>,
    /// Its definition. It has columns if they were [asked for](crate::Columns).
    pub descriptor: IndexDescriptor,
    /// `None` if one of them is too long to be stored as it is.
    #[doc(hidden)]
    pub trees: Option<IndexTrees>,
    /// `indnullsnotdistinct`.
    #[doc(hidden)]
    pub nulls_not_distinct: bool,
    /// `indimmediate`.
    #[doc(hidden)]
    pub immediate: bool,
    /// `indisclustered`.
    #[doc(hidden)]
    pub clustered: bool,
    /// `indisreplident`.
    #[doc(hidden)]
    pub replica_identity: bool,
}

/// `indexprs` and `indpred`, in a form that is only good for comparing. NULL is empty.
#[derive(Clone, Debug, PartialEq, Eq)]
#[doc(hidden)]
#[allow(unnameable_types, reason = "only its fields are used")]
pub struct IndexTrees {
    pub expressions: Box<[u8]>,
    pub predicate: Box<[u8]>,
}

/// What a relation is. It displays in snake case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Kind {
    /// A table, or a partition of one.
    Table,
    /// An index, or a partition of one.
    Index,
    /// A TOAST table.
    Toast,
    /// A materialized view.
    MaterializedView,
    /// A sequence.
    Sequence,
    /// A table whose rows lie in its partitions.
    PartitionedTable,
    /// An index whose entries lie in its partitions.
    PartitionedIndex,
}

impl Kind {
    pub(crate) fn from_relkind(code: u8) -> Option<Self> {
        Some(match code {
            b'r' => Self::Table,
            b'i' => Self::Index,
            b't' => Self::Toast,
            b'm' => Self::MaterializedView,
            b'S' => Self::Sequence,
            b'p' => Self::PartitionedTable,
            b'I' => Self::PartitionedIndex,
            _ => return None,
        })
    }

    /// Whether it is an index, partitioned or not.
    pub fn is_index(self) -> bool {
        matches!(self, Self::Index | Self::PartitionedIndex)
    }

    /// Whether it is any kind of table, or a materialized view.
    pub fn is_table(self) -> bool {
        !self.is_index() && self != Self::Sequence
    }

    /// Whether it has partitions in place of files.
    pub fn is_partitioned(self) -> bool {
        matches!(self, Self::PartitionedTable | Self::PartitionedIndex)
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Table => "table",
            Self::Index => "index",
            Self::Toast => "toast",
            Self::MaterializedView => "materialized_view",
            Self::Sequence => "sequence",
            Self::PartitionedTable => "partitioned_table",
            Self::PartitionedIndex => "partitioned_index",
        })
    }
}

/// How long a relation's contents last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Persistence {
    /// Through a crash.
    Permanent,
    /// Until a crash. Base backups leave its main fork out.
    Unlogged,
    /// Until its session ends.
    Temporary,
}

impl Entry {
    /// An index's table.
    pub fn table(&self) -> Option<&Arc<Self>> {
        self.owner.as_ref().filter(|_| self.kind.is_index())
    }

    /// The table that a TOAST table, or its index, serves.
    pub fn toast_of(&self) -> Option<&Arc<Self>> {
        let toast = self.table().map_or(self, |table| table);
        toast.owner.as_ref().filter(|_| toast.kind == Kind::Toast)
    }

    /// Whether it is one of PostgreSQL's catalogs, or an index or TOAST table of one.
    pub fn is_system_catalog(&self) -> bool {
        // They have their numbers from the source code.
        const FIRST_GENERATED_OID: Oid = 10_000;
        self.oid < FIRST_GENERATED_OID
    }

    /// Its parent, and that one's, and so on.
    pub fn ancestors(&self) -> impl Iterator<Item = &Arc<Self>> {
        iter::successors(self.parent.as_ref(), |parent| parent.parent.as_ref())
    }

    /// Itself, its table, its TOAST table's owner, and the ancestors of each: all that bring it along.
    pub fn lineage(&self) -> impl Iterator<Item = &Self> {
        let owners = iter::successors(Some(self), |entry| entry.owner.as_deref());
        owners.flat_map(|entry| iter::once(entry).chain(entry.ancestors().map(|it| &**it)))
    }

    /// `schema.name`, each [`Quoted`].
    pub fn qualified_name(&self) -> String {
        format!("{}.{}", Quoted(&self.schema), Quoted(&self.name))
    }

    /// The value of a storage parameter that is a small whole number.
    #[doc(hidden)]
    pub fn integer_option(&self, name: &str) -> Option<u16> {
        options::find(&self.options, name).and_then(options::integer)
    }

    /// Its schema's name and its own, as the catalogs store them.
    #[doc(hidden)]
    pub fn raw_names(&self) -> [&[u8]; 2] {
        [
            self.raw_schema.as_deref().unwrap_or(self.schema.as_bytes()),
            self.raw_name.as_deref().unwrap_or(self.name.as_bytes()),
        ]
    }

    /// The forks that it has beside the main one.
    pub fn side_forks(&self) -> impl Iterator<Item = ForkKind> + use<> {
        self.segments.side_forks()
    }
}

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(database) = &self.database {
            write!(f, "{}.", Quoted(&database.name))?;
        }
        write!(f, "{}.{}", Quoted(&self.schema), Quoted(&self.name))
    }
}
