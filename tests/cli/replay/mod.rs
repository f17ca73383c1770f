//! Runs the command on a hot backup, to test where the WAL is found and what happens if it is
//! missing or damaged. The expected figures come from the files that a server recovered from the
//! same backup.

mod limits;
mod missing;
mod mutations;

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use pgscan::pagefile::Lsn;
use serde_json::Value;
use tempfile::TempDir;
use testkit::runner::Run;

use crate::archives::has_programs;
use crate::support::{PGSCAN, writable};

const FIRST: &str = "000000010000000000000003";
const SECOND: &str = "000000010000000000000004";
const HISTORY: &str = "00000002.history";
const SEGMENT_BYTES: u64 = 16 << 20;
const PAGE_BYTES: u64 = 8192;
/// The tables and indexes that the workload changed during the backup.
const CHANGED: &str = "postgres.public.*";

/// The unpacked fixture: `data` is the backup, and `recovered` the server's result.
struct HotBackup(TempDir);

impl HotBackup {
    fn new() -> Self {
        Self(unpack("wal/pg18.tar.zst"))
    }

    /// Turns the backup into one of a standby, whose timeline changed at the start of the second
    /// segment. Replay then needs a history file.
    fn with_timeline_switch() -> Self {
        // The offsets of fields in the control file of PostgreSQL 18.
        const STATE: usize = 16;
        const MIN_RECOVERY_POINT: usize = 136;
        const MIN_RECOVERY_TIMELINE: usize = 144;
        const CRC: usize = 292;
        const IN_ARCHIVE_RECOVERY: u32 = 5;

        let hot = Self::new();
        let end = hot.run("list", "data", &[CHANGED]).json()["cluster"]["replayed_to"].take();
        let end = Lsn::parse(end.as_str().unwrap()).unwrap();
        let mut control = fs::read(hot.path("data/global/pg_control")).unwrap();
        control[STATE..][..4].copy_from_slice(&IN_ARCHIVE_RECOVERY.to_le_bytes());
        control[MIN_RECOVERY_POINT..][..8].copy_from_slice(&end.0.to_le_bytes());
        control[MIN_RECOVERY_TIMELINE..][..4].copy_from_slice(&2_u32.to_le_bytes());
        let crc = crc32c::crc32c(&control[..CRC]);
        control[CRC..][..4].copy_from_slice(&crc.to_le_bytes());
        fs::write(hot.path("data/global/pg_control"), control).unwrap();

        let label = fs::read_to_string(hot.path("data/backup_label")).unwrap();
        fs::write(hot.path("data/backup_label"), label.replace("primary", "standby")).unwrap();
        fs::rename(hot.wal(SECOND), hot.wal("000000020000000000000004")).unwrap();
        fs::write(hot.wal(HISTORY), "1\t0/4000000\tno recovery target specified\n").unwrap();
        hot
    }

    fn wal(&self, name: &str) -> PathBuf {
        self.path("data/pg_wal").join(name)
    }

    /// Runs `table` on the backup, with a minute of CPU time and this much memory.
    fn run_limited(&self, megabytes: u32, args: &[&str]) -> Run {
        let script = format!("ulimit -d {} && ulimit -t 60 && exec \"$@\"", megabytes << 10);
        let mut shell = Command::new("sh");
        shell.args(["-c", &script, "sh", PGSCAN, "table", "data", CHANGED, "--format=json"]);
        Run::of(shell.arg("--jobs=2").args(args).current_dir(self.0.path()))
    }

    fn path(&self, within: &str) -> PathBuf {
        self.0.path().join(within)
    }

    fn sh(&self, script: &str) {
        testkit::process::sh(self.0.path(), script);
    }

    fn run(&self, command: &str, path: &str, args: &[&str]) -> Run {
        let mut pgscan = Command::new(PGSCAN);
        Run::of(pgscan.args([command, path, "--format=json"]).args(args).current_dir(self.0.path()))
    }

