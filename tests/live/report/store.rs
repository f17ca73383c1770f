//! Checks how much of a whole database's bloat the report finds, and whether the script reclaims as
//! much as the report predicts.

use fastrand::Rng;
use testkit::Cluster;

use super::{churn, json, psql, rows, run};

const SELECTION: [&str; 2] = ["store.public.*", "--min-size=64kB"];

/// The server must be running, and is running again afterwards.
pub fn check(cluster: &mut Cluster, rng: &mut Rng) {
    let mut script = format!("{} SELECT setseed({});", churn::FUNCTIONS, rng.f64());
    script += include_str!("store.sql");
    for (table, change) in [
        ("orders", "customer = customer + 1"),
        ("products", "title = title || 's'"),
        ("events", "kind = 0"),
    ] {
        script += &churn::rounds(table, "", change, "", rng);
    }
    cluster.sql("CREATE DATABASE store");
    cluster.sql_in("store", &script);
    cluster.stop();
    let report = json(cluster.data_dir(), &SELECTION);
    let script = run(cluster.data_dir(), &[&SELECTION[..], &["--sql=-"]].concat()).1;
    cluster.start();

    let sum = |fields: &[&str]| -> f64 {
        rows(&report).iter().flat_map(|row| fields.iter().filter_map(|&it| row[it].as_f64())).sum()
    };
    // A rewrite also rebuilds the GiST index, but the report has no estimate for it.
    let size = |with_gist: bool| -> f64 {
        let query = format!(
            "SELECT sum(pg_relation_size(oid)) FROM pg_class
             WHERE oid >= 16384 AND (relam <> (SELECT oid FROM pg_am WHERE amname = 'gist') OR {with_gist})"
        );
        cluster.sql_in("store", &query).parse().unwrap()
    };
    let (before, all_before) = (size(false), size(true));
    let outcome = psql(cluster, &script, &["--set=rewrite=on", "--set=repack=on"]);
    assert_eq!((outcome.status, &*outcome.stderr), (0, ""), "{script}");
    let reclaimed = before - size(false);
    let promised =
        sum(&["recommended_bytes", "rewrite_recommended_bytes", "rewrite_other_index_bytes"]);
    cluster.sql_in("store", "VACUUM FULL orders, products, events");
    let (real, predicted) =
        (all_before - size(true), sum(&["reclaimable_bytes", "rewrite_reclaimable_bytes"]));

    let (found, achieved) = (100.0 * predicted / real, 100.0 * reclaimed / promised);
    println!(
        "store: {found:.1}% of {real} bytes predicted; the script reclaimed {achieved:.1}% of {promised}"
    );
    assert!((90.0..=103.0).contains(&found) && (97.0..=103.0).contains(&achieved));
    let is_19 = cluster.installation().major() >= 19;
    assert_eq!(outcome.stdout.contains("] REPACK (CONCURRENTLY)"), is_19, "{}", outcome.stdout);
    assert!(
        outcome.stdout.contains("] VACUUM FULL \"public\".\"events_0\";"),
        "{}",
        outcome.stdout
    );
}
