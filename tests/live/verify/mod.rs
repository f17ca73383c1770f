//! `verify`, against the server's own checking tools.
//!
//! `PGSCAN_VERIFY_ROUNDS=N` makes N times as many random changes, backups and interrupted operations,
//! and damages each version both with and without checksums. By default the versions take turns.

mod backups;
mod faults;
mod interrupted;
mod pages;
mod sound;
mod stopped;

use std::path::Path;
use std::process::Command;

use serde_json::Value;

/// The result of `pgscan verify`.
struct Found {
    status: i32,
    document: Value,
}

impl Found {
    fn of(path: &Path, args: &[&str]) -> Self {
        let mut pgscan = Command::new(env!("CARGO_BIN_EXE_pgscan"));
        let output =
            pgscan.arg("verify").arg(path).args(args).arg("--format=json").output().unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr);
        let document = serde_json::from_slice(&output.stdout);
        let document = document.unwrap_or_else(|_| panic!("{pgscan:?}: {stderr}"));
        Self { status: output.status.code().unwrap(), document }
    }

    fn damaged(&self) -> impl Iterator<Item = &Value> {
        let rows = self.document["relations"].as_array().unwrap();
        rows.iter().filter(|row| row["status"] == "damaged")
    }

    /// The problems of a table and of its indexes, whose names are the table's and a suffix.
    fn problems_of(&self, table: &str) -> Vec<&Value> {
        let rows = self.damaged().filter(|row| table_of(row) == table);
        rows.flat_map(|row| row["problems"].as_array().unwrap()).collect()
    }

    fn check(&self, name: &str) -> &str {
        self.document["checks"][name]["result"].as_str().unwrap()
    }

    #[track_caller]
    fn assert_no_damage(&self, what: &str) {
        let damaged: Vec<_> = self.damaged().collect();
        assert!(self.status == 0 && damaged.is_empty(), "{what}: {damaged:#?}");
    }
}

fn table_of(row: &Value) -> &str {
    row["name"].as_str().unwrap_or_default().split('_').next().unwrap()
}

/// For any test that has a sound cluster which was shut down.
#[track_caller]
pub fn assert_passes_deep_check(data_dir: &Path) {
    let found = Found::of(data_dir, &["--deep"]);
    found.assert_no_damage("a sound cluster");
    let checks = &found.document["checks"];
    assert_eq!([found.check("structure"), found.check("deep")], ["passed"; 2], "{checks}");
}

fn checksum_settings(first: bool) -> impl Iterator<Item = bool> {
    [first, !first].into_iter().take(rounds())
}

fn rounds() -> usize {
    let rounds = std::env::var("PGSCAN_VERIFY_ROUNDS");
    rounds.map_or(1, |it| it.parse().expect("PGSCAN_VERIFY_ROUNDS must be a whole number"))
}
