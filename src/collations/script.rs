//! Writes the psql script that rebuilds the indexes and then records the new collation versions.

use std::fmt::Write;

use datadir::{Database, Entry};
use itertools::Itertools;
use pagefile::{Collation, Provider};

use super::{CollationImpact, CollationReport, CollationVerdict};
use crate::bloat::statement::{identifier, raw_name};
use crate::psql::{Psql, echo, sql_string};
use crate::{Statement, StatementKind, printable};

const VARIABLES: [(&str, &str); 2] = [("blocking", "off"), ("duplicates_removed", "off")];
const FAIL: &str = "\\set pgscan_failed on\n";

/// The first major version that records the collation version of a database.
const DATABASE_VERSION_SINCE: u32 = 15;

/// A collation that no index depends on gives the same warning, if a column or a type uses it.
const REFRESH_OTHERS: &str = "\
SELECT pg_catalog.format('ALTER COLLATION %s.%I REFRESH VERSION', collnamespace::pg_catalog.regnamespace, collname)
FROM pg_catalog.pg_collation
WHERE CASE WHEN oid IN (SELECT attcollation FROM pg_catalog.pg_attribute UNION SELECT refobjid FROM pg_catalog.pg_depend
                        WHERE refclassid = 'pg_catalog.pg_collation'::pg_catalog.regclass) AND collversion IS NOT NULL
      THEN collversion <> pg_catalog.pg_collation_actual_version(oid) END \\gexec";

/// Selects the columns of the partition `:pgscan_table`. The text of the bounds leaves out
/// `COLLATE "default"`, so a column that is a partition key with that collation gets it here.
const LIST_COLUMNS: &str = "\
SELECT pg_catalog.string_agg(pg_catalog.format('%1$I%2$s AS %1$I', attname, CASE WHEN attname IN (
    SELECT a.attname FROM pg_catalog.pg_partitioned_table, pg_catalog.pg_attribute a,
        unnest(partattrs::int2[], partcollation::oid[]) k(number, used)
    WHERE partrelid IN (SELECT relid FROM pg_catalog.pg_partition_ancestors(:'pgscan_table'))
        AND (a.attrelid, a.attnum, used) = (partrelid, number, 100)) THEN ' COLLATE \"default\"' END), ', ') AS pgscan_columns,
    coalesce(pg_catalog.pg_get_partition_constraintdef(:'pgscan_table'::pg_catalog.regclass), 'true') AS pgscan_bounds
FROM pg_catalog.pg_attribute WHERE attrelid = :'pgscan_table'::pg_catalog.regclass AND attnum > 0 AND NOT attisdropped \\gset";

impl CollationReport {
    /// Returns a script for `psql -f`, to be run on the new machine.
    ///
    /// In each database, it rebuilds every valid index that is not
    /// [unchanged](CollationVerdict::Unchanged), and looks for rows in the wrong partition. If all
    /// that succeeds, the server has the libraries that were tested, and the job has examined the whole database, it runs the `REFRESH VERSION`
    /// statements that end the server's warnings. Otherwise psql exits with status 3.
    ///
    /// A rebuild that blocks writers needs the psql variable `blocking`, and that of an index with
    /// duplicates needs `duplicates_removed`.
    pub fn psql_script(&self) -> String {
        let Some(cluster) = &self.report.cluster else { return String::new() };
        let mut script = Psql::new(cluster);
        let by_database = self.report.by_database();
        let with_rows = by_database.iter().filter_map(|(database, _)| *database);
        let all =
            with_rows.chain(self.whole_databases.iter().map(|it| &**it)).unique_by(|it| it.oid);
        for database in all.sorted_by_key(|it| &it.name) {
            let own = by_database.iter().filter(|it| it.0.is_some_and(|it| it.oid == database.oid));
            let rows = own.flat_map(|(_, rows)| rows);
            let rows =
                rows.filter_map(|row| Some((&**row.subject.entry()?, row.figures.as_ref()?)));
            let is_whole = self.whole_databases.iter().any(|it| it.oid == database.oid);
            add_database(&mut script, database, &Vec::from_iter(rows), is_whole);
        }
        script.finish(&VARIABLES)
    }
}

