//! The commands on archives. GNU tar and the compression programs make the archives.

mod backups;
mod damage;
mod formats;
mod passes;

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::Value;
use testkit::process;
use testkit::runner::{Run, as_json};

use crate::cluster::Shop;

/// Each compression command, with the suffix that `pg_basebackup` gives such an archive.
const COMPRESSORS: [(&str, &str); 4] =
    [("cat", "tar"), ("gzip -1", "tar.gz"), ("zstd -1", "tar.zst"), ("lz4", "tar.lz4")];
pub const ONLY_SHOP: [&str; 2] = ["-d", "shop"];

/// Returns whether all these programs are installed. If one is not, it reports a skip.
pub fn has_programs(programs: &[&str]) -> bool {
    let missing = programs.iter().find(|it| !process::exists(it));
    if let Some(program) = missing {
        testkit::skip("a test of archives", format!("{program} is not installed"));
    }
    missing.is_none()
}

/// Returns a cluster with the files of only one database, which is quick to archive. If one of the
/// `programs` is missing, it reports a skip and returns `None`.
pub fn small_shop(programs: &[&str]) -> Option<Shop> {
    if !has_programs(programs) {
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
    /// Runs a shell script in the folder that holds `data`.
    pub fn sh(&self, script: &str) -> String {
        process::sh(self.copied.home(), script)
    }

    pub fn beside(&self, name: &str) -> PathBuf {
        self.copied.home().join(name)
    }

    /// Runs a command on the data directory, to get the result that an archive must give.
    fn unpacked(&self, command: &'static str) -> Expected {
        Expected { command, outcome: outcome(&self.json(command, &ONLY_SHOP)) }
    }
}

struct Expected {
    command: &'static str,
    outcome: (i32, Value, Vec<Value>),
}

/// Returns a run's result without the parts that depend on where the files are stored.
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
