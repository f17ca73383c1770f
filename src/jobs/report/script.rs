//! The psql script.
//!
//! Run as it is, it blocks no writer. It goes on after a statement fails, so that one dropped index
//! does not cost all the other rebuilds, and makes psql exit with an error at the end.

use std::collections::HashSet;
use std::fmt::Write;

use datadir::{Database, Entry, Kind, Persistence};
use pagefile::Cluster;

use super::advice::Advice;
use super::evidence::rewritten_with;
use super::statement::{self, Statement, StatementKind};
use super::task::{Key, key};
use crate::printable::printable;
use crate::{Report, Row};

/// The first versions with the setting `transaction_timeout`, and with the command `REPACK`.
const TRANSACTION_TIMEOUT_SINCE: u32 = 17;
const REPACK_SINCE: u32 = 19;

const REWRITE_NOTE: &str = "\
-- VACUUM FULL holds an ACCESS EXCLUSIVE lock, which blocks reads and writes until it ends. It needs
-- free disk space for the new table and its indexes, and writes about as much WAL. To rewrite a
-- table that must stay in use, run pg_repack instead.
";
const REPACK_NOTE: &str = "\
-- A table with a primary key or replica identity index gets REPACK (CONCURRENTLY), which takes that
-- lock only briefly at its end. VACUUM then removes the empty pages that it has allocated ahead.
";

/// The parts of a database's script in order, each with the text before and after its statements.
const PARTS: [(StatementKind, &str, &str); 8] = [
    (StatementKind::Vacuum, "", ""),
    (StatementKind::Analyze, "", ""),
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
        "\\if :blocking\nRESET lock_timeout;\n",
        "\\else\n\
         \\echo Skipped indexes that cannot be rebuilt concurrently: run with -v blocking=on.\n\
         \\endif\n",
    ),
    (
        StatementKind::Rewrite,
        "\\if :rewrite\n\
         -- Every query on a table waits while a rewrite waits for its lock.\n\
         SET lock_timeout = :'lock_timeout';\n",
        "\\else\n\
         \\echo Tables were not rewritten, as that takes locks: run with -v rewrite=on.\n\
         \\endif\n",
    ),
    (
        StatementKind::DropInvalid,
        "-- Invalid. Before you drop one, see that it is not still being built.\n",
        "",
    ),
    (
        StatementKind::DropRedundant,
        "-- Redundant. Before you drop one, see in pg_stat_user_indexes whether queries prefer it.\n",
        "",
    ),
];

/// The psql variables that a user can set, with their defaults.
const VARIABLES: [(&str, &str); 4] =
    [("blocking", "off"), ("rewrite", "off"), ("lock_timeout", "10s"), ("other_cluster", "off")];

const NOTE_FAILURE: &str = "\\if :ERROR \\set pgscan_failed on \\endif\n";

/// With `ON_ERROR_STOP`, an error is the only way to give psql an exit status other than 0.
const EPILOGUE: &str = "
\\if :pgscan_failed
\\set ON_ERROR_STOP on
DO $$ BEGIN RAISE EXCEPTION 'some statements of this script failed: see the errors above'
USING HINT = 'A concurrent rebuild that fails can leave an invalid index whose name ends in _ccnew or _ccold. Drop it with DROP INDEX CONCURRENTLY.'; END $$;
\\endif
";

impl Report<Advice> {
    /// A script for `psql -f` that follows all the advice, one database after another.
    ///
    /// It blocks no writer: [blocking rebuilds](StatementKind::ReindexBlocking) run only if the psql
    /// variable `blocking` is on, and [rewrites](StatementKind::Rewrite) only if `rewrite` is. It
    /// refuses to run on another cluster, and psql exits with status 3 if any statement fails.
    ///
    /// If `comment` returns a text for a relation, that is written as a comment after the statement
    /// that rebuilds, rewrites or drops it.
    pub fn psql_script(&self, comment: impl Fn(&Row<Advice>) -> Option<String>) -> String {
        let has_names = self.rows.iter().any(|row| row.subject.entry().is_some());
        let Some(cluster) = self.cluster.as_ref().filter(|_| has_names) else {
            return "\n-- No index has a name here: give pgscan the data directory.\n".into();
        };
        let rewrites = self.rows.iter().filter(|row| rewrite_of(row).is_some());
        let mut script = Script {
            major: cluster.control.version.0,
            comment: &comment,
            rewritten: rewrites.filter_map(|row| Some(key(row.subject.entry()?))).collect(),
            text: String::new(),
        };
        // Shared catalogs come first, and any database will do for them.
        for (database, rows) in self.by_database() {
            script.add_database(database, &rows);
        }
        if script.text.is_empty() {
            return "\n-- There is nothing to do.\n".into();
        }
        [&prologue(cluster), &script.text, EPILOGUE].concat()
    }
}

