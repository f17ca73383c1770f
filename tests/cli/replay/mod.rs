//! A hot backup through the command: where its WAL is found, and what happens if that is absent or
//! damaged. The right figures are those of the files that a server recovered from the same backup.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use crate::support::{PGSCAN, Run, skipped, succeeds, writable};

const FIRST: &str = "000000010000000000000003";
const SECOND: &str = "000000010000000000000004";
/// The tables and indexes that the workload changed during the backup.
const CHANGED: &str = "postgres.public.*";

/// The unpacked fixture: `data` is the backup, and `recovered` the server's result.
struct Hot(TempDir);

impl Hot {
    fn new() -> Self {
        let hot = Self(tempfile::tempdir().unwrap());
        let archive = testkit::fixtures::path("wal/pg18.tar.zst");
        assert!(succeeds(Command::new("tar").arg("-xf").arg(archive).arg("-C").arg(hot.0.path())));
        hot
    }

    fn path(&self, within: &str) -> PathBuf {
        self.0.path().join(within)
    }

    #[track_caller]
    fn sh(&self, script: &str) {
        let run = Run::of(Command::new("sh").args(["-ec", script]).current_dir(self.0.path()));
        assert_eq!(run.status, 0, "{script}: {run:?}");
    }

    fn run(&self, command: &str, path: &str, args: &[&str]) -> Run {
        let mut pgscan = Command::new(PGSCAN);
        Run::of(pgscan.args([command, path, "--format=json"]).args(args).current_dir(self.0.path()))
    }

    /// Asserts that `path` is replayed without a warning, and has the recovered files' figures.
    #[track_caller]
    fn assert_exact(&self, command: &str, path: &str, args: &[&str]) {
        let run = self.run(command, path, &[&[CHANGED], args].concat());
        assert_eq!(run.status, 0, "{path}: {}", run.stderr);
        let (found, mut expected) = (run.json(), self.run(command, "recovered", &[CHANGED]).json());
        for row in expected["relations"].as_array_mut().unwrap() {
            // Most of this index's records are not applied, so its rebuilt size is not called exact.
            if command == "report" && row["name"] == "others_gin" {
                row["approximate"] = true.into();
            }
        }
        assert_eq!(found["cluster"]["consistent"], true, "{path}");
        assert!(found["cluster"]["replayed_to"].as_str().unwrap().starts_with("0/40"), "{path}");
        assert!(!run.stderr.contains("WAL") && !run.stderr.contains("backup"), "{}", run.stderr);
        assert!(rows(&expected).len() > 10);
        assert!(rows(&found) == rows(&expected), "{command} {path}");
    }
}

fn rows(document: &Value) -> &[Value] {
    document["relations"].as_array().unwrap()
}

/// Exit status 1, and a problem of the kind `wal` with these words.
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

fn has(program: &str) -> bool {
    let works = succeeds(Command::new(program).arg("--version"));
    if !works {
        skipped(&format!("WAL compressed with {program}"), "the program is missing");
    }
    works
}

fn flip(file: &Path, at: u64) {
    writable(file).write_all_at(&[fs::read(file).unwrap()[at as usize] ^ 1], at).unwrap();
}

#[test]
fn every_command_sees_the_recovered_cluster_and_changes_nothing() {
    let hot = Hot::new();
    hot.sh("cp -a data original");
    for command in ["list", "index", "table", "report"] {
        hot.assert_exact(command, "data", &[]);
    }
    hot.assert_exact("table", "data", &["--wal=on", "--jobs=1"]);
    let verified = hot.run("verify", "data", &[]);
    assert_eq!(verified.status, 0, "{}", verified.stderr);
    hot.sh("diff -r data original");
}

#[test]
fn wal_is_found_in_archives() {
    let hot = Hot::new();
    hot.sh("mkdir fetched streamed
         tar -cf fetched/base.tar -C data .
         tar -cf streamed/base.tar -C data --exclude='pg_wal/0*' .
         cd data/pg_wal; tar -cf ../../streamed/pg_wal.tar 0*");
    for form in ["fetched", "streamed"] {
        hot.assert_exact("table", form, &[]);
        for program in
            ["gzip", "lz4 -m", "zstd"].into_iter().filter(|it| has(it.trim_end_matches(" -m")))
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
fn wal_is_found_in_another_directory() {
    let hot = Hot::new();
    hot.sh("mv data/pg_wal archive");
    hot.assert_exact("table", "data", &["--wal-dir=archive"]);
    // As pg_receivewal leaves its last segment, and as archive commands compress the others.
    hot.sh(&format!("cd archive; gzip -1 {FIRST}; mv {SECOND} {SECOND}.partial; touch notes.txt"));
    hot.assert_exact("table", "data", &["--wal-dir=archive"]);
    hot.run("table", "data", &["--wal-dir=nowhere"]).assert_could_not_run("nowhere");
}

#[test]
fn without_wal_the_files_are_read_as_they_are() {
    let hot = Hot::new();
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
fn wal_that_is_broken_or_short_is_damage() {
    let hot = Hot::new();
    let [first, second] = [FIRST, SECOND].map(|name| hot.path("data/pg_wal").join(name));
    let table = || hot.run("table", "data", &["postgres.public.locked"]);

    // The CRC of the first record.
    flip(&first, 40 + 20);
    assert_broken(&table(), &[FIRST, "0/3000028", "CRC"]);
    assert_broken(&hot.run("verify", "data", &[]), &[FIRST, "0/3000028"]);
    flip(&first, 40 + 20);

    writable(&second).set_len(8192).unwrap();
    assert_broken(&table(), &[SECOND, "cut short"]);
    fs::remove_file(second).unwrap();
    assert_broken(&table(), &[SECOND, "0/4000000", "missing"]);
}

/// Without its label, the backup looks like a crash copy. Some of its files are as new as the WAL's end.
#[test]
fn a_crash_copy_whose_wal_ends_early_gets_warnings() {
    let hot = Hot::new();
    hot.sh("rm data/backup_label; cp data/global/pg_control recovered/global; mv data/pg_wal recovered");
    let run = || hot.run("verify", "recovered", &[CHANGED]);
    let whole = run();
    assert_eq!(whole.status, 0, "{}", whole.stderr);
    assert!(!whole.stderr.contains("WAL"), "{}", whole.stderr);

    let control = fs::read(hot.path("data/global/pg_control")).unwrap();
    let checkpoint = u64::from_le_bytes(control[32..40].try_into().unwrap());
    let next_page = (checkpoint % (16 << 20) + 200).next_multiple_of(8192);
    flip(&hot.path("recovered/pg_wal").join(SECOND), next_page);
    run().assert_says("more WAL follows").assert_says("WAL is missing");
}

#[test]
fn a_directory_with_a_running_server_is_not_replayed() {
    let hot = Hot::new();
    let data = hot.path("data").canonicalize().unwrap();
    fs::write(data.join("postmaster.pid"), format!("{}\n{}\n", std::process::id(), data.display()))
        .unwrap();
    let run = hot.run("list", "data", &[]);
    assert_eq!(
        run.assert_says("a server is running").json()["cluster"]["replayed_to"],
        Value::Null
    );
}
