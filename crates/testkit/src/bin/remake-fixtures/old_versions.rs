//! B-trees of versions 2 and 3, which today's servers only inherit through `pg_upgrade`.

use std::fs;

use testkit::Cluster;

/// Each index, and the last major version that built such a B-tree.
pub const INDEXES: [(&str, u32); 2] = [("version2", 10), ("version3", 11)];

/// Builds the same index on both servers, then moves the old file in, as `pg_upgrade` does.
pub fn carry_over(cluster: &mut Cluster, name: &str, old_major: u32) {
    let script = format!(
        "CREATE TABLE {name}_rows AS SELECT k FROM generate_series(1, 1000) k;
         CREATE INDEX {name} ON {name}_rows (k);
         DELETE FROM {name}_rows WHERE k BETWEEN 300 AND 800;
         VACUUM {name}_rows;
         SELECT pg_relation_filepath('{name}');"
    );
    let build = |cluster: &mut Cluster| {
        let file = cluster.data_dir().join(cluster.sql(&script));
        cluster.stop();
        file
    };
    let mut old_cluster = Cluster::builder(old_major).checksums(false).start();
    fs::copy(build(&mut old_cluster), build(cluster)).expect("cannot replace the index's file");
    cluster.start();
}
