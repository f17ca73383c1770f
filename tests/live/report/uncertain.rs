//! Reports on copies that lack some of the facts: the outcome of transactions, intact HOT chains,
//! or the WAL records of GIN. The expected sizes are those of relations that the server has built.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use testkit::Cluster;
use testkit::runner::pgscan;

use super::{BLOCK_SIZE, json, number, psql, row};

const SELECTION: [&str; 2] = ["postgres.public.*", "--min-size=100kB"];

fn advice(report: &Value, name: &str) -> Value {
    json!([row(report, name)["action"], row(report, name)["approximate"]])
}

/// Returns the SQL that creates the table `name` from `query`, with the index `name_k`. It inserts
/// the rows separately, because `CREATE TABLE AS` leaves empty pages at the end of the file.
fn create(name: &str, query: &str) -> String {
    format!(
        "CREATE TABLE {name} AS {query} WITH NO DATA; INSERT INTO {name} {query};
         CREATE INDEX {name}_k ON {name} (k);"
    )
}

fn size(cluster: &Cluster, name: &str) -> u64 {
    cluster.sql(&format!("SELECT pg_relation_size('{name}')")).parse().unwrap()
}

mod unknown_rows {
    use super::*;

    crate::test_each_major!(are_treated_as_live: pg18 18);

    fn are_treated_as_live(major: u32) {
        let cluster = Cluster::builder(major).start();
        let keys = "SELECT k FROM generate_series(1, 60000) k";
        let tables = ["mixed", "known", "grown"].map(|name| create(name, keys)).concat();
        cluster.sql(&format!(
            "{tables} DELETE FROM mixed WHERE k % 3 > 0; DELETE FROM known WHERE k % 3 > 0; {} {}",
            create("expected_known", &format!("{keys} WHERE k % 3 = 0")),
            create(
                "expected_mixed",
                "SELECT k FROM generate_series(1, 70000) k WHERE k % 3 = 0 OR k > 60000"
            ),
        ));
        // The copy has no WAL, so it cannot tell whether this transaction will commit.
        let _open = cluster.session(
            "postgres",
            "BEGIN; DELETE FROM mixed WHERE k % 6 = 0;
             INSERT INTO mixed SELECT generate_series(60001, 70000);
             INSERT INTO grown SELECT generate_series(60001, 160000);",
        );
        cluster.sql("CHECKPOINT");
        let report =
            crate::report::not_verified(&cluster.copy().path, &SELECTION, "no WAL was found");

        for (name, is_approximate) in [("mixed", true), ("known", false)] {
            let (table, index) = (row(&report, name), format!("{name}_k"));
            let expected = size(&cluster, &format!("expected_{name}"));
            assert!(number(table, "rewritten_size").abs_diff(expected) <= BLOCK_SIZE, "{table}");
            assert_eq!(table["rewrite_approximate"], is_approximate, "{table}");
            let expected = size(&cluster, &format!("expected_{index}"));
            assert_eq!(number(row(&report, &index), "rebuilt_size"), expected, "{index}");
            assert_eq!(advice(&report, &index), json!(["reindex", is_approximate]), "{index}");
        }
        // Rows that may yet be committed are not bloat.
        assert_eq!(advice(&report, "grown_k"), json!(["none", true]));
        assert_eq!(row(&report, "grown")["rewrite_recommended_bytes"], 0);
        // The open transaction has deleted 10,000 rows and inserted 110,000.
        assert!(report["warnings"].to_string().contains("120000 rows"), "{}", report["warnings"]);
    }
}

mod vacuum_first {
    use super::*;

    crate::test_each_major!(is_advised_if_broken_chains_may_hide_bloat: pg18 18);

    /// Each table's name, its deleted rows, and `n` such that every `n`th page gets a broken chain.
    const TABLES: [(&str, &str, usize); 4] = [
        ("every_page", "k % 5 > 0", 1),
        ("many_pages", "k % 5 > 0", 3),
        ("few_pages", "k % 5 > 0", 20),
        ("few_dead", "false", 1),
    ];

