//! A seeded workload that makes a server write every kind of WAL record that pgscan replays.
//!
//! The live tests fail if a kind is missing. `PGSCAN_REPLAY_SCALE` multiplies the length of the
//! random part. Except for [`prepare`], the functions return psql scripts.

use fastrand::Rng;

use super::indexes;
use crate::counters::MEMBERS_PER_SEGMENT;
use crate::{Cluster, Counters};

/// A transaction that is still open when the copy ends.
pub const LEFT_OPEN: &str = "BEGIN;
    INSERT INTO plain (k, few, label) SELECT n, 1, 'open' FROM generate_series(1, 50) n;
    SAVEPOINT inner_one; DELETE FROM plain WHERE id % 17 = 0;";

/// Creates the relations that exist before the backup begins.
pub fn prepare(cluster: &mut Cluster, rng: &mut Rng) {
    // Start just before the end of a segment of each SLRU, so that the workload creates new
    // segments.
    cluster.sql("VACUUM FREEZE");
    cluster.set_counters(Counters {
        next_xid: (1 << 20) - 100,
        next_multi: (1 << 16) - 10,
        next_multi_offset: MEMBERS_PER_SEGMENT - 15,
    });
    cluster.sql(&format!(
        "SELECT setseed({});
         CREATE EXTENSION bloom;
         CREATE TABLE plain (id serial PRIMARY KEY, k int, few int, label text, note text)
             WITH (fillfactor = 85);
         INSERT INTO plain (k, few, label, note)
             SELECT random() * 10000, n % 5, md5(n::text), repeat('note', 20)
             FROM generate_series(1, 3000) n;
         CREATE INDEX ON plain (k); CREATE INDEX ON plain (few);
         CREATE TABLE doomed AS SELECT generate_series(1, 3000) k;
         CREATE TABLE shrinking AS SELECT generate_series(1, 3000) k;
         CREATE UNLOGGED TABLE old_unlogged (k serial PRIMARY KEY);
         INSERT INTO old_unlogged SELECT generate_series(1, 1000);
         CREATE TABLE locked (k int PRIMARY KEY, v int);
         INSERT INTO locked SELECT n, 0 FROM generate_series(1, 100) n;
         CREATE TABLE others (p point, k int, tags int[]);
         INSERT INTO others SELECT point(n, n), n, ARRAY[n % 7, n] FROM generate_series(1, 500) n;
         CREATE INDEX ON others USING gist (p); CREATE INDEX ON others USING spgist (p);
         CREATE INDEX ON others USING brin (k); CREATE INDEX others_gin ON others USING gin (tags);
         CREATE INDEX ON others USING bloom (k);
         VACUUM; {}
         BEGIN; INSERT INTO locked VALUES (-1, 0); PREPARE TRANSACTION 'before the backup';",
        rng.f64(),
        indexes::PREPARE
    ));
}

/// Changes to tables, B-trees, relation files and tablespaces.
pub fn first_half(major: u32, rng: &mut Rng) -> String {
    [
        format!("SELECT setseed({}); COMMIT PREPARED 'before the backup';", rng.f64()),
        "SET enable_seqscan = off; SET enable_bitmapscan = off; SET jit = off;".into(),
        random_steps(rng),
        deep_btree(rng),
        posting_lists(rng),
        rare_heap_records(),
        files(),
        tablespaces(major),
    ]
    .join("\n")
}

/// Changes to the other index types, new databases, and prepared transactions.
pub fn second_half(major: u32, rng: &mut Rng) -> String {
    [
        format!("SELECT setseed({});", rng.f64()),
        "SET enable_seqscan = off; SET enable_bitmapscan = off; SET jit = off;".into(),
        hash_index(rng),
        other_indexes(),
        indexes::changes(),
        random_steps(rng),
        databases(major),
        transactions(),
    ]
    .join("\n")
}

