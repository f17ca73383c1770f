//! Builds the SQL statements that carry out the advice.

use std::fmt;
use std::sync::Arc;

use datadir::Entry;

use crate::report::is_control;

/// An SQL statement that a report advises. It is displayed as its text.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Statement {
    /// The purpose of the statement, which also determines the locks and privileges that it needs.
    pub kind: StatementKind,
    /// The text, on one line. It must be run in the relation's database. It is commented out if a
    /// person must decide whether to run it, or if a name in it cannot be converted to UTF-8.
    pub sql: String,
    /// The statement in the database's encoding, if that differs from the UTF-8 text.
    pub(crate) raw: Option<Vec<u8>>,
}

/// The kind of a [`Statement`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum StatementKind {
    /// Vacuums the index's table.
    Vacuum,
    /// Rebuilds the index without blocking writers.
    Reindex,
    /// Rebuilds a TOAST index without blocking writers. This needs the `USAGE` privilege on the
    /// schema `pg_toast`, which a superuser has.
    ReindexToast,
    /// Rebuilds the index and blocks writers. It is used for indexes that cannot be rebuilt
    /// concurrently: those of exclusion constraints, and of PostgreSQL's and TimescaleDB's
    /// catalogs.
    ReindexBlocking,
    /// Drops an invalid index. It is always commented out.
    DropInvalid,
    /// Analyzes the table of a hash index, so that a rebuild creates the right number of buckets.
    Analyze,
    /// Drops a redundant index. It is always commented out.
    DropRedundant,
    /// Rewrites a table with its TOAST table and indexes, and blocks readers and writers.
    Rewrite,
}

impl fmt::Display for Statement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.sql)
    }
}

impl Statement {
    /// Builds the statement that consists of `command` and the relation's qualified name.
    pub(super) fn new(kind: StatementKind, command: &str, entry: &Entry) -> Self {
        let mut sql =
            format!("{command} {}.{};", identifier(&entry.schema), identifier(&entry.name));
        let mut raw = None;
        let is_utf8 = entry.raw_names() == [entry.schema.as_bytes(), entry.name.as_bytes()];
        if !is_utf8 && !command.starts_with("--") {
            raw = Some([command.as_bytes(), b" ", &raw_name(entry)].concat());
            if has_undecoded_byte(&sql) {
                sql = format!("-- {sql} -- this name has bytes that are not valid text");
            }
        }
        Self { kind, sql, raw }
    }

    /// Builds the statement that rebuilds an index, concurrently if that is possible.
    pub(crate) fn reindex(index: &Entry) -> Self {
        if index.index.as_ref().is_some_and(|it| it.exclusion) || is_catalog(index) {
            return Self::new(StatementKind::ReindexBlocking, "REINDEX INDEX", index);
        }
        let kind = if index.toast_of().is_some() {
            StatementKind::ReindexToast
        } else {
            StatementKind::Reindex
        };
        Self::new(kind, "REINDEX INDEX CONCURRENTLY", index)
    }
}

/// Returns the topmost partitioned index above `entry`, or `entry` itself if it is not a partition.
pub(super) fn root_index(entry: &Arc<Entry>) -> &Arc<Entry> {
    entry.ancestors().last().unwrap_or(entry)
}

/// Returns whether the relation is a catalog or an index of one. Open sessions depend on the OIDs
/// of such indexes, and a concurrent rebuild changes the OID. TimescaleDB caches the OIDs of its
/// own catalog indexes, so its open sessions would fail.
pub(super) fn is_catalog(entry: &Entry) -> bool {
    let table = entry.table().map_or(entry, |table| table);
    entry.is_system_catalog()
        || matches!(&*entry.schema, "_timescaledb_catalog" | "_timescaledb_config")
        || (&*entry.schema == "_timescaledb_internal" && table.name.starts_with("bgw_"))
}

/// Returns the quoted and qualified name in the database's encoding. Quoting byte by byte is safe,
/// because no server encoding uses the byte of `"` inside a multibyte character.
pub(crate) fn raw_name(entry: &Entry) -> Vec<u8> {
    let quote = |name: &[u8]| {
        let parts: Vec<_> = name.split(|&byte| byte == b'"').collect();
        [b"\"", &parts.join(&b"\"\""[..])[..], b"\""].concat()
    };
    entry.raw_names().map(quote).join(&b'.')
}

/// Quotes an identifier. It is always quoted, because keywords differ between versions. Control
/// characters are escaped, so that a line break in a name cannot end an SQL comment.
pub(crate) fn identifier(name: &str) -> String {
    let quoted = name.replace('"', "\"\"");
    if !name.contains(is_control) {
        return format!("\"{quoted}\"");
    }
    let escape = |it: char| match it {
        _ if it == '\\' || is_control(it) => format!("\\{:04X}", u32::from(it)),
        _ => it.to_string(),
    };
    format!("U&\"{}\"", quoted.chars().map(escape).collect::<String>())
}

/// Returns whether the text has an escape such as `\xE9`, which `datadir` writes for a byte that it
/// cannot decode. The server would not find a relation under that name.
fn has_undecoded_byte(statement: &str) -> bool {
    let is_escape = |it: &[u8]| matches!(it, [b'\\', b'x', b'8'..=b'9' | b'A'..=b'F']);
    statement.as_bytes().windows(3).any(is_escape)
}
