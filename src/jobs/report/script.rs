//! The psql script. Run as it is, it blocks no writer and fails on nothing that the catalogs show.

use std::collections::HashSet;
use std::fmt::{self, Write};

use datadir::{Database, Entry};

use super::advice::{Action, Advice};
use super::statement::{Statement, StatementKind};
use crate::printable::{is_control, printable};
use crate::{Report, Row};

/// The parts of a database's script in order, each with the text before and after its statements.
const PARTS: [(StatementKind, &str, &str); 5] = [
    (StatementKind::Vacuum, "", ""),
    (StatementKind::Reindex, "", ""),
    (
        StatementKind::ReindexToast,
        "SELECT pg_catalog.has_schema_privilege('pg_toast', 'USAGE') AS may_use_toast \\gset\n\
         \\if :may_use_toast\n",
        "\\else\n\
         \\echo Skipped TOAST indexes: they take a superuser, or REINDEX TABLE on their owner.\n\
         \\endif\n",
    ),
    (
        StatementKind::ReindexBlocking,
        "\\if :{?blocking}\n\\else\n\\set blocking off\n\\endif\n\\if :blocking\n",
        "\\else\n\
         \\echo Skipped indexes that cannot be rebuilt concurrently: run with -v blocking=on.\n\
         \\endif\n",
    ),
    (
        StatementKind::DropInvalid,
        "-- Invalid. Before you drop one, see that it is not still being built.\n",
        "",
    ),
];

pub(super) fn statements(entry: &Entry, advice: &Advice) -> Vec<Statement> {
    let mut statements = Vec::new();
    if advice.action == Action::Review {
        statements.push((
            StatementKind::DropInvalid,
            format!("-- DROP INDEX CONCURRENTLY {};", name(entry)),
        ));
    }
    if let (Action::VacuumFirst, Some(table)) = (advice.action, entry.toast_of().or(entry.table()))
    {
        // The table's own setting, or too few dead rows, could leave the indexes as they are.
        statements
            .push((StatementKind::Vacuum, format!("VACUUM (INDEX_CLEANUP ON) {};", name(table))));
    }
    if advice.index.as_ref().is_some_and(|index| index.is_worthwhile) {
        let is_exclusion = entry.index.as_ref().is_some_and(|index| index.exclusion);
        let (kind, how) = match entry.toast_of() {
            _ if is_exclusion || entry.is_system_catalog() => (StatementKind::ReindexBlocking, ""),
            Some(_) => (StatementKind::ReindexToast, " CONCURRENTLY"),
            None => (StatementKind::Reindex, " CONCURRENTLY"),
        };
        statements.push((kind, format!("REINDEX INDEX{how} {};", name(entry))));
    }
    let statement = |(kind, sql): (_, String)| match has_undecoded_byte(&sql) {
        true => {
            Statement { kind, sql: format!("-- {sql} -- this name has bytes that are not text") }
        }
        false => Statement { kind, sql },
    };
    statements.into_iter().map(statement).collect()
}

impl Report<Advice> {
    /// A script for `psql -f` that follows all the advice, one database after another.
    ///
    /// It blocks no writer: [blocking rebuilds](StatementKind::ReindexBlocking) run only if the psql
    /// variable `blocking` is on. If `comment` returns a text for an index, that is written as a
    /// comment after the statement that rebuilds or drops it.
    pub fn psql_script(&self, comment: impl Fn(&Row<Advice>) -> Option<String>) -> String {
        let mut script = String::new();
        // Writing to a string cannot fail.
        _ = write_script(self, &comment, &mut script);
        script
    }
}

type Comment<'a> = &'a dyn Fn(&Row<Advice>) -> Option<String>;

fn write_script(report: &Report<Advice>, comment: Comment<'_>, out: &mut String) -> fmt::Result {
    if report.rows.iter().all(|row| row.subject.entry().is_none()) {
        return writeln!(out, "\n-- No index has a name here: give pgscan the data directory.");
    }
    let mut is_empty = true;
    // Shared catalogs come first, and any database will do for them.
    for (database, rows) in report.by_database() {
        let script = for_database(&rows, comment);
        is_empty &= script.is_empty();
        match database {
            _ if script.is_empty() => continue,
            Some(database) if !database.allows_connections => {
                let name = printable(&database.name);
                writeln!(out, "\n-- The database {name} is left out: it allows no connections.")?;
                continue;
            }
            Some(database) if has_undecoded_byte(&database.name) => {
                let name = printable(&database.name);
                writeln!(out, "\n-- The database {name} is left out: its name is not text.")?;
                continue;
            }
            Some(database) => writeln!(out, "\n{}", connect(database))?,
            None => writeln!(out, "\n-- Shared catalogs")?,
        }
        if !script.is_ascii() {
            writeln!(out, "\\encoding UTF8")?;
        }
        // A concurrent rebuild that is cancelled leaves an invalid index behind.
        writeln!(out, "SET statement_timeout = 0;")?;
        out.push_str(&script);
    }
    if is_empty { writeln!(out, "\n-- There is nothing to do.") } else { Ok(()) }
}

fn for_database(rows: &[&Row<Advice>], comment: Comment<'_>) -> String {
    let (mut script, mut seen) = (String::new(), HashSet::new());
    for (kind, before, after) in PARTS {
        let mut lines = String::new();
        for row in rows {
            let statements = row.figures.iter().flat_map(|advice| &advice.statements);
            // Several indexes can ask for the same VACUUM.
            for statement in statements.filter(|it| it.kind == kind && seen.insert(&it.sql)) {
                let comment = (kind != StatementKind::Vacuum).then(|| comment(row)).flatten();
                let comment = comment.map(|text| format!(" -- {}", printable(&text)));
                _ = writeln!(lines, "{statement}{}", comment.unwrap_or_default());
            }
        }
        if !lines.is_empty() {
            script.extend([before, &lines, after]);
        }
    }
    script
}

fn name(entry: &Entry) -> String {
    format!("{}.{}", identifier(&entry.schema), identifier(&entry.name))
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

/// psql takes a name with `=` in it for a connection string. So an odd name is put into one, and
/// that is quoted twice over: psql undoes single quotes and their escapes, and then double quotes.
fn connect(Database { name, .. }: &Database) -> String {
    if name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_')) {
        return format!("\\connect {name}");
    }
    let conninfo = format!("dbname='{}'", name.replace('\\', "\\\\").replace('\'', "\\'"));
    let escape = |it: char| match it {
        '\'' => "''".to_owned(),
        '"' => "\"\"".to_owned(),
        '\\' => "\\\\".to_owned(),
        _ if is_control(it) => it.to_string().bytes().map(|byte| format!("\\{byte:03o}")).collect(),
        _ => it.to_string(),
    };
    format!(
        "\\connect -reuse-previous=on '\"{}\"'",
        conninfo.chars().map(escape).collect::<String>()
    )
}
