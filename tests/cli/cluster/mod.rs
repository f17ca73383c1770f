//! The commands on whole data directories.

mod collations;
mod copies;
mod damage;
mod figures;
mod limits;
mod lookups;
mod mutations;
mod patterns;
mod report;
mod scans;
mod unclean;

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use testkit::cluster_fixtures::{self, Answers};
use testkit::runner::{Run, as_json};
use testkit::shop::SHOP;
use testkit::{Copied, Described};

use crate::support::{BLOCK, WAL_OFF, writable};

/// A private copy of the test cluster of one major version, with the server's answers about it.
pub struct Shop {
    pub copied: Copied,
    pub answers: Answers,
    /// The options that [`Self::json`] adds.
    options: &'static [&'static str],
}

/// Returns the size and the time of the last change of `path` and of everything under it.
fn file_states(path: &Path) -> BTreeMap<PathBuf, (u64, i64, i64)> {
    let metadata = fs::symlink_metadata(path).unwrap();
    let state = (metadata.len(), metadata.ctime(), metadata.ctime_nsec());
    let mut all = BTreeMap::from([(path.to_owned(), state)]);
    if metadata.is_dir() {
        all.extend(fs::read_dir(path).unwrap().flat_map(|it| file_states(&it.unwrap().path())));
    }
    all
}

impl Shop {
    pub fn new(major: u32) -> Self {
        let (copied, answers) = cluster_fixtures::unpack(major);
        Self { copied, answers, options: &[] }
    }

    /// Makes this a backup whose WAL is not available, and which [`Self::json`] accepts as it is.
    pub fn with_label(self, text: &str) -> Self {
        fs::write(self.root().join("backup_label"), text).unwrap();
        self.allow_tablespace_directories();
        fs::remove_dir_all(self.root().join("pg_wal")).unwrap();
        Self { options: &[WAL_OFF], ..self }
    }

    /// The fixtures have directories in place of links, which a server refuses in a backup.
    pub fn allow_tablespace_directories(&self) {
        self.sh("echo 'allow_in_place_tablespaces = on' >>data/postgresql.auto.conf");
    }

    pub fn root(&self) -> &Path {
        &self.copied.path
    }

    pub fn json(&self, command: &str, args: &[&str]) -> Run {
        as_json(command, self.root(), &[args, self.options].concat())
    }

    pub fn server(&self, name: &str) -> &Described {
        self.answers.census.get(SHOP, name)
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.root().join(self.server(name).text("path"))
    }

    pub fn patch(&self, name: &str, block: u64, offset: u64, bytes: &[u8]) {
        writable(&self.file(name)).write_all_at(bytes, block * BLOCK + offset).unwrap();
    }

    /// Returns `pg_tblspc/OID`, which is a directory and not a symbolic link in this cluster.
    pub fn tablespace(&self) -> PathBuf {
        fs::read_dir(self.root().join("pg_tblspc")).unwrap().next().unwrap().unwrap().path()
    }

    #[track_caller]
    pub fn assert_equals_server(&self, command: &str, run: &Run) {
        assert_eq!(run.status, 0, "{}", run.stderr);
        let differences = self.answers.census.differences(command, &run.json());
        assert!(differences.is_empty(), "{command}: {differences:#?}");
    }
}
