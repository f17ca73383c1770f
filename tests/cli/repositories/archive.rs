//! The check of the WAL after a backup's end. The live tests compare its results with real restores.

use std::fs;

use serde_json::Value;
use testkit::runner::Run;

use super::answers::Repository;
use super::run;

const PGBACKREST_WAL: &str = "archive/shop/18-1/0000000100000000";
const BARMAN_WAL: &str = "shop/wals/0000000100000000";

fn archive(run: &Run) -> (i32, Value) {
    (run.status, run.json()["checks"]["archive"]["result"].take())
}

/// The segment in which the last recoverable record starts, within the first 4 GB of WAL.
fn last_segment(run: &Run) -> u64 {
    let lsn = run.json()["recoverable"]["to_lsn"].take();
    pgscan::pagefile::Lsn::parse(lsn.as_str().unwrap()).unwrap().0 >> 24
}

#[test]
fn a_lost_or_cut_segment_is_damage_in_every_repository() {
    for (name, file, segment) in [
        ("pgbackrest-gz-aes", format!("{PGBACKREST_WAL}/*0014-*"), 0x14),
        ("wal-g-lz4", "wal_005/*0017.lz4".to_owned(), 0x17),
        ("barman", format!("{BARMAN_WAL}/*0009"), 0x09),
    ] {
        let repository = Repository::unpack(name);
        let label = repository.labels()[1];
        let verify = |more: &[&str]| {
            repository.run("verify", &[&["orders", "--backup", label], more].concat())
        };
        let sound = verify(&[]);
        assert!(archive(&sound) == (0, "passed".into()) && last_segment(&sound) > segment);
        for (fault, words) in [("truncate -s 99", "cannot get past"), ("rm", "is missing")] {
            repository.sh(&format!("{fault} {file}"));
            let found = verify(&[]);
            assert_eq!(
                (archive(&found), last_segment(&found)),
                ((1, "failed".into()), segment - 1)
            );
            found.assert_says(words).assert_says(&format!("0000000100000000000000{segment:02X}"));
            assert_eq!(found.damaged()[0]["problems"][0]["kind"], "wal_archive");
        }
        for option in ["--no-archive", "--wal=off"] {
            let found = verify(&[option]);
            assert!(
                archive(&found) == (0, "not_checked".into())
                    && found.json()["recoverable"].is_null()
            );
        }
    }
}

#[test]
fn a_segment_that_a_tool_is_still_storing_is_no_gap() {
    let repository = Repository::unpack("pgbackrest-zst");
    let verify = || repository.run("verify", &["orders"]);
    let begin = |segment: &str| {
        repository.sh(&format!(
            "cd {PGBACKREST_WAL}; for it in *{segment}-*; do mv $it $it.pgbackrest.tmp; done"
        ));
    };
    // pgBackRest stores several segments at once.
    begin("0017");
    let found = verify();
    assert_eq!((archive(&found), last_segment(&found)), ((0, "passed".into()), 0x16));
    found.assert_says("000000010000000000000017 is probably still being archived");
    begin("0018");
    assert_eq!((archive(&verify()), &*verify().stderr), ((0, "passed".into()), ""));
    // Under its final name, even the last segment must be whole.
    repository.sh(&format!("truncate -s -9 {PGBACKREST_WAL}/*0016-*"));
    assert_eq!(archive(&verify()), (1, "failed".into()));
}