fn prologue(cluster: &Cluster) -> String {
    let mut text = "\n\\set AUTOCOMMIT on\n\\set pgscan_failed off\n".to_owned();
    for (name, default) in VARIABLES {
        _ = writeln!(text, "\\if :{{?{name}}} \\else \\set {name} {default} \\endif");
    }
    // The server shows the identifier as a signed number.
    let identifier = cluster.control.system_identifier as i64;
    _ = write!(
        text,
        "\\set pgscan_may_run :other_cluster\n\
         \\if :other_cluster\n\\else\n\
         SELECT system_identifier = {identifier} AS pgscan_may_run FROM pg_catalog.pg_control_system() \\gset\n\
         \\endif\n\
         \\if :pgscan_may_run\n\\else\n\
         \\set ON_ERROR_STOP on\n\
         DO $$ BEGIN RAISE EXCEPTION 'this script is for the cluster with the system identifier {identifier}'\n\
         USING HINT = 'To run it here all the same, as after pg_upgrade, add -v other_cluster=on.'; END $$;\n\
         \\endif\n"
    );
    text
}

fn rewrite_of(row: &Row<Advice>) -> Option<&Statement> {
    row.figures.as_ref()?.rewrite.as_ref()?.statement.as_ref()
}

struct Script<'a> {
    major: u32,
    comment: &'a dyn Fn(&Row<Advice>) -> Option<String>,
    /// The tables that are rewritten if the user asks for that.
    rewritten: HashSet<Key>,
    text: String,
}

/// A statement with the row that asks for it.
type Step<'a> = (&'a Row<Advice>, &'a Entry, &'a Statement);

