//! Copies the files of the chosen relations out of a cluster, and packs them as a fixture.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use testkit::fixtures::{self, Fixture};
use testkit::{AccessMethod, Cluster, Relation};

use crate::pack;

/// The major version and the index that are also stored unpacked, in `fixtures/sample`.
const SAMPLE: (u32, &str) = (18, "random");

/// Stops the server and replaces its version's fixture. Returns the archive's size.
pub fn write(cluster: &mut Cluster, relations: Vec<Relation>) -> u64 {
    let major = cluster.installation().major();
    let server_version = cluster.sql("SHOW server_version");
    cluster.stop();

    let staging = tempfile::tempdir().expect("cannot make a temporary directory");
    let data_dir = staging.path().to_owned();
    let controldata = BTreeMap::new();
    let mut fixture = Fixture { major, data_dir, server_version, controldata, relations };
    let copy_out = |relations: &[Relation], to: &Path| {
        files(relations).iter().for_each(|it| copy(&cluster.data_dir().join(it), &to.join(it)));
    };
    if major == SAMPLE.0 {
        let sample = fixtures::path("sample");
        if sample.exists() {
            fs::remove_dir_all(&sample).expect("cannot remove the old sample");
        }
        copy_out(std::slice::from_ref(fixture.relation(SAMPLE.1)), &sample);
    }
    copy_out(&fixture.relations, staging.path());
    fixture.controldata = controldata_of(cluster);
    assert_eq!(fixture.controldata["Database cluster state"], "shut down");
    let answers = serde_json::to_string_pretty(&fixture).expect("the answers are plain data");
    fs::write(staging.path().join(fixtures::ANSWERS_FILE), answers + "\n")
        .expect("cannot write the answers");
    pack::directory(staging.path(), &fixtures::archive(major))
}

/// Returns the lines of `pg_controldata`. If that program is not installed, this starts the server
/// and queries the values that the tests use.
fn controldata_of(cluster: &mut Cluster) -> BTreeMap<String, String> {
    if cluster.installation().has("pg_controldata") {
        return cluster.controldata();
    }
    cluster.start();
    let lines = cluster.sql(include_str!("controldata.sql"));
    let lines = lines.lines().filter_map(|line| line.split_once('|'));
    lines.map(|(label, value)| (label.into(), value.into())).collect()
}

fn files(relations: &[Relation]) -> Vec<PathBuf> {
    let mut files = vec![PathBuf::from("PG_VERSION"), PathBuf::from("global/pg_control")];
    for relation in relations {
        files.push(relation.path.clone());
        if relation.access_method == AccessMethod::Heap {
            let path = relation.path.display();
            files.extend(["fsm", "vm"].map(|fork| PathBuf::from(format!("{path}_{fork}"))));
        }
    }
    files
}

/// Unlike `fs::copy`, this does not copy the server's restrictive file permissions.
fn copy(from: &Path, to: &Path) {
    let bytes = fs::read(from).unwrap_or_else(|error| panic!("{}: {error}", from.display()));
    fs::create_dir_all(to.parent().expect("a file has a directory"))
        .and_then(|()| fs::write(to, &bytes))
        .unwrap_or_else(|error| panic!("{}: {error}", to.display()));
}
