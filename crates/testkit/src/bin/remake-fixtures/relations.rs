//! Remakes `fixtures/relations/pg<major>.tar.zst`.

use std::fs;

use testkit::{Cluster, Relation};

use crate::export;

/// The version whose fixture has the B-trees of older servers. Their pages have no checksums, so it
/// must have none either.
pub const UPGRADED_MAJOR: u32 = 16;
/// B-trees of versions 2 and 3, which a current server can only inherit through `pg_upgrade`. Each
/// is given with the last major version that built it.
pub const OLD_BTREES: [(&str, u32); 2] = [("version2", 10), ("version3", 11)];
/// The version whose fixture has the index types other than B-tree and hash.
const ALL_METHODS_MAJOR: u32 = 18;

const RELATIONS: [&str; 11] = [
    "ordered",
    "random",
    "deleted",
    "half_dead",
    "zero_pages",
    "empty",
    "duplicates",
    "fillfactor",
    "hash",
    "hash_empty",
    "table",
];
const OTHER_METHODS: [&str; 4] = ["gin", "gist", "spgist", "brin"];

/// Remakes the fixture of one major version.
pub fn remake(major: u32, checksums: bool) {
    let mut cluster = Cluster::builder(major).checksums(checksums).start();
    let mut names = RELATIONS.to_vec();

    cluster.sql(include_str!("relations.sql"));
    cluster.vacuum_until_half_dead("half_dead_rows");
    cluster.append_zero_pages("zero_pages", 2);
    cluster.sql(include_str!("hash.sql"));
    if major == UPGRADED_MAJOR {
        for (name, old_major) in OLD_BTREES {
            add_old_btree(&mut cluster, name, old_major);
            names.push(name);
        }
    }
    if major == ALL_METHODS_MAJOR {
        cluster.sql(include_str!("other_methods.sql"));
        names.extend(OTHER_METHODS);
    }

    let relations: Vec<_> = names.iter().map(|name| cluster.relation(name)).collect();
    relations.iter().for_each(check_feature);
    let bytes = export::write(&mut cluster, relations);
    println!(
        "fixtures/relations/pg{major}.tar.zst: {} relations, {} kB",
        names.len(),
        bytes / 1024
    );
}

/// Builds the same index on an old server and in `cluster`, and then replaces the new file with the
/// old one, as `pg_upgrade` does.
fn add_old_btree(cluster: &mut Cluster, name: &str, old_major: u32) {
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

/// Panics unless the server's statistics show the feature that the relation is named after.
fn check_feature(relation: &Relation) {
    let count = |column| relation.count(column);
    let density = || relation.float("avg_leaf_density");
    let fragmentation = || relation.float("leaf_fragmentation");
    let shown = match relation.name.as_str() {
        "ordered" => count("leaf_pages") > 1 && fragmentation() == 0.0,
        "random" => fragmentation() > 0.0,
        "deleted" => count("deleted_pages") > 0 && count("tree_level") > 1,
        "half_dead" => count("empty_pages") > 0 && count("deleted_pages") > 0,
        // A tree of this height has one internal page. The server counts zero pages as internal
        // too.
        "zero_pages" => count("tree_level") == 1 && count("internal_pages") > 1,
        "empty" => density().is_nan() && fragmentation().is_nan(),
        "duplicates" => count("leaf_pages") > 1,
        "fillfactor" => density() < 35.0,
        "version2" => count("version") == 2 && count("deleted_pages") > 0,
        "version3" => count("version") == 3 && count("deleted_pages") > 0,
        // Of the pages that are reserved for future buckets, all but the last are all zeros.
        "hash" => {
            count("bucket_pages") > 2
                && count("overflow_pages") > 0
                && count("unused_pages") > 1
                && count("dead_items") > 0
        }
        "hash_empty" => count("live_items") == 0,
        "gin" => count("pending_pages") > 0 && count("pending_tuples") > 0,
        "table" | "gist" | "spgist" | "brin" => relation.stats.is_none(),
        name => panic!("no feature is defined for the relation {name}"),
    };
    assert!(shown, "the server's statistics do not show the feature: {relation:#?}");
}