#[test]
fn a_plain_directory_may_end_in_a_file_that_is_being_written() {
    let repository = Repository::unpack("barman");
    repository.sh(&format!(
        "mkdir wal; for it in 7 8 9 A B; do it=00000001000000000000000$it; gzip -d < {BARMAN_WAL}/$it > wal/$it; done
         mv shop/base/*T095929 backup"
    ));
    let (backup, wal) = (repository.path.join("backup/data"), repository.path.join("wal"));
    let verify = || run("verify", &backup, &["orders", "--wal-dir", wal.to_str().unwrap()]);
    let expect = |script: &str, status, segment| {
        repository.sh(&format!("cd wal; name=00000001000000000000000; {script}"));
        let found = verify();
        assert_eq!(
            (found.status, last_segment(&found)),
            (status, segment),
            "{script}: {}",
            found.stderr
        );
    };
    expect("true", 0, 0x0B);
    // A server's own `pg_wal` has recycled and new files after the end of the WAL.
    expect("cp ${name}7 ${name}C; truncate -s 16M ${name}D", 0, 0x0B);
    expect("truncate -s 8192 ${name}B; truncate -s 16M ${name}B", 0, 0x0B);
    expect("rm ${name}[CD]; truncate -s 1M ${name}B", 0, 0x0A);
    verify().assert_says("still being archived (the segment is truncated");
    expect("mv ${name}B ${name}B.partial", 0, 0x0A);
    expect("cp ${name}9 ../kept; truncate -s 1M ${name}9", 1, 0x08);
    // This is the system identifier.
    expect(
        "cp ../kept ${name}9; printf x | dd of=${name}A bs=1 seek=24 conv=notrunc status=none",
        1,
        0x09,
    );
    verify().assert_says("the segment belongs to another cluster");

    fs::write(wal.join("00000001000000000000000A"), b"\x85\x01\x0C\x03 and more").unwrap();
    verify().assert_not_verified("uses GnuPG");
    repository.sh("mv wal/*7 backup/data/pg_wal; rm wal/*");
    verify().assert_not_verified("has no WAL files");
}

#[test]
fn an_archive_that_cannot_be_opened_does_not_pass() {
    let repository = Repository::unpack("pgbackrest-zst");
    repository.sh(&format!(
        "mkdir wal; zstd -qd {PGBACKREST_WAL}/*0011-* -o wal/000000010000000000000011
         rm archive/shop/archive.info*"
    ));
    let found = repository
        .run("verify", &["orders", "--wal-dir", repository.path.join("wal").to_str().unwrap()]);
    assert_eq!(
        (archive(&found), &found.json()["checks"]["wal"]["result"]),
        ((1, "failed".into()), &"passed".into())
    );
}

#[cfg(feature = "s3")]
#[test]
fn an_upload_that_ends_soon_is_no_gap() {
    use std::sync::atomic::Ordering::Relaxed;
    use std::time::Duration;

    let repository = Repository::unpack("pgbackrest-zst");
    repository.sh(&format!("mv {PGBACKREST_WAL}/*0017-* .."));
    let server = testkit::mock_s3::MockS3::start(repository.home.path(), Default::default());
    let verify = || {
        let mut verify = super::pgscan("verify");
        Run::of(server.configure(&mut verify).args([
            "s3://backups/repository",
            "orders",
            "--format=json",
        ]))
    };
    assert_eq!(archive(&verify()), (1, "failed".into()));
    // The last two requests list the archive and its one folder again.
    let before_waiting = 2 * server.counts.requests.load(Relaxed) - 2;
    std::thread::scope(|scope| {
        let run = scope.spawn(verify);
        while server.counts.requests.load(Relaxed) < before_waiting && !run.is_finished() {
            std::thread::sleep(Duration::from_millis(10));
        }
        repository.sh(&format!("mv ../*0017-* {PGBACKREST_WAL}"));
        run.join().unwrap().assert_succeeded().assert_says("still being archived");
    });
}

#[test]
fn the_verdict_and_the_metrics_have_the_times() {
    let repository = Repository::unpack("pgbackrest-zst");
    let output = |args: &[&str]| {
        let mut verify = super::pgscan("verify");
        Run::of(
            verify
                .arg(&repository.path)
                .args(["orders", "--backup", repository.labels()[1]])
                .args(args),
        )
        .stdout
    };
    // `backup.info` has the first time, and `pg_waldump` shows the second for the last commit.
    let line =
        "Recoverable from 2026-12-26 08:00:46+00 to 2026-12-26 08:00:52+00 on timeline 1. Passed";
    assert!(output(&[]).contains(line), "{}", output(&[]));
    let metrics = output(&["--prometheus", "-"]);
    let metric =
        metrics.lines().find(|it| it.starts_with("pgscan_recoverable_to_timestamp_seconds"));
    assert!(metric.unwrap().ends_with(" 1798272052"), "{metrics}");
}