fn add_database(
    script: &mut Psql<'_>,
    database: &Database,
    rows: &[(&Entry, &CollationImpact)],
    is_whole: bool,
) {
    let is_due = |(entry, impact): &&(&Entry, &CollationImpact)| {
        impact.verdict != CollationVerdict::Unchanged
            && entry.index.as_ref().is_none_or(|it| it.valid)
    };
    // A partition is checked last, because the query could use an index that is out of order.
    let due = Vec::from_iter(rows.iter().filter(is_due).sorted_by_key(|it| it.0.kind.is_table()));
    let named = rows
        .iter()
        .flat_map(|it| &it.1.collations)
        .map(|it| &it.0)
        .filter(|it| it.schema.is_some());
    let is_recorded = |it: &&_| {
        matches!(it, &Collation { version: Some(_), provider: Provider::Libc | Provider::Icu, .. })
    };
    let collations = named.chain(&database.collation).map(|it| &**it).filter(is_recorded);
    let collations = Vec::from_iter(collations.unique());
    if due.is_empty() && !(is_whole && database.allows_connections) {
        return;
    } else if !script.begin_database(Some(database)) {
        let message = format!(
            "Skipped the database {}: it allows no connections.",
            printable(&database.name)
        );
        _ = write!(script.text, "{}\n{FAIL}", echo(&message));
        return;
    }
    script.text.push_str("\\set pgscan_failed_earlier :pgscan_failed\n\\set pgscan_failed off\n");
    let unchanged = rows.iter().filter(|it| it.1.verdict == CollationVerdict::Unchanged);
    for (collation, tested) in unchanged.flat_map(|it| &it.1.collations).unique() {
        tested.iter().for_each(|tested| add_version_check(script, database, collation, tested));
    }
    for (&&(entry, impact), number) in due.iter().zip(1..) {
        let progress = format!("[{number}/{}]", due.len());
        _ = writeln!(script.text, "-- {}: {}", impact.verdict.name(), printable(&impact.reason));
        match entry.kind.is_index() {
            true => add_rebuild(script, entry, impact, &progress),
            false => add_partition_check(script, entry, &progress),
        }
    }
    if !is_whole {
        script.text.push_str("-- The versions are not refreshed, because only a part of the database was examined.\n");
    } else {
        script.text.push_str(
            "\\if :pgscan_failed\n\
             \\echo The collation versions are not refreshed, because a step above failed or was skipped.\n\
             \\else\n",
        );
        collations.into_iter().for_each(|it| add_refresh(script, database, it));
        script.run_quietly(REFRESH_OTHERS, None);
        script.text.push_str("\\endif\n");
    }
    script.text.push_str("\\if :pgscan_failed_earlier \\set pgscan_failed on \\endif\n");
    script.end_database(Some(database));
    if !due.is_empty() {
        _ = writeln!(script.text, "\\if :pgscan_exists \\else {FAIL}\\endif");
    }
}

/// The verdict "unchanged" holds only if the server has the library that was tested.
fn add_version_check(
    script: &mut Psql<'_>,
    database: &Database,
    collation: &Collation,
    tested: &str,
) {
    let text =
        |text: &str| sql_string(&database.encoding.encode(text).unwrap_or_else(|| text.into()));
    let versions = match &collation.schema {
        Some(schema) => format!(
            "pg_catalog.pg_collation_actual_version(c.oid) FROM pg_catalog.pg_collation c, \
             pg_catalog.pg_namespace n WHERE n.oid = collnamespace AND nspname = {} AND collname = {}",
            text(schema),
            text(&collation.name)
        ),
        None if script.major() < DATABASE_VERSION_SINCE => return,
        None => "pg_catalog.pg_database_collation_actual_version(oid) FROM pg_catalog.pg_database \
                 WHERE datname = pg_catalog.current_database()"
            .to_owned(),
    };
    let message = format!(
        "This server does not have version {tested} of {collation}, with which the indexes were \
         tested: run pgscan collations again with the server's libraries."
    );
    _ = writeln!(
        script.text,
        "SELECT coalesce({} <> ANY (SELECT {versions}), false) AS pgscan_untested \\gset\n\
         \\if :pgscan_untested\n{}\n{FAIL}\\endif",
        text(tested),
        echo(&printable(&message))
    );
}

fn add_rebuild(script: &mut Psql<'_>, index: &Entry, impact: &CollationImpact, progress: &str) {
    let statement = Statement::reindex(index);
    let conditions = [
        (
            statement.kind == StatementKind::ReindexBlocking,
            "blocking",
            "it cannot be rebuilt concurrently",
        ),
        (
            impact.duplicates.count > 0,
            "duplicates_removed",
            "its duplicate rows must be removed first",
        ),
    ];
    let conditions = conditions.into_iter().filter(|it| it.0);
    conditions.clone().for_each(|(_, variable, _)| _ = writeln!(script.text, "\\if :{variable}"));
    script.run(&statement, progress, "");
    for (_, variable, why) in conditions.rev() {
        let name = printable(&index.qualified_name()).into_owned();
        let message =
            format!("{progress} Skipped {name}, because {why}: then run with -v {variable}=on.");
        _ = writeln!(script.text, "\\else\n{}\n{FAIL}\\endif", echo(&message));
    }
}

fn add_partition_check(script: &mut Psql<'_>, partition: &Entry, progress: &str) {
    let message = format!(
        "{progress} Rows that do not belong in {}:",
        printable(&partition.qualified_name())
    );
    let (name, print) = (sql_string(&raw_name(partition)), echo(&message));
    // With constraint exclusion, the planner would trust the bounds and skip the table.
    _ = writeln!(
        script.text,
        "SET constraint_exclusion = off;\n\
         SELECT {name} AS pgscan_table \\gset\n{LIST_COLUMNS}\n\
         \\if :ERROR\n{FAIL}\\else\n\
         SELECT pg_catalog.count(*) AS pgscan_rows, pg_catalog.count(*) > 0 AS pgscan_misplaced \
         FROM (SELECT :pgscan_columns FROM ONLY :pgscan_table) columns WHERE NOT (:pgscan_bounds) \\gset\n\
         \\if :ERROR\n{FAIL}\\else\n\
         {print} :pgscan_rows\n\
         \\if :pgscan_misplaced {FAIL}\\endif\n\
         \\endif\n\\endif"
    );
}

fn add_refresh(script: &mut Psql<'_>, database: &Database, collation: &Collation) {
    let sql = match &collation.schema {
        Some(schema) => {
            format!(
                "ALTER COLLATION {}.{} REFRESH VERSION;",
                identifier(schema),
                identifier(&collation.name)
            )
        }
        None => "SELECT pg_catalog.format('ALTER DATABASE %I REFRESH COLLATION VERSION', \
                 pg_catalog.current_database()) \\gexec"
            .to_owned(),
    };
    let raw = database.encoding.encode(&sql).filter(|raw| raw != sql.as_bytes());
    script.run_quietly(&sql, raw.as_deref());
}
