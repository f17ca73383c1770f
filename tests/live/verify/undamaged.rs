//! `verify` must not report damage in undamaged clusters. These tests use every kind of key, and
//! copies that are taken during writes and DDL.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use tempfile::TempDir;
use testkit::Cluster;

use super::{VerifyRun, assert_passes_deep_check, rounds};

/// With two more copies by `cp` and eight versions, this gives the 56 copies in docs/damage.md.
const BACKUPS: [&str; 5] = [
    "--wal-method=stream",
    "--wal-method=none",
    "--wal-method=fetch --format=tar",
    "--wal-method=fetch",
    "--wal-method=none --format=tar",
];

/// The indexes in `keys.sql` whose sort order pgscan does not know.
const UNKNOWN_ORDERS: [&str; 2] = ["keys_collated", "keys_js_idx"];

const LOAD: &str = "
    UPDATE busy SET v = v + 1 WHERE id % 17 = (random() * 16)::int;
    UPDATE busy SET k = (random() * 1e6)::int WHERE id % 61 = (random() * 60)::int;
    INSERT INTO busy (k) SELECT (random() * 1e6)::int FROM generate_series(1, 400);
    BEGIN; INSERT INTO busy (k) SELECT generate_series(1, 100); ROLLBACK;
    DELETE FROM busy WHERE id < (SELECT max(id) - 4000 FROM busy);
    BEGIN; SELECT FROM busy WHERE id % 50 = 0 FOR KEY SHARE; SAVEPOINT makes_multixacts;
    UPDATE busy SET v = v + 1 WHERE id % 50 = 0; COMMIT;
    INSERT INTO busy (k, long) SELECT n % 9, repeat(md5(n::text), 90) FROM generate_series(1, 20) n;
    UPDATE busy SET long = long || 'x' WHERE long IS NOT NULL AND id % 3 = 0;
    VACUUM busy; VACUUM (FREEZE) busy;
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

/// Stops the workload even if the test panics.
struct SetOnDrop<'a>(&'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

/// Copies a running server's `pg_wal` from the last page to the first. A copy that reads forwards
/// can overtake the server and then be overtaken by it. That leaves a gap in the WAL, at which a
/// restore silently ends, and `verify` would be right to report it.
fn copy_wal_without_gaps(from: &Path, to: &Path) {
    const PAGE_SIZE: usize = 8192;
    fs::create_dir(to).unwrap();
    let names: BTreeSet<_> =
        fs::read_dir(from).unwrap().map(|it| it.unwrap().file_name()).collect();
    for name in names.iter().rev() {
        // The server renames a segment when it creates or recycles it.
        let Ok(file) = File::open(from.join(name)) else { continue };
        let metadata = file.metadata().unwrap();
        if metadata.is_dir() {
            fs::create_dir(to.join(name)).unwrap();
            continue;
        }
        let mut bytes = vec![0; metadata.len() as usize];
        for (number, page) in bytes.chunks_mut(PAGE_SIZE).enumerate().rev() {
            file.read_exact_at(page, (number * PAGE_SIZE) as u64).unwrap();
        }
        fs::write(to.join(name), bytes).unwrap();
    }
}

/// Copies a running server's files with `cp`. The control file is read first. Otherwise its
/// checkpoint could be past the end of the copied WAL, and `verify` would be right to reject the
/// copy.
fn copy_while_running(data_dir: &Path, is_wal_first: bool) -> TempDir {
    let (copy, control) = (TempDir::new().unwrap(), fs::read(data_dir.join("global/pg_control")));
    let copy_wal = || copy_wal_without_gaps(&data_dir.join("pg_wal"), &copy.path().join("pg_wal"));
    if is_wal_first {
        copy_wal();
    }
    let entries = fs::read_dir(data_dir).unwrap().map(|it| it.unwrap().path());
    let others = entries.filter(|path| !path.ends_with("pg_wal"));
    // Files are removed while `cp` runs, so its exit status is ignored.
    Command::new("cp").arg("-R").args(others).arg(copy.path()).output().unwrap();
    if !is_wal_first {
        copy_wal();
    }
    fs::write(copy.path().join("global/pg_control"), control.unwrap()).unwrap();
    copy
}

