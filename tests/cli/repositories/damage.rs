//! Repositories in which a file is missing or a byte has changed.

use std::fs;

use testkit::runner::Run;

use super::answers::{Repository, agreeing, answers_for};
use super::{PGBACKREST_FULL, PGBACKREST_INCREMENTAL, WALG_FULL};

impl Repository {
    fn flip(&self, file: &str, offset: usize) {
        let mut bytes = fs::read(self.path.join(file)).unwrap();
        bytes[offset] ^= 0x10;
        fs::write(self.path.join(file), bytes).unwrap();
    }

    /// Asserts exit status 1 and a message with `words`. Some relations must be lost, and the
    /// others must have the server's figures.
    #[track_caller]
    fn assert_partly_damaged(&self, command: &str, label: &str, args: &[&str], words: &str) -> Run {
        let run = self.run(command, &[&["--backup", label], args].concat());
        assert_eq!(run.assert_says(words).status, 1, "{run:?}");
        let sound = agreeing(command, &self.answers[label], &run.json()).len();
        assert!(
            (1..answers_for(command, &self.answers[label]).count()).contains(&sound),
            "{run:?}"
        );
        run
    }

    /// Returns a number from the manifest's entry for a relation's file.
    fn entry(&self, backup: &str, relation: &str, key: &str) -> usize {
        let answers = self.answers[backup.rsplit('/').next().unwrap()].as_array().unwrap();
        let path =
            answers.iter().find(|it| it["name"] == relation).unwrap()["path"].as_str().unwrap();
        let entry = self.sh(&format!("grep -F '{path}=' {backup}/backup.manifest | cut -d= -f2"));
        serde_json::from_str::<serde_json::Value>(&entry).unwrap()[key].as_u64().unwrap_or(0)
            as usize
    }
}

#[test]
fn a_missing_or_short_bundle_affects_only_its_files() {
    let repository = Repository::unpack("pgbackrest-zst");
    let label = repository.labels()[2];
    repository.sh(&format!("truncate -s 1000 {PGBACKREST_INCREMENTAL}/bundle/2"));
    repository.assert_partly_damaged("table", label, &[], "bundle/2 is cut off");
    repository.sh(&format!("rm {PGBACKREST_INCREMENTAL}/bundle/2"));
    repository.assert_partly_damaged(
        "table",
        label,
        &[],
        "bundle/2, which holds bytes of this file, is missing",
    );
    assert_eq!(repository.run("verify", &[]).status, 1);
    assert_eq!(repository.run("verify", &["--backup", repository.labels()[1]]).status, 0);
}

#[test]
fn a_flipped_byte_is_found_even_without_page_checksums() {
    let unchecked = ["--checksums", "off"];
    // The first index is stored in blocks, and the second is stored whole.
    for (relation, in_blocks) in [("orders_pkey", true), ("pg_toast_16395_index", false)] {
        let repository = Repository::unpack("pgbackrest-zst");
        let entry = |key| repository.entry(PGBACKREST_FULL, relation, key);
        assert_eq!(entry("bim") > 0, in_blocks);
        repository
            .flip(&format!("{PGBACKREST_FULL}/bundle/1"), entry("bno") + entry("repo-size") / 2);
        repository.assert_partly_damaged(
            "index",
            repository.labels()[0],
            &unchecked,
            "bundle/1 is damaged",
        );
    }
    let repository = Repository::unpack("pgbackrest-zst");
    // This byte belongs to `pg_hba.conf`, which only `verify` reads.
    repository.flip(&format!("{PGBACKREST_FULL}/bundle/1"), 2000);
    assert_eq!(repository.run("index", &[]).status, 0);
    assert_eq!(repository.run("verify", &[]).assert_says("pg_hba.conf").status, 1);
}

#[test]
fn the_copy_of_a_damaged_manifest_is_used_but_the_damage_is_reported() {
    let repository = Repository::unpack("pgbackrest-zst");
    repository.sh(&format!(
        "sed -i 's/\"size\":3,/\"size\":4,/' {PGBACKREST_INCREMENTAL}/backup.manifest"
    ));
    for (command, status) in [("verify", 1), ("index", 0)] {
        let run = repository.run(command, &["--quiet"]);
        assert_eq!(run.assert_says("backup.manifest: the file cannot be used").status, status);
    }
    repository.sh(&format!("rm {PGBACKREST_INCREMENTAL}/backup.manifest.copy"));
    repository
        .run("verify", &[])
        .assert_could_not_run("backup.manifest is damaged")
        .assert_says("checksum");
}

