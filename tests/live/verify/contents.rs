//! Damages what the pages of a stopped cluster say, and keeps their checksums valid. Each fault has
//! a table of its own, and a twin that is not damaged. The judges are a dump, a rebuild, amcheck and
//! `pg_visibility`.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use fastrand::Rng;
use testkit::runner::{self, Run};
use testkit::{Cluster, process};

use super::pages::{LP_DEAD, Pages};
use super::{VerifyRun, table_of};

/// Offsets in a table's page and tuple.
const PD_FLAGS: usize = 10;
const XMAX: usize = 4;
const INFOMASK: usize = 20;
/// The offset of the TOAST pointer in a row of [`TOASTED`], and of the fields in a chunk.
const POINTER: usize = 24 + 4 + 2;
const CHUNK_SEQ: usize = 24 + 4;

const FROZEN: &str = "CREATE TABLE {t} (k int PRIMARY KEY) WITH (fillfactor = 10);
    INSERT INTO {t} SELECT generate_series(1, 800); VACUUM FREEZE {t};";
const TOASTED: &str =
    "CREATE TABLE {t} (k int, v text); ALTER TABLE {t} ALTER v SET STORAGE EXTERNAL;
    INSERT INTO {t} SELECT n, repeat(md5(n::text), 200) FROM generate_series(1, 20) n;";
const TAGGED: &str = "CREATE TABLE {t} (k int, tags int[]) WITH (fillfactor = 10);
    INSERT INTO {t} SELECT n, CASE n % 9 WHEN 0 THEN NULL WHEN 1 THEN '{}' ELSE ARRAY[0, n] END
        FROM generate_series(1, 4000) n;
    CREATE INDEX {t}_i ON {t} USING gin (tags);";
/// A catalog update makes the index unique, whatever is in it.
const MAKE_UNIQUE: &str =
    "UPDATE pg_index SET indisunique = true WHERE indexrelid = '{t}_i'::regclass;";

struct Fault {
    name: &'static str,
    /// The kind of problem that `verify --deep` must report, and words from its message.
    expected: (&'static str, &'static str),
    since: u32,
    /// The old copies of the files are taken between the two. `{n}` is a random number up to 20.
    scripts: [&'static str; 2],
    /// SQL that only the damaged table gets.
    statement: &'static str,
    edit: fn(&mut Files),
}

const PLAIN: Fault = Fault {
    name: "",
    expected: ("", ""),
    since: 13,
    scripts: ["", ""],
    statement: "",
    edit: |_| (),
};

struct Files {
    /// The table, its map, its index and its TOAST table, each with its old contents.
    all: [(PathBuf, Vec<u8>); 4],
    n: usize,
}

const TABLE: usize = 0;
const MAP: usize = 1;
const INDEX: usize = 2;
const TOAST: usize = 3;

impl Files {
    fn put_back(&mut self, file: usize) {
        fs::write(&self.all[file].0, &self.all[file].1).unwrap();
    }

    fn edit(&mut self, file: usize, edit: impl FnOnce(&mut Pages, usize)) {
        let mut pages = Pages::read(&self.all[file].0);
        edit(&mut pages, self.n);
        pages.save();
    }

    /// Adds to the 32 bits at `offset` in the random row.
    fn add_to_row(&mut self, offset: usize, amount: usize) {
        self.edit(TABLE, |pages, n| {
            let at = pages.item(0, n).start + offset;
            pages.set_u32(0, at, pages.u32(0, at) + amount);
        });
    }

