//! Copies that need a particular history, each judged by a server.

use std::fs;
use std::path::Path;

use testkit::hot_backup::{self, Backup, HotCopy};
use testkit::process::sh;
use testkit::runner::{Run, as_json, pgscan};
use testkit::{Cluster, Copied};

use super::{BLOCK, writable, zero_blocks};

const TABLE: &str = "CREATE TABLE t (id int PRIMARY KEY, s text);
    INSERT INTO t SELECT g, md5(g::text) FROM generate_series(1, 100000) g;";

crate::test_each_major!(copies_with_a_history: pg13 13, pg18 18, pg19 19);

fn copies_with_a_history(major: u32) {
    lost_pages_are_not_bloat(major);
    a_few_lost_pages_are_found_in_any_format(major);
    what_a_backup_cannot_hold_stops_the_server(major);
    rows_on_a_zeroed_status_page_are_unknown(major);
    pages_of_the_original_do_not_belong_to_the_copy(major);
    unlogged_extension_is_no_loss(major);
    a_record_that_cannot_be_applied_fails_the_wal_check(major);
    a_backup_that_lost_its_label_is_damaged(major);
    a_newer_backup_counts(major);
}

fn path_of(cluster: &Cluster, name: &str) -> String {
    cluster.sql(&format!("SELECT pg_relation_filepath('{name}')"))
}

#[track_caller]
fn assert_silent(copy: &Path) {
    for command in ["verify", "table", "index", "report"] {
        let run = pgscan(command, copy, &["--quiet"]);
        assert_eq!((run.status, &*run.stderr), (0, ""), "{command}");
    }
}

#[track_caller]
fn assert_no_rewrite(copy: &Path, status: i32) -> Run {
    let run = as_json("report", copy, &["postgres.public.t"]);
    assert_eq!(run.status, status, "{}", run.stderr);
    assert!(run.rows().iter().all(|row| row["rewrite_sql"].is_null() && row["sql"].is_null()));
    run
}

fn lost_pages_are_not_bloat(major: u32) {
    let mut cluster = hot_backup::start(major, true, &[]);
    cluster.sql(&format!("{TABLE} VACUUM t"));
    let path = path_of(&cluster, "t");

    // Replay pads the file with zeros up to the last block, which the WAL has.
    let backup = Backup::start(&cluster);
    let copy = HotCopy::of_files(&cluster);
    cluster.sql("INSERT INTO t VALUES (0)");
    copy.add_label(&backup.stop());
    copy.add_wal(&cluster);
    assert_silent(&copy.path);
    writable(&copy.path.join(&path)).set_len(100 * BLOCK).unwrap();
    assert_no_rewrite(&copy.path, 1)
        .assert_says("block 100: the page is all zeros, but its visibility map");

    // The manifest agrees with pages that were lost before the backup.
    cluster.stop();
    zero_blocks(&cluster.data_dir().join(&path), 200..500);
    cluster.start();
    assert_eq!(cluster.sql("SET enable_indexonlyscan = off; SELECT count(*) FROM t"), "64001");
    for format in ["-Fp", "-Ft -z"] {
        let backup = cluster.base_backup(&Vec::from_iter(format.split(' ')));
        assert_no_rewrite(&backup.path, 1).assert_says("block 200: the page is all zeros");
        assert_eq!(pgscan("verify", &backup.path, &["--quiet"]).status, 1);
    }
}

