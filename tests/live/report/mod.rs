//! `pgscan report` against what `REINDEX` really does.

mod accuracy;
mod advice;
mod browser;
mod histories;

use std::path::Path;
use std::process::Command;

use serde_json::Value;

/// The exit status and stdout.
fn run(path: &Path, args: &[&str]) -> (i32, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_pgscan"));
    let output = command.arg("report").arg(path).args(args).output().unwrap();
    let (status, stderr) = (output.status.code().unwrap(), String::from_utf8_lossy(&output.stderr));
    assert!(matches!(status, 0 | 3), "{command:?} gave {status}: {stderr}");
    (status, String::from_utf8(output.stdout).unwrap())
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
