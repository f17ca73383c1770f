//! Unpacks the repositories in `fixtures/repositories`, and compares pgscan's output with a
//! server's answers.
#![allow(dead_code, reason = "the tests with and without servers each use a part")]

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use serde_json::{Map, Value};
use tempfile::TempDir;

pub const FIXTURES: [&str; 5] =
    ["pgbackrest-zst", "pgbackrest-gz-aes", "wal-g-lz4", "wal-g-zstd-sodium", "barman"];
pub const PASSPHRASE: (&str, &str) = ("PGBACKREST_REPO1_CIPHER_PASS", "dummy-pass");
pub const SODIUM_KEY: (&str, &str) = ("WALG_LIBSODIUM_KEY", "0123456789abcdef0123456789abcdef");

/// A copy of a fixture, which a test may damage.
pub struct Repository {
    pub home: TempDir,
    pub path: PathBuf,
    /// A server's answers for each backup, oldest first, after the tool itself had restored it.
    pub answers: Map<String, Value>,
}

impl Repository {
    pub fn unpack(name: &str) -> Self {
        let (home, archive) = (
            TempDir::new().unwrap(),
            testkit::fixtures::path(&format!("repositories/{name}.tar.zst")),
        );
        testkit::fixtures::unpack(&archive, home.path());
        let answers = serde_json::from_slice(&fs::read(home.path().join("expected.json")).unwrap());
        Self { path: home.path().join("repository"), answers: answers.unwrap(), home }
    }

    pub fn labels(&self) -> Vec<&str> {
        self.answers.keys().map(String::as_str).collect()
    }
}

/// Returns a pgscan command that has the keys of both encrypted fixtures.
pub fn pgscan(command: &str) -> Command {
    let mut pgscan = testkit::runner::command(command);
    pgscan.envs([PASSPHRASE, SODIUM_KEY]).env_remove("WALG_LIBSODIUM_KEY_TRANSFORM");
    pgscan
}

/// Returns the relations for which the JSON of `index` or `table` has the server's figures. It
/// panics if a relation has the status `ok` and other figures.
#[track_caller]
pub fn agreeing(command: &str, answers: &Value, document: &Value) -> Vec<String> {
    let rows = document["relations"].as_array().unwrap();
    let agrees = |answer: &&Value| {
        let is_it =
            |row: &&Value| ["database", "schema", "name"].iter().all(|key| row[key] == answer[key]);
        let Some(row) = rows.iter().find(is_it).filter(|row| row["status"] == "ok") else {
            return false;
        };
        let differences = testkit::differences(answer["stats"].as_object().unwrap(), row);
        assert!(differences.is_empty(), "{}: {differences:?}", answer["name"]);
        true
    };
    answers_for(command, answers)
        .filter(agrees)
        .map(|it| it["name"].as_str().unwrap().to_owned())
        .collect()
}

pub fn answers_for<'a>(command: &str, answers: &'a Value) -> impl Iterator<Item = &'a Value> {
    let wants_tables = command == "table";
    answers
        .as_array()
        .unwrap()
        .iter()
        .filter(move |it| (it["access_method"] == "heap") == wants_tables)
}

/// Asserts that `index` and `table` give the server's figures for one backup, and that `verify`
/// passes. `name_it` adds the arguments that select the backup.
#[track_caller]
pub fn assert_sound(answers: &Value, name_it: impl Fn(&mut Command)) {
    for job in ["index", "table", "verify"] {
        let mut command = pgscan(job);
        name_it(&mut command);
        let output = command.args(["--format", "json"]).output().unwrap();
        let about =
            format!("{:?}: {}", command.get_args(), String::from_utf8_lossy(&output.stderr));
        assert_eq!(output.status.code(), Some(0), "{about}");
        let document: Value = serde_json::from_slice(&output.stdout).unwrap();
        assert_eq!(document["cluster"]["consistent"], true, "{about}");
        if job != "verify" {
            let all = answers_for(job, answers).count();
            assert!(all > 1 && agreeing(job, answers, &document).len() == all, "{about}");
        }
    }
}
