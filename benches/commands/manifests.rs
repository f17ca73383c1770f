//! Measures what it costs `index` and `table` to compare the files that they read with the manifest.

use std::fs;
use std::path::{Path, PathBuf};

use lab::cache::State;
use lab::process::{self, checked};
use lab::{Goal, Lab};
use serde_json::Value;
use testkit::Cluster;
use testkit::process::sh;

use crate::repositories::{MAJOR, large_script, prepare};

pub fn measure(lab: &Lab) {
    let (rows, tables) = (lab.size(5000, 0, 9_000_000), lab.size(20, 0, 5000));
    let small = format!(
        "SELECT format('CREATE TABLE t%s (k int PRIMARY KEY, v text);
                        INSERT INTO t%1$s SELECT k, md5(k::text) FROM generate_series(1, 400) k', n)
         FROM generate_series(1, {tables}) n \\gexec"
    );
    let cases = [
        ("one large table".to_owned(), format!("{rows}-plain"), large_script(rows)),
        (format!("{} small tables", lab::short(tables)), format!("{tables}-small-plain"), small),
    ];
    for (case, name, script) in cases {
        let Some(home) = prepare(lab, &name, &script, 1, "--compress-type=none") else { return };
        back_up(&home);
        for (algorithm, goal) in
            [("CRC32C", Some(Goal::Time(1.15))), ("SHA1", None), ("SHA256", None)]
        {
            let listed = home.join(if algorithm == "SHA1" { "repository" } else { algorithm });
            let unlisted = home.join(format!("{algorithm}-unlisted"));
            for command in ["index", "table"] {
                compare(lab, &format!("{case}, {algorithm}"), command, [&listed, &unlisted], goal);
            }
        }
    }
}

/// Each backup gets a twin without a manifest. Its files are hard links, so both read the same pages
/// of the kernel's cache.
fn back_up(home: &Path) {
    if home.join("SHA1-unlisted").exists() {
        return;
    }
    let cluster = Cluster::builder(MAJOR).persistent(home).start();
    for algorithm in ["CRC32C", "SHA256"] {
        let mut backup = cluster.client("pg_basebackup");
        backup.args(["--checkpoint=fast", "--wal-method=none", "--manifest-checksums", algorithm]);
        _ = process::time(backup.arg("--pgdata").arg(home.join(algorithm)));
        sh(home, &format!("cp -al {algorithm} {algorithm}-unlisted"));
        fs::remove_file(home.join(format!("{algorithm}-unlisted/backup_manifest"))).unwrap();
    }
    sh(home, "cp -al repository/backup/shop/latest/pg_data SHA1-unlisted");
}

fn compare(lab: &Lab, case: &str, command: &str, paths: [&PathBuf; 2], goal: Option<Goal>) {
    // WAL replay has its own benchmark.
    const ARGUMENTS: &str = "postgres.public.* --wal off";
    let [listed, unlisted] = paths;
    let (_, expected) = process::time_json(&mut lab::pgscan!(command, unlisted, ARGUMENTS));
    let check = |document: &Value| {
        assert!(document["relations"] == expected["relations"], "the answers differ")
    };
    let files = crate::files(command, unlisted, ARGUMENTS);
    let mut trial = State::Cached.trial(format!("manifests, {case}, {command}"), &files).finer(3);
    let run = |path| checked(lab::pgscan!(command, path, ARGUMENTS), check);
    trial.cell("without a manifest", || run(unlisted));
    trial.cell("with the manifest", || run(listed)).against("without", goal);
    lab.run(trial);
}