/// A workload that triggers no checkpoint, so that all of it is replayed after a crash.
pub fn without_checkpoints(rng: &mut Rng) -> String {
    [
        format!("SELECT setseed({}); COMMIT PREPARED 'before the backup';", rng.f64()),
        "SET enable_seqscan = off; SET enable_bitmapscan = off; SET jit = off;".into(),
        // With wal_level=minimal, a new table of this size is synced instead of being logged.
        "CREATE TABLE large AS SELECT n, repeat('x', 1500) FROM generate_series(1, 2000) n;".into(),
        "DELETE FROM large WHERE n % 50 = 0;".into(),
        random_steps(rng),
        deep_btree(rng),
        posting_lists(rng),
        rare_heap_records(),
        files(),
        hash_index(rng),
        other_indexes(),
        indexes::changes(),
        transactions(),
    ]
    .join("\n")
}

/// Random inserts, updates, deletes, locks and vacuums on one table.
pub fn random_steps(rng: &mut Rng) -> String {
    let scale = std::env::var("PGSCAN_REPLAY_SCALE")
        .map_or(1, |it| it.parse().expect("PGSCAN_REPLAY_SCALE must be a whole number"));
    let step = |_| {
        let low = rng.u32(..10_000);
        let range = format!("k BETWEEN {low} AND {}", low + rng.u32(..600));
        match rng.u32(..12) {
            0..3 => format!(
                "INSERT INTO plain (k, few, label, note)
                 SELECT random() * 10000, nullif(n % 5, 0), md5(n::text), repeat('n', n % 90)
                 FROM generate_series(1, {}) n;",
                rng.u32(1..200)
            ),
            3 => format!("DELETE FROM plain WHERE {range};"),
            4 => format!("UPDATE plain SET k = k + 1, few = few + 1 WHERE {range};"),
            5 | 6 => format!("UPDATE plain SET label = md5(random()::text) WHERE {range};"),
            7 => format!("BEGIN; UPDATE plain SET note = NULL WHERE {range}; ROLLBACK;"),
            8 => format!("SELECT count(*) FROM (SELECT FROM plain WHERE {range} FOR SHARE) s;"),
            9 => format!("SELECT sum(few) FROM plain WHERE {range};"),
            10 => "VACUUM FREEZE plain;".into(),
            _ => "VACUUM plain;".into(),
        }
    };
    (0..16 * scale).map(step).collect::<Vec<String>>().join("\n")
}

/// Wide keys make a tree of several levels. Deleting most of them removes whole branches and lowers
/// the fast root, which then splits again.
fn deep_btree(rng: &mut Rng) -> String {
    let rows = rng.u32(300..400);
    let key =
        "(SELECT string_agg(md5(i::text), '') FROM generate_series(1, 30) i) || to_char(n, '0000')";
    format!(
        "CREATE TABLE deep (n int, k text); CREATE INDEX ON deep (k);
         INSERT INTO deep SELECT n, {key} FROM generate_series(1, {rows}) n ORDER BY random();
         DELETE FROM deep WHERE n BETWEEN 50 AND 200; VACUUM deep;
         DELETE FROM deep WHERE n < {rows}; VACUUM deep; SELECT txid_current(); VACUUM deep;
         INSERT INTO deep SELECT n, {key} FROM generate_series(1, 120) n ORDER BY random();"
    )
}

/// New rows reuse the line pointers of deleted ones, so their TIDs fall inside posting lists.
fn posting_lists(rng: &mut Rng) -> String {
    let keys = rng.u32(8..20);
    format!(
        "CREATE TABLE repeats (n int, k int); CREATE INDEX ON repeats (k);
         INSERT INTO repeats SELECT n, n % {keys} FROM generate_series(1, 2000) n;
         DELETE FROM repeats WHERE n % 3 = 0 OR (k = 1 AND n > 30); VACUUM repeats;
         INSERT INTO repeats SELECT n, n % 2 * 2 FROM generate_series(1, 900) n;
         CREATE TABLE killed (k int); CREATE INDEX ON killed (k);
         INSERT INTO killed SELECT generate_series(1, 400);
         DELETE FROM killed WHERE k % 4 = 0; SELECT count(*) FROM killed WHERE k > 0;
         INSERT INTO killed SELECT generate_series(1, 50);"
    )
}

