//! Compares pgscan with real servers of every supported major version.
//!
//! ```sh
//! scripts/install-postgres
//! cargo test --test live -- --ignored
//! ```
//!
//! `PGSCAN_SEED` selects other random workloads, and `PGSCAN_PG_MAJORS=17,18` limits the versions.

mod archives;
mod backups;
mod catalog_columns;
mod collations;
mod compare;
mod large;
mod options;
mod read_sizes;
mod replay;
mod report;
mod repositories;
mod restore;
mod scans;
mod verify;
mod whole;
mod workload;

use std::path::Path;

use fastrand::Rng;
use serde_json::Value;
use testkit::Cluster;

use crate::options::Options;

const DEFAULT_SEED: u64 = 1;

/// Defines one test for each major version, which calls `$test` with the version's number.
macro_rules! test_each_major {
    ($test:ident) => {
        crate::test_each_major!($test: pg12 12, pg13 13, pg14 14, pg15 15, pg16 16, pg17 17, pg18 18, pg19 19);
    };
    ($test:ident: $($name:ident $major:literal),*) => {$(
        #[test]
        #[ignore = "needs PostgreSQL 12 to 19: see scripts/install-postgres"]
        fn $name() {
            if testkit::is_selected($major) {
                $test($major);
            }
        }
    )*};
}
use test_each_major;

test_each_major!(agrees_with_server);

fn agrees_with_server(major: u32) {
    let mut rng = rng(major);
    for checksums in [true, false] {
        every_index_after_a_workload(major, checksums, &mut rng);
    }
    whole::agrees_with_server(major, &mut rng);
}

fn every_index_after_a_workload(major: u32, checksums: bool, rng: &mut Rng) {
    let mut cluster = Cluster::builder(major).checksums(checksums).start();
    if checksums {
        catalog_columns::agree_with_server(&cluster);
    }
    workload::run(&mut cluster, rng);
    // This must be the server's last work, so that its statistics describe the final files.
    let indexes = cluster.indexes();
    cluster.stop();
    verify::assert_passes_deep_check(cluster.data_dir());
    workload::check_coverage(&indexes);

    let (own, catalogs): (Vec<_>, Vec<_>) = indexes.iter().partition(|index| workload::made(index));
    for index in &own {
        compare::under_every_method(&cluster, index, rng);
    }
    for (turn, index) in catalogs.iter().enumerate() {
        compare::once(&cluster, index, &Options::in_rotation(turn, rng));
    }
    let (own, catalogs) = (own.len(), catalogs.len());
    println!("checksums {checksums}: {own} workload and {catalogs} system indexes agree");
}

/// Runs a pgscan command with `--format=json`. Returns its exit status and its output.
fn run_json(command: &str, path: &Path, args: &[&str]) -> (i32, Value) {
    let run = testkit::runner::as_json(command, path, args);
    (run.status, run.json())
}

/// Returns a random number generator with a different seed for each version. The seed is printed,
/// so that a failing test can be repeated.
fn rng(major: u32) -> Rng {
    let seed = std::env::var("PGSCAN_SEED")
        .map_or(DEFAULT_SEED, |seed| seed.parse().expect("PGSCAN_SEED must be a whole number"));
    println!("PostgreSQL {major}, PGSCAN_SEED={seed}");
    Rng::with_seed(seed ^ (u64::from(major) << 32))
}
