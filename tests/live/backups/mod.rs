//! Compares chains of incremental backups with the output of `pg_combinebackup`.

use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::Command;

use pgscan::datadir::{OpenOptions, WalReplay};
use pgscan::pagefile::ScanOptions;
use testkit::{Cluster, Copied};

use crate::archives::unpack_all;
use crate::whole::run;

const SEGMENT_BLOCKS: u64 = 131_072;

crate::test_each_major!(chains_read_as_their_combination: pg17 17, pg18 18);

/// The changes before each backup: growth, truncation, drops, rewrites, and new databases.
const DAYS: [&str; 3] = [
    "CREATE EXTENSION pgstattuple;
     CREATE TABLE grows (k int PRIMARY KEY, v text);
     CREATE TABLE shrinks (k int PRIMARY KEY USING INDEX TABLESPACE fast) TABLESPACE fast;
     CREATE TABLE regrows (k int); CREATE TABLE dropped (k int); CREATE TABLE rewritten (k int);
     CREATE TABLE padded (k int PRIMARY KEY); CREATE INDEX ON grows USING hash (v);
     INSERT INTO grows SELECT n, md5(n::text) FROM generate_series(1, 30000) n;
     INSERT INTO shrinks SELECT generate_series(1, 50000);
     INSERT INTO regrows SELECT generate_series(1, 50000);
     INSERT INTO dropped SELECT generate_series(1, 5000);
     INSERT INTO rewritten SELECT generate_series(1, 5000);
     INSERT INTO padded SELECT generate_series(2, 40000, 2);
     CREATE DATABASE short_lived; VACUUM;",
    "INSERT INTO grows SELECT n, md5(n::text) FROM generate_series(30001, 33000) n;
     UPDATE grows SET v = 'changed' WHERE k % 2000 = 0;
     DELETE FROM regrows WHERE k > 10000; DELETE FROM shrinks WHERE k > 45000; VACUUM regrows, shrinks;
     DROP TABLE dropped; DROP DATABASE short_lived; CREATE DATABASE copied STRATEGY file_copy;
     CREATE TABLE newer TABLESPACE fast AS SELECT generate_series(1, 20000) AS k;
     INSERT INTO padded SELECT generate_series(1, 20000, 2);",
    "INSERT INTO regrows SELECT generate_series(1, 15000);
     DELETE FROM shrinks WHERE k > 30000 OR k % 5000 = 0; VACUUM shrinks;
     UPDATE grows SET v = 'again' WHERE k % 3000 = 0; UPDATE newer SET k = 0 WHERE k = 7;
     VACUUM FULL rewritten, pg_class; INSERT INTO padded SELECT generate_series(39001, 40000, 2);",
];

fn chains_read_as_their_combination(major: u32) {
    let mut cluster = Cluster::builder(major).setting("summarize_wal", "on").start();
    cluster.create_tablespace("fast");
    let formats = [&["-Ft", "--compress=gzip:1"][..], &["-Ft"], &["-Ft", "--compress=gzip:1"]];
    let (mut plain, mut archived) = (Vec::new(), Vec::new());
    for (day, changes) in DAYS.iter().enumerate() {
        cluster.sql(changes);
        if day == 0 {
            // VACUUM does not mark the zero pages as reusable, so later splits extend the second
            // segment.
            cluster.append_zero_pages("padded_pkey", SEGMENT_BLOCKS);
        }
        plain.push(back_up(&cluster, plain.last(), &[]));
        archived.push(back_up(&cluster, archived.last(), formats[day]));
    }
    // After WAL replay, a chain must give the same statistics as the server.
    let indexes = cluster.indexes();
    cluster.stop();
    for chain in [&plain, &archived] {
        let priors: Vec<_> =
            chain[..2].iter().map(|it| format!("--prior={}", it.path.display())).collect();
        let document = run("index", &chain[2].path, &[&priors[1], &priors[0], "postgres.public.*"]);
        assert_eq!(document["cluster"]["consistent"], true);
        let rows = document["relations"].as_array().unwrap();
        let own = indexes.iter().filter(|index| !index.name.starts_with("pg_"));
        assert_eq!(own.clone().count(), 4);
        for index in own {
            let row = rows.iter().find(|row| row["path"] == index.path.to_str().unwrap()).unwrap();
            let differences = testkit::differences(index.stats.as_ref().unwrap(), row);
            assert!(differences.is_empty(), "{}: {differences:#?}", index.name);
        }
        let verified =
            testkit::runner::as_json("verify", &chain[2].path, &[&priors[0], &priors[1]]);
        // PostgreSQL 17.10 leaves outdated visibility maps in such a chain. A test in
        // `verify/contents.rs` has a restored server confirm that.
        let is_map = |row: &serde_json::Value| {
            major == 17
                && row["problems"]
                    .as_array()
                    .unwrap()
                    .iter()
                    .all(|it| it["kind"] == "visibility_map")
        };
        assert!(
            verified.status <= 1 && verified.damaged().iter().all(is_map),
            "{}",
            verified.stderr
        );
        let checks = verified.json()["checks"].take();
        assert_eq!(checks["manifest"]["result"], "passed", "{checks}");
    }
    let directories: Vec<_> = plain.iter().map(|it| it.path.clone()).collect();
    assert_same_bytes(&plain, &combine(&cluster, &plain[2], &directories));
    drop(plain);
    let unpacked: Vec<_> = archived.iter().map(unpack_all).collect();
    assert_same_bytes(&archived, &combine(&cluster, &archived[2], &unpacked));
}

