//! The commands on repositories that pgBackRest, WAL-G and Barman wrote.
#![cfg(all(feature = "encryption", feature = "gzip", feature = "lz4", feature = "zstd"))]

mod all;
mod answers;
mod archive;
mod choice;
mod codecs;
mod damage;
mod layouts;
mod limits;
mod mutations;
#[cfg(feature = "s3")]
mod s3;
#[cfg(feature = "s3")]
mod stores;
mod variants;

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use testkit::runner::Run;

use self::answers::{FIXTURES, Repository, assert_sound, pgscan};

const PGBACKREST_FULL: &str = "backup/shop/20261226-080039F";
const PGBACKREST_INCREMENTAL: &str = "backup/shop/20261226-080039F_20261226-080048I";
const WALG_FULL: &str = "basebackups_005/base_000000010000000000000006";

fn run(command: &str, path: &Path, args: &[&str]) -> Run {
    Run::of(pgscan(command).arg(path).args(["--format", "json"]).args(args))
}

impl Repository {
    /// Runs a shell script in the repository's folder.
    fn sh(&self, script: &str) -> String {
        testkit::process::sh(&self.path, script)
    }

    fn run(&self, command: &str, args: &[&str]) -> Run {
        run(command, &self.path, args)
    }

    /// Asserts that the backup with this label gives the server's figures.
    #[track_caller]
    fn assert_sound(&self, label: &str) {
        assert_sound(&self.answers[label], |command| {
            _ = command.arg(&self.path).args(["--backup", label])
        });
    }

    /// Changes the entries of a pgBackRest manifest, updates its checksum, and removes its copy.
    /// `edit` is given the key and the value of each entry.
    fn edit_manifest(&self, backup: &str, mut edit: impl FnMut(&str, &mut Value)) {
        let path = self.path.join(backup).join("backup.manifest");
        let (mut text, mut sections, mut section) = (String::new(), json!({}), String::new());
        for line in fs::read_to_string(&path).unwrap().lines() {
            match line.split_once('=') {
                Some(("backrest-checksum", _)) => {}
                Some((key, value)) => {
                    let mut value = serde_json::from_str(value).unwrap();
                    edit(key, &mut value);
                    text += &format!("{key}={value}\n");
                    sections[&section][key] = value;
                }
                None => {
                    section = line.trim_matches(['[', ']']).to_owned();
                    text += &format!("{line}\n");
                }
            }
        }
        fs::write(self.home.path().join("entries"), sections.to_string()).unwrap();
        let checksum = self.sh("sha1sum ../entries | cut -c -40");
        fs::write(&path, format!("{text}backrest-checksum=\"{checksum}\"\n")).unwrap();
        _ = fs::remove_file(path.with_extension("manifest.copy"));
    }
}

#[test]
fn every_backup_gives_the_restored_servers_figures() {
    for name in FIXTURES {
        let repository = Repository::unpack(name);
        assert!(repository.answers.len() >= 3);
        repository.labels().into_iter().for_each(|label| repository.assert_sound(label));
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

#[test]
fn deep_verification_reads_compressed_and_encrypted_repositories() {
    for name in ["pgbackrest-gz-aes", "wal-g-zstd-sodium"] {
        let run = Repository::unpack(name).run("verify", &["--deep"]);
        assert_eq!(
            (run.status, &run.json()["checks"]["deep"]["result"]),
            (0, &json!("passed")),
            "{name}: {}",
            run.json()["omissions"]
        );
    }
}
