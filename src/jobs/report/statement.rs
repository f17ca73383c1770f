//! The SQL statements of the advice.

use std::fmt;
use std::sync::Arc;

use datadir::Entry;

use super::advice::{Action, Advice};
use crate::printable::is_control;

/// SQL that a report advises. It displays as its text.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Statement {
    /// What it does, and what it needs.
    pub kind: StatementKind,
    /// One line, to be run in the relation's database. It is commented out if a person must decide
    /// on it, or if a name in it has bytes that are not text.
    pub sql: String,
    /// The statement in the database's encoding, if a name has other bytes there than in UTF-8.
    pub(super) raw: Option<Vec<u8>>,
}

/// The kind of a [`Statement`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum StatementKind {
    /// Vacuums the index's table.
    Vacuum,
    /// Rebuilds the index without blocking writers.
    Reindex,
    /// The same for a TOAST index. It needs access to the schema `pg_toast`, as a superuser has.
    ReindexToast,
    /// Rebuilds the index and blocks writers. The indexes of catalogs, TimescaleDB's among them, and
    /// of exclusion constraints cannot be rebuilt concurrently.
    ReindexBlocking,
    /// Drops an invalid index. It is always commented out.
    DropInvalid,
    /// Counts the rows of a hash index's table, so that a rebuild makes the right number of buckets.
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
    /// `command` followed by the relation's name.
    pub(super) fn new(kind: StatementKind, command: &str, entry: &Entry) -> Self {
        let mut sql =
            format!("{command} {}.{};", identifier(&entry.schema), identifier(&entry.name));
        let mut raw = None;
        let is_text = entry.raw_names() == [entry.schema.as_bytes(), entry.name.as_bytes()];
        if !is_text && !command.starts_with("--") {
            raw = Some([command.as_bytes(), b" ", &raw_name(entry)].concat());
            if has_undecoded_byte(&sql) {
                sql = format!("-- {sql} -- this name has bytes that are not text");
            }
        }
        Self { kind, sql, raw }
    }
}

pub(super) fn add_to(advice: &mut Advice, entry: &Arc<Entry>) {
    use StatementKind as Kind;
    let mut add =
        |kind, command, entry| advice.statements.push(Statement::new(kind, command, entry));
    let table = entry.toast_of().or(entry.table());
    if let Some(table) = table.filter(|_| advice.action == Action::VacuumFirst) {
        // The table's own setting, or too few dead rows, could leave the indexes as they are.
        add(Kind::Vacuum, "VACUUM (INDEX_CLEANUP ON)", table);
    }
    if let Some(index) = advice.index.as_ref().filter(|index| index.is_worthwhile) {
        if let Some(table) = table.filter(|_| index.needs_analyze) {
            add(Kind::Analyze, "ANALYZE", table);
        }
        match entry.toast_of() {
            _ if needs_lock(entry) => add(Kind::ReindexBlocking, "REINDEX INDEX", entry),
            Some(_) => add(Kind::ReindexToast, "REINDEX INDEX CONCURRENTLY", entry),
            None => add(Kind::Reindex, "REINDEX INDEX CONCURRENTLY", entry),
        }
    }
    if entry.index.as_ref().is_some_and(|index| !index.valid) {
        add(Kind::DropInvalid, "-- DROP INDEX CONCURRENTLY", entry);
    } else if advice.duplicate_of.is_some() {
        // A partitioned index cannot be dropped concurrently.
        let command =
            if entry.parent.is_some() { "-- DROP INDEX" } else { "-- DROP INDEX CONCURRENTLY" };
        add(Kind::DropRedundant, command, topmost(entry));
    }
    if let Some(gain) = advice.rewrite.as_mut().filter(|gain| gain.recommended_bytes > 0) {
        gain.statement = Some(Statement::new(Kind::Rewrite, "VACUUM FULL", entry));
    }
}

/// The partitioned index that it is a part of, or itself.
pub(super) fn topmost(entry: &Arc<Entry>) -> &Arc<Entry> {
    entry.ancestors().last().unwrap_or(entry)
}

fn needs_lock(index: &Entry) -> bool {
    index.index.as_ref().is_some_and(|it| it.exclusion) || is_catalog(index)
}

/// Whether sessions depend on the OIDs of its indexes, which a concurrent rebuild changes.
/// TimescaleDB caches those of its own catalogs, and open sessions would then fail.
pub(super) fn is_catalog(entry: &Entry) -> bool {
    let table = entry.table().map_or(entry, |table| table);
    entry.is_system_catalog()
        || matches!(&*entry.schema, "_timescaledb_catalog" | "_timescaledb_config")
        || (&*entry.schema == "_timescaledb_internal" && table.name.starts_with("bgw_"))
}

/// The quoted and qualified name, in the database's encoding. No server encoding has the byte of a
/// quotation mark within a character.
pub(super) fn raw_name(entry: &Entry) -> Vec<u8> {
    let quote = |name: &[u8]| {
        let parts: Vec<_> = name.split(|&byte| byte == b'"').collect();
        [b"\"", &parts.join(&b"\"\""[..])[..], b"\""].concat()
    };
    entry.raw_names().map(quote).join(&b'.')
}

/// Always quoted, as keywords differ between versions. Never more than one line, so that a comment
/// cannot end within it.
fn identifier(name: &str) -> String {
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

/// `datadir` spells such a byte as `\xE9`, which the server would not find.
fn has_undecoded_byte(statement: &str) -> bool {
    let is_one = |it: &[u8]| matches!(it, [b'\\', b'x', b'8'..=b'9' | b'A'..=b'F']);
    statement.as_bytes().windows(3).any(is_one)
}