fn check_copies_under_load(cluster: &Cluster) {
    let is_done = AtomicBool::new(false);
    let (backups, copies) = thread::scope(|scope| {
        let _ends_load = SetOnDrop(&is_done);
        scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) {
                cluster.sql(LOAD);
            }
        });
        let backups = BACKUPS.map(|how| cluster.base_backup(&how.split(' ').collect::<Vec<_>>()));
        (
            backups,
            [true, false].map(|is_wal_first| copy_while_running(cluster.data_dir(), is_wal_first)),
        )
    });
    for (backup, how) in backups.iter().zip(BACKUPS) {
        let found = VerifyRun::of(&backup.path, &["--deep"]);
        if how.contains("none") {
            assert_eq!(found.status, 4, "{how}: {:#?}", Vec::from_iter(found.damaged()));
        } else {
            found.assert_sound(how);
            assert_eq!([found.check("structure"), found.check("deep")], ["passed"; 2], "{how}");
            let mut omissions = found.document["omissions"].as_array().unwrap().iter();
            assert!(
                !omissions.any(|it| it["reason"].to_string().contains("different times")),
                "{how}"
            );
        }
        let wal = if how.contains("none") { "not_checked" } else { "passed" };
        assert_eq!(found.check("wal"), wal, "{how}: {}", found.document["checks"]);
    }
    for (copy, how) in copies.iter().zip(["cp, with the WAL first", "cp, with the WAL last"]) {
        VerifyRun::of(copy.path(), &["--deep"]).assert_no_damage(how);
    }
    VerifyRun::of(copies[0].path(), &["--deep", "--wal=off"])
        .assert_no_damage("cp, without replay");
}

fn raises_no_false_alarm(major: u32) {
    let mut rng = crate::rng(major);
    // With so few buffers, the server writes pages all the time.
    let builder = Cluster::builder(major).checksums(rng.bool()).setting("shared_buffers", "1MB");
    // `--wal-method=fetch` needs the WAL to be kept across the workload's checkpoints.
    let builder =
        builder.setting(if major == 12 { "wal_keep_segments" } else { "wal_keep_size" }, "500");
    let mut cluster = builder.setting("max_prepared_transactions", "1").start();
    cluster.sql(&format!("SELECT setseed({}); {}", rng.f64(), include_str!("keys.sql")));
    cluster.sql(
        "CREATE TABLE busy (id serial PRIMARY KEY, k int, v int DEFAULT 0, long text) WITH (fillfactor = 80);
         ALTER TABLE busy ALTER long SET STORAGE EXTERNAL;
         CREATE INDEX ON busy (k);
         CREATE INDEX ON busy USING hash (k);
         CREATE INDEX ON busy USING gin ((ARRAY[k % 100]));
         CREATE INDEX ON busy USING spgist (point(k, id));
         CREATE INDEX ON busy USING brin (k) WITH (pages_per_range = 1);",
    );

    for _ in 0..rounds() {
        check_copies_under_load(&cluster);
    }

    cluster.crash();
    VerifyRun::of(cluster.data_dir(), &["--deep"]).assert_sound("a crashed server");
    cluster.start();
    cluster.stop();
    assert_passes_deep_check(cluster.data_dir());

    let found = VerifyRun::of(cluster.data_dir(), &["--deep"]);
    let omitted = |check: &str| -> Vec<_> {
        let omissions = found.document["omissions"].as_array().unwrap().iter();
        omissions.filter(|it| it["check"] == check).map(|it| it["name"].as_str().unwrap()).collect()
    };
    assert_eq!(omitted("key_order"), UNKNOWN_ORDERS);
    let not_compared = ["busy_k_idx2", "keys_hash_of_expression", "keys_partial"];
    assert_eq!(omitted("index_entries"), not_compared);
}
