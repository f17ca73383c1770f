//! Checks the advice on the cases in `shop.sql`, each output format, and the result of running the
//! script.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use testkit::Cluster;

use super::{BLOCK_SIZE, browser, number, psql, rows, run};

/// The tables are small, to keep the test short.
const THRESHOLD: &str = "--min-size=100kB";
/// The position of `btm_allequalimage` in a B-tree's metapage.
const ALLEQUALIMAGE_OFFSET: u64 = 64;
pub const ODD_SCHEMA: &str = "<script>alert(1)</script>";
const ODD_NAME: &str = "=1+1 '\"; \\! :x\n\x1b[31m\u{202E}é<img src=x>";

crate::test_each_major!(is_right_and_its_script_works);

fn is_right_and_its_script_works(major: u32) {
    let mut cluster = Cluster::builder(major).checksums(false).start();
    cluster.sql(include_str!("shop.sql"));
    let in_shop = |query: &str| cluster.sql(&format!("\\connect shop\n{query}"));
    let flags = [("upgraded_k", 0), ("upgraded_types_k", 0), ("spans_k", 1)].map(|(name, flag)| {
        (in_shop(&format!("SELECT pg_relation_filepath(to_regclass('{name}'))")), flag)
    });
    let documents = in_shop(
        "SELECT json_build_array(sum(table_len), sum(dead_tuple_len), sum(free_space))
         FROM pg_class, unnest(ARRAY[oid, reltoastrelid]) part, pgstattuple(part)
         WHERE relname = 'documents'",
    );
    cluster.stop();
    let data = cluster.data_dir().to_owned();
    for (path, flag) in flags.into_iter().filter(|_| major >= 13) {
        let file = File::options().write(true).open(data.join(path)).unwrap();
        file.write_all_at(&[flag], ALLEQUALIMAGE_OFFSET).unwrap();
    }

    let out = tempfile::tempdir().unwrap();
    let [saved, script, page] =
        ["json", "sql", "html"].map(|name| out.path().join(name).to_str().unwrap().to_owned());
    let (_, text) =
        run(&data, &[THRESHOLD, "--top=99", "--json", &saved, "--sql", &script, "--html", &page]);
    let before: Value = serde_json::from_slice(&fs::read(&saved).unwrap()).unwrap();
    check_advice(major, &before);
    let script = fs::read_to_string(script).unwrap();
    check_redundant(&before, &script);
    check_totals(&data, &before, &text, &documents);
    check_names(&data, &text, &fs::read_to_string(&page).unwrap().replace("<wbr>", ""));
    if major == 18 {
        browser::check_page(Path::new(&page));
        check_metrics(&data);
    }

    cluster.start();
    run_script(&cluster, &script);
    cluster.sql("\\connect shop\nINSERT INTO fresh SELECT generate_series(30001, 60000)");
    cluster.stop();
    check_outcome(&before, &super::json(&data, &[THRESHOLD, "--baseline", &saved]));
    let (_, text) = run(&data, &["shop.public.*", "--baseline", &saved]);
    let growth = text.split("\n\n").find(|part| part.starts_with("Grown")).expect(&text);
    assert!(growth.contains("shop.public.fresh_k") && !growth.contains("queue"), "{growth}");
}

#[track_caller]
fn row<'a>(report: &'a Value, name: &str) -> &'a Value {
    let is_wanted = |row: &&Value| {
        row["name"] == name
            && !["postgres", "template0", "template1", "closed"]
                .contains(&row["database"].as_str().unwrap_or(""))
    };
    rows(report).iter().find(is_wanted).unwrap_or_else(|| panic!("no {name}"))
}