/// Each loss is small enough to pass for unused pages, and only the index can tell the difference.
fn a_few_lost_pages_are_found_in_any_format(major: u32) {
    let mut cluster = hot_backup::start(major, true, &[]);
    cluster.sql(&TABLE.replace("s text);", "s text) WITH (autovacuum_enabled = off);"));
    let file = cluster.data_dir().join(path_of(&cluster, "t"));
    let index = cluster.data_dir().join(path_of(&cluster, "t_pkey"));
    cluster.stop();
    let sound = fs::read(&file).unwrap();
    let end = sound.len() as u64 / BLOCK;
    for (zeroed, kept, message) in [
        (end - 3..end, end, "the page is all zeros, but the index postgres.public.t_pkey"),
        (10..12, end, "block 10: the page is all zeros, but the index postgres.public.t_pkey"),
        (0..0, end - 2, "the table is truncated"),
    ] {
        fs::write(&file, &sound[..(kept * BLOCK) as usize]).unwrap();
        zero_blocks(&file, zeroed.clone());
        cluster.start();
        for format in ["-Fp", "-Ft -z"] {
            let backup = cluster.base_backup(&Vec::from_iter(format.split(' ')));
            assert_no_rewrite(&backup.path, 1).assert_says(message);
            assert_eq!(pgscan("verify", &backup.path, &["--quiet"]).assert_says(message).status, 1);
            assert_eq!(as_json("table", &backup.path, &["t"]).assert_says(message).status, 1);
            if format == "-Fp" {
                assert_eq!(as_json("scan", &backup.path, &["t"]).assert_says(message).status, 1);
            }
        }
        assert_eq!(
            cluster.sql("SET enable_indexonlyscan = off; SELECT count(*) < 100000 FROM t"),
            "t"
        );
        cluster.stop();
        // Since PostgreSQL 19, a query can set bits in the visibility map.
        sh(cluster.data_dir(), &format!("rm -f {}_vm", file.display()));
    }
    zero_blocks(&file, 10..12);
    writable(&index).set_len(BLOCK * 3 / 2).unwrap();
    as_json("table", cluster.data_dir(), &["t"]).assert_not_verified("because it is damaged");
}

fn what_a_backup_cannot_hold_stops_the_server(major: u32) {
    let cluster = Cluster::builder(major).start();
    let refusal = |copy: &Copied| copy.try_query(cluster.installation(), "SELECT 1").unwrap_err();

    // The result is the same if the file is a link, which `pg_basebackup` skips.
    let (hba, moved) = (cluster.data_dir().join("pg_hba.conf"), cluster.data_dir().join("../hba"));
    fs::rename(&hba, &moved).unwrap();
    let backup = cluster.base_backup(&[]);
    fs::rename(&moved, &hba).unwrap();
    pgscan("verify", &backup.path, &["--quiet"])
        .assert_not_verified("pg_hba.conf: the file is missing");
    assert!(refusal(&backup).contains("pg_hba.conf"));

    // `cp -L` makes a directory of a tablespace's link.
    cluster.create_tablespace("fast");
    let backup = cluster.base_backup(&[]);
    assert_silent(&backup.path);
    sh(&backup.path, "mv pg_tblspc links && cp -RpL links pg_tblspc && rm -r links");
    let run = pgscan("verify", &backup.path, &["--quiet"]);
    assert_eq!(run.assert_says("needs a link").status, 1);
    assert!(refusal(&backup).contains("unexpected directory entry"));
}

fn rows_on_a_zeroed_status_page_are_unknown(major: u32) {
    let mut cluster = hot_backup::start(major, true, &[]);
    let burn =
        "DO $$ BEGIN FOR i IN 1..33000 LOOP PERFORM txid_current(); COMMIT; END LOOP; END $$;";
    cluster.sql(&format!("CREATE TABLE t (id int, s text); VACUUM FREEZE; {burn}"));
    cluster.sql("INSERT INTO t SELECT g, repeat('x', 100) FROM generate_series(1, 20000) g");
    // This commit is on the same page, so after replay that page is not all zeros.
    let backup = Backup::start(&cluster);
    let hot = HotCopy::of_files(&cluster);
    cluster.sql("CREATE TABLE other ()");
    hot.add_label(&backup.stop());
    hot.add_wal(&cluster);
    cluster.stop();
    let stopped = Copied::of(cluster.data_dir());
    for copy in [&hot.path, &stopped.path] {
        assert_silent(copy);
        zero_blocks(&copy.join("pg_xact/0000"), 1..2);
        let run = as_json("table", copy, &["postgres.public.t"]);
        assert_eq!((run.status, run.rows()[1]["unknown_rows"].as_u64()), (4, Some(20_000)));
        assert_no_rewrite(copy, 4);
        let run = pgscan("verify", copy, &["--quiet"]);
        assert_eq!(run.assert_says("pg_xact/0000: block 1: the page is all zeros").status, 4);
    }
    let rows = stopped.try_query(cluster.installation(), "SELECT count(*) FROM t");
    assert_eq!(rows.unwrap(), "0", "the server should take the rows for dead");
}