fn rare_heap_records() -> String {
    "CREATE TABLE copied (k int);
     COPY copied FROM PROGRAM 'seq 1 1000'; DELETE FROM copied WHERE k % 2 = 0; VACUUM copied;
     COPY copied FROM PROGRAM 'seq 1 300'; VACUUM FREEZE copied; UPDATE copied SET k = 0 WHERE k < 300;
     BEGIN; CREATE TABLE frozen (k int); COPY frozen FROM PROGRAM 'seq 1 1000' FREEZE; COMMIT;

     -- Each of these clears bits of the visibility map in its own way.
     CREATE TABLE marked AS SELECT generate_series(1, 2000) k; VACUUM FREEZE marked;
     SELECT FROM marked WHERE k = 300 FOR UPDATE; DELETE FROM marked WHERE k IN (500, 700, 701);
     UPDATE marked SET k = 0 WHERE k = 1000; VACUUM FREEZE marked;
     UPDATE marked SET k = 0 WHERE k = 702; INSERT INTO marked VALUES (0); VACUUM FREEZE marked;
     COPY marked FROM PROGRAM 'seq 1 5';

     CREATE TABLE hot (k int PRIMARY KEY, v int); INSERT INTO hot VALUES (1, 0), (2, 0);
     DO $$ BEGIN FOR i IN 1..300 LOOP UPDATE hot SET v = i WHERE k = 1; COMMIT; END LOOP; END $$;
     INSERT INTO hot VALUES (2, 1), (3, 1) ON CONFLICT (k) DO UPDATE SET v = 2;

     CREATE TABLE parted (k int) PARTITION BY LIST (k);
     CREATE TABLE part_1 PARTITION OF parted FOR VALUES IN (1);
     CREATE TABLE part_2 PARTITION OF parted FOR VALUES IN (2);
     INSERT INTO parted VALUES (1); UPDATE parted SET k = 2;

     CREATE TABLE toasted AS SELECT string_agg(md5(n::text), '') FROM generate_series(1, 900) n;

     -- The first index inserts a conflicting row, so the speculative insertion is aborted.
     CREATE TABLE raced (k int, is_first bool);
     CREATE FUNCTION add_rival(k int) RETURNS int LANGUAGE plpgsql
         AS 'BEGIN INSERT INTO public.raced VALUES (k, false); RETURN k; END';
     CREATE FUNCTION race(k int, is_first bool) RETURNS int LANGUAGE plpgsql IMMUTABLE
         AS 'BEGIN RETURN CASE WHEN is_first THEN public.add_rival(k) END; END';
     CREATE INDEX ON raced (race(k, is_first)); CREATE UNIQUE INDEX ON raced (k);
     INSERT INTO raced VALUES (1, true) ON CONFLICT (k) DO NOTHING;"
        .into()
}

/// Uses in-place tablespaces, so that every copy has its own. PostgreSQL 12.3 does not have them.
fn tablespaces(major: u32) -> String {
    let script = "SET allow_in_place_tablespaces = on;
         CREATE TABLESPACE kept LOCATION ''; CREATE TABLESPACE brief LOCATION '';
         CREATE TABLE far (k int PRIMARY KEY); INSERT INTO far VALUES (1);
         ALTER TABLE far SET TABLESPACE brief; ALTER TABLE far SET TABLESPACE kept;
         INSERT INTO far VALUES (2); DROP TABLESPACE brief;";
    if major >= 13 { script.into() } else { String::new() }
}

fn files() -> String {
    "UPDATE doomed SET k = 0 WHERE k > 2900; DROP TABLE doomed;
         DELETE FROM shrinking WHERE k > 500; VACUUM shrinking;
         INSERT INTO shrinking SELECT generate_series(1, 500);
         BEGIN; CREATE TABLE never AS SELECT 1 k; ROLLBACK;
         BEGIN; SAVEPOINT s; CREATE TABLE never AS SELECT 1 k; ROLLBACK TO s; COMMIT;
         CREATE TABLE emptied (k serial PRIMARY KEY); INSERT INTO emptied DEFAULT VALUES; TRUNCATE emptied;
     -- This table has no sequence. PostgreSQL 15 to 17 would reset one from an init fork that they
     -- have not written yet.
         CREATE UNLOGGED TABLE new_unlogged (k int PRIMARY KEY, v int);
         CREATE INDEX ON new_unlogged USING hash (v);
         INSERT INTO new_unlogged SELECT n, n FROM generate_series(1, 1000) n;
         VACUUM FULL pg_class; VACUUM FULL pg_database;".into()
}

