//! Writes the psql script that carries out a report's advice.
//!
//! By default the script blocks no writer. It continues after a statement fails, so that one index
//! that was dropped in the meantime does not prevent the other rebuilds. It then makes psql exit
//! with an error at the end.

use std::collections::HashSet;
use std::fmt::Write;

use datadir::{Database, Entry};
use pagefile::Cluster;

use super::advice::Advice;
use super::key::{RelationId, key};
use super::repack;
use super::statement::{self, Statement, StatementKind};
use crate::report::printable;
use crate::{Report, Row};

/// The first major version that has the setting `transaction_timeout`.
const TRANSACTION_TIMEOUT_SINCE: u32 = 17;

const REWRITE_NOTE: &str = "\
-- VACUUM FULL holds an ACCESS EXCLUSIVE lock, which blocks reads and writes until it ends. It needs
-- free disk space for the new table and its indexes, and writes about as much WAL. To rewrite a
-- table that must stay in use, run pg_repack instead.
";

/// The sections of the script for one database, in order. Each has the kind of its statements, the
/// text before them and the text after them.
const SECTIONS: [(StatementKind, &str, &str); 8] = [
    (StatementKind::Vacuum, "", ""),
    (StatementKind::Analyze, "", ""),
    (StatementKind::Reindex, "", ""),
    (
        StatementKind::ReindexToast,
        "SELECT pg_catalog.has_schema_privilege('pg_toast', 'USAGE') AS may_use_toast \\gset\n\
         \\if :may_use_toast\n",
        "\\else\n\
         \\echo Skipped TOAST indexes: rebuild them as a superuser, or with REINDEX TABLE on their table.\n\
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
        "\\if :pgscan_rewrites\n\
         -- Every query on a table waits while a rewrite waits for its lock.\n\
         SET lock_timeout = :'lock_timeout';\n",
        "\\else\n\
         \\echo Tables were not rewritten, because that locks them: run with -v rewrite=on.\n\
         \\endif\n",
    ),
    (
        StatementKind::DropInvalid,
        "-- These indexes are invalid. Before you drop one, check that it is not still being built.\n",
        "",
    ),
    (
        StatementKind::DropRedundant,
        "-- These indexes are redundant. Before you drop one, check its use in pg_stat_user_indexes.\n",
        "",
    ),
];

/// The psql variables that a user can set, with their defaults.
const VARIABLES: [(&str, &str); 5] = [
    ("blocking", "off"),
    ("rewrite", "off"),
    ("repack", "off"),
    ("lock_timeout", "10s"),
    ("other_cluster", "off"),
];

const RECORD_FAILURE: &str = "\\if :ERROR \\set pgscan_failed on \\endif\n";

/// Ends the script. The only way to make psql exit with a status other than 0 is to raise an error
/// while `ON_ERROR_STOP` is on.
const EPILOGUE: &str = "
\\if :pgscan_failed
\\set ON_ERROR_STOP on
DO $$ BEGIN RAISE EXCEPTION 'some statements of this script failed or were skipped: see the messages above'
USING HINT = 'A concurrent rebuild that fails can leave an invalid index whose name ends in _ccnew or _ccold. Drop it with DROP INDEX CONCURRENTLY.'; END $$;
\\endif
";

impl Report<Advice> {
    /// Returns a script for `psql -f` that carries out all the advice, one database after another.
    ///
    /// By default the script blocks no writer: [blocking rebuilds](StatementKind::ReindexBlocking)
    /// run only if the psql variable `blocking` is on, and [rewrites](StatementKind::Rewrite) only
    /// if `rewrite` is on. If `repack` is on, PostgreSQL 19 and later rewrite tables with
    /// `REPACK (CONCURRENTLY)`, which is not MVCC-safe. The script refuses to run on another
    /// cluster, and psql exits with status 3 if any statement fails.
    ///
    /// If `comment` returns a text for a relation, the text is written as a comment after the
    /// statement that rebuilds, rewrites or drops the relation.
    pub fn psql_script(&self, comment: impl Fn(&Row<Advice>) -> Option<String>) -> String {
        let has_names = self.rows.iter().any(|row| row.subject.entry().is_some());
        let Some(cluster) = self.cluster.as_ref().filter(|_| has_names) else {
            return "\n-- There is no SQL, because the names of relations are only known from a data directory.\n".into();
        };
        let rewrites = self.rows.iter().filter(|row| rewrite_of(row).is_some());
        let mut script = Script {
            major: cluster.control.version.0,
            comment: &comment,
            rewritten: rewrites.filter_map(|row| Some(key(row.subject.entry()?))).collect(),
            text: String::new(),
        };
        // Shared catalogs come first. They can be rebuilt from any database.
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
         USING HINT = 'To run it on this cluster anyway, for example after pg_upgrade, add -v other_cluster=on.'; END $$;\n\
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
    /// The tables that are rewritten if the psql variables allow it.
    rewritten: HashSet<RelationId>,
    text: String,
}

/// A statement, with the row and the relation that it belongs to.
type ScriptStep<'a> = (&'a Row<Advice>, &'a Entry, &'a Statement);

