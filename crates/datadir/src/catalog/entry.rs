//! A relation, as the catalogs describe it.
//!
//! The values of its storage parameters (`reloptions`) are stored as the user typed them, so they
//! must be parsed by the server's rules.

use std::path::PathBuf;
use std::sync::Arc;
use std::{fmt, iter};

use pagefile::format::array::Array;
use pagefile::{Column, ForkKind, IndexDescriptor, Oid, Value};

use super::database::{Database, Tablespace};
use crate::segments::Segments;

/// A relation that has files, or a partitioned one. It displays as `database.schema.name`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Entry {
    /// The relation's OID, which is unique within its database.
    pub oid: Oid,
    /// The database, or `None` for a shared catalog.
    pub database: Option<Arc<Database>>,
    /// The name of the schema.
    pub schema: Arc<str>,
    /// The name of the relation.
    pub name: String,
    /// The kind of relation.
    pub kind: Kind,
    /// The name of the access method in `pg_am`. A sequence has none.
    pub access_method: Option<Arc<str>>,
    /// Whether the relation is permanent, unlogged or temporary.
    pub persistence: Persistence,
    /// The tablespace that holds the relation's files.
    pub tablespace: Arc<Tablespace>,
    /// The path that `pg_relation_filepath` returns, or `None` for a partitioned relation.
    pub path: Option<PathBuf>,
    /// `relpages`: the number of blocks at the last VACUUM or ANALYZE.
    pub estimated_pages: u32,
    /// `reltuples`: the number of rows at the last VACUUM or ANALYZE. If neither has run, it is -1,
    /// or 0 before PostgreSQL 14.
    pub estimated_rows: f32,
    /// `relfrozenxid`, which is 0 for a relation that stores no transaction IDs.
    pub frozen_xid: u32,
    /// `relminmxid`, which is 0 for a relation that stores no multixact IDs.
    pub min_multixact: u32,
    /// The OID of the table's TOAST table, if it has one.
    pub toast_oid: Option<Oid>,
    /// The storage parameters, with their values as the user typed them.
    pub options: Vec<(String, String)>,
    /// A table's columns, including dropped ones, if they were [requested](crate::Columns).
    pub columns: Vec<Column>,
    /// The details of an index. In a copy of a running server, they may be missing for a newly
    /// created index.
    pub index: Option<Box<Index>>,
    /// For a partition, the partitioned table or index that it belongs to.
    pub parent: Option<Arc<Entry>>,
    /// The columns whose default is not stored in the rows from before `ADD COLUMN`. Each item has
    /// the position in `columns`, and the size of the default if it is known.
    pub missing_values: Box<[(usize, Option<usize>)]>,
    /// The OID and qualified name of each table that names this one in `INHERITS`.
    pub children: Box<[(Oid, String)]>,
    pub(crate) raw_name: Option<Box<[u8]>>,
    pub(crate) raw_schema: Option<Box<[u8]>>,
    pub(crate) owner: Option<Arc<Entry>>,
    pub(crate) segments: Segments,
}

/// The details of an index, from `pg_index`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Index {
    /// Whether queries may use the index. This is false while a concurrent build is running, and
    /// after one has failed.
    pub valid: bool,
    /// Whether the index is its table's primary key.
    pub primary: bool,
    /// Whether the index enforces an exclusion constraint.
    pub exclusion: bool,
    /// `indkey`: the table's column number for each index column, or 0 for an expression.
    pub table_columns: Vec<i16>,
    /// The index's definition. It has columns only if they were [requested](crate::Columns).
    pub descriptor: IndexDescriptor,
    /// The expressions and the predicate, or `None` if either is stored in a TOAST table.
    pub trees: Option<IndexTrees>,
    /// Whether a unique index treats NULLs as equal: `indnullsnotdistinct`.
    pub nulls_not_distinct: bool,
    /// Whether uniqueness is checked at once, and cannot be deferred: `indimmediate`.
    pub immediate: bool,
    /// Whether the table was last clustered on this index: `indisclustered`.
    pub clustered: bool,
    /// Whether the index is its table's replica identity: `indisreplident`.
    pub replica_identity: bool,
}

/// `indexprs` and `indpred`, in a form that can only be used for comparing. NULL is represented by
/// an empty value.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct IndexTrees {
    /// The expressions of the index's columns.
    pub expressions: Box<[u8]>,
    /// The `WHERE` clause.
    pub predicate: Box<[u8]>,
}

/// The kind of a relation: `relkind`. It displays in snake case.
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
    /// A table whose rows are stored in its partitions.
    PartitionedTable,
    /// An index whose entries are stored in its partitions.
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

    /// Whether this is an index or a partitioned index.
    pub fn is_index(self) -> bool {
        matches!(self, Self::Index | Self::PartitionedIndex)
    }

    /// Whether this is any kind of table, or a materialized view.
    pub fn is_table(self) -> bool {
        !self.is_index() && self != Self::Sequence
    }

    /// Whether such a relation has partitions instead of files.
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

/// How long a relation's contents last: `relpersistence`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Persistence {
    /// The contents survive a crash.
    Permanent,
    /// The contents are lost in a crash. Base backups leave out the main fork.
    Unlogged,
    /// The contents last until the session ends.
    Temporary,
}

