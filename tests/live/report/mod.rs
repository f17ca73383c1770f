//! Compares `pgscan report` with the results of a real `REINDEX` and `VACUUM FULL`.

mod accuracy;
mod advice;
mod browser;
mod churn;
mod histories;
mod production;
mod store;
mod uncertain;

use std::io::{Seek, Write};
use std::path::Path;
use std::process::Command;

use serde_json::Value;
use testkit::Cluster;

const BLOCK_SIZE: u64 = 8192;

/// Runs `pgscan report`, and returns its exit status and stdout.
fn run(path: &Path, args: &[&str]) -> (i32, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_pgscan"));
    let output = command.arg("report").arg(path).args(args).output().unwrap();
    let (status, stderr) = (output.status.code().unwrap(), String::from_utf8_lossy(&output.stderr));
    assert!(matches!(status, 0 | 3), "{command:?} gave {status}: {stderr}");
    (status, String::from_utf8(output.stdout).unwrap())
}

#[derive(Debug)]
struct Psql {
    status: i32,
    stdout: String,
    stderr: String,
}

/// Runs a script as a user would, that is, without `ON_ERROR_STOP`.
fn psql(cluster: &Cluster, script: &str, args: &[&str]) -> Psql {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(script.as_bytes()).and_then(|()| file.rewind()).unwrap();
    let mut psql = cluster.client("psql");
    psql.args(["--no-psqlrc", "--dbname=postgres", "--file=-"]).args(args).stdin(file);
    let output = psql.output().unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|it| String::from_utf8_lossy(&it).into());
    Psql { status: output.status.code().unwrap(), stdout, stderr }
}

fn json(path: &Path, args: &[&str]) -> Value {
    serde_json::from_str(&run(path, &[args, &["--format", "json"]].concat()).1).unwrap()
}

fn rows(report: &Value) -> &[Value] {
    report["relations"].as_array().unwrap()
}

#[track_caller]
fn number(row: &Value, field: &str) -> u64 {
    row[field].as_u64().unwrap_or_else(|| panic!("no {field} in {row}"))
}
