//! Writes the psql script that carries out a report's advice.
//!
//! By default the script blocks no writer. It continues after a statement fails, so that one index
//! that was dropped in the meantime does not prevent the other rebuilds. It then makes psql exit
//! with an error at the end.

use std::collections::HashSet;
use std::fmt::Write;

use datadir::{Database, Entry, Kind, Persistence};
use pagefile::Cluster;

use super::advice::Advice;
use super::key::{RelationId, key, owning_table};
use super::statement::{self, Statement, StatementKind};
use crate::report::printable;
use crate::{Report, Row};

/// The first major version that has the setting `transaction_timeout`.
const TRANSACTION_TIMEOUT_SINCE: u32 = 17;
/// The first major version that has the command `REPACK`.
const REPACK_SINCE: u32 = 19;

const REWRITE_NOTE: &str = "\
-- VACUUM FULL holds an ACCESS EXCLUSIVE lock, which blocks reads and writes until it ends. It needs
-- free disk space for the new table and its indexes, and writes about as much WAL. To rewrite a
-- table that must stay in use, run pg_repack instead.
";
const REPACK_NOTE: &str = "\
-- A table with a primary key or a replica identity index is rewritten with REPACK (CONCURRENTLY),
-- which holds that lock only briefly at its end. REPACK extends the file by more pages than it
-- needs, so a VACUUM follows to remove the empty ones.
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
        "\\if :rewrite\n\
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
const VARIABLES: [(&str, &str); 4] =
    [("blocking", "off"), ("rewrite", "off"), ("lock_timeout", "10s"), ("other_cluster", "off")];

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
    /// if `rewrite` is on. The script refuses to run on another cluster, and psql exits with status
    /// 3 if any statement fails.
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
    /// The tables that are rewritten if the psql variable `rewrite` is on.
    rewritten: HashSet<RelationId>,
    text: String,
}

/// A statement, with the row and the relation that it belongs to.
type ScriptStep<'a> = (&'a Row<Advice>, &'a Entry, &'a Statement);

impl Script<'_> {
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
                self.text.push_str(REWRITE_NOTE);
                self.text.push_str(if self.major >= REPACK_SINCE { REPACK_NOTE } else { "" });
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
                    self.add_step(entry, statement, &format!("[{number}/{total}]"), &comment);
                }
            }
            self.text.push_str(after);
        }
    }

    fn add_step(&mut self, entry: &Entry, statement: &Statement, progress: &str, comment: &str) {
        let is_in_rewrite = entry.kind.is_index()
            && owning_table(entry).is_some_and(|table| self.rewritten.contains(&table));
        let may_repack = statement.kind == StatementKind::Rewrite
            && self.major >= REPACK_SINCE
            && (entry.kind, entry.persistence) == (Kind::Table, Persistence::Permanent)
            && !statement::is_catalog(entry);
        // If the role may not vacuum a table, `vacuum_is_permitted_for_relation` only prints a
        // warning. A rewrite that was not skipped gives the table a new file.
        let file = (statement.kind == StatementKind::Rewrite).then(|| {
            let name = sql_string(&statement::raw_name(entry));
            format!("coalesce(pg_catalog.pg_relation_filenode(pg_catalog.to_regclass({name})), 0)")
        });
        if let Some(file) = &file {
            _ = writeln!(self.text, "SELECT {file} AS pgscan_old_file \\gset");
        }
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
        if let Some(file) = &file {
            _ = writeln!(
                self.text,
                "SELECT {file} = :pgscan_old_file AS pgscan_skipped \\gset\n\
                 \\if :pgscan_skipped \\set pgscan_failed on \\endif"
            );
        }
    }

    fn run(&mut self, statement: &Statement, progress: &str, comment: &str) {
        let (text, sql) = (&mut self.text, statement.sql.trim_start_matches("-- "));
        _ = writeln!(text, "\\echo {}", psql_string(format!("{progress} {sql}").as_bytes()));
        _ = match &statement.raw {
            None => writeln!(text, "{statement}{comment}"),
            Some(raw) => writeln!(text, "-- {sql}{comment}\nSELECT {} \\gexec", sql_string(raw)),
        };
        text.push_str(RECORD_FAILURE);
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