impl Entry {
    /// For an index, returns its table.
    pub fn table(&self) -> Option<&Arc<Self>> {
        self.owner.as_ref().filter(|_| self.kind.is_index())
    }

    /// For a TOAST table or its index, returns the table that it belongs to.
    pub fn toast_of(&self) -> Option<&Arc<Self>> {
        let toast = self.table().map_or(self, |table| table);
        toast.owner.as_ref().filter(|_| toast.kind == Kind::Toast)
    }

    /// Whether this is a system catalog, or an index or TOAST table of one.
    pub fn is_system_catalog(&self) -> bool {
        // Their OIDs are assigned in PostgreSQL's source code, below FirstGenbkiObjectId.
        const FIRST_GENERATED_OID: Oid = 10_000;
        self.oid < FIRST_GENERATED_OID
    }

    /// Returns the parent, the parent's parent, and so on.
    pub fn ancestors(&self) -> impl Iterator<Item = &Arc<Self>> {
        iter::successors(self.parent.as_ref(), |parent| parent.parent.as_ref())
    }

    /// Returns this relation and all relations that it belongs to: the table of an index, the owner
    /// of a TOAST table, and the partitioned ancestors of each of these.
    pub fn lineage(&self) -> impl Iterator<Item = &Self> {
        let owners = iter::successors(Some(self), |entry| entry.owner.as_deref());
        owners.flat_map(|entry| iter::once(entry).chain(entry.ancestors().map(|it| &**it)))
    }

    /// Returns `schema.name`, with both parts [`Quoted`].
    pub fn qualified_name(&self) -> String {
        format!("{}.{}", Quoted(&self.schema), Quoted(&self.name))
    }

    /// Returns the value of a storage parameter that is a small integer.
    pub fn integer_option(&self, name: &str) -> Option<u16> {
        find_option(&self.options, name).and_then(parse_int)
    }

    /// Returns the bytes of the schema's name and the relation's name, as they are stored in the
    /// catalogs.
    pub fn raw_names(&self) -> [&[u8]; 2] {
        [
            self.raw_schema.as_deref().unwrap_or(self.schema.as_bytes()),
            self.raw_name.as_deref().unwrap_or(self.name.as_bytes()),
        ]
    }

    /// Returns the relation's forks other than the main fork.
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

/// Displays a name. It adds double quotes if a pattern would otherwise change the name's case or
/// split it.
///
/// Keywords are not quoted, so the result is not safe to use in SQL.
#[derive(Clone, Copy, Debug)]
pub struct Quoted<'a>(pub &'a str);

impl fmt::Display for Quoted<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_plain = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_');
        if self.0.bytes().all(is_plain) && self.0.starts_with(|first: char| !first.is_ascii_digit())
        {
            f.write_str(self.0)
        } else {
            write!(f, "\"{}\"", self.0.replace('"', "\"\""))
        }
    }
}

/// Parses the contents of a `text[]` whose elements have the form `name=value`.
pub(crate) fn parse_options(array: &[u8]) -> Option<Vec<(String, String)>> {
    let (array, text) = (Array::parse(array)?, Column::new("", 0, -1, b'i')?);
    let option = |element: Option<Value<'_>>| {
        let text = String::from_utf8_lossy(element?.contents()?);
        text.split_once('=').map(|(name, value)| (name.to_owned(), value.to_owned()))
    };
    let options: Vec<_> = array.elements(&text).map(option).collect::<Option<_>>()?;
    (options.len() == array.count()).then_some(options)
}

pub(crate) fn find_option<'a>(options: &'a [(String, String)], name: &str) -> Option<&'a str> {
    options.iter().find(|(known, _)| known == name).map(|(_, value)| value.as_str())
}

/// Follows `parse_int`. It accepts decimal, octal and hexadecimal numbers as in C. A fraction is
/// rounded to the nearest integer, and to the even one in a tie.
pub(crate) fn parse_int(text: &str) -> Option<u16> {
    let text = text.trim().trim_start_matches('+').to_ascii_lowercase();
    match (text.strip_prefix("0x"), text.strip_prefix('0')) {
        (Some(hexadecimal), _) => u16::from_str_radix(hexadecimal, 16).ok(),
        _ if text.contains(['.', 'e']) => Some(text.parse::<f64>().ok()?.round_ties_even() as u16),
        (None, Some(octal)) => u16::from_str_radix(octal, 8).ok(),
        (None, None) => text.parse().ok(),
    }
}

/// Follows `parse_bool`. It accepts any prefix of a word, except `o`, which could be `on` or `off`.
pub(crate) fn parse_bool(text: &str) -> Option<bool> {
    let text = text.to_ascii_lowercase();
    let begins = |words: [&str; 4]| words.iter().any(|word| word.starts_with(&text));
    let is_true = begins(["true", "yes", "on", "1"]);
    (is_true != begins(["false", "no", "off", "0"])).then_some(is_true)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_may_be_spelt_in_many_ways() {
        for text in ["70", " +70 ", "0x46", "0106", "70.4", "70.5", "69.5", "7e1"] {
            assert_eq!(parse_int(text), Some(70), "{text}");
        }
        assert_eq!(["of", "N", "false", "0"].map(parse_bool), [Some(false); 4]);
        assert_eq!(["ON", "t", "ye", "1"].map(parse_bool), [Some(true); 4]);
        assert_eq!(["o", "", "maybe"].map(parse_bool), [None; 3]);
    }
}
