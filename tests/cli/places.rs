//! How a single file's cluster is found from the file's location, and the messages for files of the
//! wrong kind.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use serde_json::Value;
use testkit::fixtures;
use testkit::runner::Run;

use crate::support::{Copy, PGSCAN, json, plain};

#[test]
fn a_file_without_its_cluster_needs_its_version() {
    let copy = Copy::new(17, "random");
    let lone = copy.root.with_file_name("orders_pkey.bin");
    fs::rename(&copy.file, &lone).unwrap();

    let guessed = json(&lone, &[]);
    guessed.assert_not_verified("assuming PostgreSQL 19");
    assert_eq!(guessed.json()["cluster"], Value::Null);
    assert_eq!(guessed.json()["warnings"].as_array().unwrap().len(), 1);
    assert_ne!(
        guessed.row()["avg_leaf_density"],
        copy.fixture.relation("random").float("avg_leaf_density")
    );

    let told = json(&lone, &["--pg-version", "17", "--checksums", "on"]);
    assert_eq!(told.assert_equals_server(&copy.fixture, "random").stderr, "");

    fs::rename(copy.control(), lone.with_file_name("pg_control")).unwrap();
    assert_eq!(json(&lone, &[]).assert_equals_server(&copy.fixture, "random").stderr, "");
}

#[test]
fn a_file_without_its_cluster_has_the_checksums_verified_that_it_carries() {
    // The fixture of PostgreSQL 16 has no checksums.
    for (major, status) in [(17, 4), (16, 0)] {
        let copy = Copy::new(major, "random");
        fs::remove_file(copy.control()).unwrap();
        let verify = |args: &[&str]| testkit::runner::as_json("verify", &copy.file, args);
        assert_eq!(verify(&["--quiet"]).assert_succeeded().stderr, "");
        // This byte is in the free space of a leaf.
        copy.patch(2 * 8192 + 1700, &[1]);
        let run = verify(&["--quiet"]);
        assert_eq!((run.status, run.stderr.contains("wrong checksum")), (status, status == 4));
        let reason = &run.json()["checks"]["page_checksums"]["reason"];
        assert_eq!(reason, "no control file says whether the cluster has them");
        assert_eq!(verify(&["--checksums=off"]).status, 0);
    }
}

#[test]
fn the_cluster_is_found_through_relative_paths_links_and_tablespaces() {
    let copy = Copy::new(15, "random");
    let check = |run: Run| {
        assert_eq!(
            run.assert_equals_server(&copy.fixture, "random").json()["cluster"]["version"],
            15
        )
    };
    let name = copy.file.file_name().unwrap();
    let mut from_beside = Command::new(PGSCAN);
    from_beside.current_dir(copy.file.parent().unwrap()).arg("index").arg(name);
    check(Run::of(from_beside.args(["--format", "json"])));

    let link = copy.root.with_file_name("link");
    symlink(&copy.file, &link).unwrap();
    check(json(&link, &[]));

    let tablespace = copy.root.with_file_name("tablespace");
    let inside = std::path::Path::new("PG_15_202209061/5").join(name);
    fs::create_dir_all(tablespace.join(&inside).parent().unwrap()).unwrap();
    fs::rename(&copy.file, tablespace.join(&inside)).unwrap();
    fs::create_dir(copy.root.join("pg_tblspc")).unwrap();
    symlink(&tablespace, copy.root.join("pg_tblspc/16500")).unwrap();
    check(json(&copy.root.join("pg_tblspc/16500").join(&inside), &[]));

    let linked = copy.root.join("pg_tblspc/16500/PG_15_202209061/5");
    check(Run::of(from_beside.current_dir(&linked).env("PWD", &linked)));

    json(&tablespace.join(&inside), &[])
        .assert_equals_server(&copy.fixture, "random")
        .assert_says("assuming PostgreSQL 15");
}

#[test]
fn the_control_file_takes_precedence_over_the_options() {
    let fixture = fixtures::for_major(16);
    let path = fixture.path("random");
    json(&path, &["--pg-version", "18"])
        .assert_equals_server(&fixture, "random")
        .assert_says("ignored");
    json(&path, &["--checksums", "on"]).assert_could_not_run("pages have none");

    let copy = Copy::new(16, "random");
    fs::remove_file(copy.control()).unwrap();
    json(&copy.file, &["--checksums", "on"]).assert_could_not_run("pages have none");
}

#[test]
fn an_unusable_control_file_is_reported_and_the_file_is_still_read() {
    let copy = Copy::new(14, "random");
    let mut control = fs::read(copy.control()).unwrap();
    control[100] ^= 1;
    fs::write(copy.control(), control).unwrap();
    json(&copy.file, &[]).assert_equals_server(&copy.fixture, "random").assert_says("CRC");

    copy.set_control(8, 1100);
    json(&copy.file, &[])
        .assert_equals_server(&copy.fixture, "random")
        .assert_says("from PostgreSQL 11");
}

#[test]
fn a_copy_that_was_not_shut_down_is_not_consistent() {
    let (running, backup) = (Copy::new(18, "random"), Copy::new(18, "random"));
    running.set_control(16, 6);
    fs::write(backup.root.join("backup_label"), "").unwrap();
    for (copy, words) in [(running, "in production"), (backup, "base backup")] {
        json(&copy.file, &["--quiet"]).assert_not_verified(words);
        let run = json(&copy.file, &["--wal=off"]);
        run.assert_equals_server(&copy.fixture, "random").assert_says(words);
        assert_eq!(run.json()["cluster"]["consistent"], false);
    }
}

#[test]
fn the_time_of_a_backup_is_its_start_time() {
    let copy = Copy::new(18, "random");
    let as_of = || json(&copy.file, &[]).json()["cluster"]["as_of"].take();
    let checkpoint = as_of();
    for (start, expected) in [
        ("02:00:07 UTC", "2026-01-31T02:00:07Z".into()),
        ("07:45:07 +0545", "2026-01-31T02:00:07Z".into()),
        ("02:00:07 -03", "2026-01-31T05:00:07Z".into()),
        ("02:00:07 IST", checkpoint),
    ] {
        fs::write(copy.root.join("backup_label"), format!("START TIME: 2026-01-31 {start}\n"))
            .unwrap();
        assert_eq!(as_of(), expected);
    }
}

#[test]
fn a_file_with_a_date_as_its_suffix_is_not_a_segment() {
    let copy = Copy::new(18, "random");
    fs::copy(&copy.file, copy.segment(20_260_131)).unwrap();
    for segment in [0, 20_260_131] {
        json(&copy.segment(segment), &[]).assert_equals_server(&copy.fixture, "random");
    }
}

#[test]
fn a_file_of_the_wrong_kind_is_identified() {
    let copy = Copy::new(18, "random");
    copy.cut_into_segments(4);
    let first = copy.file.display().to_string();
    plain(&copy.segment(1), &[])
        .assert_could_not_run("segment 1")
        .assert_says(&format!("{first},"));
    plain(&copy.control(), &[]).assert_could_not_run("control file of a PostgreSQL 18");
    plain(&copy.root, &[]).assert_could_not_run("pg_filenode.map");

    let table = copy.fixture.path("table");
    plain(&table, &[]).assert_could_not_run("file of a table").assert_says("pg_relation_filepath");
    for (suffix, what) in [("_fsm", "free space map"), ("_vm", "visibility map")] {
        let fork = format!("{}{suffix}", table.display());
        plain(fork.as_ref(), &[])
            .assert_could_not_run(what)
            .assert_says(&format!("{}\n", table.display()));
    }
}