    /// Asserts that `path` is replayed without a warning, and gives the same figures as the
    /// recovered files.
    #[track_caller]
    fn assert_exact(&self, command: &str, path: &str, args: &[&str]) {
        let run = self.run(command, path, &[&[CHANGED], args].concat());
        assert_eq!(run.status, 0, "{path}: {}", run.stderr);
        let found = run.json();
        let expected = self.run(command, "recovered", &[CHANGED]).json();
        assert_eq!(found["cluster"]["consistent"], true, "{path}");
        assert!(found["cluster"]["replayed_to"].as_str().unwrap().starts_with("0/40"), "{path}");
        assert!(!run.stderr.contains("WAL") && !run.stderr.contains("backup"), "{}", run.stderr);
        assert!(rows(&expected).len() > 10);
        assert!(rows(&found) == rows(&expected), "{command} {path}");
    }
}

fn unpack(fixture: &str) -> TempDir {
    let (directory, archive) = (tempfile::tempdir().unwrap(), testkit::fixtures::path(fixture));
    testkit::fixtures::unpack(&archive, directory.path());
    directory
}

fn rows(document: &Value) -> &[Value] {
    document["relations"].as_array().unwrap()
}

/// Asserts exit status 1, and a problem of the kind `wal` whose message has these words.
#[track_caller]
fn assert_broken(run: &Run, words: &[&str]) {
    let document = run.json();
    assert_eq!((run.status, &document["cluster"]["consistent"]), (1, &false.into()), "{run:?}");
    let mut problems =
        rows(&document).iter().filter_map(|row| row["problems"].as_array()).flatten();
    let problem = problems.find(|it| it["kind"] == "wal").unwrap_or_else(|| panic!("{run:?}"));
    let message = problem["message"].as_str().unwrap();
    assert!(words.iter().all(|it| message.contains(it)), "{message}");
}

fn flip(file: &Path, at: u64) {
    writable(file).write_all_at(&[fs::read(file).unwrap()[at as usize] ^ 1], at).unwrap();
}

#[test]
fn every_command_sees_the_recovered_cluster_and_changes_nothing() {
    let hot = HotBackup::new();
    // A server needs a link to the tablespace, and the fixture has a directory there.
    hot.sh("mv data/pg_tblspc/16521 space; ln -s ../../space data/pg_tblspc/16521");
    hot.sh("cp -a data original; cp -a space original-space");
    for command in ["list", "index", "table", "report"] {
        hot.assert_exact(command, "data", &[]);
    }
    hot.assert_exact("table", "data", &["--wal=on", "--jobs=1"]);
    let verified = hot.run("verify", "data", &[]);
    assert_eq!(verified.status, 0, "{}", verified.stderr);
    hot.sh("diff -r data original && diff -r space original-space");
}

