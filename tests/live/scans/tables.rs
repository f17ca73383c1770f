//! A table for each kind of index key, and the changes that are made to all of them.

use fastrand::Rng;
use testkit::Cluster;

const ROWS: u32 = 2500;

/// A table with the key columns `k0`, `k1` and so on, and one index on them.
pub struct TestTable {
    pub name: &'static str,
    /// For each key column: an expression of `n`, which is a random number below 2,000, and the
    /// column's options in `CREATE INDEX`.
    pub keys: &'static [(&'static str, &'static str)],
    /// Whether pgscan knows the sort order, so that a scan can have bounds.
    has_bounds: bool,
}

const fn known(name: &'static str, keys: &'static [(&'static str, &'static str)]) -> TestTable {
    TestTable { name, keys, has_bounds: true }
}

/// Values that are long enough to be compressed in the index, and that differ only near their end.
const LONG: &str = "repeat('abc' || n % 2, 400) || n";

#[rustfmt::skip]
const TABLES: &[TestTable] = &[
    known("bools", &[("n % 3 = 0", "")]),
    known("int2s", &[("(n % 40 - 20)::int2", "DESC")]),
    known("int4s", &[("(n - 1000) * 2000000", "NULLS FIRST")]),
    known("int8s", &[("(n - 1000) * 9000000000000000", "DESC NULLS LAST")]),
    known("oids", &[("(n * 2147000::int8)::oid", "")]),
    known("float4s", &[("coalesce(('{NaN,inf,-inf,-0,0}'::float4[])[n % 20], (n - 999) / 7.0::float4)", "")]),
    known("float8s", &[("coalesce(('{NaN,inf,-inf,-0,0}'::float8[])[n % 20], (n - 999) * 1e297::float8 / 7)", "DESC")]),
    known("dates", &[("coalesce(('{infinity,-infinity}'::date[])[n % 9], date '4000-01-01 BC' + n * n * 2)", "")]),
    known("stamps", &[("coalesce(('{infinity,-infinity}'::timestamp[])[n % 9], timestamp '0900-01-01 BC' + n * interval '2000 days 1.000007 s')", "")]),
    known("zoned", &[("timestamptz '1850-01-01' + n * interval '1000 hours 0.25 s'", "")]),
    known("uuids", &[("md5(n::text)::uuid", "")]),
    known("byteas", &[("decode(left(md5(n::text), n % 8 * 2), 'hex')", "")]),
    known("texts", &[("left(chr(n % 300 + 32) || '\"'', \\' || n, n % 12)", "")]),
    known("padded", &[("(left(n::text, n % 5) || left(E'\\t', n % 2))::char(6)", "")]),
    known("names", &[("('n' || n)::name", "")]),
    known("domains", &[("(n || 'é')::word", "")]),
    known("pglz", &[(LONG, "")]),
    known("lz4", &[(LONG, "")]),
    known("pairs", &[("n % 7", ""), ("rpad((n % 50)::text, 90, '.')", "")]),
    known("mixed", &[("n % 5", "DESC"), ("(n % 11)::int8", "NULLS FIRST"), ("rpad(n::text, 200)", "DESC NULLS LAST")]),
    known("numerics", &[("coalesce(('{NaN,0,1.0,1.00,1e-300,-1e300}'::numeric[])[n % 20], (n - 999) / 7.0 * 10::numeric ^ (n % 11 - 5))", "")]),
    known("clocks", &[("(time '00:00' + n % 3 * interval '8 hours')", ""), ("(time '01:00' + n % 99 * interval '30 min 0.5 s' || to_char(n % 29 - 14, 'S00') || ':' || n % 2 * 30)::timetz", "DESC")]),
    known("spans", &[("make_interval(0, n % 30 - 15, 0, n % 7 * 10 - 30, n % 5 * 12 - 24, 0, n % 3 * -0.25)", "")]),
    known("inets", &[("set_masklen((CASE WHEN n % 4 = 0 THEN '2001:db8::'::inet ELSE '10.0.0.0' END + n % 97 * 2718281), n % 33)", "")]),
    known("hardware", &[("(n % 256 - 128)::\"char\"", ""), ("left(md5(n::text), 12)::macaddr", "")]),
    known("enums", &[("(enum_range(NULL::mood))[n % 5 + 1]", "")]),
    known("arrays", &[("coalesce(('{\"{}\",\"{NULL}\",\"{{1},{2}}\",\"{{1,2}}\",\"[0:1]={1,2}\"}'::text[])[n % 20]::int8[], (ARRAY[n % 3, nullif(n % 5, 0), n])[:n % 4])", "")]),
    known("lists", &[("ARRAY[(enum_range(NULL::mood))[n % 2 + 1]]", ""), ("ARRAY[left('a \"\\,{', n % 7), 'NULL', n::text]::word[] COLLATE other", "")]),
    known("caseless", &[("(translate(n::text, '0123', 'aAbÉ') || 'Z')::citext", "")]),
    TestTable { name: "documents", keys: &[("to_jsonb(n)", "")], has_bounds: false },
];

impl TestTable {
    pub fn columns(&self) -> Vec<String> {
        (0..self.keys.len()).map(|key| format!("k{key}")).collect()
    }

