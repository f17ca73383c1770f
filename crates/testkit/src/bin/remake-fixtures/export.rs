//! Copying the chosen files out of a cluster.

use std::fs;
use std::path::{Path, PathBuf};

use testkit::fixtures::{self, Fixture};
use testkit::{AccessMethod, Cluster, Relation};

/// Stops the server and replaces its version's fixture. Returns the bytes copied.
pub fn write(cluster: &mut Cluster, relations: Vec<Relation>) -> usize {
    let major = cluster.installation().major();
    let server_version = cluster.sql("SHOW server_version");
    cluster.stop();
    let controldata = cluster.controldata();
    assert_eq!(controldata["Database cluster state"], "shut down");

    let data_dir = fixtures::directory(major);
    let fixture = Fixture { major, data_dir, server_version, controldata, relations };
    if fixture.data_dir.exists() {
        fs::remove_dir_all(&fixture.data_dir).expect("cannot remove the old fixture");
    }
    let copy_out =
        |file: &PathBuf| copy(&cluster.data_dir().join(file), &fixture.data_dir.join(file));
    let bytes = files(&fixture.relations).iter().map(copy_out).sum();
    let answers = serde_json::to_string_pretty(&fixture).expect("the answers are plain data");
    fs::write(fixture.data_dir.join(fixtures::ANSWERS_FILE), answers + "\n")
        .expect("cannot write the answers");
    bytes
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

/// Unlike `fs::copy`, leaves the server's private file mode behind.
fn copy(from: &Path, to: &Path) -> usize {
    let bytes = fs::read(from).unwrap_or_else(|error| panic!("{}: {error}", from.display()));
    fs::create_dir_all(to.parent().expect("a file has a directory"))
        .and_then(|()| fs::write(to, &bytes))
        .unwrap_or_else(|error| panic!("{}: {error}", to.display()));
    bytes.len()
}
