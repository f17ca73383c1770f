//! The frame of a psql script: it checks the cluster, connects to each database, and records failures.
//!
//! A script continues after a statement fails, so that one index that was dropped in the meantime
//! does not prevent the other rebuilds. It then makes psql exit with an error at the end.

use std::fmt::Write;

use datadir::Database;
use pagefile::Cluster;

use crate::{Statement, printable};

/// The first major version that has the setting `transaction_timeout`.
const TRANSACTION_TIMEOUT_SINCE: u32 = 17;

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

/// A script that is being written.
pub(crate) struct Psql<'a> {
    cluster: &'a Cluster,
    pub text: String,
}

impl<'a> Psql<'a> {
    pub fn new(cluster: &'a Cluster) -> Self {
        Self { cluster, text: String::new() }
    }

    pub fn major(&self) -> u32 {
        self.cluster.control.version.0
    }

    /// Returns the whole script. `variables` are those that a user can set, with their defaults.
    pub fn finish(self, variables: &[(&str, &str)]) -> String {
        if self.text.is_empty() {
            return "\n-- There is nothing to do.\n".into();
        }
        [&prologue(self.cluster, variables), &self.text, EPILOGUE].concat()
    }

    /// Connects to a database, or again to the current one for the shared catalogs. Returns `false` if
    /// that is not possible. Otherwise [`end_database`](Self::end_database) must follow.
    pub fn begin_database(&mut self, database: Option<&Database>) -> bool {
        match database {
            Some(database) if !database.allows_connections => {
                let name = printable(&database.name);
                _ = writeln!(
                    self.text,
                    "\n-- The database {name} is skipped, because it allows no connections."
                );
                return false;
            }
            Some(database) => self.connect(database),
            // Reconnect, to discard any settings or open transaction from .psqlrc.
            None => self.text.push_str("\n-- Shared catalogs\n\\connect\n"),
        }
        // A concurrent rebuild that is cancelled leaves an invalid index behind.
        self.text.push_str("SET statement_timeout = 0;\nSET lock_timeout = 0;\n");
        if self.major() >= TRANSACTION_TIMEOUT_SINCE {
            self.text.push_str("SET transaction_timeout = 0;\n");
        }
        true
    }

    pub fn end_database(&mut self, database: Option<&Database>) {
        if let Some(database) = database {
            let name = printable(&database.name);
            let message =
                format!("Skipped the database {name}: it was dropped or allows no connections.");
            _ = writeln!(self.text, "\n\\else\n{}\n\\endif", echo(&message));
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

    /// Writes a statement, and records whether it fails.
    pub fn run(&mut self, statement: &Statement, progress: &str, comment: &str) {
        self.send(statement, progress, comment);
        self.text.push_str(RECORD_FAILURE);
    }

    /// Like [`run`](Self::run), but nothing is printed. `raw` is the statement in the database's
    /// encoding, if that differs.
    pub fn run_quietly(&mut self, sql: &str, raw: Option<&[u8]>) {
        self.write(sql, raw, "");
        self.text.push_str(RECORD_FAILURE);
    }

    /// Writes a statement that is printed before it runs.
    pub fn send(&mut self, Statement { sql, raw, .. }: &Statement, progress: &str, comment: &str) {
        let shown = format!("{progress} {}", sql.trim_start_matches("-- "));
        _ = writeln!(self.text, "{}", echo(&shown));
        self.write(sql, raw.as_deref(), comment);
    }

    fn write(&mut self, sql: &str, raw: Option<&[u8]>, comment: &str) {
        _ = match (raw, sql.trim_start_matches("-- ")) {
            (None, _) => writeln!(self.text, "{sql}{comment}"),
            (Some(raw), sql) => {
                writeln!(self.text, "-- {sql}{comment}\nSELECT {} \\gexec", sql_string(raw))
            }
        };
    }
}

fn prologue(cluster: &Cluster, variables: &[(&str, &str)]) -> String {
    let mut text = "\n\\set AUTOCOMMIT on\n\\set pgscan_failed off\n".to_owned();
    for (name, default) in variables.iter().chain(&[("other_cluster", "off")]) {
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

/// Returns the meta-command that prints `message`. More arguments can follow it.
pub(crate) fn echo(message: &str) -> String {
    format!("\\echo {}", psql_string(message.as_bytes()))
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
pub(crate) fn sql_string(bytes: &[u8]) -> String {
    format!("E{}", psql_string(bytes))
}