#[test]
fn a_missing_parent_is_named() {
    let repository = Repository::unpack("wal-g-lz4");
    repository.sh(&format!("rm -r {WALG_FULL}*"));
    repository
        .run("index", &[])
        .assert_could_not_run("needs its parent base_000000010000000000000006, which is missing");

    let repository = Repository::unpack("barman");
    let full = repository.labels()[1];
    repository.sh(&format!("rm -r shop/base/{full} shop/meta/{full}*"));
    repository
        .run("index", &[])
        .assert_could_not_run(&format!("needs its parent {full}, which is missing"));

    let repository = Repository::unpack("pgbackrest-zst");
    repository.sh("rm -r backup/shop/*D");
    let run = repository.run("verify", &[]);
    assert_eq!(
        run.assert_says("080044D/bundle/1, which holds bytes of this file, is missing").status,
        1
    );
}

#[test]
fn a_lost_or_damaged_part_is_named() {
    for (name, extension, words) in
        [("wal-g-lz4", "lz4", "lz4"), ("wal-g-zstd-sodium", "zst", "authentication")]
    {
        let repository = Repository::unpack(name);
        let label = repository.labels()[0];
        let part = format!("basebackups_005/{label}/tar_partitions/part_002.tar.{extension}");
        repository.flip(&part, 100_000);
        let run = repository.run("verify", &[]);
        assert_eq!(run.assert_says(&part).assert_says(words).status, 1, "{run:?}");
        repository.sh(&format!("rm {part}"));
        let run = repository.run("verify", &[]);
        assert_eq!(
            run.assert_says(&format!("part_002.tar.{extension} is missing")).status,
            1,
            "{run:?}"
        );
    }
}

#[test]
fn a_missing_or_damaged_segment_is_named() {
    let barman = "grep -h ^begin_wal shop/meta/* | tail -1 | cut -d= -f2";
    for (name, segment) in [
        ("pgbackrest-zst", "echo 000000010000000000000011"),
        ("wal-g-lz4", "echo 000000010000000000000015"),
        ("barman", barman),
    ] {
        let repository = Repository::unpack(name);
        let segment = repository.sh(segment);
        let file =
            repository.sh(&format!("find . -type f -name '{segment}*' -not -name '*.backup'"));
        repository.flip(&file, 100);
        let run = repository.run("verify", &[]);
        assert_eq!(run.assert_says(&segment).status, 1, "{run:?}");
        repository.sh(&format!("rm {file}"));
        let run = repository.run("verify", &[]);
        assert_eq!(run.assert_says(&segment).status, 1, "{run:?}");
        let run = repository.run("index", &[]);
        assert_eq!(run.assert_says(&segment).json()["cluster"]["consistent"], false);
    }
}

#[test]
fn a_missing_barman_tablespace_affects_only_its_relations() {
    let repository = Repository::unpack("barman");
    let label = repository.labels()[0];
    repository.sh(&format!("rm -r shop/base/{label}/[0-9]*"));
    repository.assert_partly_damaged("table", label, &[], &format!("base/{label}/"));
}

#[test]
fn a_backup_without_a_manifest_is_refused_if_it_has_lost_its_label() {
    let repository = Repository::unpack("barman");
    let label = repository.labels()[0];
    repository.sh(&format!("rm shop/base/{label}/data/backup_label"));
    repository.run("table", &["--backup", label]).assert_could_not_run("backup_label is missing");
}

#[test]
fn every_command_verifies_the_transaction_status_that_it_reads() {
    let repository = Repository::unpack("barman");
    let label = repository.labels()[2];
    repository.flip(&format!("shop/base/{label}/data/pg_xact/0000"), 190);
    let run = repository.run("table", &[]);
    assert_eq!(
        run.assert_says("pg_xact/0000").assert_says("has changed since the backup").status,
        1
    );
}

#[test]
fn a_backup_that_expires_while_it_is_read_is_not_damaged() {
    let repository = Repository::unpack("pgbackrest-zst");
    let input = pgscan::Input::open(&repository.path).unwrap();
    repository.sh("rm -r backup/shop/2*");
    let job = pgscan::Job::new(&input);
    for error in [job.index().unwrap_err(), job.verify(&Default::default()).unwrap_err()] {
        assert!(error.to_string().contains("removed while it was being read"), "{error}");
    }
}
