//! Builds indexes of many shapes (definitions), each with several histories (sequences of changes).
//! Each index is named `history__shape`.

use fastrand::Rng;

use super::churn;

/// The name of a shape, the part of `CREATE INDEX` after the table's name, and the index's options.
type Shape = (&'static str, &'static str, &'static str);

const SHAPES: [Shape; 20] = [
    ("fixed", "(id)", ""),
    ("scattered", "(token)", ""),
    ("variable", "(label)", ""),
    ("wide", "(essay)", ""),
    ("numeric", "(price)", ""),
    ("few_duplicates", "(pair)", ""),
    ("some_duplicates", "(batch)", ""),
    ("many_duplicates", "(state)", ""),
    ("text_duplicates", "(city)", ""),
    ("no_deduplication", "(batch)", "deduplicate_items = off"),
    ("unique_nulls", "(serial)", ""),
    ("two_columns", "(city, label DESC)", ""),
    ("three_columns", "(state, serial, city)", ""),
    ("include", "(id) INCLUDE (label)", ""),
    ("include_duplicates", "(batch) INCLUDE (city, serial)", ""),
    ("partial", "(label) {with} WHERE state = 1", ""),
    ("expression", "(upper(left(label, 3)), (id % 3))", ""),
    ("hash", "USING hash (token)", ""),
    ("hash_duplicates", "USING hash (batch)", ""),
    ("hash_chains", "USING hash (state)", ""),
];

/// Large indexes. The first two have over 10,000 leaf pages, and too many distinct entries for the
/// model to pack them in key order. The third has long runs of one key. The hash index has so many
/// buckets that the model counts only a sample of them.
const LARGE: &str = "
    CREATE UNLOGGED TABLE history.large (k int, heavy int, note text);
    CREATE PROCEDURE history.fill(count int) LANGUAGE sql AS $$
        INSERT INTO history.large
        SELECT k, (1 / (0.0001 + random()))::int, repeat('x', k % 11 * 16)
        FROM (SELECT (random() * 1e6)::int AS k FROM generate_series(1, count)) keys $$;
    CALL history.fill(600000);
    CREATE INDEX large__variable ON history.large (k, note) WITH (fillfactor = 100);
    CREATE INDEX large__include ON history.large (k) INCLUDE (note) WITH (fillfactor = 100);
    CREATE INDEX large__duplicates ON history.large (heavy) WITH (fillfactor = 10);
    CREATE INDEX large__hash ON history.large USING hash (k) WITH (fillfactor = 15);
    CALL history.fill(30000);
    ALTER INDEX history.large__variable RESET (fillfactor);
    DELETE FROM history.large WHERE k < 50000;
    VACUUM (INDEX_CLEANUP ON) history.large;";

/// Returns SQL that creates the tables of the schema `history` and vacuums them.
pub fn script(major: u32, rng: &mut Rng) -> String {
    let mut script = format!("CREATE SCHEMA history; SELECT setseed({});", rng.f64());
    let (rows, few) = (rng.u32(10_000..16_000), rng.u32(1..600));
    let head = format!("id < {}", rows / 10 * rng.u32(5..10));
    let most = format!("random() < 0.{}", rng.u32(30..90));
    for (name, rows, inserts, deleted) in [
        ("fresh", rows, None, "false"),
        ("tiny", few, Some("random()"), "id % 3 = 0"),
        ("random", rows, Some("random()"), "false"),
        ("queue", rows, Some("id"), &head),
        ("thinned", rows, None, &most),
        ("emptied", 2 * rows, None, "random() < 0.98"),
    ] {
        let indexes = SHAPES.map(|shape| create_index(major, name, shape, rng)).concat();
        script += &history(name, rows, &indexes, inserts, deleted);
    }
    script + LARGE
}

/// Returns SQL for one more table with every shape of index, whose last changes are not vacuumed.
pub fn unvacuumed(major: u32, rng: &mut Rng) -> String {
    let indexes = SHAPES.map(|shape| create_index(major, "unvacuumed", shape, rng)).concat();
    let change = "serial = NULL, state = 1, batch = batch + 1";
    history("unvacuumed", rng.u32(10_000..16_000), &indexes, None, "false")
        + &churn::rounds("history.unvacuumed", "", change, "", rng)
}

/// An index of long keys with about 80 rows each. The entries of one key span several leaf pages,
/// which are out of order in the file.
pub const LONG_DUPLICATES: &str = "
    CREATE UNLOGGED TABLE history.long (k text);
    CREATE INDEX long__duplicates ON history.long (k) WITH (deduplicate_items = off);
    INSERT INTO history.long SELECT rpad(md5(k::text), 150 + k % 231, 'x')
    FROM (SELECT (random() * 20000)::int AS k FROM generate_series(1, 1600000)) keys;
    ALTER INDEX history.long__duplicates RESET (deduplicate_items);";

/// If `inserts` is given, it is the order of the rows, and the indexes grow row by row. Otherwise
/// the indexes are built after the table is filled.
fn history(name: &str, rows: u32, indexes: &str, inserts: Option<&str>, deleted: &str) -> String {
    let (before, after) = if inserts.is_some() { (indexes, "") } else { ("", indexes) };
    format!(
        "CREATE UNLOGGED TABLE history.{name} (id bigint, token uuid, label text, essay text,
             price numeric, pair int, batch int, state smallint, city text, serial int);
         {before}
         INSERT INTO history.{name}
         SELECT id, digest::uuid, left(digest || digest, 1 + id % 61), repeat(digest, 1 + id % 7 * (id % 13)),
             id % 5000 * 1.25, id / 3, (sqrt(random()) * {rows} / 150)::int, nullif(id % 5, 0),
             repeat(chr(97 + id % 23), 1 + id % 23 * 3), CASE WHEN id % 4 = 0 THEN id END
         FROM (SELECT id, md5(id::text) AS digest FROM generate_series(1, {rows}) id) ids
         ORDER BY {order};
         {after}
         DELETE FROM history.{name} WHERE {deleted};
         VACUUM (INDEX_CLEANUP ON) history.{name};",
        order = inserts.unwrap_or("id"),
    )
}

fn create_index(major: u32, table: &str, (name, body, option): Shape, rng: &mut Rng) -> String {
    let fillfactor = match rng.u32(..6) {
        0 => "fillfactor = 10".into(),
        1 => "fillfactor = 100".into(),
        2 | 3 => format!("fillfactor = {}", rng.u32(10..=100)),
        _ => String::new(),
    };
    let options = [
        fillfactor.as_str(),
        if major < 13 && option.starts_with("deduplicate") { "" } else { option },
    ];
    let options: Vec<_> = options.into_iter().filter(|it| !it.is_empty()).collect();
    let with =
        if options.is_empty() { "".into() } else { format!("WITH ({})", options.join(", ")) };
    let body = if body.contains("{with}") {
        body.replace("{with}", &with)
    } else {
        format!("{body} {with}")
    };
    let unique = if name.starts_with("unique") { "UNIQUE" } else { "" };
    format!("CREATE {unique} INDEX {table}__{name} ON history.{table} {body};\n")
}
