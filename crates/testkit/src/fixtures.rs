//! The pruned data directories under `fixtures/`, with the answers of the servers that wrote them.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::{AccessMethod, MAJORS, Relation};

/// The name of the file, in each fixture, that holds the server's answers.
pub const ANSWERS_FILE: &str = "expected.json";

/// One major version's data directory.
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
    /// The lines of `pg_controldata` by label, in the C locale and UTC.
    pub controldata: BTreeMap<String, String>,
    /// The relations whose files were kept.
    pub relations: Vec<Relation>,
}

impl Fixture {
    /// The relation of that name. Panics if there is none.
    pub fn relation(&self, name: &str) -> &Relation {
        let found = self.relations.iter().find(|relation| relation.name == name);
        found.unwrap_or_else(|| panic!("fixtures/pg{} has no relation {name}", self.major))
    }

    /// The relations of one access method.
    pub fn relations_of(&self, method: AccessMethod) -> impl Iterator<Item = &Relation> {
        self.relations.iter().filter(move |relation| relation.access_method == method)
    }

    /// The absolute path of the file of the relation of that name.
    pub fn path(&self, name: &str) -> PathBuf {
        self.path_of(self.relation(name))
    }

    /// The absolute path of a relation's file.
    pub fn path_of(&self, relation: &Relation) -> PathBuf {
        self.data_dir.join(&relation.path)
    }

    /// Whether the pages have checksums, according to `pg_controldata`.
    pub fn has_checksums(&self) -> bool {
        self.controldata["Data page checksum version"] != "0"
    }
}

/// Where the fixture of a major version lies.
pub fn directory(major: u32) -> PathBuf {
    let workspace = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2);
    workspace.expect("testkit lies in crates/").join(format!("fixtures/pg{major}"))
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
