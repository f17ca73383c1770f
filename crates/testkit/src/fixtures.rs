//! The data directories in `fixtures/relations`. Each has only a few relations, with the statistics
//! that the server reported for them.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use crate::{AccessMethod, MAJORS, Relation};

/// The name of the file in each fixture that contains the server's results.
pub const ANSWERS_FILE: &str = "expected.json";

/// The data directory of one major version.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Fixture {
    /// The major version.
    #[serde(skip)]
    pub major: u32,
    /// The data directory, as an absolute path.
    #[serde(skip)]
    pub data_dir: PathBuf,
    /// `SHOW server_version`.
    pub server_version: String,
    /// The output of `pg_controldata` by label, in the C locale and UTC.
    pub controldata: BTreeMap<String, String>,
    /// The relations whose files were kept.
    pub relations: Vec<Relation>,
}

impl Fixture {
    /// Returns the relation of that name. Panics if there is none.
    pub fn relation(&self, name: &str) -> &Relation {
        let found = self.relations.iter().find(|relation| relation.name == name);
        found.unwrap_or_else(|| panic!("the fixture of {} has no relation {name}", self.major))
    }

    /// Returns the relations that use an access method.
    pub fn relations_of(&self, method: AccessMethod) -> impl Iterator<Item = &Relation> {
        self.relations.iter().filter(move |relation| relation.access_method == method)
    }

    /// Returns the absolute path of the named relation's file.
    pub fn path(&self, name: &str) -> PathBuf {
        self.path_of(self.relation(name))
    }

    /// Returns the absolute path of a relation's file.
    pub fn path_of(&self, relation: &Relation) -> PathBuf {
        self.data_dir.join(&relation.path)
    }

    /// Whether the pages have checksums, according to `pg_controldata`.
    pub fn has_checksums(&self) -> bool {
        self.controldata["Data page checksum version"] != "0"
    }
}

/// Returns the absolute path of a file in `fixtures/`.
pub fn path(within: &str) -> PathBuf {
    workspace().join("fixtures").join(within)
}

fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).expect("testkit is in crates/")
}

/// Returns the path of the `.tar.zst` of a major version's fixture.
pub fn archive(major: u32) -> PathBuf {
    path(&format!("relations/pg{major}.tar.zst"))
}

/// Unpacks the fixture if necessary, and returns its directory. All tests share that directory, so
/// they must not change it.
pub fn directory(major: u32) -> PathBuf {
    let (archive, mut hasher) = (archive(major), DefaultHasher::new());
    hasher.write(&fs::read(&archive).unwrap_or_default());
    let parent = workspace().join("target/fixtures");
    let directory = parent.join(format!("pg{major}-{:016x}", hasher.finish()));
    if !directory.exists() {
        let staging = fs::create_dir_all(&parent).and_then(|()| TempDir::new_in(&parent));
        let staging = staging.unwrap_or_else(|error| panic!("{}: {error}", parent.display()));
        unpack(&archive, &staging.path().join("whole"));
        // This fails harmlessly if another test has unpacked the fixture in the meantime.
        let moved = fs::rename(staging.path().join("whole"), &directory);
        assert!(directory.exists(), "{}: {moved:?}", directory.display());
    }
    directory
}

/// Unpacks a fixture that is a zstd-compressed tar, without any other program.
pub fn unpack(archive: &Path, into: &Path) {
    File::open(archive)
        .and_then(zstd::Decoder::new)
        .and_then(|decoder| tar::Archive::new(decoder).unpack(into))
        .unwrap_or_else(|error| panic!("{}: {error}; run fixtures/remake", archive.display()));
}

/// Loads the fixture of one major version.
pub fn for_major(major: u32) -> Fixture {
    let data_dir = directory(major);
    let path = data_dir.join(ANSWERS_FILE);
    let text = fs::read_to_string(&path)
        .unwrap_or_else(|error| panic!("{}: {error}; run fixtures/remake", path.display()));
    let answers =
        serde_json::from_str(&text).unwrap_or_else(|error| panic!("{}: {error}", path.display()));
    Fixture { major, data_dir, ..answers }
}

/// Loads every fixture, oldest version first.
pub fn all() -> Vec<Fixture> {
    MAJORS.into_iter().map(for_major).collect()
}
