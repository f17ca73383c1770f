//! Compares `verify` with PostgreSQL's own checking tools.
//!
//! `PGSCAN_VERIFY_ROUNDS=N` makes N times as many random changes, backups and interrupted
//! operations. If N is at least 2, each version is tested both with and without checksums. By
//! default, every second version has checksums.

mod backups;
mod busy;
mod contents;
mod faults;
mod interrupted;
mod pages;
mod stopped;
mod undamaged;

use std::path::Path;

use serde_json::Value;

/// The result of `pgscan verify`.
struct VerifyRun {
    status: i32,
    document: Value,
}

impl VerifyRun {
    fn of(path: &Path, args: &[&str]) -> Self {
        let (status, document) = crate::run_json("verify", path, args);
        Self { status, document }
    }

    fn damaged(&self) -> impl Iterator<Item = &Value> {
        let rows = self.document["relations"].as_array().unwrap();
        rows.iter().filter(|row| row["status"] == "damaged")
    }

    /// Returns the problems of a table and of its indexes. The name of each index must be the
    /// table's name, an underscore and a suffix.
    fn problems_of(&self, table: &str) -> Vec<&Value> {
        let rows = self.damaged().filter(|row| table_of(row) == table);
        rows.flat_map(|row| row["problems"].as_array().unwrap()).collect()
    }

    fn check(&self, name: &str) -> &str {
        self.document["checks"][name]["result"].as_str().unwrap()
    }

    /// A copy that `cp` took from a running server may not be verified.
    #[track_caller]
    fn assert_no_damage(&self, what: &str) {
        let damaged: Vec<_> = self.damaged().collect();
        assert!(matches!(self.status, 0 | 4) && damaged.is_empty(), "{what}: {damaged:#?}");
    }

    #[track_caller]
    fn assert_sound(&self, what: &str) {
        self.assert_no_damage(what);
        let warnings = self.document["warnings"].as_array().unwrap();
        let harmless = ["io_uring is not available", "because a server has run on the copy"];
        let is_harmless = |it: &Value| harmless.iter().any(|words| it.to_string().contains(words));
        assert!(self.status == 0 && warnings.iter().all(is_harmless), "{what}: {warnings:#?}");
    }
}

fn table_of(row: &Value) -> &str {
    row["name"].as_str().unwrap_or_default().split('_').next().unwrap()
}

/// Asserts that `verify --deep` passes on an undamaged cluster that was shut down cleanly.
#[track_caller]
pub fn assert_passes_deep_check(data_dir: &Path) {
    let found = VerifyRun::of(data_dir, &["--deep"]);
    found.assert_sound("an undamaged cluster");
    let checks = &found.document["checks"];
    assert_eq!([found.check("structure"), found.check("deep")], ["passed"; 2], "{checks}");
}

/// Whether to enable checksums: `first`, and then the opposite if there is more than one round.
fn checksum_settings(first: bool) -> impl Iterator<Item = bool> {
    [first, !first].into_iter().take(rounds())
}

fn rounds() -> usize {
    let rounds = std::env::var("PGSCAN_VERIFY_ROUNDS");
    rounds.map_or(1, |it| it.parse().expect("PGSCAN_VERIFY_ROUNDS must be a whole number"))
}