fn back_up(cluster: &Cluster, prior: Option<&Copied>, arguments: &[&str]) -> Copied {
    let manifest = prior.map(|it| format!("--incremental={}/backup_manifest", it.path.display()));
    cluster.base_backup(&[arguments, manifest.as_deref().as_slice()].concat())
}

fn combine(cluster: &Cluster, newest: &Copied, directories: &[PathBuf]) -> PathBuf {
    let output = newest.home().join("combined");
    let mut combine =
        Command::new(cluster.installation().command("pg_combinebackup").get_program());
    combine.args(["--no-sync", "--no-manifest", "--output"]).arg(&output).args(directories);
    for link in fs::read_dir(directories[2].join("pg_tblspc")).unwrap().map(|it| it.unwrap().path())
    {
        if let Ok(place) = fs::read_link(link) {
            combine.arg(format!("--tablespace-mapping={}={0}-combined", place.display()));
        }
    }
    assert!(combine.status().unwrap().success(), "{combine:?}");
    output
}

/// Asserts that the chain and the combined backup have the same files, with the same bytes.
fn assert_same_bytes(chain: &[Copied], combined: &Path) {
    let options =
        OpenOptions::new().wal(WalReplay::Off).prior(&chain[0].path).prior(&chain[1].path);
    let dir = options.open(&chain[2].path).unwrap();
    let (mut pending, mut files) = (vec![PathBuf::new()], Vec::new());
    while let Some(directory) = pending.pop() {
        let entries = fs::read_dir(combined.join(&directory)).unwrap();
        let mut expected: Vec<_> = entries.map(|entry| entry.unwrap().file_name()).collect();
        let mut found = dir.files().list(&directory).unwrap();
        found.retain(|name| name != "backup_manifest");
        [&mut expected, &mut found].into_iter().for_each(|names| names.sort());
        assert_eq!(found, expected, "{}", directory.display());
        for path in expected.iter().map(|name| directory.join(name)) {
            if combined.join(&path).is_dir() { &mut pending } else { &mut files }.push(path);
        }
    }
    assert!(files.iter().any(|path| path.extension() == Some("1".as_ref())), "no second segment");
    let (large, small): (Vec<_>, Vec<_>) = files
        .into_iter()
        .partition(|path| fs::metadata(combined.join(path)).unwrap().len() > 1 << 20);
    dir.files().prefetch(&small, &ScanOptions::new()).unwrap();
    for path in large.iter().chain(&small) {
        let (span, mut file) =
            (dir.files().find(path).unwrap(), fs::File::open(combined.join(path)).unwrap());
        assert_eq!(span.size(), file.metadata().unwrap().len(), "{}", path.display());
        let mut reader = span.reader(&ScanOptions::new());
        let (mut ours, mut theirs) = (vec![0; 1 << 16], vec![0; 1 << 16]);
        while let len @ 1.. = file.read(&mut theirs).unwrap() {
            reader.read_exact(&mut ours[..len]).unwrap();
            assert!(ours[..len] == theirs[..len], "{}", path.display());
        }
    }
}
