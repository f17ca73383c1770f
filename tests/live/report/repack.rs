//! Runs the script's rewrites on a server that has `REPACK (CONCURRENTLY)`. The server itself shows
//! which tables it refuses to repack.

use std::thread;

use testkit::Cluster;
use testkit::runner::Run;

use super::{json, psql, rows, run};

const REPACK: &str = "--set=repack=on";
const REWRITE: &str = "--set=rewrite=on";
const SELECTION: [&str; 2] = ["postgres.public.*", "--min-size=100kB"];

fn bloated(table: &str, key: &str) -> String {
    format!(
        "CREATE TABLE {table} (k int {key}, j int NOT NULL);
         INSERT INTO {table} SELECT k, k FROM generate_series(1, 9000) k;
         DELETE FROM {table} WHERE k > 10;"
    )
}

fn script_for(cluster: &mut Cluster, selection: &[&str]) -> String {
    cluster.stop();
    let script = run(cluster.data_dir(), &[selection, &["--sql=-"]].concat()).1;
    cluster.start();
    script
}

fn file(cluster: &Cluster, name: &str) -> String {
    cluster.sql(&format!("SELECT pg_relation_filenode('{name}')"))
}

fn has_run(outcome: &Run, command: &str, name: &str) -> bool {
    let is_it =
        |it: &str| it.contains(&format!("] {command} ")) && it.ends_with(&format!("\"{name}\";"));
    outcome.stdout.lines().any(is_it)
}

/// Asserts that the server refuses to repack each table, that `repack` alone leaves it as it is and
/// gives the reason, and that `rewrite` then allows `VACUUM FULL`. Returns the run of `repack` alone.
#[track_caller]
fn assert_fallback(cluster: &Cluster, script: &str, args: &[&str], tables: &[(&str, &str)]) -> Run {
    let files = || Vec::from_iter(tables.iter().map(|(name, _)| file(cluster, name)));
    let before = files();
    for (name, _) in tables {
        let refused = psql(cluster, &format!("REPACK (CONCURRENTLY) {name}"), args);
        assert!(refused.stderr.contains("ERROR"), "{name}: {refused:?}");
    }
    let skipped = psql(cluster, script, &[args, &[REPACK]].concat());
    assert_eq!((skipped.status, files()), (0, before.clone()), "{skipped:?}");
    let locked = psql(cluster, script, &[args, &[REPACK, REWRITE]].concat());
    assert_eq!(locked.status, 0, "{locked:?}");
    for ((name, reason), before) in tables.iter().zip(before) {
        for outcome in [&skipped, &locked] {
            let is_it = |it: &str| it.contains(&format!(".{name}: ")) && it.contains(reason);
            assert!(outcome.stdout.lines().any(is_it), "{name}: {outcome:?}");
        }
        assert!(has_run(&locked, "VACUUM FULL", name), "{name}: {locked:?}");
        assert_ne!(file(cluster, name), before, "{name}");
    }
    skipped
}

crate::test_each_major!(only_repack_hides_rows_from_an_old_snapshot: snapshot_pg19 19);

