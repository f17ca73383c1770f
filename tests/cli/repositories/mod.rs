//! The commands on repositories that pgBackRest, WAL-G and Barman wrote.
#![cfg(all(feature = "encryption", feature = "gzip", feature = "lz4", feature = "zstd"))]

mod answers;
mod choice;
mod damage;
#[cfg(feature = "s3")]
mod mock_s3;
#[cfg(feature = "s3")]
mod s3;

use std::path::Path;
use std::process::Command;

use self::answers::{FIXTURES, Repository, assert_sound, pgscan};
use crate::support::Run;

fn run(command: &str, path: &Path, args: &[&str]) -> Run {
    Run::of(pgscan(command).arg(path).args(["--format", "json"]).args(args))
}

impl Repository {
    /// Runs a script in the repository.
    #[track_caller]
    fn sh(&self, script: &str) -> String {
        let run = Run::of(Command::new("bash").args(["-euc", script]).current_dir(&self.path));
        assert_eq!(run.status, 0, "{script}: {run:?}");
        run.stdout.trim().to_owned()
    }

    fn run(&self, command: &str, args: &[&str]) -> Run {
        run(command, &self.path, args)
    }
}

#[test]
fn every_backup_gives_the_restored_servers_figures() {
    for name in FIXTURES {
        let repository = Repository::unpack(name);
        assert!(repository.answers.len() >= 3);
        for (label, answers) in &repository.answers {
            assert_sound(answers, |command| {
                _ = command.arg(&repository.path).args(["--backup", label])
            });
        }
    }
}

#[test]
fn verify_says_whether_the_tool_has_checksums() {
    let manifest =
        |name| Repository::unpack(name).run("verify", &[]).json()["checks"]["manifest"].to_string();
    assert!(manifest("pgbackrest-gz-aes").contains("passed"));
    assert!(manifest("wal-g-lz4").contains("WAL-G records no checksums"));
}

#[test]
fn files_that_are_stored_one_by_one_allow_random_access() {
    let repository = Repository::unpack("pgbackrest-zst");
    let (_, answers) = repository.answers.iter().next_back().unwrap();
    let orders = answers.as_array().unwrap().iter().find(|it| it["name"] == "orders").unwrap();
    let run = repository.run("scan", &["postgres.public.orders", "--index", "orders_pkey"]);
    assert_eq!((run.status, &run.row()["rows"]), (0, &orders["stats"]["tuple_count"]), "{run:?}");

    let run = Repository::unpack("wal-g-lz4").run("scan", &["orders", "--index", "orders_pkey"]);
    run.assert_could_not_run("wal-g backup-fetch pgdata base_000000010000000000000015_D_");
}