fn check_advice(major: u32, report: &Value) {
    let mut cases = vec![
        ("fresh_k", "none", None),
        ("enlarged_k", "none", None),
        ("hot_k", "none", None),
        ("hot_partial", "none", None),
        ("queue_k", "reindex", Some("deleted_pages")),
        ("sparse_k", "reindex", Some("sparse_leaves")),
        ("scattered_k", "reindex", Some("sparse_leaves")),
        ("bookings_k", "reindex", Some("deleted_pages")),
        ("café_k", "reindex", Some("deleted_pages")),
        ("pg_largeobject_metadata_oid_index", "reindex", Some("deleted_pages")),
        ("pg_shdescription_o_c_index", "reindex", Some("deleted_pages")),
        (ODD_NAME, "reindex", Some("deleted_pages")),
        ("dead_rows_k", "reindex", Some("dead_entries")),
        ("pruned_k", "reindex", Some("dead_entries")),
        ("marked_k", "reindex", Some("dead_entries")),
        ("jobs_k", "reindex", Some("dead_entries")),
        ("failed\nDROP TABLE fresh; --", "review", None),
        ("places_gin", "none", None),
    ];
    if major >= 13 {
        cases.extend(
            ["unmerged_k", "upgraded_k", "upgraded_types_k"]
                .map(|it| (it, "reindex", Some("duplicates"))),
        );
        cases.push(("spans_k", "none", None));
    }
    for (name, action, cause) in cases {
        let row = row(report, name);
        assert_eq!((row["action"].as_str(), row["cause"].as_str()), (Some(action), cause), "{row}");
        assert_eq!(row["grows_back"], name == "scattered_k", "{row}");
        assert_eq!(row["approximate"], false, "{row}");
        assert_eq!(row["sql"].is_null(), action == "none", "{row}");
    }
    let (enlarged, pruned) = (row(report, "enlarged_k"), row(report, "pruned"));
    assert!(number(enlarged, "rebuilt_size") > number(enlarged, "size"));
    assert_eq!(
        (number(pruned, "dead_tuple_count"), number(pruned, "dead_line_pointers")),
        (0, 27000)
    );
    assert_eq!(row(report, "places_gist").get("reclaimable_bytes"), Some(&Value::Null));
    let gains: Vec<_> = rows(report).iter().map(|row| row["reclaimable_bytes"].as_u64()).collect();
    assert!(gains.is_sorted_by(|a, b| a >= b));
}

fn check_redundant(report: &Value, script: &str) {
    let mut found = 0;
    for row in rows(report).iter().filter(|row| row["kind"] == "index") {
        let name = row["parent"].as_str().or(row["name"].as_str()).unwrap();
        let other = name.split_once("_by_").map(|(_, other)| format!("public.{other}"));
        assert_eq!(row["duplicate_of"].as_str(), other.as_deref(), "{row}");
        if other.is_some() {
            assert_eq!(row["action"], "review", "{row}");
            assert!(row["sql"].as_str().unwrap().starts_with("-- DROP INDEX"), "{row}");
            let how = if row["parent"].is_null() { " CONCURRENTLY" } else { "" };
            let name = name.trim_start_matches("public.");
            let drop = format!("\n-- DROP INDEX{how} \"public\".\"{name}\";");
            assert!(script.contains(&drop), "no {drop} in {script}");
            found += 1;
        }
    }
    assert_eq!(found, 7);
}

/// Prometheus's own tool checks the format, including the names with unusual characters.
fn check_metrics(data: &Path) {
    let metrics = tempfile::NamedTempFile::new().unwrap();
    run(data, &["--prometheus", metrics.path().to_str().unwrap()]);
    assert!(fs::read_to_string(&metrics).unwrap().contains("failed\\nDROP TABLE fresh"));
    let stdin = File::open(&metrics).unwrap();
    match Command::new("promtool").args(["check", "metrics"]).stdin(stdin).output() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            testkit::skip("checking the metrics", "promtool is not on PATH");
        }
        output => assert!(output.as_ref().unwrap().status.success(), "{output:?}"),
    }
}

