//! `verify --all` must give each backup the verdict that it gets by itself.

use serde_json::Value;

use super::answers::Repository;
use super::{PGBACKREST_FULL, WALG_FULL, run};

/// Returns the names of the checks that have failed.
fn failed(verdict: &Value) -> Vec<&str> {
    let checks = verdict["checks"].as_object().unwrap().iter();
    checks.filter(|(_, it)| it["result"] == "failed").map(|(name, _)| &**name).collect()
}

/// Asserts that exactly these backups are damaged, oldest first.
#[track_caller]
fn assert_damaged(repository: &Repository, expected: [bool; 3]) {
    let all = repository.run("verify", &["--all"]);
    let (document, labels) = (all.json(), repository.labels());
    let is_damaged = expected.contains(&true);
    assert_eq!(
        (all.status, failed(&document).is_empty()),
        (is_damaged.into(), !is_damaged),
        "{}",
        all.stderr
    );
    assert_eq!(document["backups"].as_array().unwrap().len(), 3);
    for (at, label) in labels.into_iter().enumerate() {
        let (verdict, alone) =
            (&document["backups"][at], repository.run("verify", &["--backup", label]));
        assert_eq!(
            (&verdict["label"], alone.status != 0),
            (&label.into(), expected[at]),
            "{}",
            alone.stderr
        );
        assert_eq!(verdict["damaged"].as_array().unwrap().is_empty(), !expected[at], "{label}");
        if alone.status != 2 {
            let alone = alone.json();
            assert_eq!(
                (failed(verdict), &verdict["recoverable"]),
                (failed(&alone), &alone["recoverable"])
            );
        }
        assert!(at == 2 || all.stderr.contains(&format!("backup {label})")) == expected[at]);
    }
}

/// Changes a tuple in block 3 of a file, which no backup's WAL replaces.
fn rot(file: &str) -> String {
    format!("it=$(ls {file}); printf rot | dd of=$it bs=1 seek=30000 conv=notrunc status=none")
}

#[test]
fn a_gap_or_a_lost_segment_concerns_the_backups_before_it() {
    let repository = Repository::unpack("pgbackrest-zst");
    assert_damaged(&repository, [false; 3]);
    repository.sh("rm archive/shop/18-1/*/*0005-*");
    assert_damaged(&repository, [true, false, false]);
    // The second backup itself needs this one.
    repository.sh("rm archive/shop/18-1/*/*000A-*");
    assert_damaged(&repository, [true, true, false]);
}

#[test]
fn rot_concerns_every_backup_that_needs_the_file() {
    let repository = Repository::unpack("barman");
    let orders = repository.run("list", &["orders"]).rows();
    let orders = orders.iter().find(|it| it["name"] == "orders").unwrap()["path"].as_str().unwrap();
    repository.sh(&rot(&format!("shop/base/*T095907/data/{orders}")));
    assert_damaged(&repository, [true, false, false]);
    repository.sh(&rot(&format!("shop/base/*T095929/data/{orders}")));
    assert_damaged(&repository, [true; 3]);
}

#[test]
fn a_lost_part_concerns_the_deltas_too() {
    let repository = Repository::unpack("wal-g-lz4");
    repository.sh(&format!("rm {WALG_FULL}/tar_partitions/backup_label.tar.lz4"));
    assert_damaged(&repository, [true; 3]);
}

#[test]
fn a_backup_that_cannot_be_opened_does_not_stop_the_others() {
    let repository = Repository::unpack("pgbackrest-gz-aes");
    repository.sh("rm backup/shop/*D/backup.manifest*");
    assert_damaged(&repository, [false, true, false]);
}

#[test]
fn an_older_base_backup_that_is_broken_is_not_taken_for_unfinished() {
    let repository = Repository::unpack("barman");
    repository
        .sh("mkdir week; cd week; for day in 1 2 3; do cp -a ../shop/base/*T095929/data $day; done
         rm 1/global/pg_control 2/global/pg_control 2/backup_manifest");
    let found = run("verify", &repository.path.join("week"), &["--all", "--wal=off", "orders"]);
    found.assert_says("the backup 1 cannot be opened").assert_says("the backup 2 is not finished");
    assert_eq!((found.status, found.json()["backups"].as_array().unwrap().len()), (1, 2));
}

#[test]
fn a_changed_relation_is_checked_in_each_backup() {
    let repository = Repository::unpack("barman");
    let all = repository.run("verify", &["--all", "orders"]).json();
    let blocks_alone = |label| {
        let alone = repository.run("verify", &["--backup", label, "orders"]).json();
        alone["io"]["blocks"].as_u64().unwrap()
    };
    for backup in all["backups"].as_array().unwrap() {
        let label = backup["label"].as_str().unwrap();
        let alone = repository.run("verify", &["--backup", label, "orders"]).json();
        assert_eq!(backup["omissions"], alone["omissions"], "{label}");
    }
    let blocks: u64 = repository.labels().into_iter().map(blocks_alone).sum();
    assert!(all["io"]["blocks"].as_u64().unwrap() > blocks * 9 / 10);
}

#[test]
fn an_unchanged_relation_is_read_once() {
    let repository = Repository::unpack("barman");
    // The incremental backup has not changed the catalogs of this database.
    let blocks = |args: &[&str]| {
        let run = repository.run("verify", &[&["-d", "template0", "pg_proc"], args].concat());
        run.json()["io"]["blocks"].as_u64().unwrap()
    };
    // The oldest backup shares no file with the other two.
    assert!(blocks(&["--all"]) < 5 * blocks(&[]) / 2);
}

#[test]
fn the_path_must_be_a_repository() {
    let repository = Repository::unpack("pgbackrest-zst");
    let one = run("verify", &repository.path.join(PGBACKREST_FULL), &["--all", "orders"]);
    assert_eq!(one.assert_succeeded().json()["backups"].as_array().unwrap().len(), 1);
    run("verify", &testkit::fixtures::path("sample"), &["--all"])
        .assert_could_not_run("holds no backups");
}