fn pages_of_the_original_do_not_belong_to_the_copy(major: u32) {
    let mut cluster = Cluster::builder(major).start();
    cluster.create_tablespace("fast");
    cluster.sql(&format!("SET default_tablespace = fast; {TABLE} VACUUM t"));
    cluster.stop();
    let copy = Copied::of(cluster.data_dir());
    pgscan("verify", &copy.path, &["--quiet"]).assert_not_verified("the original cluster's files");
    // Without this file, nothing names the original.
    fs::remove_file(copy.path.join("postmaster.opts")).unwrap();
    cluster.start();
    cluster.sql("DELETE FROM t WHERE id % 2 = 0; VACUUM t");
    cluster.stop();
    for line in [
        "table t",
        "table t --sample=100",
        "index t",
        "report t",
        "scan t",
        "scan t --index=t_pkey",
        "verify",
    ] {
        let words = Vec::from_iter(line.split(' '));
        let run = as_json(words[0], &copy.path, &words[1..]);
        assert_eq!(run.assert_says("but the copy ends at").status, 1, "{line}");
        let has_figures = |row: &serde_json::Value| {
            ["tuple_count", "leaf_pages", "rows", "estimated_live_rows"]
                .iter()
                .any(|it| row[it].as_u64() > Some(0))
        };
        assert!(!run.rows().iter().any(has_figures), "{line}: {}", run.stdout);
    }
}

/// `COPY` extends a table by more pages than it fills, and `ANALYZE` counts them in `relpages`.
fn unlogged_extension_is_no_loss(major: u32) {
    let cluster = hot_backup::start(major, true, &[]);
    let mut standby = cluster.base_backup(&[]);
    let backup = Backup::start(&cluster);
    let copy = HotCopy::of_files(&cluster);
    cluster.sql(
        "CREATE TABLE t (id int); CREATE TABLE indexed (id int PRIMARY KEY);
         COPY t FROM PROGRAM 'seq 300000'; COPY indexed FROM PROGRAM 'seq 300000'; ANALYZE",
    );
    copy.add_label(&backup.stop());
    copy.add_wal(&cluster);
    assert_silent(&copy.path);
    let size = as_json("table", &copy.path, &["t"]).row()["size"].as_u64().unwrap();
    let expected: u64 = cluster.sql("SELECT pg_relation_size('t')").parse().unwrap();
    assert_eq!(size < expected, major >= 16, "the case has not occurred");

    // The standby replays all that and a DROP TABLE, and stops without writing its catalogs.
    cluster.sql("CREATE TABLE dropped (k int); CHECKPOINT");
    standby = follow(&cluster, standby, "CHECKPOINT");
    cluster.sql("DROP TABLE dropped");
    standby = follow(&cluster, standby, "");
    assert_silent(&standby.path);
    sh(&standby.path, "rm pg_wal/0*");
    pgscan("verify", &standby.path, &["--quiet"]).assert_not_verified("--wal-dir");
    // So even here a missing file proves no damage. But `--wal off` does not accept it.
    pgscan("verify", &standby.path, &["--quiet", "--wal=off"])
        .assert_not_verified("public.dropped: it has no file");
}

/// Lets a copy replay all of the cluster's WAL as a standby, runs `script` there, and stops it.
fn follow(primary: &Cluster, copy: Copied, script: &str) -> Copied {
    let lsn = primary.sql("SELECT pg_current_wal_flush_lsn()");
    fs::write(copy.path.join("standby.signal"), "").unwrap();
    let socket = primary.sql("SHOW unix_socket_directories");
    let mut standby = Cluster::builder(primary.installation().major())
        .persistent(copy.home())
        .setting("max_prepared_transactions", "10")
        .setting("bgwriter_lru_maxpages", "0")
        .setting("primary_conninfo", &format!("host={socket} user=postgres"))
        .start();
    standby.wait_until(&format!("pg_last_wal_replay_lsn() >= '{lsn}'"));
    standby.sql(script);
    standby.stop();
    copy
}

fn a_record_that_cannot_be_applied_fails_the_wal_check(major: u32) {
    let mut cluster = hot_backup::start(major, false, &[("full_page_writes", "off")]);
    cluster.sql(&format!("{TABLE} CHECKPOINT; DELETE FROM t WHERE id = 1"));
    let path = path_of(&cluster, "t");
    cluster.crash();
    let copy = Copied::of(cluster.data_dir());
    zero_blocks(&copy.path.join(path), 0..1);
    let run = as_json("verify", &copy.path, &[]);
    assert_eq!((run.status, run.json()["checks"]["wal"]["result"].as_str()), (1, Some("failed")));
    let query = "SET enable_indexonlyscan = off; SELECT count(*) < 99999 FROM t";
    assert_eq!(copy.try_query(cluster.installation(), query).unwrap(), "t", "rows should be lost");
}

