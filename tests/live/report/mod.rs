//! Compares `pgscan report` with the results of a real `REINDEX` and `VACUUM FULL`.

mod accuracy;
mod advice;
mod browser;
mod churn;
mod histories;
mod loss;
mod prepared;
mod production;
mod repack;
mod store;
mod uncertain;

use std::io::{Seek, Write};
use std::path::Path;

use serde_json::Value;
use testkit::Cluster;
use testkit::runner::{Run, pgscan};

const BLOCK_SIZE: u64 = 8192;

/// Runs `pgscan report`, and returns its exit status and stdout.
fn run(path: &Path, args: &[&str]) -> (i32, String) {
    let run = pgscan("report", path, args);
    assert!(matches!(run.status, 0 | 3), "{run:?}");
    (run.status, run.stdout)
}

/// Runs a script as a user would, that is, without `ON_ERROR_STOP`.
fn psql(cluster: &Cluster, script: &str, args: &[&str]) -> Run {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(script.as_bytes()).and_then(|()| file.rewind()).unwrap();
    let mut psql = cluster.client("psql");
    psql.args(["--no-psqlrc", "--dbname=postgres", "--file=-"]).args(args).stdin(file);
    Run::lossy(&mut psql)
}

fn json(path: &Path, args: &[&str]) -> Value {
    serde_json::from_str(&run(path, &[args, &["--format", "json"]].concat()).1).unwrap()
}

/// Like [`json`], for a result that must be called not verified, for a reason with these `words`.
fn not_verified(path: &Path, args: &[&str], words: &str) -> Value {
    testkit::runner::as_json("report", path, args).assert_not_verified(words).json()
}

fn rows(report: &Value) -> &[Value] {
    report["relations"].as_array().unwrap()
}

#[track_caller]
fn row<'a>(report: &'a Value, name: &str) -> &'a Value {
    rows(report).iter().find(|row| row["name"] == name).unwrap_or_else(|| panic!("no {name}"))
}

#[track_caller]
fn number(row: &Value, field: &str) -> u64 {
    row[field].as_u64().unwrap_or_else(|| panic!("no {field} in {row}"))
}