#[test]
fn wal_is_found_in_archives() {
    if !has_programs(&["tar"]) {
        return;
    }
    let hot = HotBackup::new();
    hot.sh("mkdir fetched streamed
         tar -cf fetched/base.tar -C data .
         tar -cf streamed/base.tar -C data --exclude='pg_wal/0*' .
         cd data/pg_wal; tar -cf ../../streamed/pg_wal.tar 0*");
    for form in ["fetched", "streamed"] {
        hot.assert_exact("table", form, &[]);
        for program in ["gzip", "lz4 -m", "zstd"]
            .into_iter()
            .filter(|it| has_programs(&[it.trim_end_matches(" -m")]))
        {
            hot.sh(&format!(
                "rm -rf packed; cp -r {form} packed; {program} -1 -q packed/*; rm -f packed/*.tar"
            ));
            hot.assert_exact("table", "packed", &[]);
        }
    }

    hot.sh("truncate -s 100000 streamed/pg_wal.tar");
    assert_broken(&hot.run("table", "streamed", &[CHANGED]), &[]);
}

#[test]
#[cfg(feature = "zstd")]
fn much_wal_in_a_compressed_archive_is_not_unpacked_to_temporary_space() {
    if !has_programs(&["tar", "zstd"]) {
        return;
    }
    let hot = HotBackup::new();
    // The segments that replay needs come after 192 MiB of others.
    hot.sh(&format!(
        "mkdir packed; tar -cf packed/base.tar -C data --exclude='pg_wal/0*' .
         cd data/pg_wal; later=$(seq -f 0000000100000000000000%g 10 21); truncate -s 16M $later
         tar -c $later {FIRST} {SECOND} | zstd -1 >../../packed/pg_wal.tar.zst"
    ));
    hot.assert_exact("table", "packed", &[]);
    // The limit is 140 MiB, in blocks of 512 bytes.
    hot.sh(&format!("ulimit -f {}; {PGSCAN} list packed --wal=on", 140 << 11));
}

#[test]
fn wal_is_found_in_another_directory() {
    let hot = HotBackup::new();
    hot.sh("mv data/pg_wal archive");
    hot.assert_exact("table", "data", &["--wal-dir=archive"]);
    // An archive command may compress segments, and pg_receivewal names its last one .partial.
    if has_programs(&["gzip"]) {
        hot.sh(&format!("gzip -1 archive/{FIRST}"));
    }
    hot.sh(&format!("cd archive; mv {SECOND} {SECOND}.partial; touch notes.txt"));
    hot.assert_exact("table", "data", &["--wal-dir=archive"]);
    hot.run("table", "data", &["--wal-dir=nowhere"]).assert_could_not_run("nowhere");
}

#[test]
fn without_wal_the_files_are_read_as_they_are() {
    let hot = HotBackup::new();
    let assert_not_replayed = |args: &[&str], why: &str| {
        let run = hot.run("table", "data", &[&["postgres.public.locked"], args].concat());
        let cluster = run.assert_says("is a base backup").assert_says(why).json()["cluster"].take();
        assert_eq!(
            (&cluster["consistent"], &cluster["replayed_to"]),
            (&false.into(), &Value::Null)
        );
    };
    assert_not_replayed(&["--wal=off"], "switched off");
    hot.sh("rm data/pg_wal/0*");
    assert_not_replayed(&[], "no WAL");
    hot.run("table", "data", &["--wal=on"]).assert_could_not_run("WAL");
}

#[test]
fn damaged_or_incomplete_wal_is_reported_as_damage() {
    let hot = HotBackup::new();
    let [first, second] = [FIRST, SECOND].map(|name| hot.wal(name));
    let table = || hot.run("table", "data", &["postgres.public.locked"]);

    // Damage the CRC of the first record.
    flip(&first, 40 + 20);
    assert_broken(&table(), &[FIRST, "0/3000028", "CRC"]);
    assert_broken(&hot.run("verify", "data", &[]), &[FIRST, "0/3000028"]);
    flip(&first, 40 + 20);

    writable(&second).set_len(8192).unwrap();
    assert_broken(&table(), &[SECOND, "truncated"]);
    fs::remove_file(second).unwrap();
    assert_broken(&table(), &[SECOND, "0/4000000", "missing"]);
}

/// Without its label, the backup looks like a crash copy. Some of its pages are as new as the end
/// of the WAL.
#[test]
fn a_crash_copy_whose_wal_ends_early_is_not_verified() {
    let hot = HotBackup::new();
    hot.sh("rm data/backup_label; cp data/global/pg_control recovered/global; mv data/pg_wal recovered");
    let run = || hot.run("verify", "recovered", &[CHANGED]);
    let whole = run();
    assert_eq!(whole.status, 0, "{}", whole.stderr);
    assert!(!whole.stderr.contains("WAL"), "{}", whole.stderr);

    let control = fs::read(hot.path("data/global/pg_control")).unwrap();
    let checkpoint = u64::from_le_bytes(control[32..40].try_into().unwrap());
    let next_page = (checkpoint % SEGMENT_BYTES + 200).next_multiple_of(PAGE_BYTES);
    flip(&hot.path("recovered/pg_wal").join(SECOND), next_page);
    run().assert_says("more WAL follows").assert_says("newer than the end of the WAL");
    let tables = hot.run("table", "recovered", &[CHANGED]);
    let rows = tables.assert_not_verified("more WAL follows").rows();
    let newer =
        rows.iter().filter(|it| it["reason"].as_str().is_some_and(|it| it.contains("newer")));
    assert!(newer.clone().count() > 0 && newer.clone().all(|it| it["tuple_count"].is_null()));
}

#[test]
fn pages_from_after_the_end_of_the_wal_excuse_only_what_a_server_can_cause() {
    let hot = HotBackup::new();
    hot.sh("rm data/backup_label; cp data/global/pg_control recovered/global; mv data/pg_wal recovered");
    let listed = hot.run("index", "recovered", &[CHANGED]).rows();
    let index = listed.iter().find(|row| row["leaf_pages"].as_u64() > Some(3)).unwrap();
    let file = writable(&hot.path("recovered").join(index["path"].as_str().unwrap()));
    file.write_all_at(&[0; PAGE_BYTES as usize], 2 * PAGE_BYTES).unwrap();
    let run = || hot.run("verify", "recovered", &[CHANGED, "--deep"]);
    assert_eq!(run().json()["checks"]["structure"]["result"], "failed");

    // The WAL now ends soon after the checkpoint, so the zeroed page may not have been written yet.
    let control = fs::read(hot.path("data/global/pg_control")).unwrap();
    let checkpoint = u64::from_le_bytes(control[32..40].try_into().unwrap());
    let wal = writable(&hot.path("recovered/pg_wal").join(SECOND));
    wal.set_len((checkpoint % SEGMENT_BYTES + 200).next_multiple_of(PAGE_BYTES)).unwrap();
    wal.set_len(SEGMENT_BYTES).unwrap();
    let excused = run().assert_not_verified("newer than the end of the WAL").json();
    assert_eq!(excused["cluster"]["consistent"], false);
    for check in ["wal", "structure", "deep"] {
        assert_eq!(excused["checks"][check]["result"], "not_checked", "{check}");
    }

    let stray = hot.path(&format!("recovered/{}.2", index["path"].as_str().unwrap()));
    fs::write(&stray, [0; PAGE_BYTES as usize]).unwrap();
    assert_eq!(run().damaged()[0]["problems"][0]["kind"], "file_length");
    fs::remove_file(stray).unwrap();

    let catalog = writable(&hot.path("recovered/base/1/1259"));
    catalog.write_all_at(&[0xA5; PAGE_BYTES as usize], PAGE_BYTES).unwrap();
    let tables = hot.run("table", "recovered", &[]);
    assert_eq!(
        tables.assert_says("newer than the end of the WAL").damaged()[0]["database"],
        "template1"
    );

    file.write_all_at(&[0xA5; PAGE_BYTES as usize], PAGE_BYTES).unwrap();
    let damaged = run().damaged();
    assert_eq!((damaged.len(), &damaged[0]["name"]), (1, &index["name"]));
    assert_eq!(damaged[0]["problems"][0]["block"], 1);
}

#[test]
fn replayed_files_are_read_with_the_chosen_method_and_caching() {
    if !crate::support::has_strace() {
        return;
    }
    let hot = HotBackup::new();
    let listed = hot.run("list", "data", &["postgres.public.deep"]).rows();
    let file = listed.iter().find(|row| row["name"] == "deep").unwrap()["path"].as_str().unwrap();
    let log = testkit::process::sh(
        hot.0.path(),
        &format!(
            "strace -f -e trace=openat {PGSCAN} table data postgres.public.deep --direct 2>&1"
        ),
    );
    let opens: Vec<_> = log
        .lines()
        .filter(|it| it.contains("openat") && it.contains(&format!("{file}\"")))
        .collect();
    assert!(opens.first().is_some_and(|it| it.contains("O_DIRECT")), "{opens:?}");
    for method in crate::support::methods() {
        hot.assert_exact("table", "data", &["--direct", "--io-method", method]);
    }
}

#[test]
fn a_directory_with_a_running_server_is_not_replayed() {
    let hot = HotBackup::new();
    let data = hot.path("data").canonicalize().unwrap();
    fs::write(data.join("postmaster.pid"), format!("{}\n{}\n", std::process::id(), data.display()))
        .unwrap();
    let run = hot.run("list", "data", &[]);
    assert_eq!(
        run.assert_says("a server is running").json()["cluster"]["replayed_to"],
        Value::Null
    );
}