/// Hash bucket splits, overflow chains that shrink and grow again, and entries that a scan marks as
/// dead.
pub fn hash_index(rng: &mut Rng) -> String {
    let repeats = rng.u32(1300..1600);
    format!(
        "CREATE TABLE hashed (n int, k int); INSERT INTO hashed VALUES (0, 0); ANALYZE hashed;
         CREATE INDEX ON hashed USING hash (k);
         INSERT INTO hashed SELECT n, 0 FROM generate_series(1, {repeats}) n;
         INSERT INTO hashed SELECT 0, n FROM generate_series(1, 500) n;
         DELETE FROM hashed WHERE n % 3 = 1; VACUUM hashed;
         DELETE FROM hashed WHERE n BETWEEN 300 AND 1200; VACUUM hashed;
         DELETE FROM hashed WHERE n % 5 = 1; SELECT count(*) FROM hashed WHERE k = 0;
         INSERT INTO hashed SELECT n, 0 FROM generate_series(1, 600) n;

         -- With a large reltuples, the index is created with more than 512 buckets.
         CREATE TABLE overestimated AS SELECT 1 k;
         UPDATE pg_class SET relpages = 1, reltuples = {} WHERE relname = 'overestimated';
         CREATE INDEX ON overestimated USING hash (k) WITH (fillfactor = 10);",
        rng.u32(21_000..30_000)
    )
}

/// Changes to the GiST, SP-GiST, BRIN, GIN and bloom indexes.
pub fn other_indexes() -> String {
    "INSERT INTO others SELECT point(n, -n), 500 + n, ARRAY[n % 9, n] FROM generate_series(1, 300) n;
     SELECT gin_clean_pending_list('others_gin');
     DELETE FROM others WHERE k % 3 = 0; VACUUM others;
     INSERT INTO others SELECT point(-n, n), -n, ARRAY[n] FROM generate_series(1, 50) n;"
        .into()
}

/// Creates databases from a template that changes both before and after it is copied.
fn databases(major: u32) -> String {
    let strategy = |name| if major >= 15 { format!("STRATEGY {name}") } else { String::new() };
    format!(
        "CREATE DATABASE logged TEMPLATE template0 {};
         \\connect logged
         CREATE TABLE t (k int PRIMARY KEY); INSERT INTO t SELECT generate_series(1, 300);
         \\connect postgres
         CREATE DATABASE cloned TEMPLATE logged {};
         \\connect cloned
         DELETE FROM t WHERE k > 200;
         \\connect logged
         INSERT INTO t SELECT generate_series(301, 600);
         \\connect postgres
         ALTER DATABASE template1 IS_TEMPLATE false; DROP DATABASE template1;",
        strategy("wal_log"),
        strategy("file_copy")
    )
}

/// Multixacts and prepared transactions. This must come last, because a prepared transaction
/// prevents `VACUUM` from removing rows.
pub fn transactions() -> String {
    let multixacts = (1..=20).map(|k| {
        format!(
            "BEGIN; SELECT FROM locked WHERE k = {k} FOR KEY SHARE;
             SAVEPOINT s; UPDATE locked SET v = 1 WHERE k = {k}; {};\n",
            if k % 4 == 0 { "ROLLBACK" } else { "COMMIT" }
        )
    });
    multixacts.collect::<String>()
        + "BEGIN; UPDATE locked SET v = 2 WHERE k = 50; PREPARE TRANSACTION 'updater';
           SELECT FROM locked WHERE k = 50 FOR KEY SHARE;
           COMMIT PREPARED 'updater';
           BEGIN; CREATE TABLE withdrawn AS SELECT 1 k; PREPARE TRANSACTION 'withdrawn';
           ROLLBACK PREPARED 'withdrawn';
           CREATE TABLE dropped AS SELECT 1 k;
           BEGIN; DROP TABLE dropped; PREPARE TRANSACTION 'dropper'; COMMIT PREPARED 'dropper';
           BEGIN; DELETE FROM locked WHERE k = 60; SAVEPOINT s; INSERT INTO locked VALUES (-2, 0);
           PREPARE TRANSACTION 'still prepared';"
}
