//! Changes the collation library under a real server, and compares `collations` with amcheck.

mod icu;
mod libc;

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use serde_json::Value;
use testkit::runner::{self, Run};
use testkit::{APPLICATION, Cluster, Locales};

/// A cluster whose database `app` has the locale `en_US.UTF-8`.
struct Machine {
    cluster: Cluster,
    locales: Locales,
}

impl Machine {
    fn new(major: u32) -> Self {
        let (mut cluster, locales) = (Cluster::builder(major).start(), Locales::with_en_us());
        cluster.stop();
        cluster.set_variable("LOCPATH", locales.path());
        cluster.start();
        cluster.sql(
            "CREATE DATABASE app TEMPLATE template0 LC_COLLATE 'en_US.UTF-8' LC_CTYPE 'en_US.UTF-8';
             \\connect app
             CREATE EXTENSION amcheck;",
        );
        Self { cluster, locales }
    }

    fn pgscan(&self, command: &str, args: &[&str]) -> Run {
        let mut pgscan = runner::command(command);
        pgscan.arg(self.cluster.data_dir()).args(args).arg("--format=json");
        Run::of(pgscan.env("LOCPATH", self.locales.path()))
    }

    /// Returns whether amcheck accepts each B-tree, by its name. A rebuild must succeed too, because
    /// only amcheck 17 and later look for duplicates.
    fn sound_indexes(&self, database: &str) -> BTreeMap<String, bool> {
        let answers = self.cluster.sql_in(
            database,
            "CREATE FUNCTION pg_temp.is_sound(index regclass) RETURNS bool LANGUAGE plpgsql AS $$
             BEGIN
                 PERFORM bt_index_parent_check(index, true);
                 EXECUTE 'REINDEX INDEX ' || index;
                 RAISE division_by_zero;
             EXCEPTION
                 WHEN division_by_zero THEN RETURN true;
                 WHEN index_corrupted OR data_corrupted OR unique_violation THEN RETURN false;
             END $$;
             SELECT relname, pg_temp.is_sound(oid) FROM pg_class
             WHERE relam = 403 AND relkind = 'i' AND relnamespace = 'public'::regnamespace",
        );
        let pairs = answers.lines().map(|line| line.split_once('|').unwrap());
        pairs.map(|(name, is_sound)| (name.to_owned(), is_sound == "t")).collect()
    }

    /// Asserts that each verdict agrees with the running server, and returns the verdicts.
    #[track_caller]
    fn compare(&self, database: &str, found: &Run) -> BTreeMap<String, String> {
        let verdicts = verdicts(found, database);
        for (name, is_sound) in self.sound_indexes(database) {
            match verdicts.get(&name).map(String::as_str) {
                Some("not_checked") => {}
                verdict => assert_eq!(verdict != Some("rebuild"), is_sound, "{name}: {verdict:?}"),
            }
        }
        verdicts
    }

    fn run_script(&self, script: &Path, variables: &[&str]) -> Run {
        let mut psql = self.cluster.client("psql");
        Run::lossy(psql.arg("-X").args(variables).stdin(fs::File::open(script).unwrap()))
    }

    /// Asserts that index scans of `words` count the same rows as the server, and stops it.
    fn compare_scans(&mut self, database: &str, cases: &[(&str, &str, &str)], more: &[&str]) {
        let count = |(_, key, from): &(_, _, _)| {
            format!("SELECT count(*) FROM words WHERE {key} >= '{from}';")
        };
        let expected = self.cluster.sql_in(database, &String::from_iter(cases.iter().map(count)));
        self.cluster.stop();
        for ((index, _, from), expected) in cases.iter().zip(expected.lines()) {
            let args =
                [&["words", "-d", database, "--index", index, "--from", from], more].concat();
            let found = self.pgscan("scan", &args);
            assert_eq!(
                found.assert_succeeded().row()["rows"].to_string(),
                expected,
                "{index} from {from}"
            );
        }
    }
}

fn verdicts(found: &Run, database: &str) -> BTreeMap<String, String> {
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let rows = found.rows().into_iter().filter(|row| row["database"] == database);
    rows.map(|row| (text(&row["name"]), text(&row["verdict"]))).collect()
}

fn named_row(found: &Run, name: &str) -> Value {
    found.rows().into_iter().find(|row| row["name"] == name).unwrap_or_else(|| panic!("no {name}"))
}

fn names_with<'a>(verdicts: &'a BTreeMap<String, String>, verdict: &str) -> Vec<&'a str> {
    verdicts.iter().filter(|(_, it)| *it == verdict).map(|(name, _)| &**name).collect()
}

/// Returns the omissions of the check of key order, as pairs of a name and a reason.
fn unordered(found: &Run) -> Vec<(String, String)> {
    let document = found.json();
    let omissions =
        document["omissions"].as_array().unwrap().iter().filter(|it| it["check"] == "key_order");
    omissions
        .map(|it| ["name", "reason"].map(|field| it[field].as_str().unwrap().to_owned()).into())
        .collect()
}

#[test]
#[ignore = "needs PostgreSQL 18: see scripts/install-postgres"]
fn the_order_of_nearly_all_keys_of_an_application_is_checked() {
    if !testkit::is_selected(18) {
        return;
    }
    let mut machine = Machine::new(18);
    machine.cluster.sql_in("app", &format!("\\set rows 8000\n{APPLICATION}"));
    let sizes =
        "SELECT relname, pg_relation_size(oid) FROM pg_class WHERE relam = 403 AND oid > 16383";
    let sizes = machine.cluster.sql_in("app", sizes);
    machine.cluster.stop();
    let icu = machine.cluster.installation().library_dir();
    let found = machine.pgscan("verify", &["--deep", "--icu-library", icu.to_str().unwrap()]);
    let omitted = unordered(found.assert_succeeded());
    let bytes = |is_wanted: &dyn Fn(&str) -> bool| -> f64 {
        let pairs = sizes.lines().map(|line| line.split_once('|').unwrap());
        pairs
            .filter(|(name, _)| is_wanted(name))
            .map(|(_, size)| size.parse::<f64>().unwrap())
            .sum()
    };
    let share = bytes(&|name| omitted.iter().all(|it| it.0 != name)) / bytes(&|_| true);
    assert!(share >= 0.98, "{share}: {omitted:?}");
}
