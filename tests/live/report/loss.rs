//! Reports on tables that may have lost rows, and on sound tables that look the same.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;

use serde_json::{Value, json};
use testkit::Cluster;
use testkit::runner::{as_json, pgscan};

use super::{BLOCK_SIZE, json, number, psql, row, rows, run};

const SELECTION: [&str; 2] = ["postgres.public.*", "--min-size=100kB"];

fn create(name: &str, rows: u32) -> String {
    format!(
        "CREATE TABLE {name} (k int PRIMARY KEY, s text); ALTER TABLE {name} ALTER s SET STORAGE EXTERNAL;
         INSERT INTO {name} SELECT k, md5(k::text) FROM generate_series(1, {rows}) k;"
    )
}

fn open(cluster: &Cluster, relation: &str) -> File {
    let path = cluster.sql(&format!("SELECT pg_relation_filepath({relation})"));
    File::options().write(true).open(cluster.data_dir().join(path)).unwrap()
}

fn toast_of(name: &str) -> String {
    format!("(SELECT reltoastrelid FROM pg_class WHERE relname = '{name}')")
}

fn zero(file: &File, first: u64, pages: u64) {
    file.write_all_at(&vec![0; (pages * BLOCK_SIZE) as usize], first * BLOCK_SIZE).unwrap();
}

fn resize(file: &File, pages: i64) {
    let size = file.metadata().unwrap().len();
    file.set_len(size.checked_add_signed(pages * BLOCK_SIZE as i64).unwrap()).unwrap();
}

/// Asserts that the table and its primary key have their advice, or lack it for this reason.
#[track_caller]
fn assert_advice(report: &Value, name: &str, withheld: Option<&str>) {
    for (name, action) in [(name.to_owned(), "rewrite"), (format!("{name}_pkey"), "reindex")] {
        let row = row(report, &name);
        let expected = json!([if withheld.is_some() { "none" } else { action }, withheld]);
        assert_eq!(json!([row["action"], row["withheld"]]), expected, "{row}");
        let has_sql = row["sql"].is_string() || row["rewrite_sql"].is_string();
        let has_note = row["withheld_note"].as_str().is_some_and(|it| it.contains("verify --deep"));
        assert_eq!([has_sql, has_note], [withheld.is_none(), withheld.is_some()], "{row}");
    }
}

crate::test_each_major!(any_sign_of_loss_withholds_advice: signs_pg15 15, signs_pg18 18);

fn any_sign_of_loss_withholds_advice(major: u32) {
    let mut cluster = Cluster::builder(major).start();
    let extension = if major >= 16 { 64 } else { 512 };
    let names = ["sound", "holed", "tailed", "overgrown", "chunked", "rotten", "sibling"];
    cluster.sql(&names.map(|name| create(name, 20_000)).concat());
    // Each long value is exactly eight chunks, and so fills two pages of its TOAST table.
    cluster.sql(&format!(
        "{} {} ALTER TABLE full_of_rows DROP CONSTRAINT full_of_rows_pkey;
         CREATE INDEX sibling_s ON sibling (s); {} {}
         DELETE FROM short WHERE k % 10 > 0 OR k > 10000;
         DELETE FROM holed WHERE k BETWEEN 5000 AND 7000;
         DELETE FROM chunked WHERE k BETWEEN 3000 AND 12000;
         VACUUM (TRUNCATE off) short, holed, chunked;",
        create("short", 80_000),
        create("full_of_rows", 20_000),
        ["chunked", "rotten"]
            .map(|it| format!("UPDATE {it} SET s = repeat(s, 499) WHERE k % 1000 = 0;"))
            .concat(),
        names.map(|name| format!("DELETE FROM {name} WHERE k % 10 > 0;")).concat(),
    ));
    // No index entry and no visibility map may refer to the pages that this test removes. They
    // would prove a loss, and the test is about the tables where nothing does.
    let maps = ["'short'", "'holed'", &toast_of("chunked")]
        .map(|it| cluster.sql(&format!("SELECT pg_relation_filepath({it}) || '_vm'")));
    let [holed, tailed, overgrown, short, full_of_rows, sibling] =
        ["holed", "tailed", "overgrown", "short", "full_of_rows", "sibling_s"]
            .map(|name| open(&cluster, &format!("'{name}'")));
    let [chunked, rotten] = ["chunked", "rotten"].map(|name| open(&cluster, &toast_of(name)));
    cluster.stop();
    maps.iter().for_each(|it| fs::remove_file(cluster.data_dir().join(it)).unwrap());
    zero(&holed, 50, 1);
    zero(&full_of_rows, 20, 100);
    zero(&chunked, 8, 10);
    resize(&tailed, 64);
    resize(&overgrown, 65);
    resize(&short, -extension - 1);
    [rotten, sibling].iter().for_each(|it| it.write_all_at(b"rot", BLOCK_SIZE + 5000).unwrap());

    let report = as_json("report", cluster.data_dir(), &SELECTION).json();
    for (name, withheld) in [
        ("sound", None),
        ("tailed", None),
        ("holed", Some("zero_pages")),
        ("overgrown", Some("zero_pages")),
        ("chunked", Some("zero_pages")),
        ("short", Some("short_file")),
        ("rotten", Some("damaged_table")),
        ("sibling", Some("damaged_index")),
    ] {
        assert_advice(&report, name, withheld);
    }
    // This table had no free space, so its zero pages are all that could pass for bloat.
    assert_eq!(row(&report, "full_of_rows")["rewrite_reclaimable_bytes"], 0);
    // An index that is selected alone has the sign of its table too.
    let alone = json(cluster.data_dir(), &["postgres.public.holed_pkey", "--min-size=100kB"]);
    assert_eq!(row(&alone, "holed_pkey")["withheld"], "zero_pages");

    let script = pgscan("report", cluster.data_dir(), &[&SELECTION[..], &["--sql=-"]].concat());
    cluster.start();
    let outcome = psql(&cluster, &script.stdout, &["--set=rewrite=on"]);
    assert_eq!((outcome.status, outcome.stdout.matches("] ").count()), (0, 2), "{outcome:?}");
    let real: u64 = cluster.sql("SELECT pg_relation_size('tailed')").parse().unwrap();
    assert_eq!(number(row(&report, "tailed"), "rewritten_size"), real);
    let size = format!("VACUUM FULL chunked; SELECT pg_relation_size({})", toast_of("chunked"));
    let real: u64 = cluster.sql(&size).parse().unwrap();
    let toast = rows(&report).iter().find(|it| it["kind"] == "toast" && it["zero_pages"] == 10);
    let estimate = number(toast.unwrap(), "rewritten_size");
    assert!(estimate.abs_diff(real + 10 * BLOCK_SIZE) <= BLOCK_SIZE, "{estimate}, not {real}");
}