impl Script<'_> {
    fn has_repack(&self) -> bool {
        self.major >= repack::SINCE
    }

    fn add_database(&mut self, database: Option<&Database>, rows: &[&Row<Advice>]) {
        let (mut steps, mut seen) = (Vec::<ScriptStep<'_>>::new(), HashSet::new());
        for &row in rows {
            let Some(entry) = row.subject.entry() else { continue };
            let statements = row.figures.iter().flat_map(|advice| &advice.statements);
            // Several indexes can need the same statement, such as a VACUUM of their table.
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
                    "\n-- The database {name} is skipped, because it allows no connections."
                );
                return;
            }
            Some(database) => self.connect(database),
            // Reconnect, to discard any settings or open transaction from .psqlrc.
            None => self.text.push_str("\n-- Shared catalogs\n\\connect\n"),
        }
        // A concurrent rebuild that is cancelled leaves an invalid index behind.
        self.text.push_str("SET statement_timeout = 0;\nSET lock_timeout = 0;\n");
        if self.major >= TRANSACTION_TIMEOUT_SINCE {
            self.text.push_str("SET transaction_timeout = 0;\n");
        }
        if self.has_repack() && steps.iter().any(|step| step.2.kind == StatementKind::Rewrite) {
            self.text.push_str(repack::PREPARE_CHECK);
        }
        self.add_steps(&steps);
        if let Some(database) = database {
            let name = printable(&database.name);
            let message =
                format!("Skipped the database {name}: it was dropped or allows no connections.");
            _ = writeln!(
                self.text,
                "\n\\else\n\\echo {}\n\\endif",
                psql_string(message.as_bytes())
            );
        }
    }

    /// Writes the commands that connect to the database, inside an `\if` that the caller must
    /// close. The `\if` checks that the database still accepts connections, because psql would
    /// otherwise stop the whole script.
    fn connect(&mut self, database: &Database) {
        let (name, text) = (&*database.raw_name, &mut self.text);
        // A name that is not ASCII may be invalid in the encoding of the current connection, so
        // such a database is found by its OID.
        let condition = match name.is_ascii() {
            true => format!("datname = {}", sql_string(name)),
            false => format!("oid = {}", database.oid),
        };
        _ = writeln!(
            text,
            "\nSELECT EXISTS (SELECT FROM pg_catalog.pg_database WHERE {condition} AND datallowconn) \
             AS pgscan_exists \\gset\n\\if :pgscan_exists\n"
        );
        if name.iter().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_')) {
            _ = writeln!(text, "\\connect {}", database.name);
        } else {
            // psql treats a name that contains `=` as a connection string, so always pass a real
            // connection string. It is quoted twice, because psql first removes single quotes and
            // their escapes, and then double quotes.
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
        // With SQL_ASCII the server converts nothing, so a name arrives with its original bytes.
        let is_utf8 = database.encoding.to_string() == "UTF8";
        _ = writeln!(text, "\\encoding {}", if is_utf8 { "UTF8" } else { "SQL_ASCII" });
    }

    fn add_steps(&mut self, steps: &[ScriptStep<'_>]) {
        let is_comment =
            |kind| matches!(kind, StatementKind::DropInvalid | StatementKind::DropRedundant);
        let total = steps.iter().filter(|step| !is_comment(step.2.kind)).count();
        let mut number = 0;
        for (kind, before, after) in SECTIONS {
            let mut section = steps.iter().filter(|step| step.2.kind == kind).peekable();
            if section.peek().is_none() {
                continue;
            }
            if kind == StatementKind::Rewrite {
                self.begin_rewrites();
            }
            self.text.push_str(before);
            for &(row, entry, statement) in section {
                let is_preparation = matches!(kind, StatementKind::Vacuum | StatementKind::Analyze);
                let comment = (self.comment)(row).filter(|_| !is_preparation);
                let comment =
                    comment.map(|it| format!(" -- {}", printable(&it))).unwrap_or_default();
                if is_comment(kind) {
                    _ = writeln!(self.text, "{statement}{comment}");
                } else {
                    number += 1;
                    let progress = format!("[{number}/{total}]");
                    match kind {
                        StatementKind::Rewrite => {
                            self.add_rewrite(entry, statement, &progress, &comment)
                        }
                        _ => self.add_index_step(entry, statement, &progress, &comment),
                    }
                }
            }
            self.text.push_str(after);
        }
    }

    /// Writes the notes on rewrites, and sets `pgscan_rewrites` to whether any may run.
    fn begin_rewrites(&mut self) {
        let (note, with_repack) = match self.has_repack() {
            true => (repack::NOTE, "\\set pgscan_rewrites on"),
            false => ("", "\\echo Ignored -v repack=on, which needs PostgreSQL 19 or later."),
        };
        _ = writeln!(
            self.text,
            "{REWRITE_NOTE}{note}\\set pgscan_rewrites :rewrite\n\\if :repack\n{with_repack}\n\\endif"
        );
    }

    /// Writes a statement for an index. It is left out at run time if the index's table is going to
    /// be rewritten, because that rebuilds the index too.
    fn add_index_step(
        &mut self,
        index: &Entry,
        statement: &Statement,
        progress: &str,
        comment: &str,
    ) {
        let table = index.toast_of().or(index.table());
        let table = table.filter(|it| self.rewritten.contains(&key(it)));
        match table {
            Some(table) if self.has_repack() => {
                self.check_repack(table);
                self.text.push_str("\\if :rewrite \\elif :pgscan_online \\else\n");
            }
            Some(_) => self.text.push_str("\\if :rewrite \\else\n"),
            None => {}
        }
        self.run(statement, progress, comment);
        self.text.push_str(if table.is_some() { "\\endif\n" } else { "" });
    }

    fn add_rewrite(&mut self, table: &Entry, statement: &Statement, progress: &str, comment: &str) {
        // If the role may not vacuum a table, `vacuum_is_permitted_for_relation` only prints a
        // warning. A rewrite that has succeeded gives the table a new file.
        let name = sql_string(&statement::raw_name(table));
        let file =
            format!("coalesce(pg_catalog.pg_relation_filenode(pg_catalog.to_regclass({name})), 0)");
        let check_file = format!(
            "SELECT {file} = :pgscan_old_file AS pgscan_unchanged \\gset\n\
             \\if :pgscan_unchanged \\set pgscan_failed on \\endif\n"
        );
        _ = writeln!(self.text, "SELECT {file} AS pgscan_old_file \\gset");
        if !self.has_repack() {
            self.run(statement, progress, comment);
            return self.text.push_str(&check_file);
        }
        let command = |command| Statement::new(statement.kind, command, table);
        self.check_repack(table);
        self.text.push_str("\\if :pgscan_online\n");
        self.send(&command("REPACK (CONCURRENTLY)"), progress, "");
        _ = writeln!(self.text, "{}\\if :pgscan_repacked", repack::READ_OUTCOME);
        self.run(&command("VACUUM"), progress, "");
        let message = format!("{progress} Cannot repack {}:", printable(&table.qualified_name()));
        let explain = format!("\\echo {} :pgscan_obstacle", psql_string(message.as_bytes()));
        _ = writeln!(
            self.text,
            "\\endif\n\\endif\n\
             \\if :pgscan_online\n{check_file}\
             \\elif :rewrite\n\\if :repack\n{explain}\n\\endif"
        );
        self.run(statement, progress, comment);
        _ = writeln!(
            self.text,
            "{check_file}\\else\n{explain}\n\
             \\echo Skipped it, because any other rewrite locks the table: add -v rewrite=on.\n\\endif"
        );
    }

    fn check_repack(&mut self, table: &Entry) {
        let name = (!statement::is_catalog(table)).then(|| sql_string(&statement::raw_name(table)));
        self.text.push_str(&repack::check(name.as_deref()));
    }

    fn run(&mut self, statement: &Statement, progress: &str, comment: &str) {
        self.send(statement, progress, comment);
        self.text.push_str(RECORD_FAILURE);
    }

    fn send(&mut self, statement: &Statement, progress: &str, comment: &str) {
        let (text, sql) = (&mut self.text, statement.sql.trim_start_matches("-- "));
        _ = writeln!(text, "\\echo {}", psql_string(format!("{progress} {sql}").as_bytes()));
        _ = match &statement.raw {
            None => writeln!(text, "{statement}{comment}"),
            Some(raw) => writeln!(text, "-- {sql}{comment}\nSELECT {} \\gexec", sql_string(raw)),
        };
    }
}

/// Quotes an argument of a psql meta-command. The result is ASCII, so it means the same in every
/// encoding.
fn psql_string(bytes: &[u8]) -> String {
    let escape = |&byte: &u8| match byte {
        b'\'' => "''".to_owned(),
        b'\\' => "\\\\".to_owned(),
        b' '..=b'~' => char::from(byte).to_string(),
        _ => format!("\\{byte:03o}"),
    };
    format!("'{}'", bytes.iter().map(escape).collect::<String>())
}

/// Quotes an SQL string constant. An `E'...'` string has the same escapes as a psql argument.
fn sql_string(bytes: &[u8]) -> String {
    format!("E{}", psql_string(bytes))
}
