//! Builds tables and GIN indexes as they are in everyday use: their most recent changes are not
//! vacuumed. Each relation is named `group__shape`.

use fastrand::Rng;

/// Each table's name, its options, and the `ALTER TABLE` clause that runs after the first round of
/// changes.
const TABLES: [(&str, &str, &str); 7] = [
    ("plain", "", ""),
    ("fillfactor", "WITH (fillfactor = 70)", ""),
    ("refilled", "WITH (fillfactor = 50)", "RESET (fillfactor)"),
    ("dropped", "", "DROP COLUMN label, DROP COLUMN flag"),
    ("dropped_toast", "", "DROP COLUMN body"),
    (
        "added",
        "",
        "ADD a int, ADD b text DEFAULT 'a default', ADD c bigint DEFAULT 7, ADD d text DEFAULT repeat('d', 200)",
    ),
    ("target", "WITH (toast_tuple_target = 256)", ""),
];

/// The column or expression of each GIN index.
const GIN_KEYS: [(&str, &str); 6] = [
    ("jsonb", "doc"),
    ("jsonb_path", "doc jsonb_path_ops"),
    ("array", "tags"),
    ("tsvector", "words"),
    ("trigram", "title gin_trgm_ops"),
    ("two_columns", "tags, words"),
];

/// `noise` returns text that does not compress. `skewed` returns small numbers far more often than
/// large ones.
pub const FUNCTIONS: &str = "
    CREATE EXTENSION pg_trgm;
    CREATE FUNCTION noise(bytes int) RETURNS text LANGUAGE sql AS $$
        SELECT left(string_agg(md5(random()::text), ''), bytes) FROM generate_series(0, bytes / 32) $$;
    CREATE FUNCTION skewed(maximum int) RETURNS int LANGUAGE sql AS $$
        SELECT exp(random() * ln(maximum))::int $$;";

/// Returns SQL for two rounds of deletes, updates and inserts. A `VACUUM` and the SQL `between` run
/// after the first round. The second round changes 3 to 60% of the rows. `change` is the `SET`
/// clause of an update that is not HOT.
pub fn rounds(table: &str, insert: &str, change: &str, between: &str, rng: &mut Rng) -> String {
    let round = |share: f64| {
        let (half, quarter) = (share / 2.0, share / 4.0);
        format!(
            "DELETE FROM {table} WHERE random() < {half};
             UPDATE {table} SET {change} WHERE random() < {quarter};
             UPDATE {table} SET id = id WHERE random() < {quarter};
             BEGIN; UPDATE {table} SET {change} WHERE random() < 0.01; ROLLBACK;
             UPDATE {table} SET id = id WHERE random() < {quarter};
             {insert};"
        )
    };
    let (first, last) = (round(0.3 + rng.f64() * 0.7), round(0.03 + rng.f64() * 0.57));
    format!("{first} VACUUM (INDEX_CLEANUP ON) {table}; {between}; {last}\n")
}

pub fn tables(rows: u32, rng: &mut Rng) -> String {
    let mut script = String::new();
    for (name, options, alteration) in TABLES {
        let table = format!("history.table__{name}");
        // One `body` in twenty is long. Half of the long ones compress, and some then fit in the
        // row.
        script += &format!(
            "CREATE UNLOGGED TABLE {table} (id int, flag bool, label text, total bigint, body text, note text) {options};
             INSERT INTO {table}
             SELECT id, nullif(id % 3, 0) = 1, repeat('l', id % 150), id,
                 CASE id % 40 WHEN 0 THEN noise(2000 + (random() * 9000)::int)
                     WHEN 1 THEN repeat(noise(40 + id % 900), 30) END,
                 CASE WHEN id % 80 = 0 THEN noise(1500) ELSE 'note' END
             FROM generate_series(1, {rows}) id;"
        );
        let insert = format!(
            "INSERT INTO {table} (id, note) SELECT id, 'new' FROM generate_series(1, 300) id"
        );
        let between = if alteration.is_empty() {
            String::new()
        } else {
            format!("ALTER TABLE {table} {alteration}")
        };
        script += &rounds(&table, &insert, "note = 'changed'", &between, rng);
    }
    script
}

/// Returns SQL for two tables with GIN indexes: one with a pending list (`fastupdate`) and one
/// without.
pub fn gin(rows: u32, rng: &mut Rng) -> String {
    let mut script = String::new();
    for (name, fastupdate) in [("pending", "on"), ("direct", "off")] {
        let table = format!("history.gin_{name}");
        let insert = |rows: u32| {
            format!(
                "INSERT INTO {table}
                 SELECT id, jsonb_build_object('state', skewed(5), 'city', 'c' || skewed(500), 'code', id),
                     CASE WHEN id % 20 > 0 THEN ARRAY[skewed(10), skewed(1000), skewed(100000)] END,
                     to_tsvector('simple', title), title
                 FROM (SELECT id, format('the w%s %s', skewed(300), left(md5(skewed(20000)::text), 8)) AS title
                     FROM generate_series(1, {rows}) id) titles"
            )
        };
        script += &format!(
            "CREATE UNLOGGED TABLE {table} (id int, doc jsonb, tags int[], words tsvector, title text); {};",
            insert(rows)
        );
        for (shape, keys) in GIN_KEYS {
            script += &format!(
                "CREATE INDEX gin_{name}__{shape} ON {table} USING gin ({keys}) WITH (fastupdate = {fastupdate});"
            );
        }
        script += &rounds(&table, &insert(rows / 10), "tags = tags || skewed(50)", "", rng);
    }
    script
}