    /// Returns the `ORDER BY` list for the index's order, or for the reverse order.
    pub fn order(&self, is_backward: bool) -> String {
        let column = |(key, (_, order)): (usize, &(_, &str))| {
            let descends = order.contains("DESC");
            let nulls_first = order.contains("FIRST") || descends && !order.contains("LAST");
            let direction = if descends == is_backward { "ASC" } else { "DESC" };
            let nulls = if nulls_first == is_backward { "LAST" } else { "FIRST" };
            format!("k{key} {direction} NULLS {nulls}")
        };
        self.keys.iter().enumerate().map(column).collect::<Vec<_>>().join(", ")
    }

    /// Returns a query for `count` random rows. About one value in twenty is NULL.
    fn rows(&self, count: u32) -> String {
        let value = |(key, (value, _)): (usize, &(&str, _))| {
            format!("CASE WHEN random() > 0.05 THEN {value} END AS k{key}")
        };
        let values = self.keys.iter().enumerate().map(value).collect::<Vec<_>>().join(", ");
        format!(
            "SELECT id, 0 AS v, {values}
             FROM (SELECT id, floor(random() * 2000)::int AS n FROM generate_series(1, {count}) id) rows"
        )
    }
}

pub fn create(cluster: &Cluster, rng: &mut Rng) -> Vec<&'static TestTable> {
    let has_lz4 = "SELECT FROM pg_settings WHERE name = 'default_toast_compression' AND 'lz4' = ANY(enumvals)";
    let has_lz4 = cluster.sql(&format!("SELECT EXISTS ({has_lz4})")) == "t";
    // PostgreSQL 14 added lz4 for values, but a server can be built without it.
    if !has_lz4 && let major @ 14.. = cluster.installation().major() {
        testkit::skip(&format!("lz4 on PostgreSQL {major}"), "the server lacks it");
    }
    let subjects: Vec<_> = TABLES.iter().filter(|it| has_lz4 || it.name != "lz4").collect();
    let mut script = format!(
        "SELECT setseed({}); CREATE DOMAIN word AS varchar(9); CREATE EXTENSION citext;
         CREATE COLLATION other (locale = 'C.utf8'); CREATE TYPE mood AS ENUM ('sad', 'fine', 'Glad, too');
         ALTER TYPE mood ADD VALUE 'worse' BEFORE 'sad'; ALTER TYPE mood ADD VALUE 'calm' AFTER 'sad';",
        rng.f64()
    );
    for subject @ TestTable { name, .. } in &subjects {
        // Half of the rows exist when the index is built, and the other half are inserted later.
        let (half, order) = (subject.rows(ROWS / 2), subject.order(false));
        script += &format!("CREATE TABLE {name} WITH (fillfactor = 70) AS {half};");
        if *name == "lz4" {
            script += "ALTER TABLE lz4 ALTER k0 SET COMPRESSION lz4;";
        }
        let include = if *name == "pairs" { "INCLUDE (id)" } else { "" };
        script += &format!(
            "CREATE INDEX {name}_keys ON {name} ({order}) {include}; INSERT INTO {name} {half};"
        );
    }
    cluster.sql(&script);
    subjects
}

/// Returns a script that leaves HOT chains, index entries of dead and aborted rows, empty leaves,
/// and a prepared transaction.
pub fn changes(subjects: &[&TestTable]) -> String {
    let (mut script, mut pending) = (String::new(), String::new());
    for subject @ TestTable { name, .. } in subjects {
        let some = subject.rows(100);
        script += &format!(
            "UPDATE {name} SET v = 1 WHERE id % 7 = 0;
             UPDATE {name} SET v = 2 WHERE id % 14 = 0;
             UPDATE {name} SET k0 = (SELECT k0 FROM {name} WHERE id = 1 LIMIT 1) WHERE id % 9 = 0;
             DELETE FROM {name} WHERE id % 11 = 0;
             DELETE FROM {name} WHERE ctid IN (SELECT ctid FROM {name} ORDER BY k0 OFFSET 900 LIMIT 700);
             BEGIN;
             UPDATE {name} SET v = 3 WHERE id % 5 = 0;
             DELETE FROM {name} WHERE id % 13 = 0;
             INSERT INTO {name} {some};
             ROLLBACK;
             BEGIN;
             SELECT FROM {name} WHERE id % 10 = 0 FOR KEY SHARE;
             SAVEPOINT as_a_multixact;
             UPDATE {name} SET v = 4 WHERE id % 20 = 0;
             COMMIT;"
        );
        pending += &format!(
            "UPDATE {name} SET v = 5 WHERE id % 17 = 0; DELETE FROM {name} WHERE id % 19 = 0;
             INSERT INTO {name} {some};"
        );
    }
    format!("{script} BEGIN; {pending} PREPARE TRANSACTION 'pending';")
}

/// Returns some keys of each table, in ascending order and in the server's text format.
pub fn bounds(cluster: &Cluster, subjects: &[&TestTable], rng: &mut Rng) -> Vec<Vec<Vec<String>>> {
    let mut script =
        format!("SET timezone = '<+0530>-5:30'; SELECT setseed({}) \\gset\n", rng.f64());
    for subject @ TestTable { name, has_bounds, .. } in subjects {
        let columns = subject.columns().join(", ");
        let texts: Vec<_> = subject.columns().iter().map(|it| format!("concat({it})")).collect();
        script += &format!(
            "SELECT coalesce(jsonb_agg(ARRAY[{}] ORDER BY {columns}), '[]')
             FROM (SELECT * FROM {name} WHERE {has_bounds} AND ({columns}) IS NOT NULL
                   ORDER BY random() LIMIT 30) keys;",
            texts.join(", ")
        );
    }
    cluster.sql(&script).lines().map(|keys| serde_json::from_str(keys).unwrap()).collect()
}
