//! Tests of indexes that have more than one segment file.

use fastrand::Rng;
use testkit::Cluster;

use crate::compare;

const GIBIBYTE: u64 = 1 << 30;
const PAGE_BYTES: u64 = 8192;

/// All versions are in one test, so that only one large cluster is on the disk at a time.
#[test]
#[ignore = "needs PostgreSQL 12 to 19: see scripts/install-postgres"]
fn indexes_with_several_segments_agree_with_the_server() {
    for major in testkit::MAJORS.into_iter().filter(|&major| testkit::is_selected(major)) {
        let mut rng = crate::rng(major);
        several_segments(major, &mut rng);
        if major == 18 {
            past_four_gibibytes(major, &mut rng);
        }
    }
}

/// Tests an index of two segments that both have split and deleted pages.
fn several_segments(major: u32, rng: &mut Rng) {
    // A checksum depends on the block number within the fork, so checksums also test that the
    // segments are numbered correctly.
    let mut cluster = Cluster::builder(major).checksums(true).start();
    // With this fillfactor, each leaf holds only one of these keys.
    let rows = rng.u32(128_000..132_000);
    cluster.sql(&format!(
        "CREATE EXTENSION pgstattuple;
         CREATE UNLOGGED TABLE wide (n int, k text);
         ALTER TABLE wide ALTER k SET STORAGE PLAIN;
         INSERT INTO wide
             SELECT n, rpad((1000000 + n)::text, 420) FROM generate_series(1, {rows}) n;
         CREATE INDEX wide_k ON wide (k) WITH (fillfactor = 10);
         INSERT INTO wide
             SELECT n, k || copy FROM wide, generate_series(1, 40) copy WHERE n % 5000 = 0;
         DELETE FROM wide WHERE n % 1000 BETWEEN 1 AND 5;
         VACUUM (INDEX_CLEANUP ON) wide;"
    ));
    let index = cluster.relation("wide_k");
    cluster.stop();
    assert!(index.count("index_size") > GIBIBYTE, "{index:?}");
    assert!(index.count("deleted_pages") > 0 && index.float("leaf_fragmentation") > 0.0);
    compare::under_every_method(&cluster, &index, rng);
}

/// Tests an index that has real pages before and after 4 GiB of sparse zero pages.
fn past_four_gibibytes(major: u32, rng: &mut Rng) {
    let mut cluster = Cluster::builder(major).checksums(true).start();
    cluster.sql(
        "CREATE EXTENSION pgstattuple;
         CREATE TABLE padded (k int PRIMARY KEY);
         INSERT INTO padded SELECT generate_series(2, 100000, 2);",
    );
    cluster.append_zero_pages("padded_pkey", 4 * GIBIBYTE / PAGE_BYTES + rng.u64(..1000));
    // VACUUM has not marked the zero pages as reusable, so these splits extend the last segment.
    cluster.sql("INSERT INTO padded SELECT generate_series(1, 100000, 2)");
    let index = cluster.relation("padded_pkey");
    cluster.stop();
    assert!(index.count("index_size") > 4 * GIBIBYTE, "{index:?}");
    compare::under_every_method(&cluster, &index, rng);
}