impl Script<'_> {
    fn add_database(&mut self, database: Option<&Database>, rows: &[&Row<Advice>]) {
        let (mut steps, mut seen) = (Vec::<Step<'_>>::new(), HashSet::new());
        for &row in rows {
            let Some(entry) = row.subject.entry() else { continue };
            let statements = row.figures.iter().flat_map(|advice| &advice.statements);
            // Several indexes can ask for the same statement.
            let new =
                statements.chain(rewrite_of(row)).filter(|it| seen.insert((&it.sql, &it.raw)));
            steps.extend(new.map(|statement| (row, &**entry, statement)));
        }
        match database {
            _ if steps.is_empty() => return,
            Some(database) if !database.allows_connections => {
                let name = printable(&database.name);
                _ = writeln!(
                    self.text,
                    "\n-- The database {name} is left out: it allows no connections."
                );
                return;
            }
            Some(database) => self.connect(database),
            // A new session has none of the settings or open transactions of .psqlrc.
            None => self.text.push_str("\n-- Shared catalogs\n\\connect\n"),
        }
        // A concurrent rebuild that is cancelled leaves an invalid index behind.
        self.text.push_str("SET statement_timeout = 0;\nSET lock_timeout = 0;\n");
        if self.major >= TRANSACTION_TIMEOUT_SINCE {
            self.text.push_str("SET transaction_timeout = 0;\n");
        }
        self.add_steps(&steps);
        if let Some(database) = database {
            let message = format!("The database {} is gone or closed.", printable(&database.name));
            _ = writeln!(
                self.text,
                "\n\\else\n\\echo {}\n\\endif",
                psql_string(message.as_bytes())
            );
        }
    }

    /// Opens an `\if`, because psql would stop at a database that it cannot connect to.
    fn connect(&mut self, database: &Database) {
        let (name, text) = (&*database.raw_name, &mut self.text);
        // A name outside ASCII may not be valid text in the database that psql is connected to.
        let is_it = match name.is_ascii() {
            true => format!("datname = {}", sql_string(name)),
            false => format!("oid = {}", database.oid),
        };
        _ = writeln!(
            text,
            "\nSELECT EXISTS (SELECT FROM pg_catalog.pg_database WHERE {is_it} AND datallowconn) \
             AS pgscan_exists \\gset\n\\if :pgscan_exists\n"
        );
        if name.iter().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_')) {
            _ = writeln!(text, "\\connect {}", database.name);
        } else {
            // psql takes a name with `=` in it for a connection string, so the name is put into one.
            // psql undoes single quotes and their escapes, and then double quotes.
            let mut conninfo = b"\"dbname='".to_vec();
            for &byte in name {
                match byte {
                    b'\\' | b'\'' => conninfo.extend([b'\\', byte]),
                    b'"' => conninfo.extend(b"\"\""),
                    _ => conninfo.push(byte),
                }
            }
            conninfo.extend(b"'\"");
            let conninfo = psql_string(&conninfo);
            _ = writeln!(text, "\\encoding SQL_ASCII\n\\connect -reuse-previous=on {conninfo}");
        }
        // With SQL_ASCII nothing is converted, so a name reaches the server with its own bytes.
        let is_utf8 = database.encoding.to_string() == "UTF8";
        _ = writeln!(text, "\\encoding {}", if is_utf8 { "UTF8" } else { "SQL_ASCII" });
    }

    fn add_steps(&mut self, steps: &[Step<'_>]) {
        let is_comment =
            |kind| matches!(kind, StatementKind::DropInvalid | StatementKind::DropRedundant);
        let total = steps.iter().filter(|step| !is_comment(step.2.kind)).count();
        let mut number = 0;
        for (kind, before, after) in PARTS {
            let mut part = steps.iter().filter(|step| step.2.kind == kind).peekable();
            if part.peek().is_none() {
                continue;
            }
            if kind == StatementKind::Rewrite {
                self.text.push_str(REWRITE_NOTE);
                self.text.push_str(if self.major >= REPACK_SINCE { REPACK_NOTE } else { "" });
            }
            self.text.push_str(before);
            for &(row, entry, statement) in part {
                let is_preparation = matches!(kind, StatementKind::Vacuum | StatementKind::Analyze);
                let comment = (self.comment)(row).filter(|_| !is_preparation);
                let comment =
                    comment.map(|it| format!(" -- {}", printable(&it))).unwrap_or_default();
                if is_comment(kind) {
                    _ = writeln!(self.text, "{statement}{comment}");
                } else {
                    number += 1;
                    self.add_step(entry, statement, &format!("[{number}/{total}]"), &comment);
                }
            }
            self.text.push_str(after);
        }
    }

    fn add_step(&mut self, entry: &Entry, statement: &Statement, progress: &str, comment: &str) {
        let is_in_rewrite = entry.kind.is_index()
            && rewritten_with(entry).is_some_and(|table| self.rewritten.contains(&table));
        let may_repack = statement.kind == StatementKind::Rewrite
            && self.major >= REPACK_SINCE
            && (entry.kind, entry.persistence) == (Kind::Table, Persistence::Permanent)
            && !statement::is_catalog(entry);
        if is_in_rewrite {
            self.text.push_str("\\if :rewrite \\else\n");
        } else if may_repack {
            _ = writeln!(
                self.text,
                "SELECT pg_catalog.pg_get_replica_identity_index(pg_catalog.to_regclass({})) IS NOT NULL \
                 AND pg_catalog.current_setting('wal_level') <> 'minimal' AS pgscan_online \\gset\n\
                 \\if :pgscan_online",
                sql_string(&statement::raw_name(entry))
            );
            self.run(&Statement::new(statement.kind, "REPACK (CONCURRENTLY)", entry), progress, "");
            self.run(&Statement::new(statement.kind, "VACUUM", entry), progress, "");
            self.text.push_str("\\else\n");
        }
        self.run(statement, progress, comment);
        if is_in_rewrite || may_repack {
            self.text.push_str("\\endif\n");
        }
    }

    fn run(&mut self, statement: &Statement, progress: &str, comment: &str) {
        let (text, sql) = (&mut self.text, statement.sql.trim_start_matches("-- "));
        _ = writeln!(text, "\\echo {}", psql_string(format!("{progress} {sql}").as_bytes()));
        _ = match &statement.raw {
            None => writeln!(text, "{statement}{comment}"),
            Some(raw) => writeln!(text, "-- {sql}{comment}\nSELECT {} \\gexec", sql_string(raw)),
        };
        text.push_str(NOTE_FAILURE);
    }
}

/// An argument of a psql command. It is all ASCII, so it means the same in every encoding.
fn psql_string(bytes: &[u8]) -> String {
    let escape = |&byte: &u8| match byte {
        b'\'' => "''".to_owned(),
        b'\\' => "\\\\".to_owned(),
        b' '..=b'~' => char::from(byte).to_string(),
        _ => format!("\\{byte:03o}"),
    };
    format!("'{}'", bytes.iter().map(escape).collect::<String>())
}

/// A string constant of SQL. The server takes the same escapes as psql.
fn sql_string(bytes: &[u8]) -> String {
    format!("E{}", psql_string(bytes))
}
