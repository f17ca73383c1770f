//! Replays the indexes of PostGIS, pg_trgm and pgvector. The usual servers lack two of them, so this
//! test needs another installation:
//!
//! ```sh
//! micromamba create -p /opt/gis -c conda-forge postgresql=17 postgis pgvector
//! PGSCAN_PG17_BIN=/opt/gis/bin cargo test --all-features --test live -- --ignored replay::extensions
//! ```

use std::fs;

use testkit::hot_backup::{Backup, HotCopy, start};

use super::consistency::{self, BRIN, GENERIC, GIN, GIST, SPGIST};
use super::recovered;

const MAJOR: u32 = 17;
const INDEXES: [&str; 9] = [
    "gist (place)",
    "gist (place gist_geometry_ops_nd)",
    "gist ((place::geography))",
    "spgist (place)",
    "brin (place) WITH (pages_per_range = 1)",
    "gin (name gin_trgm_ops)",
    "gist (name gist_trgm_ops)",
    "hnsw (embedding vector_l2_ops) WITH (m = 4, ef_construction = 8)",
    "ivfflat (embedding vector_l2_ops) WITH (lists = 4)",
];
const INSERT: &str = "
    INSERT INTO things SELECT ST_Buffer(ST_Point(random() * 80, random() * 80, 4326), 0.1, 1),
        md5(random()::text), ARRAY[random(), random(), random()]
    FROM generate_series(1, 700);";

#[test]
#[ignore = "needs PostgreSQL 17 with PostGIS and pgvector"]
fn their_indexes_equal_the_servers() {
    if !testkit::is_selected(MAJOR) {
        return;
    }
    let mut cluster = start(MAJOR, true, &[]);
    if cluster
        .sql("SELECT count(*) FROM pg_available_extensions WHERE name IN ('postgis', 'vector')")
        != "2"
    {
        return testkit::skip("extensions", "PostgreSQL 17 lacks PostGIS or pgvector");
    }
    let indexes = INDEXES.map(|index| format!("CREATE INDEX ON things USING {index};")).concat();
    cluster.sql(&format!(
        "CREATE EXTENSION postgis; CREATE EXTENSION pg_trgm; CREATE EXTENSION vector;
         CREATE TABLE things (place geometry, name text, embedding vector(3)); {INSERT} {indexes}"
    ));
    let backup = Backup::start(&cluster);
    let copy = HotCopy::of_files(&cluster);
    cluster.sql(&format!(
        "SET wal_consistency_checking = 'all'; {INSERT} {INSERT}
         DELETE FROM things WHERE name < '8' OR ST_XMin(place) < 40; VACUUM things; {INSERT}"
    ));
    let label = backup.stop();
    cluster.crash();
    copy.add_label(&label);
    copy.add_wal(&cluster);
    assert!(recovered::assert_equal(&copy, MAJOR).partly_replayed.is_empty());

    fs::write(cluster.data_dir().join("backup_label"), label).unwrap();
    let compared = consistency::compare(cluster.data_dir(), MAJOR).compared;
    for rmgr in [GIN, GIST, SPGIST, BRIN, GENERIC] {
        assert!(compared.iter().any(|it| it.0 == rmgr), "no record of resource manager {rmgr}");
    }
}
