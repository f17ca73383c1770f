//! The commands on archives, which GNU tar and the compressors' own programs make.

mod backups;
mod damage;
mod formats;
mod passes;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

use crate::cluster::{Shop, as_json};
use crate::support::{Run, skipped};

const PROGRAMS: [&str; 6] = ["tar", "gzip", "pigz", "zstd", "pzstd", "lz4"];
/// Each with the suffix that `pg_basebackup` would give it.
const COMPRESSORS: [(&str, &str); 4] =
    [("cat", "tar"), ("gzip -1", "tar.gz"), ("zstd -1", "tar.zst"), ("lz4", "tar.lz4")];
pub const ONLY_SHOP: [&str; 2] = ["-d", "shop"];

/// A cluster with the files of one database, so that packing it is quick. `None`, and announced, if a
/// program is missing.
pub fn small_shop() -> Option<Shop> {
    let runs = |program: &&str| Command::new(program).arg("--version").output().is_ok();
    if let Some(program) = PROGRAMS.into_iter().find(|it| !runs(it)) {
        skipped("a test of archives", &format!("there is no {program}"));
        return None;
    }
    let shop = Shop::new(18);
    let home = shop.file("orders").parent().unwrap().to_owned();
    let in_tablespace = fs::read_dir(shop.tablespace()).unwrap().next().unwrap().unwrap().path();
    for parent in [shop.root().join("base"), in_tablespace] {
        let folders = fs::read_dir(parent).unwrap().map(|it| it.unwrap().path());
        for other in folders.filter(|it| it.file_name() != home.file_name()) {
            fs::remove_dir_all(other).unwrap();
        }
    }
    Some(shop)
}

impl Shop {
    /// Runs a script in the directory above `data`.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        let mut bash = Command::new("bash");
        bash.args(["-euo", "pipefail", "-c", script]).current_dir(self.copied.home());
        let run = Run::of(bash.env("LC_ALL", "C"));
        assert_eq!(run.status, 0, "{script}: {run:?}");
        run.stdout.trim().to_owned()
    }

    pub fn beside(&self, name: &str) -> PathBuf {
        self.copied.home().join(name)
    }

    /// What a command says of the directory.
    fn unpacked(&self, command: &'static str) -> Expected {
        Expected { command, outcome: outcome(&self.json(command, &ONLY_SHOP)) }
    }
}

struct Expected {
    command: &'static str,
    outcome: (i32, Value, Vec<Value>),
}

/// Without what names the files' place, or counts reads.
fn outcome(run: &Run) -> (i32, Value, Vec<Value>) {
    let mut rows = run.rows();
    assert!(rows.len() > 50, "{run:?}");
    for row in rows.iter_mut().filter(|row| row["status"] == "damaged") {
        row["reason"].take();
        for problem in row["problems"].as_array_mut().unwrap() {
            problem["file"] = problem["file"].as_str().unwrap().rsplit("/data/").next().into();
        }
    }
    (run.status, run.json()["cluster"].take(), rows)
}

impl Expected {
    #[track_caller]
    fn assert_of(&self, archive: &Path, args: &[&str]) {
        let run = as_json(self.command, archive, &[&ONLY_SHOP, args].concat());
        let about = format!("{} {} {args:?}: {}", self.command, archive.display(), run.stderr);
        let (status, cluster, rows) = outcome(&run);
        let expected = &self.outcome;
        assert_eq!(
            (status, &cluster, rows.len()),
            (expected.0, &expected.1, expected.2.len()),
            "{about}"
        );
        rows.iter()
            .zip(&expected.2)
            .for_each(|(row, expected)| assert_eq!(row, expected, "{about}"));
    }
}