    /// Edits these chunks of the random row. Each value has four chunks, of which the last is short.
    fn edit_chunks(&mut self, numbers: &[usize], edit: fn(&mut Pages, usize, usize)) {
        self.edit(TOAST, |pages, n| {
            let all = (0..pages.count())
                .flat_map(|block| (1..=pages.item_count(block)).map(move |it| (block, it)));
            let mut all = Vec::from_iter(all);
            all.sort_by_key(|&(block, item)| {
                [24, CHUNK_SEQ].map(|at| pages.u32(block, pages.item(block, item).start + at))
            });
            numbers
                .iter()
                .map(|it| all[4 * (n - 1) + it])
                .for_each(|(block, item)| edit(pages, block, item));
        });
    }
}

/// Does what `heap_force_kill` does.
fn kill(pages: &mut Pages, block: usize, item: usize) {
    pages.set_u32(block, Pages::pointer(item), LP_DEAD << 15);
}

#[rustfmt::skip]
const FAULTS: &[Fault] = &[
    Fault {
        name: "an old map after a deletion", expected: ("visibility_map", "the row at (0,{n}) is not visible"),
        scripts: [FROZEN, "DELETE FROM {t} WHERE k = {n} OR k > 400;"], edit: |it| it.put_back(MAP), ..PLAIN
    },
    Fault {
        name: "an old map after a lock", expected: ("visibility_map", "the row at (0,{n}) is not frozen"),
        scripts: [FROZEN, "SELECT FROM {t} WHERE k = {n} FOR UPDATE;"], edit: |it| it.put_back(MAP), ..PLAIN
    },
    Fault {
        name: "a row that is not frozen", expected: ("visibility_map", "the row at (0,{n}) is not frozen"),
        scripts: [FROZEN, ""],
        edit: |it| it.edit(TABLE, |pages, n| {
            let at = pages.item(0, n).start + INFOMASK;
            pages.set_u16(0, at, pages.u16(0, at) & !0x0200);
            // The ID of a transaction that is newer than relfrozenxid.
            pages.set_u32(0, at - INFOMASK, pages.u32(0, at - INFOMASK) + 2);
        }),
        ..PLAIN
    },
    Fault {
        name: "an all-visible page with a deleted row", expected: ("visibility_map", "the row at (0,{n}) is not visible"),
        scripts: [FROZEN, "DELETE FROM {t} WHERE k = {n};"],
        edit: |it| {
            it.put_back(MAP);
            it.edit(TABLE, |pages, _| pages.set_u16(0, PD_FLAGS, pages.u16(0, PD_FLAGS) | 4));
        },
        ..PLAIN
    },
    Fault {
        name: "a lost value", expected: ("toast", "column 2 of the row at (0,{n}) cannot be read"),
        scripts: [TOASTED, ""], edit: |it| it.edit_chunks(&[0, 1, 2, 3], kill), ..PLAIN
    },
    Fault {
        name: "a lost chunk", expected: ("toast", "lacks chunk 1"),
        scripts: [TOASTED, ""], edit: |it| it.edit_chunks(&[1], kill), ..PLAIN
    },
    Fault {
        name: "a lost last chunk", expected: ("toast", "lacks chunk 3"),
        scripts: [TOASTED, ""], edit: |it| it.edit_chunks(&[3], kill), ..PLAIN
    },
    Fault {
        name: "a chunk with another's number", expected: ("toast", "has chunk 1 twice"),
        scripts: [TOASTED, ""],
        edit: |it| it.edit_chunks(&[2], |pages, block, item| pages.set_u32(block, pages.item(block, item).start + CHUNK_SEQ, 1)),
        ..PLAIN
    },
    Fault {
        name: "a short chunk", expected: ("toast", "too few bytes in chunk 1"),
        scripts: [TOASTED, ""],
        edit: |it| it.edit_chunks(&[1], |pages, block, item| {
            let length = pages.item(block, item).start + CHUNK_SEQ + 4;
            pages.set_u32(block, length, pages.u32(block, length) - 4);
        }),
        ..PLAIN
    },
    Fault {
        name: "a pointer with another size", expected: ("toast", "has 6400 bytes instead of 6401"),
        scripts: [TOASTED, ""], edit: |it| [0, 4].into_iter().for_each(|at| it.add_to_row(POINTER + at, 1)), ..PLAIN
    },
    Fault {
        name: "a pointer into another table", expected: ("toast", "not its TOAST table"),
        scripts: [TOASTED, ""], edit: |it| it.add_to_row(POINTER + 12, 1 << 20), ..PLAIN
    },
    Fault {
        name: "an old page with an updated row", expected: ("duplicate_key", "the live rows at (0,{n}) and ("),
        scripts: [
            "CREATE TABLE {t} (k int PRIMARY KEY, v int); INSERT INTO {t} SELECT generate_series(1, 600), 0;",
            "UPDATE {t} SET v = 1 WHERE k = {n};",
        ],
        edit: |it| {
            let old = it.all[TABLE].1[..8192].to_vec();
            it.edit(TABLE, |pages, _| pages.page(0).copy_from_slice(&old));
        },
        ..PLAIN
    },
    Fault {
        // Two rows in three are duplicates, and the first 20 are named.
        name: "duplicates on both sides of page boundaries", expected: ("duplicate_key", "1980 more rows"),
        scripts: [
            "CREATE TABLE {t} AS SELECT n / 3 AS k FROM generate_series(0, 2999) n;
             CREATE INDEX {t}_i ON {t} (k) WITH (fillfactor = 10, deduplicate_items = off);", "",
        ],
        statement: MAKE_UNIQUE, ..PLAIN
    },
    Fault {
        name: "duplicates in a posting list", expected: ("duplicate_key", "the live rows at (0,{n}) and (0,31)"),
        scripts: ["CREATE TABLE {t} AS SELECT generate_series(1, 30) AS k UNION ALL SELECT {n}; CREATE INDEX {t}_i ON {t} (k);", ""],
        statement: MAKE_UNIQUE, ..PLAIN
    },
    Fault {
        name: "equal numbers with other bytes", expected: ("duplicate_key", "the live rows at (0,{n}) and (0,31)"),
        scripts: ["CREATE TABLE {t} AS SELECT generate_series(1.0, 30) AS k UNION ALL SELECT {n}.000; CREATE INDEX {t}_i ON {t} (k);", ""],
        statement: MAKE_UNIQUE, ..PLAIN
    },
    Fault {
        name: "duplicates of a type whose order is unknown", expected: ("duplicate_key", "the live rows at (0,{n}) and (0,31)"),
        scripts: ["CREATE TABLE {t} AS SELECT to_jsonb(generate_series(1, 30)) AS k UNION ALL SELECT '{n}'; CREATE INDEX {t}_i ON {t} (k);", ""],
        statement: MAKE_UNIQUE, ..PLAIN
    },
    Fault {
        name: "NULLs that are not distinct", expected: ("duplicate_key", "the live rows at (0,1) and (0,2)"), since: 15,
        scripts: ["CREATE TABLE {t} (k int, v int); INSERT INTO {t} VALUES (1, NULL), (1, NULL); CREATE UNIQUE INDEX {t}_i ON {t} (k, v);", ""],
        statement: "UPDATE pg_index SET indnullsnotdistinct = true WHERE indexrelid = '{t}_i'::regclass;", ..PLAIN
    },
    Fault {
        name: "a GIN index that lacks a row", expected: ("index_entries", "has no entry in the index"),
        scripts: [TAGGED, "INSERT INTO {t} VALUES (0, '{0}');"], edit: |it| it.put_back(INDEX), ..PLAIN
    },
    Fault {
        name: "a GIN index from before a truncation", expected: ("index_entries", "past the end of the table"),
        scripts: [TAGGED, "DELETE FROM {t} WHERE ctid >= '({n},0)'; VACUUM {t};"], edit: |it| it.put_back(INDEX), ..PLAIN
    },
    Fault {
        name: "a lock by a future multixact", expected: ("tuple", "its ctid is (0,{n})"),
        scripts: [FROZEN, LOCK], edit: |it| it.add_to_row(XMAX, 100_000), ..PLAIN
    },
];

const LOCK: &str = "BEGIN; SELECT FROM {t} WHERE k = {n} FOR SHARE; SAVEPOINT s; SELECT FROM {t} WHERE k = {n} FOR UPDATE; COMMIT;";

/// Sound states that look like one of the faults. The open snapshot makes `VACUUM FULL` copy the
/// values of deleted rows, and their chunks stay after the rows are gone.
const HARMLESS: &str = "
    VACUUM FULL orphans;
    CREATE TABLE prepared (k int PRIMARY KEY, v int UNIQUE, long text); ALTER TABLE prepared ALTER long SET STORAGE EXTERNAL;
    INSERT INTO prepared SELECT n, nullif(n, 1), repeat('x', 5000) FROM generate_series(1, 50) n;
    BEGIN; UPDATE prepared SET v = -v WHERE k < 20; UPDATE prepared SET long = long || 'y' WHERE k > 40;
    DELETE FROM prepared WHERE k = 30; INSERT INTO prepared VALUES (30, NULL); PREPARE TRANSACTION 'open';";

crate::test_each_major!(rejects_what_the_server_rejects: pg13 13, pg14 14, pg15 15, pg16 16, pg17 17, pg18 18, pg19 19);

fn rejects_what_the_server_rejects(major: u32) {
    let mut rng = crate::rng(major);
    let builder = Cluster::builder(major).setting("max_prepared_transactions", "1");
    let mut cluster = builder.start();
    let faults = Vec::from_iter(FAULTS.iter().filter(|it| major >= it.since));
    let mut all = build(&mut cluster, &faults, &mut rng);
    faults.iter().zip(&mut all).for_each(|(fault, files)| (fault.edit)(files));

    let [default, deep] =
        [&[][..], &["--deep"]].map(|args| VerifyRun::of(cluster.data_dir(), args));
    let report = runner::as_json(
        "report",
        cluster.data_dir(),
        &["--verify", "--min-size=1", "--min-percent=0"],
    );
    cluster.start();
    let mut failures = Vec::new();
    for (number, (Fault { name, expected: (kind, words), .. }, files)) in
        faults.iter().zip(&all).enumerate()
    {
        let (table, words) = (format!("t{number}"), words.replace("{n}", &files.n.to_string()));
        let problems = deep.problems_of(&table);
        if !problems
            .iter()
            .any(|it| it["kind"] == *kind && it["message"].to_string().contains(&words))
        {
            failures
                .push(format!("{name}: no problem of kind {kind} says {words:?}: {problems:?}"));
        }
        failures.extend(
            objection(&cluster, &table).is_none().then(|| format!("{name}: the server accepts it")),
        );
        let advised = report
            .rows()
            .into_iter()
            .filter(|row| table_of(row) == table && row["action"] != "none");
        failures.extend(advised.map(|row| format!("{name}: advice despite the damage: {row}")));
    }
    failures
        .extend(objection(&cluster, "sound*").map(|it| format!("the server rejects a twin: {it}")));
    let is_expected = |row: &&serde_json::Value| {
        table_of(row).starts_with('t') || row["toast_of"].to_string().contains(".t")
    };
    failures.extend(
        deep.damaged().filter(|it| !is_expected(it)).map(|row| format!("false alarm: {row}")),
    );
    assert!(failures.is_empty(), "{failures:#?}");
    assert_eq!(
        (deep.status, deep.check("page_checksums"), deep.check("deep")),
        (1, "passed", "failed")
    );
    // Only the first fault leaves a page whose header contradicts the map.
    assert_eq!(Vec::from_iter(default.damaged().map(table_of)), ["t0"]);
    assert_eq!((default.status, default.check("structure")), (1, "failed"));
}

/// Returns the files of each table that is to be damaged, and stops the server.
fn build(cluster: &mut Cluster, faults: &[&Fault], rng: &mut Rng) -> Vec<Files> {
    let numbers = Vec::from_iter(faults.iter().map(|_| rng.usize(1..=20)));
    let script = |prefix: &str, part: &dyn Fn(&Fault) -> &str| -> String {
        let one = |(at, fault): (usize, &&Fault)| {
            part(fault)
                .replace("{t}", &format!("{prefix}{at}"))
                .replace("{n}", &numbers[at].to_string())
        };
        faults.iter().enumerate().map(one).collect()
    };
    let both =
        |step: usize| ["sound", "t"].map(|prefix| script(prefix, &|it| it.scripts[step])).concat();
    cluster.sql(&format!(
        "CREATE EXTENSION amcheck; CREATE EXTENSION pg_visibility; {} CHECKPOINT",
        both(0)
    ));
    let paths = cluster.sql(&script("t", &|_| {
        "SELECT pg_relation_filepath(oid) || '|' || pg_relation_filepath(oid) || '_vm|' ||
                concat(pg_relation_filepath(to_regclass('{t}_i')), '|', pg_relation_filepath(reltoastrelid))
         FROM pg_class WHERE relname = '{t}';"
    }));
    let with_contents = |path: &str| {
        let path = cluster.data_dir().join(path);
        (path.clone(), fs::read(path).unwrap_or_default())
    };
    let files = |(line, &n): (&str, &usize)| Files {
        all: Vec::from_iter(line.split('|').map(with_contents)).try_into().unwrap(),
        n,
    };
    let all = paths.lines().zip(&numbers).map(files).collect();
    cluster.sql(
        &[both(1), script("t", &|it| it.statement), TOASTED.replace("{t}", "orphans")].concat(),
    );
    let snapshot = cluster.session("postgres", "BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1;");
    cluster.sql(&format!("DELETE FROM orphans WHERE k > 10; {HARMLESS}"));
    drop(snapshot);
    cluster.stop();
    all
}

/// Returns the first complaint of the server about the tables that match `pattern`.
fn objection(cluster: &Cluster, pattern: &str) -> Option<String> {
    let (installation, major) = (cluster.installation(), cluster.installation().major());
    let complaint = |command: &mut Command, may_print: bool| {
        let Run { status, stdout, stderr, .. } = Run::lossy(command);
        (status != 0 || !may_print && !stdout.trim().is_empty())
            .then(|| format!("{stdout}{stderr}"))
    };
    // The functions of pg_visibility come first, because other statements can prune pages.
    let queries = [
        "SELECT pg_check_visible(''%1$s'') UNION SELECT pg_check_frozen(''%1$s'')",
        "COPY %s TO ''/dev/null''",
        // New rows take the places to which outdated entries point.
        "BEGIN; INSERT INTO %1$s SELECT 0, ''{1}'' FROM generate_series(1, 50);
         SET LOCAL enable_seqscan = off; CREATE TEMP TABLE found AS SELECT k FROM %1$s WHERE tags @> ''{0}'';
         RESET enable_seqscan; SET LOCAL enable_bitmapscan = off;
         SELECT count(*) FROM %1$s WHERE tags @> ''{0}'' EXCEPT SELECT count(*) FROM found; ROLLBACK",
        "BEGIN; REINDEX TABLE %1$s; UPDATE %1$s SET k = k WHERE ctid < ''(1,0)''; ROLLBACK",
    ];
    let mut psql = cluster.client("psql");
    let mut script = String::new();
    for query in queries {
        let only_tagged = if query.contains("tags") {
            "AND oid IN (SELECT attrelid FROM pg_attribute WHERE attname = 'tags')"
        } else {
            ""
        };
        script += &format!(
            "SELECT unnest(string_to_array(format('{query}', relname), ';')) FROM pg_class
             WHERE relkind = 'r' AND relname LIKE '{}' {only_tagged} \\gexec\n",
            pattern.replace('*', "%")
        );
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, script).unwrap();
    psql.args(["-XAtq", "--set=ON_ERROR_STOP=1"]).stdin(file.reopen().unwrap());
    let by_amcheck = || {
        let mut amcheck = cluster.client("pg_amcheck");
        amcheck
            .args(["--heapallindexed", "--table", pattern])
            .args((major >= 17).then_some("--checkunique"));
        complaint(amcheck.arg("postgres"), false)
    };
    let by_dump =
        || complaint(cluster.client("pg_dump").args(["--data-only", "--table", pattern]), true);
    complaint(&mut psql, false)
        .or_else(|| (major >= 14).then(by_amcheck)?)
        .or_else(|| installation.has("pg_dump").then(by_dump)?)
}

/// Some minor releases leave an outdated visibility map in an incremental backup. The restored server
/// says whether this one does.
#[test]
#[ignore = "needs PostgreSQL 17: see scripts/install-postgres"]
fn an_incremental_backup_and_a_reset_multixact_counter_get_the_verdict_of_the_server() {
    if !testkit::is_selected(17) {
        return;
    }
    let fill = |script: &str| script.replace("{t}", "t").replace("{n}", "1");
    let mut cluster = Cluster::builder(17).setting("summarize_wal", "on").start();
    cluster.sql(&format!("CREATE EXTENSION pg_visibility; {}", fill(FROZEN)));
    let full = cluster.base_backup(&[]);
    cluster.sql("DELETE FROM t WHERE k % 2 = 0");
    let manifest = full.path.join("backup_manifest");
    let later = cluster.base_backup(&["--incremental", manifest.to_str().unwrap()]);
    let found = VerifyRun::of(&later.path, &["--prior", full.path.to_str().unwrap()]);

    let combined = later.home().join("combined");
    let mut combine = cluster.installation().command("pg_combinebackup");
    process::run(
        combine.args([&full.path, &later.path]).arg("--no-sync").arg("--output").arg(&combined),
    );
    let query = "SELECT count(*) > 0 FROM pg_check_visible('t')";
    let is_wrong = testkit::Copied::of(&combined).try_query(cluster.installation(), query).unwrap();
    let kinds = Vec::from_iter(found.problems_of("t").into_iter().map(|it| &it["kind"]).take(1));
    assert_eq!(kinds == ["visibility_map"], is_wrong == "t", "{kinds:?}");

    cluster.sql(&fill(LOCK).repeat(2));
    cluster.stop();
    super::assert_passes_deep_check(cluster.data_dir());
    process::run(
        cluster.installation().command("pg_resetwal").args(["-m", "2,1"]).arg(cluster.data_dir()),
    );
    let found = VerifyRun::of(cluster.data_dir(), &["--deep"]);
    assert!(
        found.problems_of("t")[0]["message"]
            .to_string()
            .contains("the next multixact ID is only 2")
    );
    cluster.start();
    assert!(!process::succeeds(
        cluster.client("psql").args(["-Xc", "UPDATE t SET k = 0 WHERE k = 1"])
    ));
}