crate::test_each_major!(a_page_that_may_be_torn_withholds_advice: torn_pg18 18);

fn a_page_that_may_be_torn_withholds_advice(major: u32) {
    let cluster = Cluster::builder(major).start();
    let bloated = |name| format!("{} DELETE FROM {name} WHERE k % 10 > 0;", create(name, 20_000));
    let tables = ["torn", "sound"].map(bloated).concat();
    let path = cluster.sql(&format!("{tables} CHECKPOINT; SELECT pg_relation_filepath('torn')"));
    // The server is running, and the copy has no WAL that could replace the page.
    let copy = cluster.copy();
    let file = File::options().write(true).open(copy.path.join(path)).unwrap();
    // This is how a new page looks if it is copied while the server first writes it.
    file.write_all_at(&[0; BLOCK_SIZE as usize / 2], BLOCK_SIZE).unwrap();
    let args = [&SELECTION[..], &["--wal=off"]].concat();
    let report = super::not_verified(&copy.path, &args, "while the server wrote it");
    assert_advice(&report, "torn", Some("doubt"));
    assert_advice(&report, "sound", None);
}

crate::test_each_major!(zero_pages_from_copy_are_no_alarm: copy_pg18 18);

/// `COPY` extends the table in bulk and leaves the last pages unused. Without the free space map,
/// which is not logged either, the next rows go after those pages.
fn zero_pages_from_copy_are_no_alarm(major: u32) {
    let mut cluster = Cluster::builder(major).start();
    let keys: String = (1..=50_000).map(|k| format!("{k}\n")).collect();
    let path = cluster.sql(&format!(
        "CREATE TABLE t (k int PRIMARY KEY, s text DEFAULT repeat('x', 50));
         COPY t (k) FROM stdin;\n{keys}\\.\nSELECT pg_relation_filepath('t')"
    ));
    cluster.stop();
    fs::remove_file(cluster.data_dir().join(format!("{path}_fsm"))).unwrap();
    cluster.start();
    let zero_pages = cluster.sql(
        "INSERT INTO t SELECT generate_series(50001, 51000); DELETE FROM t WHERE k % 10 > 0;
         CREATE EXTENSION IF NOT EXISTS pageinspect;
         SELECT count(*) FROM generate_series(0, pg_relation_size('t') / 8192 - 1) block,
             page_header(get_raw_page('t', block)) WHERE upper = 0",
    );
    assert_ne!(zero_pages, "0", "the test is too weak");
    cluster.stop();
    let data = cluster.data_dir();

    let report = json(data, &SELECTION);
    assert_advice(&report, "t", Some("zero_pages"));
    assert_eq!(row(&report, "t")["zero_pages"].to_string(), zero_pages);
    assert_neutral(data);
    assert_advice(&json(data, &[&SELECTION[..], &["--verify"]].concat()), "t", None);
    // Without its index, nothing shows that the table is complete.
    let alone = json(data, &[&SELECTION[..], &["--verify", "--exclude=t_pkey"]].concat());
    assert_eq!(row(&alone, "t")["withheld"], "zero_pages");
}

fn assert_neutral(data: &Path) {
    let text = pgscan("report", data, &[&SELECTION[..], &["--fail-above=0"]].concat());
    assert_eq!((text.status, &*text.stderr), (0, ""));
    for words in
        ["No rewrite is advised", "No rebuild is advised", "all-zero pages", "verify --deep"]
    {
        assert!(text.stdout.contains(words), "no {words} in {}", text.stdout);
    }
    for word in ["loss", "lost", "damage"] {
        assert!(!text.stdout.to_lowercase().contains(word), "{word} in {}", text.stdout);
    }
    let page = run(data, &[&SELECTION[..], &["--html=-"]].concat()).1;
    assert!(page.contains("all-zero pages") && !page.contains("VACUUM FULL &quot;"));
}
