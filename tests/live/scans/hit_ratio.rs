//! Repeats the lookups with which Mircea Cadariu showed that the overall hit ratio of an index can
//! hide a much lower hit ratio of its leaves.

use testkit::Cluster;

use super::{BY_INDEX, pgscan, row};

const KEYS: &str = "SELECT i * 160 % 3200000 FROM generate_series(1, 20000) i";

/// The server must be stopped, and it is stopped again afterwards.
pub fn agrees_with_server(cluster: &mut Cluster) {
    cluster.start();
    cluster.sql(
        "CREATE UNLOGGED TABLE numbers AS SELECT generate_series(0, 3199999) AS k;
         CREATE INDEX numbers_k ON numbers (k);",
    );
    let keys = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&keys, cluster.sql(KEYS)).unwrap();
    cluster.stop();
    // The server caches the table's pages too, and must not evict any page of the index.
    cluster.set("shared_buffers", "256MB");
    cluster.start();
    let servers = cluster.sql(&format!(
        "{BY_INDEX}
         SELECT pg_stat_reset() \\gset
         DO $$ DECLARE wanted int; BEGIN
             FOR wanted IN {KEYS} LOOP PERFORM FROM numbers WHERE k = wanted; END LOOP;
         END $$;
         SELECT pg_stat_force_next_flush() \\gset
         SELECT idx_blks_read, idx_blks_hit FROM pg_statio_user_indexes WHERE relname = 'numbers'"
    ));
    cluster.stop();

    let arguments = ["numbers_k", "--keys", keys.path().to_str().unwrap(), "--pool-size", "128MB"];
    let pool = &row(pgscan(cluster, "lookup", &arguments))["pools"][0];
    let sum =
        |what| ["leaf", "internal"].map(|kind| pool[format!("{kind}_{what}")].as_u64().unwrap());
    let [reads, hits] = ["reads", "hits"].map(|what| sum(what).iter().sum::<u64>());
    assert_eq!(format!("{reads}|{hits}"), servers);
    // These are the published figures.
    assert_eq!((reads, hits, &pool["found"]), (8776, 51_225, &20_000.into()));
    assert_eq!(pool["hit_ratio"], 85.37);
    assert_eq!(format!("{:.1}", pool["leaf_hit_ratio"].as_f64().unwrap()), "56.3");
}