    fn is_advised_if_broken_chains_may_hide_bloat(major: u32) {
        let mut cluster = Cluster::builder(major).checksums(false).start();
        let (block, item) = ("(ctid::text::point)[0]::int", "(ctid::text::point)[1]");
        let tables = TABLES.map(|(name, deleted, step)| {
            let is_dead = format!("({deleted} OR {item} = 1)");
            let kept = format!("SELECT k FROM {name} WHERE NOT {is_dead}");
            let path = cluster.sql(&format!(
                "{} {} {} DELETE FROM {name} WHERE {is_dead}; SELECT pg_relation_filepath('{name}')",
                create(name, "SELECT generate_series(1, 30000) k"),
                create(&format!("{name}_live"), &kept),
                create(&format!("{name}_seen"), &format!("{kept} OR {block} % {step} = 0")),
            ));
            (path, step)
        });
        cluster.stop();
        let data = cluster.data_dir().to_owned();
        tables.iter().for_each(|(path, step)| break_chains(&data.join(path), *step));

        let report = crate::report::not_verified(&data, &SELECTION, "cannot be followed");
        let size_of = |name: String| number(row(&report, &name), "size");
        for ((name, ..), action) in
            TABLES.into_iter().zip(["vacuum_first", "vacuum_first", "reindex", "none"])
        {
            let index = format!("{name}_k");
            assert_eq!(advice(&report, &index), json!([action, true]), "{index}");
            // Every entry that points to a page with a broken chain is assumed to stay.
            let expected = size_of(format!("{name}_seen_k"));
            assert_eq!(number(row(&report, &index), "rebuilt_size"), expected, "{index}");
            assert!(report["warnings"].to_string().contains(&format!("{name} may be damaged")));
        }
        let print = |more: &[&str]| {
            let run = pgscan("report", &data, &[&SELECTION[..], more].concat());
            assert_eq!(run.status, 4, "{run:?}");
            run.stdout
        };
        let text = print(&[]);
        let list = text.split("\n\n").find(|it| it.starts_with("Index to check")).expect(&text);
        assert!(list.contains("every_page_k") && !list.contains("many_pages_k"), "{text}");

        let script = print(&["--sql=-"]);
        cluster.start();
        let outcome = psql(&cluster, &script, &[]);
        assert_eq!((outcome.status, &*outcome.stderr), (0, ""), "{script}");
        assert_eq!(size(&cluster, "many_pages_k"), size_of("many_pages_live_k".into()));
        cluster.stop();
        // The script's VACUUM has uncovered the bloat that was hidden.
        let after = crate::report::not_verified(&data, &SELECTION, "few_dead may be damaged");
        assert_eq!(advice(&after, "every_page_k"), json!(["reindex", false]));
        let expected = size_of("every_page_live_k".into());
        assert_eq!(number(row(&after, "every_page_k"), "rebuilt_size"), expected);
    }

    /// Makes the first tuple of every `step`th page look as if a HOT update had moved it to another
    /// page. That tuple is dead, so `VACUUM` removes the fault.
    fn break_chains(path: &Path, step: usize) {
        const FIRST_LINE_POINTER: usize = 24;
        const LP_OFF_MASK: u16 = 0x7FFF;
        // The offsets in `HeapTupleHeaderData` of the high bytes of these two fields.
        const CTID_BLOCK: usize = 15;
        const INFOMASK2: usize = 19;
        const HEAP_HOT_UPDATED: u8 = 0x40;

        let mut file = fs::read(path).unwrap();
        for page in file.chunks_mut(BLOCK_SIZE as usize).step_by(step) {
            let pointer = [page[FIRST_LINE_POINTER], page[FIRST_LINE_POINTER + 1]];
            let tuple = usize::from(u16::from_le_bytes(pointer) & LP_OFF_MASK);
            page[tuple + CTID_BLOCK] ^= 1;
            page[tuple + INFOMASK2] |= HEAP_HOT_UPDATED;
        }
        fs::write(path, file).unwrap();
    }
}

mod gin_after_replay {
    use super::*;

    crate::test_each_major!(has_the_size_of_a_rebuild: pg12 12, pg18 18);

    fn has_the_size_of_a_rebuild(major: u32) {
        let mut cluster = Cluster::builder(major).start();
        let select = |first: u32, last: u32| {
            format!(
                "SELECT k, ARRAY[k % 7, k % 1000, k] AS tags FROM generate_series({first}, {last}) k"
            )
        };
        let tables = [("idle", "on"), ("changed", "on"), ("grown", "off"), ("grown_pending", "on")];
        for (name, fastupdate) in tables {
            cluster.sql(&format!(
                "{} CREATE INDEX {name}_gin ON {name} USING gin (tags) WITH (fastupdate = {fastupdate})",
                create(name, &select(1, 20_000))
            ));
        }
        cluster.sql(&format!(
            "DELETE FROM idle WHERE k % 4 > 0; CHECKPOINT;
             DELETE FROM changed WHERE k % 4 > 0; INSERT INTO changed {few};
             INSERT INTO grown {many}; INSERT INTO grown_pending {many};",
            few = select(20_001, 20_200),
            many = select(20_001, 60_000),
        ));
        cluster.crash();
        let report = json(cluster.data_dir(), &SELECTION);
        assert_eq!(report["cluster"]["consistent"], true);

        cluster.start();
        cluster.sql("REINDEX SCHEMA public");
        for (name, _) in tables {
            let (btree, gin) = (format!("{name}_k"), format!("{name}_gin"));
            let rebuilt_size = |index: &str| number(row(&report, index), "rebuilt_size");
            assert_eq!(row(&report, &btree)["approximate"], false, "{btree}");
            assert_eq!(rebuilt_size(&btree), size(&cluster, &btree), "{btree}");

            assert_eq!(row(&report, &gin)["approximate"], false, "{gin}");
            let (estimate, real) = (rebuilt_size(&gin), size(&cluster, &gin));
            assert!(estimate.abs_diff(real) <= real / 20, "{gin}: {estimate}, not {real}");
            let action = if name.starts_with("grown") { "none" } else { "reindex" };
            assert_eq!(row(&report, &gin)["action"], action, "{gin}");
        }
    }
}
