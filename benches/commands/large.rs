//! Commands on large relations.

use std::process::Command;

use lab::cache::State;
use lab::process::{self, checked};
use lab::{Built, Goal, IndexKind, Lab, Order, Relation, RowShape, Server};
use serde_json::Value;

use crate::MAX_MEBIBYTES;

/// Compares `report` with `pgstatindex`, which does less: it does not look at the entries.
pub fn report(lab: &Lab) {
    let rows = lab.size(100_000, 0, 50_000_000);
    let (index, server) =
        (&lab.index(IndexKind::Key, rows, Built::InOrder), lab.server().expect("a server"));
    let (files, size) = (&index.relation.files, index.relation.fork.size());
    let check = |document: &Value| {
        index.check_row(&document["relations"][0]);
        // The server has just built it, so that is the size of a rebuild.
        let rebuilt = document["relations"][0]["rebuilt_size"].as_u64().unwrap_or(0);
        assert!(rebuilt.abs_diff(size) <= size / 1000, "{rebuilt} bytes, not {size}");
    };
    let of_file = |options: &str| lab::pgscan!("report", &files[0], format!("{options} --wal off"));
    let mut trial = State::Cached.trial(format!("report, {} keys", lab::short(rows)), files);
    trial.cell("pgstatindex", || server.time(&index.query()).0);
    for (options, goal) in [("", Some(Goal::Speed(2.0))), ("-j1", None)] {
        let run = move || checked(of_file(options), check);
        trial.cell(format!("pgscan report {options}").trim(), run).against("pgstatindex", goal);
    }
    lab.run(trial);

    // In a data directory, `report` also reads the index's table, to find the dead rows.
    let name = &index.relation.name;
    let table = Relation::segments(&server.path(name.trim_end_matches("_index")));
    let arguments = format!("postgres.public.{name} --wal off");
    let both = [&files[..], &table].concat();
    let title = format!("report, {} keys and their table", lab::short(rows));
    let mut trial = State::Cached.trial(title, &both);
    trial.cell("pgstatindex", || server.time(&index.query()).0);
    let run = || checked(lab::pgscan!("report", server.data_dir(), arguments), check);
    trial.cell("pgscan report", run).against("pgstatindex", None);
    lab.run(trial);

    let peak = |options: &str| lab.peak(&of_file(options), check);
    let choices = ["-j1", "-j64", "--html /dev/null"];
    lab.peaks("report", MAX_MEBIBYTES, choices.map(|it| (it.into(), peak(it))));
    report_with_dead_rows(lab);
}

/// The narrowest rows make the largest map of dead rows for a table's size.
fn report_with_dead_rows(lab: &Lab) {
    let (rows, server) = (lab.size(50_000, 0, 10_000_000), lab.start_server("dead-rows"));
    server.sql(&format!(
        "DROP TABLE IF EXISTS churned;
         CREATE UNLOGGED TABLE churned WITH (autovacuum_enabled = off) AS SELECT generate_series(1, {rows}) AS k;
         CREATE INDEX churned_k ON churned (k);
         DELETE FROM churned WHERE k % 3 = 0;
         CREATE INDEX rebuilt ON churned (k)"
    ));
    let size =
        |name: &str| server.sql(&format!("SELECT pg_relation_size('{name}')")).parse::<u64>();
    let [table_size, rebuilt] = ["churned", "rebuilt"].map(|name| size(name).expect("no size"));
    let files =
        ["churned", "churned_k"].map(|name| Relation::segments(&server.path(name))).concat();
    server.cluster().stop();
    let check = |document: &Value| {
        let predicted = document["relations"][0]["rebuilt_size"].as_u64().unwrap_or(0);
        assert!(predicted.abs_diff(rebuilt) <= rebuilt / 1000, "{predicted} bytes, not {rebuilt}");
    };
    let command = |name: &str, arguments: &str| lab::pgscan!(name, server.data_dir(), arguments);
    let title = format!("report, {} rows of which a third are dead", lab::short(rows));
    let mut trial = State::Cached.trial(title, &files);
    trial.cell("pgscan table", || checked(command("table", "postgres.public.churned"), |_| ()));
    let run = || checked(command("report", "postgres.public.churned_k"), check);
    trial.cell("pgscan report", run).against("pgscan table", None);
    lab.run(trial);
    let peak = |options| {
        lab.peak(&command("report", &format!("postgres.public.churned_k {options}")), check)
    };
    let limit = MAX_MEBIBYTES + table_size as f64 * 0.005 / f64::from(1 << 20);
    lab.peaks("report with dead rows", limit, ["-j1", "-j64"].map(|it| (it.into(), peak(it))));
    dead_rows_in_an_archive(lab, &server, check);
}

