//! Checks that the archives of `pg_basebackup --format=tar` give the same results as the same
//! backup after unpacking.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;
use testkit::{Cluster, Copied, MAJORS};

const COMMANDS: [&str; 5] = ["list", "index", "table", "verify", "report"];
const SEGMENT_BLOCKS: u64 = 131_072;

/// All versions are in one test, so that only one large backup is on the disk at a time.
#[test]
#[ignore = "needs PostgreSQL 12 to 19: see scripts/install-postgres"]
fn backups_equal_their_unpacked_copies() {
    MAJORS.into_iter().filter(|&major| testkit::is_selected(major)).for_each(back_up_in_every_way);
}

fn back_up_in_every_way(major: u32) {
    println!("PostgreSQL {major}");
    let mut cluster = Cluster::builder(major).checksums(true).start();
    cluster.create_tablespace("fast");
    cluster.sql(
        "CREATE TABLE padded (k int PRIMARY KEY);
         INSERT INTO padded SELECT generate_series(2, 40000, 2);
         CREATE TABLE moved (k int PRIMARY KEY USING INDEX TABLESPACE fast) TABLESPACE fast;
         INSERT INTO moved SELECT generate_series(1, 20000);
         DELETE FROM moved WHERE k % 3 = 0;
         CREATE UNLOGGED TABLE unlogged (k int PRIMARY KEY);
         VACUUM FULL pg_class, pg_index, pg_database;",
    );
    let mut compressions = vec![&["--gzip", "--compress=1"][..]];
    compare(&cluster, &["--wal-method=fetch", "--write-recovery-conf"]);
    // PostgreSQL 15 leaves an in-place tablespace out of a backup in tar format.
    if major >= 16 {
        cluster.sql(
            "SET allow_in_place_tablespaces = on;
             CREATE TABLESPACE in_place LOCATION '';
             CREATE TABLE within TABLESPACE in_place AS SELECT generate_series(1, 1000);",
        );
    }
    if major < 15 {
        compare(&cluster, &["--gzip", "--compress=1"]);
    } else {
        let built_with =
            cluster.sql("SELECT enumvals FROM pg_settings WHERE name = 'wal_compression'");
        compare(&cluster, &["--compress=server-gzip:1"]);
        for (method, arguments) in [("lz4", &["--compress=lz4"]), ("zstd", &["--compress=zstd"])] {
            if built_with.contains(method) {
                compare(&cluster, &[&format!("--compress=server-{method}")]);
                compressions.push(arguments);
            } else {
                testkit::skip(&format!("{method} on PostgreSQL {major}"), "the server lacks it");
            }
        }
    }
    compare_with_two_segments(&mut cluster, &compressions);
}

/// Compares an index that has two segments. The server is idle, so one unpacked backup can serve as
/// the reference for all compression methods, and the gigabyte is written only twice.
fn compare_with_two_segments(cluster: &mut Cluster, compressions: &[&[&str]]) {
    // VACUUM has not marked the zero pages as reusable, so these splits extend the second segment.
    cluster.append_zero_pages("padded_pkey", SEGMENT_BLOCKS);
    cluster.sql("INSERT INTO padded SELECT generate_series(1, 40000, 2)");
    let plain = back_up(cluster, &[]);
    let expected = run("index", &unpack_all(&plain));
    let index = rows(&expected).iter().find(|row| row["name"] == "padded_pkey").unwrap();
    assert!(index["index_size"].as_u64() > Some(SEGMENT_BLOCKS * 8192), "{index}");
    assert_same_rows(&run("index", &plain.path), &expected, "no compression");
    drop(plain);
    for arguments in compressions {
        let found = run("index", &back_up(cluster, arguments).path);
        assert_same_rows(&found, &expected, &arguments.join(" "));
    }
}

fn back_up(cluster: &Cluster, arguments: &[&str]) -> Copied {
    cluster.base_backup(&[&["--format=tar", "--wal-method=none"], arguments].concat())
}

fn compare(cluster: &Cluster, arguments: &[&str]) {
    let backup = back_up(cluster, arguments);
    let unpacked = unpack_all(&backup);
    for command in COMMANDS {
        let [found, expected] = [&backup.path, &unpacked].map(|path| run(command, path));
        assert_same_rows(&found, &expected, &format!("{command} {arguments:?}"));
        assert!(found == expected, "{command} {arguments:?}: {}", found["warnings"]);
    }
}

fn rows(document: &Value) -> &[Value] {
    document["relations"].as_array().unwrap()
}

fn assert_same_rows(found: &Value, expected: &Value, about: &str) {
    let (found, expected) = (rows(found), rows(expected));
    assert!(expected.iter().any(|row| row["tablespace"] == "fast" && row["status"] == "ok"));
    assert_eq!(found.len(), expected.len(), "{about}");
    found.iter().zip(expected).for_each(|(found, expected)| assert_eq!(found, expected, "{about}"));
}

/// Unpacks all archives of a backup, and returns the data directory.
pub fn unpack_all(backup: &Copied) -> PathBuf {
    let unpacked = backup.home().join("unpacked");
    for file in fs::read_dir(&backup.path).unwrap().map(|it| it.unwrap().path()) {
        match file.file_name().unwrap().to_str().unwrap().split_once(".tar") {
            Some(("base", suffix)) => unpack(&file, suffix, &unpacked),
            Some(("pg_wal", _)) | None => {}
            Some((oid, suffix)) => unpack(&file, suffix, &unpacked.join("pg_tblspc").join(oid)),
        }
    }
    // There is no manifest before PostgreSQL 13.
    _ = fs::copy(backup.path.join("backup_manifest"), unpacked.join("backup_manifest"));
    unpacked
}

fn unpack(archive: &Path, suffix: &str, into: &Path) {
    fs::create_dir_all(into).unwrap();
    let mut tar = Command::new("tar");
    tar.arg("-xf").arg(archive).arg("-C").arg(into).args(match suffix {
        "" => None,
        ".gz" => Some("-Igzip"),
        ".lz4" => Some("-Ilz4"),
        ".zst" => Some("-Izstd"),
        _ => panic!("{}", archive.display()),
    });
    assert!(tar.status().unwrap().success(), "{tar:?}");
}

/// Runs a command that must succeed. Removes from its JSON what may differ between an archive and a
/// directory: the I/O counters, and the paths in warnings.
fn run(command: &str, path: &Path) -> Value {
    let mut document = crate::whole::run(command, path, &["--wal=off"]);
    document["io"].take();
    for warning in document["warnings"].as_array_mut().unwrap() {
        let parts = warning.as_str().unwrap().split(": ").filter(|part| !part.starts_with('/'));
        *warning = parts.collect::<Vec<_>>().into();
    }
    document
}
