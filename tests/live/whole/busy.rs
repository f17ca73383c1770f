//! Checks that copies of a busy server are not reported as damaged.

use std::path::Path;
use std::process::{Child, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use serde_json::Value;
use testkit::Cluster;
use testkit::runner::{as_json, pgscan};

use super::{COMMANDS, run};

const CHURN: &str = "
    TRUNCATE churn;
    INSERT INTO churn SELECT generate_series(1, 5000);
    REINDEX INDEX CONCURRENTLY pgbench_accounts_pkey;
    CREATE TABLE brief AS SELECT generate_series(1, 3000) AS k;
    CREATE INDEX ON brief USING hash (k);
    DROP TABLE brief;
    VACUUM pgbench_branches;
    BEGIN;
    SELECT FROM shared FOR KEY SHARE;
    SAVEPOINT makes_a_multixact;
    UPDATE shared SET v = v + 1;
    COMMIT;
    CHECKPOINT;";

/// Stops the workload and pgbench when it is dropped, even if the test panics.
struct Load<'a>(Child, &'a AtomicBool);

impl Drop for Load<'_> {
    fn drop(&mut self) {
        self.1.store(true, Ordering::Relaxed);
        self.0.kill().ok();
        self.0.wait().ok();
    }
}

fn pgbench<'a>(cluster: &Cluster, done: &'a AtomicBool) -> Load<'a> {
    let mut pgbench = cluster.client("pgbench");
    pgbench.args(["--client=2", "--rate=1500", "--time=600", "postgres"]);
    Load(pgbench.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap(), done)
}

pub fn gives_no_false_damage(major: u32, checksums: bool) {
    // With so few buffers, the server writes pages all the time.
    let builder = Cluster::builder(major).checksums(checksums).setting("shared_buffers", "2MB");
    let mut cluster = builder.start();
    assert!(cluster.client("pgbench").args(["-iq", "postgres"]).output().unwrap().status.success());
    cluster.sql(
        "CREATE TABLE churn (k int PRIMARY KEY);
         CREATE TABLE shared AS SELECT 0 AS v;
         CREATE UNLOGGED TABLE cache AS SELECT 1 AS k;",
    );
    let _temporary =
        cluster.session("postgres", "CREATE TEMP TABLE scratch AS SELECT 1 AS k; CHECKPOINT;");

    let done = AtomicBool::new(false);
    let backup = thread::scope(|scope| {
        let _load = pgbench(&cluster, &done);
        scope.spawn(|| {
            while !done.load(Ordering::Relaxed) {
                cluster.sql(CHURN);
            }
        });
        let backup = cluster.base_backup(&["--max-rate=25M"]);
        pgscan("list", cluster.data_dir(), &["cache", "--quiet"]).assert_not_verified("is running");
        backup
    });
    assert_eq!(check_without_wal(&backup.path)["status"], "skipped");
    check_replayed(&backup.path);

    let _load = pgbench(&cluster, &done);
    cluster.sql(CHURN);
    cluster.crash();
    check_without_wal(cluster.data_dir());
    check_replayed(cluster.data_dir());
}

fn check_replayed(path: &Path) {
    let [_, _, tables, _] = COMMANDS.map(|command| run(command, path, &[]));
    assert_eq!(tables["cluster"]["consistent"], true);
    let rows = tables["relations"].as_array().unwrap();
    for (name, count) in [("pgbench_accounts", 100_000), ("shared", 1), ("cache", 0)] {
        let row = rows.iter().find(|row| row["name"] == name).unwrap();
        assert_eq!(row["tuple_count"], count, "{row}");
    }
}

/// Checks a copy without replaying its WAL. Returns the row of the unlogged table.
fn check_without_wal(path: &Path) -> Value {
    let [_, _, mut tables, _] = COMMANDS.map(|command| {
        let run = as_json(command, path, &["--wal=off"]);
        // Now and then, the copy has a torn page.
        if run.status != 0 {
            run.assert_not_verified("while the server wrote it");
        }
        run.json()
    });
    assert_eq!(tables["cluster"]["consistent"], false);
    let rows = tables["relations"].as_array_mut().unwrap();
    let mut row = |name: &str| rows.iter_mut().find(|row| row["name"] == name).unwrap().take();
    // If the pages of an updated row were copied at different times, the row may be counted twice
    // or not at all.
    let accounts = row("pgbench_accounts")["tuple_count"].as_u64().unwrap();
    assert!(accounts.abs_diff(100_000) < 10_000, "{accounts} accounts");
    assert!(row("scratch")["reason"].as_str().unwrap().contains("temporary"));
    row("cache")
}