fn only_repack_hides_rows_from_an_old_snapshot(major: u32) {
    let mut cluster = Cluster::builder(major).start();
    cluster.sql(&bloated("t", "PRIMARY KEY"));
    cluster.stop();
    let report = json(cluster.data_dir(), &SELECTION);
    let table = rows(&report).iter().find(|row| row["name"] == "t").unwrap();
    assert_eq!(table["rewrite_sql"], r#"VACUUM FULL "public"."t";"#);
    cluster.start();
    let script = script_for(&mut cluster, &SELECTION);
    assert!(script.contains("not MVCC-safe"), "{script}");

    for (option, expected) in [(REWRITE, "10"), (REPACK, "0")] {
        let before = file(&cluster, "t");
        let gate = cluster.session("postgres", "SELECT pg_advisory_lock(1);");
        let seen = thread::scope(|scope| {
            let reader = scope.spawn(|| {
                cluster.sql(
                    "BEGIN ISOLATION LEVEL REPEATABLE READ;
                     DO $$ BEGIN PERFORM pg_advisory_xact_lock(1); END $$; SELECT count(*) FROM t",
                )
            });
            cluster.wait_until("EXISTS (SELECT FROM pg_locks WHERE NOT granted)");
            let outcome = psql(&cluster, &script, &[option]);
            drop(gate);
            assert_eq!((outcome.status, &*outcome.stderr), (0, ""), "{outcome:?}");
            // The rewrite has rebuilt the index.
            assert!(!outcome.stdout.contains("REINDEX"), "{outcome:?}");
            reader.join().unwrap()
        });
        assert_eq!(seen, expected, "{option}");
        assert_ne!(file(&cluster, "t"), before, "{option}");
    }
}

crate::test_each_major!(a_table_that_cannot_be_repacked_falls_back: tables_pg19 19);

fn a_table_that_cannot_be_repacked_falls_back(major: u32) {
    let mut cluster = Cluster::builder(major).start();
    let keyed =
        ["plain", "indexed", "invalid", "decoded", "unlogged", "whole", "nothing", "orphan"];
    cluster.sql(&format!(
        "{} {} {}
         CREATE UNIQUE INDEX indexed_j ON indexed (j); CREATE UNIQUE INDEX orphan_j ON orphan (j);
         CREATE MATERIALIZED VIEW viewed AS SELECT k FROM generate_series(1, 9000) k
             WHERE k <= 10 OR current_setting('test.small', true) IS NULL;
         CREATE UNIQUE INDEX ON viewed (k);
         SET test.small = on; REFRESH MATERIALIZED VIEW CONCURRENTLY viewed;
         SELECT count(lo_unlink(lo_create(0))) FROM generate_series(1, 5000);",
        keyed.map(|name| bloated(name, "PRIMARY KEY")).concat(),
        bloated("keyless", ""),
        bloated("deferred", "PRIMARY KEY DEFERRABLE"),
    ));
    let catalog = "postgres.pg_catalog.pg_largeobject_metadata";
    let script = script_for(&mut cluster, &[&SELECTION[..], &[catalog]].concat());
    // All of this happens after the copy was taken.
    cluster.sql(
        "ALTER TABLE indexed REPLICA IDENTITY USING INDEX indexed_j;
         ALTER TABLE plain SET (user_catalog_table = off);
         ALTER TABLE decoded SET (user_catalog_table = yes); ALTER TABLE unlogged SET UNLOGGED;
         ALTER TABLE whole REPLICA IDENTITY FULL; ALTER TABLE nothing REPLICA IDENTITY NOTHING;
         ALTER TABLE orphan REPLICA IDENTITY USING INDEX orphan_j; DROP INDEX orphan_j;",
    );
    cluster.sql("CREATE UNIQUE INDEX orphan_j ON orphan (j)");
    psql(&cluster, "CREATE UNIQUE INDEX CONCURRENTLY ON invalid ((k * 0))", &[]);

    let before = ["plain", "indexed", "whole_pkey"].map(|name| (name, file(&cluster, name)));
    let no_identity = ["whole", "nothing", "orphan", "keyless", "deferred"];
    let mut refused = Vec::from(no_identity.map(|name| (name, "replica identity")));
    refused.extend([
        ("invalid", "invalid index"),
        ("decoded", "user catalog table"),
        ("unlogged", "is unlogged"),
        ("viewed", "not an ordinary table"),
        ("pg_largeobject_metadata", "is a catalog"),
    ]);
    let skipped = assert_fallback(&cluster, &script, &[], &refused);
    assert_eq!(skipped.stderr, "");
    assert!(!skipped.stdout.contains("VACUUM FULL"), "{skipped:?}");
    for name in ["plain", "indexed"] {
        assert!(has_run(&skipped, "REPACK (CONCURRENTLY)", name), "{name}: {skipped:?}");
    }
    // Only the indexes of the tables that were skipped need their own rebuild.
    let rebuilt = ["plain_pkey", "whole_pkey"].map(|it| has_run(&skipped, "REINDEX INDEX", it));
    assert_eq!(rebuilt, [false, true], "{skipped:?}");
    before.iter().for_each(|(name, before)| assert_ne!(file(&cluster, name), *before, "{name}"));
}

crate::test_each_major!(a_server_that_cannot_repack_falls_back: server_pg19 19);

fn a_server_that_cannot_repack_falls_back(major: u32) {
    let builder = Cluster::builder(major).setting("max_repack_replication_slots", "1");
    let mut cluster = builder.start();
    cluster.sql(&(bloated("t", "PRIMARY KEY") + &bloated("other", "PRIMARY KEY")));
    // The index is left out, because its rebuild would fail or wait in some of these cases.
    let selection = ["postgres.public.t", "--exclude=t_pkey", "--min-size=100kB"];
    let script = script_for(&mut cluster, &selection);

    // The owner of a database may vacuum its tables, but may not repack them.
    cluster.sql("CREATE ROLE landlord LOGIN; ALTER DATABASE postgres OWNER TO landlord");
    assert_fallback(&cluster, &script, &["--username=landlord"], &[("t", "MAINTAIN")]);

    // Another REPACK holds the only slot while it waits for this transaction.
    let writer = cluster.session("postgres", "BEGIN; SELECT pg_current_xact_id();");
    thread::scope(|scope| {
        scope.spawn(|| cluster.sql("REPACK (CONCURRENTLY) other"));
        cluster.wait_until("EXISTS (SELECT FROM pg_locks WHERE NOT granted)");
        assert_fallback(&cluster, &script, &[], &[("t", "no free slot")]);
        drop(writer);
    });

    // A REPACK that fails for another reason is an error, and is no reason to lock the table.
    let writer = cluster.session("postgres", "BEGIN; SELECT pg_current_xact_id();");
    let failed = psql(&cluster, &script, &[REPACK, REWRITE, "--set=lock_timeout=200ms"]);
    assert!(failed.status == 3 && failed.stderr.contains("lock timeout"), "{failed:?}");
    assert!(!failed.stdout.contains("VACUUM"), "{failed:?}");
    drop(writer);

    cluster.set("max_wal_senders", "0");
    for (setting, value, reason) in [
        ("max_worker_processes", "0", "configured limit"),
        ("max_repack_replication_slots", "0", "no free slot"),
        ("wal_level", "minimal", "wal_level"),
    ] {
        cluster.stop();
        cluster.set(setting, value);
        cluster.start();
        assert_fallback(&cluster, &script, &[], &[("t", reason)]);
        cluster.reset(setting);
    }
}

crate::test_each_major!(an_older_server_locks_no_table_for_repack: older_pg18 18);

fn an_older_server_locks_no_table_for_repack(major: u32) {
    let mut cluster = Cluster::builder(major).start();
    cluster.sql(&bloated("t", "PRIMARY KEY"));
    let script = script_for(&mut cluster, &SELECTION);
    let before = file(&cluster, "t");
    let outcome = psql(&cluster, &script, &[REPACK]);
    assert_eq!((outcome.status, file(&cluster, "t")), (0, before), "{outcome:?}");
    assert!(outcome.stdout.contains("needs PostgreSQL 19"), "{outcome:?}");
    assert!(has_run(&outcome, "REINDEX INDEX", "t_pkey"), "{outcome:?}");
}
