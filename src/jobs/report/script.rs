//! The psql script. Run as it is, it blocks no writer and fails on nothing that the catalogs show.

use std::collections::HashSet;
use std::fmt::Write as _;
use std::io::{self, Write};

use datadir::{Database, Entry};
use pgscan::{Action, Advice, Report, Row};

use super::figures::Finding;
use super::overview::{describe_copy, words};
use crate::output::{is_obeyed, printable};
use crate::size::human;

/// The parts of a database's script, in order.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Part {
    Vacuum,
    Concurrent,
    /// The schema `pg_toast` is closed to all but superusers.
    Toast,
    /// Catalogs and exclusion constraints cannot be rebuilt concurrently.
    Blocking,
    Invalid,
}

/// Each with what goes before and after its statements.
const PARTS: [(Part, &str, &str); 5] = [
    (Part::Vacuum, "", ""),
    (Part::Concurrent, "", ""),
    (
        Part::Toast,
        "SELECT pg_catalog.has_schema_privilege('pg_toast', 'USAGE') AS may_use_toast \\gset\n\
         \\if :may_use_toast\n",
        "\\else\n\
         \\echo Skipped TOAST indexes: they take a superuser, or REINDEX TABLE on their owner.\n\
         \\endif\n",
    ),
    (
        Part::Blocking,
        "\\if :{?blocking}\n\\else\n\\set blocking off\n\\endif\n\\if :blocking\n",
        "\\else\n\
         \\echo Skipped indexes that cannot be rebuilt concurrently: run with -v blocking=on.\n\
         \\endif\n",
    ),
    (Part::Invalid, "-- Invalid. Before you drop one, see that it is not still being built.\n", ""),
];

fn statements(entry: &Entry, advice: &Advice) -> Vec<(Part, String)> {
    let mut statements = Vec::new();
    if advice.action == Action::Review {
        statements.push((Part::Invalid, format!("-- DROP INDEX CONCURRENTLY {};", name(entry))));
    }
    if let (Action::VacuumFirst, Some(table)) = (advice.action, entry.toast_of().or(entry.table()))
    {
        // The table's own setting, or too few dead rows, could leave the indexes as they are.
        statements.push((Part::Vacuum, format!("VACUUM (INDEX_CLEANUP ON) {};", name(table))));
    }
    if advice.index.as_ref().is_some_and(|index| index.is_worthwhile) {
        let is_exclusion = entry.index.as_ref().is_some_and(|index| index.exclusion);
        let (part, how) = match entry.toast_of() {
            _ if is_exclusion || entry.is_system_catalog() => (Part::Blocking, ""),
            Some(_) => (Part::Toast, " CONCURRENTLY"),
            None => (Part::Concurrent, " CONCURRENTLY"),
        };
        statements.push((part, format!("REINDEX INDEX{how} {};", name(entry))));
    }
    for (_, statement) in statements.iter_mut().filter(|(_, it)| has_undecoded_byte(it)) {
        *statement = format!("-- {statement} -- this name has bytes that are not text");
    }
    statements
}

/// The statements for one index, on one line.
pub fn for_index(entry: &Entry, advice: &Advice) -> Option<String> {
    let statements: Vec<_> = statements(entry, advice).into_iter().map(|(_, it)| it).collect();
    (!statements.is_empty()).then(|| statements.join(" "))
}

pub fn write(report: &Report<Finding>, out: &mut dyn Write) -> io::Result<()> {
    writeln!(out, "-- Written by pgscan {}. Run it with psql -f.", env!("CARGO_PKG_VERSION"))?;
    writeln!(out, "-- {}", describe_copy(report.cluster.as_ref()))?;
    if report.rows.iter().all(|row| row.subject.entry().is_none()) {
        return writeln!(out, "\n-- No index has a name here: give pgscan the data directory.");
    }
    let mut is_empty = true;
    // Shared catalogs come first, and any database will do for them.
    for (database, rows) in report.by_database() {
        let script = script(&rows);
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
        out.write_all(script.as_bytes())?;
    }
    if is_empty { writeln!(out, "\n-- There is nothing to do.") } else { Ok(()) }
}

fn script(rows: &[&Row<Finding>]) -> String {
    let (mut texts, mut seen) = (PARTS.map(|_| String::new()), HashSet::new());
    for row in rows {
        let (Some(entry), Some(finding)) = (row.subject.entry(), &row.figures) else { continue };
        for (part, statement) in statements(entry, &finding.advice) {
            // Several indexes can ask for one VACUUM.
            if seen.insert(statement.clone()) {
                let remark = remark(part, row.size, &finding.advice);
                _ = writeln!(texts[part as usize], "{statement}{remark}");
            }
        }
    }
    let parts = PARTS.iter().zip(texts).filter(|(_, text)| !text.is_empty());
    parts.map(|((_, before, after), text)| format!("{before}{text}{after}")).collect()
}

fn remark(part: Part, size: u64, advice: &Advice) -> String {
    match (part, &advice.index) {
        (Part::Vacuum, _) => String::new(),
        (_, None) => format!(" -- {}", human(size)),
        (_, Some(index)) => format!(
            " -- {} to {}{}: {}{}",
            human(size),
            if index.approximate { "about " } else { "" },
            human(index.rebuilt_size),
            index.cause.map(words).unwrap_or_default(),
            if index.grows_back { ", will grow back" } else { "" },
        ),
    }
}

fn name(entry: &Entry) -> String {
    format!("{}.{}", identifier(&entry.schema), identifier(&entry.name))
}

/// Always quoted, as keywords differ between versions. Never more than one line, so that a comment
/// cannot end within it.
fn identifier(name: &str) -> String {
    let quoted = name.replace('"', "\"\"");
    if !name.contains(is_obeyed) {
        return format!("\"{quoted}\"");
    }
    let escape = |it: char| match it {
        _ if it == '\\' || is_obeyed(it) => format!("\\{:04X}", u32::from(it)),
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
        _ if is_obeyed(it) => it.to_string().bytes().map(|byte| format!("\\{byte:03o}")).collect(),
        _ => it.to_string(),
    };
    format!(
        "\\connect -reuse-previous=on '\"{}\"'",
        conninfo.chars().map(escape).collect::<String>()
    )
}
