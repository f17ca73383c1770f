//! Compares `verify --deep` with `pg_amcheck`, and `collations` with `REINDEX`, on a database whose
//! keys are text under en_US and ICU, uuids, enums, numbers and expressions.

use std::process::Command;

use lab::cache::State;
use lab::process::{self, checked};
use lab::{Goal, Lab, Server};
use serde_json::Value;
use testkit::{APPLICATION, Locales};

const MAX_MEBIBYTES: f64 = 256.0;

pub fn measure(lab: &Lab) {
    let (server, locales) = (lab.start_server("application"), Locales::with_en_us());
    server.cluster().set_variable("LOCPATH", locales.path());
    // The server should be at its best: all pages are in its buffers, and it sorts in memory.
    server.cluster().set("shared_buffers", lab.size("128MB", "", "3GB"));
    server.cluster().set("maintenance_work_mem", "1GB");
    server.restart();
    build(&server, lab.size(2000, 0, 2_000_000));
    let stopped = crate::verify::stopped_copy(lab, &server, "application-stopped");
    let icu = server.cluster().installation().library_dir();
    let pgscan = |line: &str| -> Command {
        let mut command = crate::pgscan(&format!("{line} -d app -j2"), &stopped);
        command.arg("--icu-library").arg(&icu).env("LOCPATH", locales.path());
        command
    };
    let files = crate::files("list", &stopped, "-d app");

    let passes = |document: &Value| assert_eq!(document["checks"]["deep"]["result"], "passed");
    let mut amcheck = server.cluster().client("pg_amcheck");
    amcheck.args(["--heapallindexed", "--parent-check", "--checkunique", "-j2", "app"]);
    let mut trial = State::Cached.trial("application, verify", &files);
    trial.cell("pg_amcheck -j2", || process::time(&mut amcheck).0);
    let deep = || checked(pgscan("verify --deep"), passes);
    trial.cell("pgscan verify --deep", deep).against("pg_amcheck", Goal::Speed(3.0));
    lab.run(trial);
    let peak = lab.peak(&pgscan("verify --deep"), passes);
    lab.peaks("application, verify", MAX_MEBIBYTES, [("pgscan verify --deep".into(), peak)]);

    // The index on lower() makes the exit status 3.
    let collations = || {
        let (sample, output) =
            lab::Sample::of(|| pgscan("collations").output().expect("no pgscan"));
        assert_eq!(output.status.code(), Some(3));
        (sample, serde_json::from_slice::<Value>(&output.stdout).expect("the output is not JSON"))
    };
    let found = collations().1;
    let rows = found["relations"].as_array().expect("it has rows").iter();
    assert!(rows.clone().all(|row| row["verdict"] != "rebuild"), "{found}");
    // The others are listed without being read.
    let read =
        rows.filter(|row| row["verdict"] == "unchanged" || row["name"] == "customers_lower_idx");
    let reindex = String::from_iter(read.map(|row| format!("REINDEX INDEX {};", row["name"])));
    let mut psql = server.cluster().client("psql");
    // The rollback keeps the indexes as they are for the next run.
    psql.args(["-Xq", "app", "-c", &format!("BEGIN; {reindex} ROLLBACK")]);
    let mut trial = State::Cached.trial("application, collations", &files);
    trial.cell("REINDEX", || process::time(&mut psql).0);
    trial.cell("pgscan collations", || collations().0).against("REINDEX", Goal::Speed(10.0));
    lab.run(trial);
}

fn build(server: &Server, rows: u64) {
    if server.sql("SELECT count(*) FROM pg_database WHERE datname = 'app'") == "0" {
        eprintln!("Building the application's database");
        server.sql(&format!(
            "DROP DATABASE IF EXISTS unfinished;
             CREATE DATABASE unfinished TEMPLATE template0 LOCALE 'en_US.UTF-8';
             \\connect unfinished
             CREATE EXTENSION amcheck;
             \\set rows {rows}
             {APPLICATION}
             \\connect postgres
             ALTER DATABASE unfinished RENAME TO app"
        ));
        server.settle();
    }
}