/// An archive may store an index before its table, so leaving out dead entries takes another pass.
fn dead_rows_in_an_archive(lab: &Lab, stopped: &Server, check: impl Fn(&Value) + Copy) {
    if !testkit::process::exists("zstd") {
        return lab.skip("report with dead rows in an archive", "zstd is not installed");
    }
    let archive = lab.directory("dead-rows").join("copy.tar.zst");
    let mut tar = Command::new("tar");
    tar.args(["--zstd", "-cf"]).arg(&archive).arg("-C").arg(stopped.data_dir()).arg(".");
    _ = process::time(&mut tar);
    let command = |name: &str| lab::pgscan!(name, &archive, "postgres.public.churned_k");
    let files = [archive.clone()];
    let mut trial = State::Cached.trial("report with dead rows, in a zstd archive", &files);
    trial.cell("zstd -t", || process::time(Command::new("zstd").arg("-qt").arg(&archive)).0);
    trial.cell("pgscan index", || checked(command("index"), |_| ()));
    trial
        .cell("pgscan report", || checked(command("report"), check))
        .against("zstd", None)
        .against("pgscan index", None);
    lab.run(trial);
}

/// Compares `scan` with `count(*)` in one server process.
pub fn scan(lab: &Lab) {
    let rows = lab.size(50_000, 0, 10_000_000);
    let ([table, _], server) = (
        lab.table_and_index(RowShape::One, rows, Order::Sequential),
        lab.server().expect("a server"),
    );
    let query =
        format!("SET max_parallel_workers_per_gather = 0;\nSELECT count(*) FROM {}", table.name);
    let mut trial =
        State::Cached.trial(format!("scan, {} integers", lab::short(rows)), &table.files);
    trial.cell("count(*)", || server.time(&query).0);
    for (options, goal) in [("", 8.0), ("-j1", 4.0)] {
        let arguments = format!("postgres.public.{} --wal off {options}", table.name);
        let check = move |document: &Value| assert_eq!(document["relations"][0]["rows"], rows);
        let run = move || checked(lab::pgscan!("scan", server.data_dir(), arguments), check);
        trial
            .cell(format!("pgscan scan {options}").trim(), run)
            .against("count", Goal::Speed(goal));
    }
    lab.run(trial);
}

pub fn table_and_verify(lab: &Lab) {
    let (rows, server) = (lab.size(5000, 0, 10_000_000), lab.start_server("tables"));
    let numbers = format!("(SELECT generate_series(1, {rows}) AS k) numbers");
    server.build("narrow", &format!("CREATE TABLE narrow AS SELECT k FROM {numbers}"));
    server.build(
        "wide",
        &format!(
            "CREATE TABLE wide AS SELECT k, 0 AS balance, ''::char(84) AS filler FROM {numbers};
             CREATE INDEX ON wide (k)"
        ),
    );
    ["narrow", "wide"].into_iter().for_each(|name| table(lab, &server, name, rows));
    server.cluster().stop();
    verify(lab, &server);
}

fn table(lab: &Lab, server: &Server, name: &str, rows: u64) {
    let query = format!("SELECT to_json(pgstattuple('{name}'))");
    let expected: Value = serde_json::from_str(&server.sql(&query)).expect("no JSON");
    let check = |document: &Value| {
        let row = &document["relations"][0];
        let differences = testkit::differences(expected.as_object().expect("a row"), row);
        assert!(differences.is_empty(), "{differences:#?}");
    };
    let (files, pattern) =
        (Relation::segments(&server.path(name)), format!("postgres.public.{name} --wal off"));
    let mut trial = State::Cached.trial(format!("table, {} {name} rows", lab::short(rows)), &files);
    trial.cell("pgstattuple", || server.time(&query).0);
    let run = || checked(lab::pgscan!("table", server.data_dir(), pattern), check);
    trial.cell("pgscan table", run).against("pgstattuple", Goal::Speed(10.0));
    lab.run(trial);
}

fn verify(lab: &Lab, stopped: &Server) {
    let data_dir = &stopped.data_dir();
    let mut peer = stopped.cluster().installation().command("pg_checksums");
    peer.arg("--check").arg(data_dir);
    let summary = String::from_utf8_lossy(&process::time(&mut peer).1.stdout).into_owned();
    let blocks =
        summary.lines().find_map(|line| line.strip_prefix("Blocks scanned:")).map(str::trim);
    let check = |document: &Value| assert_eq!(Some(&*document["io"]["blocks"].to_string()), blocks);

    let files = crate::files("list", data_dir, "postgres.public.*");
    let mut trial = State::Cached.trial("verify, both tables and an index", &files);
    trial.cell("pg_checksums", || process::time(&mut peer).0);
    let run = || checked(lab::pgscan!("verify", data_dir, ""), check);
    trial.cell("pgscan verify", run).against("pg_checksums", Goal::Speed(4.0));
    lab.run(trial);
}
