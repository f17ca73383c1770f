//! A seeded random workload that leaves indexes in every state that the statistics distinguish.

use fastrand::Rng;
use testkit::{AccessMethod, Cluster, Relation};

/// The prefix of the name of every relation that the workload creates.
const PREFIX: &str = "work_";
const RANDOM_TABLES: usize = 3;
const STEPS_PER_TABLE: usize = 10;
const KEYS: u32 = 100_000;

/// Whether the workload made this index.
pub fn made(index: &Relation) -> bool {
    index.name.starts_with(PREFIX)
}

/// Runs the workload on a new cluster.
pub fn run(cluster: &mut Cluster, rng: &mut Rng) {
    cluster.sql("CREATE EXTENSION pgstattuple");
    // This comes first, because it recovers the cluster from a copy, which would lack the
    // tablespace.
    half_dead(cluster, rng);
    cluster.create_tablespace("elsewhere");
    for number in 0..RANDOM_TABLES {
        cluster.sql(&random_history(&format!("{PREFIX}{number}"), rng));
    }
    cluster.sql(&hash_history(rng));
    cluster.sql(
        "CREATE TABLE work_empty (k int PRIMARY KEY);
         CREATE INDEX work_empty_hash ON work_empty USING hash (k);
         CREATE INDEX work_elsewhere ON work_0 (id) TABLESPACE elsewhere;",
    );
    cluster.append_zero_pages("work_1_k", rng.u64(1..300));
    cluster.append_zero_pages("work_1_hash", rng.u64(1..300));
}

/// Panics unless the server reported each state. Otherwise a weak workload could make the test
/// pass.
pub fn check_coverage(indexes: &[Relation]) {
    let any = |method, what: &str, shows: &dyn Fn(&Relation) -> bool| {
        let mut own = indexes.iter().filter(|index| made(index) && index.access_method == method);
        assert!(own.any(shows), "no index of the workload has {what}");
    };
    for column in ["deleted_pages", "empty_pages", "leaf_fragmentation"] {
        any(AccessMethod::Btree, column, &|index| index.float(column) > 0.0);
    }
    for column in ["overflow_pages", "unused_pages", "dead_items"] {
        any(AccessMethod::Hash, column, &|index| index.count(column) > 0);
    }
    any(AccessMethod::Btree, "NaN", &|index| index.float("avg_leaf_density").is_nan());
    any(AccessMethod::Btree, "a tablespace", &|index| index.path.starts_with("pg_tblspc"));
}

fn half_dead(cluster: &mut Cluster, rng: &mut Rng) {
    let (low, high) = (rng.u32(1..5_000), rng.u32(10_000..20_000));
    cluster.sql(&format!(
        "CREATE TABLE work_half_dead (k int PRIMARY KEY);
         INSERT INTO work_half_dead SELECT generate_series(1, 20000);
         DELETE FROM work_half_dead WHERE k BETWEEN {low} AND {high};"
    ));
    cluster.vacuum_until_half_dead("work_half_dead");
}

fn random_history(table: &str, rng: &mut Rng) -> String {
    let mut script = vec![
        format!("SELECT setseed({});", rng.f64()),
        format!("CREATE TABLE {table} (id bigserial PRIMARY KEY, k int, few int, label text);"),
        insert(table, rng),
    ];
    script.extend((0..STEPS_PER_TABLE).map(|_| random_step(table, rng)));
    // Some indexes grow row by row, and some are built in bulk part of the way through.
    for (suffix, definition) in [
        ("k", "(k)"),
        ("few", "(few)"),
        ("label", "(label)"),
        ("pair", "(few, k DESC) INCLUDE (id)"),
        ("hash", "USING hash (k)"),
    ] {
        let fillfactor = rng.u32(10..=100);
        let position = if rng.bool() { 2 } else { rng.usize(2..=script.len()) };
        script.insert(
            position,
            format!(
                "CREATE INDEX {table}_{suffix} ON {table} {definition}
                 WITH (fillfactor = {fillfactor});"
            ),
        );
    }
    script.join("\n")
}

fn random_step(table: &str, rng: &mut Rng) -> String {
    let low = rng.u32(..KEYS);
    let range = format!("k BETWEEN {low} AND {}", low + rng.u32(..KEYS / 2));
    match rng.u32(..10) {
        0..4 => insert(table, rng),
        4 | 5 => format!("DELETE FROM {table} WHERE {range}; VACUUM {table};"),
        6 => format!("DELETE FROM {table} WHERE {range};"),
        7 => format!("DELETE FROM {table} WHERE id % {} = 0;", rng.u32(2..6)),
        8 => format!("UPDATE {table} SET few = few + 1 WHERE {range};"),
        _ => format!("VACUUM {table};"),
    }
}

fn insert(table: &str, rng: &mut Rng) -> String {
    let start = rng.u32(..KEYS);
    let key = match rng.u32(..4) {
        0 => format!("{start} + n"),
        1 => format!("{start} - n"),
        2 => format!("{start} + n % {}", rng.u32(1..20)),
        _ => format!("(random() * {KEYS})::int"),
    };
    let (rows, distinct, widest) = (rng.u32(1_000..8_000), rng.u32(2..50), rng.u32(1..8));
    format!(
        "INSERT INTO {table} (k, few, label)
         SELECT k, nullif(n % {distinct}, 0), repeat(md5(k::text), 1 + n % {widest})
         FROM (SELECT n, {key} AS k FROM generate_series(1, {rows}) n) keys;"
    )
}

/// Returns a script that leaves bucket splits, overflow chains, overflow pages freed by VACUUM, and
/// entries that a scan marked as dead.
fn hash_history(rng: &mut Rng) -> String {
    let (rows, repeats, dead) = (rng.u32(5_000..40_000), rng.u32(3_000..6_000), rng.u32(1..500));
    format!(
        "CREATE TABLE work_hashed (k int);
         CREATE INDEX work_hashed_k ON work_hashed USING hash (k);
         INSERT INTO work_hashed SELECT generate_series(1, {rows});
         INSERT INTO work_hashed SELECT -(n % 2) FROM generate_series(1, {repeats}) n;
         DELETE FROM work_hashed WHERE k = -1;
         VACUUM work_hashed;
         DELETE FROM work_hashed WHERE k BETWEEN 1 AND {dead};
         SET enable_seqscan = off;
         SET enable_bitmapscan = off;
         SET jit = off;
         SELECT (SELECT count(*) FROM work_hashed WHERE k = n) FROM generate_series(1, {dead}) n;"
    )
}
