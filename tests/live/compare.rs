//! Runs pgscan on an index of a stopped cluster, and compares the result with the server's.

use std::path::Path;
use std::process::Command;

use fastrand::Rng;
use serde_json::json;
use testkit::runner::{self, Run};
use testkit::{Cluster, Relation};

use crate::options::Options;

/// Returns the command `pgscan index FILE --format json`.
pub fn pgscan_index(file: &Path) -> Command {
    let mut command = runner::command("index");
    command.arg(file).args(["--format", "json"]);
    command
}

/// Compares the results with each I/O method, both buffered and direct.
pub fn under_every_method(cluster: &Cluster, index: &Relation, rng: &mut Rng) {
    for options in Options::every_method(rng) {
        once(cluster, index, &options);
    }
}

/// Compares the results with one set of options.
pub fn once(cluster: &Cluster, index: &Relation, options: &Options) {
    let mut command = pgscan_index(&cluster.data_dir().join(&index.path));
    options.add_to(&mut command);
    let run = Run::of(&mut command);
    let (report, context) =
        (run.assert_succeeded().json(), format!("index {}: {run:?}", index.name));
    let row = &report["relations"][0];
    assert_eq!(row["status"], "ok", "{context}");
    assert_eq!(row["access_method"], json!(index.access_method), "{context}");
    assert_eq!(report["cluster"]["version"], cluster.installation().major(), "{context}");
    if options.method != "auto" {
        assert_eq!(report["io"]["method"], options.method, "{context}");
    }
    let differences = index.differences(row);
    assert!(differences.is_empty(), "{differences:#?}\n{context}");
}
