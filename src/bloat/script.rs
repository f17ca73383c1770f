//! Writes the psql script that carries out a report's advice.
//!
//! By default the script blocks no writer.

use std::collections::HashSet;
use std::fmt::Write;

use datadir::{Database, Entry};

use super::advice::Advice;
use super::key::{RelationId, key};
use super::repack;
use super::statement::{self, Statement, StatementKind};
use crate::psql::{Psql, echo, sql_string};
use crate::report::printable;
use crate::{Report, Row};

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
const VARIABLES: [(&str, &str); 4] =
    [("blocking", "off"), ("rewrite", "off"), ("repack", "off"), ("lock_timeout", "10s")];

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
            comment: &comment,
            rewritten: rewrites.filter_map(|row| Some(key(row.subject.entry()?))).collect(),
            psql: Psql::new(cluster),
        };
        // Shared catalogs come first. They can be rebuilt from any database.
        for (database, rows) in self.by_database() {
            script.add_database(database, &rows);
        }
        script.psql.finish(&VARIABLES)
    }
}

fn rewrite_of(row: &Row<Advice>) -> Option<&Statement> {
    row.figures.as_ref()?.rewrite.as_ref()?.statement.as_ref()
}

struct Script<'a> {
    comment: &'a dyn Fn(&Row<Advice>) -> Option<String>,
    /// The tables that are rewritten if the psql variables allow it.
    rewritten: HashSet<RelationId>,
    psql: Psql<'a>,
}

/// A statement, with the row and the relation that it belongs to.
type ScriptStep<'a> = (&'a Row<Advice>, &'a Entry, &'a Statement);

impl Script<'_> {
    fn has_repack(&self) -> bool {
        self.psql.major() >= repack::SINCE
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
        if steps.is_empty() || !self.psql.begin_database(database) {
            return;
        }
        if self.has_repack() && steps.iter().any(|step| step.2.kind == StatementKind::Rewrite) {
            self.psql.text.push_str(repack::PREPARE_CHECK);
        }
        self.add_steps(&steps);
        self.psql.end_database(database);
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
            self.psql.text.push_str(before);
            for &(row, entry, statement) in section {
                let is_preparation = matches!(kind, StatementKind::Vacuum | StatementKind::Analyze);
                let comment = (self.comment)(row).filter(|_| !is_preparation);
                let comment =
                    comment.map(|it| format!(" -- {}", printable(&it))).unwrap_or_default();
                if is_comment(kind) {
                    _ = writeln!(self.psql.text, "{statement}{comment}");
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
            self.psql.text.push_str(after);
        }
    }

    /// Writes the notes on rewrites, and sets `pgscan_rewrites` to whether any may run.
    fn begin_rewrites(&mut self) {
        let (note, with_repack) = match self.has_repack() {
            true => (repack::NOTE, "\\set pgscan_rewrites on"),
            false => ("", "\\echo Ignored -v repack=on, which needs PostgreSQL 19 or later."),
        };
        _ = writeln!(
            self.psql.text,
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
                self.psql.text.push_str("\\if :rewrite \\elif :pgscan_online \\else\n");
            }
            Some(_) => self.psql.text.push_str("\\if :rewrite \\else\n"),
            None => {}
        }
        self.psql.run(statement, progress, comment);
        self.psql.text.push_str(if table.is_some() { "\\endif\n" } else { "" });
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
        _ = writeln!(self.psql.text, "SELECT {file} AS pgscan_old_file \\gset");
        if !self.has_repack() {
            self.psql.run(statement, progress, comment);
            return self.psql.text.push_str(&check_file);
        }
        let command = |command| Statement::new(statement.kind, command, table);
        self.check_repack(table);
        self.psql.text.push_str("\\if :pgscan_online\n");
        self.psql.send(&command("REPACK (CONCURRENTLY)"), progress, "");
        _ = writeln!(self.psql.text, "{}\\if :pgscan_repacked", repack::READ_OUTCOME);
        self.psql.run(&command("VACUUM"), progress, "");
        let message = format!("{progress} Cannot repack {}:", printable(&table.qualified_name()));
        let explain = format!("{} :pgscan_obstacle", echo(&message));
        _ = writeln!(
            self.psql.text,
            "\\endif\n\\endif\n\
             \\if :pgscan_online\n{check_file}\
             \\elif :rewrite\n\\if :repack\n{explain}\n\\endif"
        );
        self.psql.run(statement, progress, comment);
        _ = writeln!(
            self.psql.text,
            "{check_file}\\else\n{explain}\n\
             \\echo Skipped it, because any other rewrite locks the table: add -v rewrite=on.\n\\endif"
        );
    }

    fn check_repack(&mut self, table: &Entry) {
        let name = (!statement::is_catalog(table)).then(|| sql_string(&statement::raw_name(table)));
        self.psql.text.push_str(&repack::check(name.as_deref()));
    }
}
