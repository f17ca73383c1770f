//! What each fixture is there to show.

use testkit::Relation;

/// Panics unless the server's answer shows the feature that the relation is named for.
pub fn check(relation: &Relation) {
    let count = |column| relation.count(column);
    let density = || relation.float("avg_leaf_density");
    let fragmentation = || relation.float("leaf_fragmentation");
    let shown = match relation.name.as_str() {
        "ordered" => count("leaf_pages") > 1 && fragmentation() == 0.0,
        "random" => fragmentation() > 0.0,
        "deleted" => count("deleted_pages") > 0 && count("tree_level") > 1,
        "half_dead" => count("empty_pages") > 0 && count("deleted_pages") > 0,
        // A tree of this height has one internal page; the server counts zero pages as more.
        "zero_pages" => count("tree_level") == 1 && count("internal_pages") > 1,
        "empty" => density().is_nan() && fragmentation().is_nan(),
        "duplicates" => count("leaf_pages") > 1,
        "fillfactor" => density() < 35.0,
        "version2" => count("version") == 2 && count("deleted_pages") > 0,
        "version3" => count("version") == 3 && count("deleted_pages") > 0,
        // Of the pages reserved for coming buckets, all but the last are zero.
        "hash" => {
            count("bucket_pages") > 2
                && count("overflow_pages") > 0
                && count("unused_pages") > 1
                && count("dead_items") > 0
        }
        "hash_empty" => count("live_items") == 0,
        "gin" => count("pending_pages") > 0 && count("pending_tuples") > 0,
        "table" | "gist" | "spgist" | "brin" => relation.stats.is_none(),
        name => panic!("nothing says what {name} should show"),
    };
    assert!(shown, "the server's answer does not show the feature: {relation:#?}");
}