fn check_totals(data: &Path, report: &Value, text: &str, documents: &str) {
    let space = ["size", "dead_bytes", "free_bytes"]
        .map(|field| number(row(report, "documents"), &format!("{field}_with_toast")));
    assert_eq!(json!(space), serde_json::from_str::<Value>(documents).unwrap());

    let sum =
        |list: &[Value]| list.iter().filter_map(|it| it["recommended_bytes"].as_u64()).sum::<u64>();
    let (totals, total) = (&report["totals"], sum(rows(report)));
    assert_eq!(sum(totals["databases"].as_array().unwrap()), total);
    let partitions = ["events_1_k_idx", "events_2_k_idx"].map(|name| row(report, name).clone());
    assert_eq!(sum(totals["partitioned"].as_array().unwrap()), sum(&partitions));
    let tables = rows(report).iter().filter(|row| row["action"] == "rewrite");
    let of_tables: u64 = tables.map(|row| number(row, "rewrite_recommended_bytes")).sum();
    assert!(of_tables > 0);
    let total = total + of_tables;
    for (limit, status) in [(total - 1, 3), (total, 0)] {
        assert_eq!(run(data, &[THRESHOLD, "--fail-above", &limit.to_string()]).0, status);
    }
    for words in
        ["events_k (2 of 3 partitions)", "documents (TOAST index)", "(1 gist)", "grow back"]
    {
        assert!(text.contains(words), "no {words} in {text}");
    }
    assert!(!text.contains("enlarged_k") && !text.contains("events_1"), "{text}");

    // The index's table is read too, but it gets no row in the report.
    let alone = super::json(data, &[THRESHOLD, "shop.public.pruned_k"]);
    assert_eq!(rows(&alone), std::slice::from_ref(row(report, "pruned_k")));
}

fn check_names(data: &Path, text: &str, page: &str) {
    let script = run(data, &[THRESHOLD, "--sql", "-"]).1;
    for output in [text, page, &script] {
        assert!(!output.contains(['\x1b', '\u{202E}']) && !output.contains("\nDROP"), "{output}");
    }
    assert!(text.contains(ODD_SCHEMA) && !page.contains(ODD_SCHEMA) && !page.contains("<img"));

    let csv = run(data, &["--format", "csv"]).1;
    let records: Vec<_> =
        csv::Reader::from_reader(csv.as_bytes()).records().map(Result::unwrap).collect();
    assert!(records.iter().any(|it| &it[1] == ODD_SCHEMA && it[2] == format!("'{ODD_NAME}")));
    assert!(records.iter().flatten().all(|cell| !cell.starts_with('=')));
}

/// Runs the script. Any error from the server or from psql fails the test.
fn run_script(cluster: &Cluster, script: &str) {
    // First run it as the owner of the tables, who may not use pg_toast and owns nothing in other
    // databases.
    let shop = script.split("\n\n").find(|part| part.starts_with("\\connect shop\n")).unwrap();
    let settings = "\\set blocking off\n\\set rewrite off\n\\set repack off\n\\connect shop keeper";
    let skipped = cluster.sql(&format!("{settings}\n{shop}"));
    assert_eq!(skipped.matches("Skipped").count(), 2, "{skipped}");
    let outcome = psql(cluster, script, &["--set=blocking=on"]);
    assert_eq!((outcome.status, &*outcome.stderr), (0, ""), "{script}");
    assert!(
        !outcome.stdout.contains("Skipped") && !outcome.stdout.contains("VACUUM"),
        "{outcome:?}"
    );
}

/// Compares the estimates with the sizes that the server's rebuilds have produced.
fn check_outcome(before: &Value, after: &Value) {
    let name = |row: &Value| ["database", "schema", "name"].map(|field| row[field].clone());
    for earlier in rows(before).iter().filter(|row| row["recommended_bytes"].as_u64() > Some(0)) {
        let now = rows(after).iter().find(|row| name(row) == name(earlier)).unwrap();
        if earlier["database"] == "closed" || earlier["database"] == "template0" {
            assert_eq!(now["size_change"], 0);
            continue;
        }
        let (predicted, size) = (number(earlier, "rebuilt_size"), number(now, "size"));
        let pages = if earlier["approximate"] == true { 2 } else { 0 };
        assert!(predicted.abs_diff(size) <= pages * BLOCK_SIZE, "{earlier}\n{now}");
        assert_eq!(now["size_change"], size as i64 - number(earlier, "size") as i64);
        assert_eq!(now["action"], "none", "{now}");
    }
    // Without -v rewrite=on, no table is touched.
    assert!(number(row(before, "sparse"), "rewrite_recommended_bytes") > 0);
    assert_eq!(row(after, "sparse")["path"], row(before, "sparse")["path"]);
    assert_eq!(row(after, "failed\nDROP TABLE fresh; --")["valid"], false);
}
