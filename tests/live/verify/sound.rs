//! No false alarms: on every kind of key, and on copies that are taken under writes and DDL.

use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use testkit::Cluster;

use super::{Found, assert_passes_deep_check, rounds};

/// With eight versions, that makes 56 copies.
const COPIES: [&str; 7] = [
    "--wal-method=stream",
    "cp",
    "--wal-method=none",
    "--format=tar",
    "cp",
    "--wal-method=fetch",
    "--wal-method=none --format=tar",
];

/// The indexes of `keys.sql` whose order only a server knows.
const FOREIGN_ORDERS: [&str; 4] =
    ["keys_arr_idx", "keys_collated", "keys_i2_span_i8_idx", "keys_js_idx"];

const LOAD: &str = "
    UPDATE busy SET v = v + 1 WHERE id % 17 = (random() * 16)::int;
    UPDATE busy SET k = (random() * 1e6)::int WHERE id % 61 = (random() * 60)::int;
    INSERT INTO busy (k) SELECT (random() * 1e6)::int FROM generate_series(1, 400);
    BEGIN; INSERT INTO busy (k) SELECT generate_series(1, 100); ROLLBACK;
    DELETE FROM busy WHERE id < (SELECT max(id) - 4000 FROM busy);
    BEGIN; SELECT FROM busy WHERE id % 50 = 0 FOR KEY SHARE; SAVEPOINT makes_multixacts;
    UPDATE busy SET v = v + 1 WHERE id % 50 = 0; COMMIT;
    VACUUM busy;
    DROP TABLE IF EXISTS brief;
    CREATE TABLE brief (id serial PRIMARY KEY, k int);
    INSERT INTO brief (k) SELECT generate_series(1, 1000);
    CREATE INDEX CONCURRENTLY ON brief USING gist (point(k, k));
    ALTER TABLE brief ADD COLUMN later int DEFAULT 7;
    UPDATE brief SET later = k WHERE k < 100;
    REINDEX INDEX CONCURRENTLY brief_pkey;
    DELETE FROM brief WHERE k > 300;
    VACUUM brief;
    SELECT 'CHECKPOINT' WHERE random() < 0.3 \\gexec";

crate::test_each_major!(raises_no_false_alarm);

/// Ends the load even if the test fails.
struct SetOnDrop<'a>(&'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

fn raises_no_false_alarm(major: u32) {
    let mut rng = crate::rng(major);
    // So few buffers that pages are written all the time.
    let builder = Cluster::builder(major).checksums(rng.bool()).setting("shared_buffers", "1MB");
    // `--wal-method=fetch` needs the WAL to outlive the checkpoints of the load.
    let builder =
        builder.setting(if major == 12 { "wal_keep_segments" } else { "wal_keep_size" }, "500");
    let mut cluster = builder.setting("max_prepared_transactions", "1").start();
    cluster.sql(&format!("SELECT setseed({}); {}", rng.f64(), include_str!("keys.sql")));
    cluster.sql(
        "CREATE TABLE busy (id serial PRIMARY KEY, k int, v int DEFAULT 0) WITH (fillfactor = 80);
         CREATE INDEX ON busy (k);
         CREATE INDEX ON busy USING hash (k);
         CREATE INDEX ON busy USING gin ((ARRAY[k % 100]));
         CREATE INDEX ON busy USING spgist (point(k, id));
         CREATE INDEX ON busy USING brin (k) WITH (pages_per_range = 1);",
    );

    let is_done = AtomicBool::new(false);
    thread::scope(|scope| {
        let _ends_load = SetOnDrop(&is_done);
        scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) {
                cluster.sql(LOAD);
            }
        });
        for how in COPIES.iter().cycle().take(COPIES.len() * rounds()) {
            if *how == "cp" {
                let copy = tempfile::tempdir().unwrap();
                // Files vanish while it runs, so its exit status means nothing.
                Command::new("cp")
                    .arg("-R")
                    .arg(cluster.data_dir())
                    .arg(copy.path())
                    .output()
                    .unwrap();
                Found::of(&copy.path().join("data"), &["--deep"]).assert_no_damage(how);
            } else {
                let backup = cluster.base_backup(&how.split(' ').collect::<Vec<_>>());
                let found = Found::of(&backup.path, &["--deep"]);
                found.assert_no_damage(how);
                let wal = if how.contains("none") { "not_checked" } else { "passed" };
                assert_eq!(found.check("wal"), wal, "{how}: {}", found.document["checks"]);
            }
        }
    });

    cluster.crash();
    Found::of(cluster.data_dir(), &["--deep"]).assert_no_damage("a crashed server");
    cluster.start();
    cluster.stop();
    assert_passes_deep_check(cluster.data_dir());

    let found = Found::of(cluster.data_dir(), &["--deep"]);
    let omitted = |check: &str| -> Vec<_> {
        let omissions = found.document["omissions"].as_array().unwrap().iter();
        omissions.filter(|it| it["check"] == check).map(|it| it["name"].as_str().unwrap()).collect()
    };
    assert_eq!(omitted("key_order"), FOREIGN_ORDERS);
    let not_compared = ["busy_array_idx", "busy_k_idx2", "keys_hash_of_expression", "keys_partial"];
    assert_eq!(omitted("index_entries"), not_compared);
}