fn a_backup_that_lost_its_label_is_damaged(major: u32) {
    let cluster = hot_backup::start(major, true, &[]);
    cluster.sql("CREATE TABLE t AS SELECT 1 AS k");
    let backup = Backup::start(&cluster);
    let copy = HotCopy::of_files(&cluster);
    cluster.sql("INSERT INTO t VALUES (2); CHECKPOINT");
    // Like `pg_basebackup`, take the control file last, and leave out `postmaster.opts`.
    let control = cluster.data_dir().join("global/pg_control");
    fs::copy(control, copy.path.join("global/pg_control")).unwrap();
    fs::remove_file(copy.path.join("postmaster.opts")).unwrap();
    backup.stop();
    copy.add_wal(&cluster);
    let run = pgscan("verify", &copy.path, &["--quiet"]);
    assert_eq!(run.assert_says("backup_label: it is missing").status, 1);
    let rows = Copied::of(&copy.path).try_query(cluster.installation(), "SELECT count(*) FROM t");
    assert_eq!(rows.unwrap(), "1", "the server should lose the second row");
}

fn a_newer_backup_counts(major: u32) {
    let cluster = Cluster::builder(major).start();
    for (format, parts) in [("-Ft", "base.tar"), ("-Fp", "global backup_label")] {
        let folder = tempfile::tempdir().unwrap();
        for day in ["sun", "mon", "tue"] {
            fs::rename(&cluster.base_backup(&[format]).path, folder.path().join(day)).unwrap();
        }
        let verify = |args: &[&str]| pgscan("verify", folder.path(), args);
        // An older backup does not matter.
        sh(&folder.path().join("sun"), &format!("rm -r {parts}"));
        let run = verify(&[]);
        assert!(run.stdout.contains("no damage found in backup tue (0 minutes old)"), "{run:?}");
        assert_eq!((run.status, &*run.stderr), (0, ""));
        // Neither does one that failed before it had a label or a manifest.
        sh(&folder.path().join("sun"), "rm backup_manifest && touch -d 2020-01-01 .");
        let run = verify(&["--quiet"]);
        assert_eq!((run.status, &*run.stderr), (0, ""));
        sh(folder.path(), "rm -r sun");

        sh(&folder.path().join("tue"), &format!("rm -r {parts}"));
        assert_eq!(
            verify(&["--quiet"]).assert_says("tue is newer than mon, but it has lost").status,
            1
        );
        if format == "-Ft" {
            sh(&folder.path().join("tue"), "touch base.tar");
            assert_eq!(verify(&["--quiet"]).assert_says("tue is newer than mon").status, 1);
        }
        // `pg_basebackup` gives the manifest its name last.
        sh(&folder.path().join("tue"), "mv backup_manifest backup_manifest.tmp");
        verify(&["--quiet"]).assert_not_verified("tue is newer than mon, but it is still running");
        let run = verify(&["--quiet", "--backup=mon"]);
        assert_eq!((run.status, &*run.stderr), (0, ""));
    }
}

crate::test_each_major!(a_later_backup_does_not_hide_damage: hidden_pg18 18);

/// The manifests agree with the lost pages, and the incremental backup has newer versions of them.
fn a_later_backup_does_not_hide_damage(major: u32) {
    let mut cluster = Cluster::builder(major).setting("summarize_wal", "on").start();
    cluster.sql(TABLE);
    let (file, folder) =
        (cluster.data_dir().join(path_of(&cluster, "t")), tempfile::tempdir().unwrap());
    cluster.stop();
    let sound = fs::read(&file).unwrap();
    zero_blocks(&file, 0..1);
    cluster.start();
    assert_eq!(cluster.sql("SELECT count(*) FROM t WHERE ctid < '(1,0)'"), "0");
    fs::rename(&cluster.base_backup(&["-Fp"]).path, folder.path().join("1")).unwrap();
    cluster.stop();
    fs::write(&file, sound).unwrap();
    cluster.start();
    cluster.sql("DELETE FROM t WHERE id = 1");
    let prior = format!("--incremental={}/1/backup_manifest", folder.path().display());
    fs::rename(&cluster.base_backup(&["-Fp", &prior]).path, folder.path().join("2")).unwrap();

    let status = |args: &[&str]| pgscan("verify", folder.path(), args).status;
    assert_eq!([status(&["--backup=1"]), status(&["--backup=2"])], [1, 0]);
    let all = pgscan("verify", folder.path(), &["--all"]);
    assert_eq!(all.assert_says("block 0: the page is all zeros").status, 1);
}
