//! Compares whole data directories with the server: every name, path and statistic in every
//! database.

mod busy;
mod ddl;
mod unknown;

use std::path::Path;

use fastrand::Rng;
use serde_json::Value;
use testkit::shop::{self, SHOP};
use testkit::{Census, Cluster};

const COMMANDS: [&str; 4] = ["list", "index", "table", "verify"];

pub fn agrees_with_server(major: u32, rng: &mut Rng) {
    let checksums = rng.bool();
    let mut cluster = shop::build(major, checksums, |it| _ = it.sql_in(SHOP, &ddl::random(rng)));
    cluster.stop();
    let unhinted = cluster.copy();
    cluster.start();
    let pages = inspect_some(&cluster, rng);
    let census = stable_census(&cluster);
    cluster.stop();

    crate::verify::assert_passes_deep_check(cluster.data_dir());
    compare(cluster.data_dir(), &[], &census);
    // This copy has no WAL.
    compare(&unhinted.path, &["--wal=off", "--quiet"], &census.without_catalog_figures());
    for page in pages {
        let document =
            run("page", &unhinted.path, &[&page.relation, "--block", &page.block.to_string()]);
        let differences = page.differences(&document["relations"][0]);
        assert!(differences.is_empty(), "{} block {}: {differences:#?}", page.relation, page.block);
    }
    busy::gives_no_false_damage(major, !checksums || major == 18);
}

/// Runs a pgscan command that must exit with status 0, and returns its JSON.
pub fn run(command: &str, path: &Path, args: &[&str]) -> Value {
    testkit::runner::as_json(command, path, args).assert_succeeded().json()
}

fn compare(path: &Path, args: &[&str], census: &Census) {
    for command in COMMANDS {
        let run = testkit::runner::as_json(command, path, args);
        assert_eq!(run.assert_succeeded().stderr, "");
        let document = run.json();
        let differences = census.differences(command, &document);
        assert!(differences.is_empty(), "{command}: {differences:#?}");
    }
}

/// Repeats the census until it no longer changes. Its queries prune the catalogs, which changes
/// their statistics.
fn stable_census(cluster: &Cluster) -> Census {
    let mut census = cluster.census();
    for _ in 0..4 {
        let again = cluster.census();
        if again == census {
            return census;
        }
        census = again;
    }
    panic!("the server's answers keep changing");
}

fn inspect_some(cluster: &Cluster, rng: &mut Rng) -> Vec<testkit::Inspected> {
    let mut pages = Vec::new();
    for (name, method) in [
        ("orders", "heap"),
        ("ledger", "heap"),
        ("orders_pkey", "btree"),
        ("orders_by_hash", "hash"),
    ] {
        let blocks =
            cluster.sql_in(SHOP, &format!("SELECT pg_relpages('{name}')")).parse().unwrap();
        let chosen = [0, rng.u32(1..blocks), rng.u32(1..blocks)];
        pages.extend(
            chosen.into_iter().filter_map(|block| cluster.inspect(SHOP, name, method, block)),
        );
    }
    assert!(pages.len() >= 10);
    pages
}
