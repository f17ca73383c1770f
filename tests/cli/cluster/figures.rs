//! Every name, path and statistic of a whole cluster equals the server's.

use std::process::Command;

use serde_json::{Value, json};
use testkit::MAJORS;
use testkit::runner::{Run, as_json, pgscan};
use testkit::shop::HALF_DROPPED;

use super::Shop;
use crate::support::{PGSCAN, methods};

#[test]
fn every_relation_of_every_version_equals_the_server() {
    let mut methods = methods().into_iter().cycle();
    for major in MAJORS {
        let shop = Shop::new(major);
        for command in ["list", "index", "table", "verify", "prewarm"] {
            let run = shop.json(command, &["--io-method", methods.next().unwrap()]);
            shop.assert_equals_server(command, &run);
            let others: Vec<_> =
                run.rows().into_iter().filter(|it| it["kind"] == "database").collect();
            assert_eq!([&others[0]["database"], &others[0]["status"]], [HALF_DROPPED, "skipped"]);
            assert!(others.len() == 1 && (command == "verify" || run.stderr.is_empty()), "{run:?}");
        }
        for page in &shop.answers.pages {
            let run = shop.json("page", &[&page.relation, "--block", &page.block.to_string()]);
            let differences = page.differences(&run.row());
            assert!(run.status == 0 && differences.is_empty(), "{major}: {differences:#?}");
        }
    }
}

#[test]
fn many_threads_need_no_more_than_256_descriptors() {
    let shop = Shop::new(18);
    let mut limited = Command::new("sh");
    limited.args(["-c", "ulimit -n 256 && exec \"$@\"", "sh", PGSCAN, "verify"]).arg(shop.root());
    let run = Run::of(limited.args(["-j64", "--io-concurrency=1000", "--direct", "--format=json"]));
    shop.assert_equals_server("verify", &run);
    assert!(run.json()["io"]["threads"].as_u64() > Some(2));
}

#[test]
fn unsupported_and_invalid_indexes_are_skipped_with_a_reason() {
    let run = Shop::new(18).json("index", &["shop.public.*"]);
    for (name, words) in
        [("customers_home", "gist"), ("customers_bloom", "bloom"), ("orders_invalid", "invalid")]
    {
        assert!(run.named(name)["reason"].as_str().unwrap().contains(words), "{name}");
    }
}

#[test]
fn parents_and_databases_have_the_sums_of_the_servers_figures() {
    let shop = Shop::new(17);
    let sum = |names: &[&str], column: &str| -> u64 {
        names
            .iter()
            .map(|it| shop.server(it).stats.as_ref().unwrap()[column].as_u64().unwrap())
            .sum()
    };
    let totals = shop.json("table", &["shop.public.events"]).json()["totals"].take();
    let leaves = ["events_2025", "events_2026_a", "events_2026_b"];
    for (parent, leaves) in
        totals["partitioned"].as_array().unwrap().iter().zip([&leaves[..], &leaves[1..]])
    {
        assert_eq!(parent["relations"], leaves.len());
        assert_eq!(parent["dead_tuple_count"], sum(leaves, "dead_tuple_count"));
        let share = 100.0 * sum(leaves, "free_space") as f64 / sum(leaves, "table_len") as f64;
        assert!((parent["free_percent"].as_f64().unwrap() - share).abs() <= 0.005);
    }
    assert_eq!(totals["partitioned"][1]["parent"], "public.events");
    assert_eq!(totals["databases"][0]["tuple_count"], sum(&leaves, "tuple_count"));

    let index =
        shop.json("index", &["shop.public.events_pkey"]).json()["totals"]["partitioned"][1].take();
    let leaves = ["events_2025_pkey", "events_2026_a_pkey", "events_2026_b_pkey"];
    assert_eq!(
        [&index["name"], &index["leaf_pages"]],
        [&json!("events_pkey"), &json!(sum(&leaves, "leaf_pages"))]
    );
    // A total of only some partitions could be mistaken for that of the whole table.
    assert_eq!(shop.json("table", &["events_2025"]).json()["totals"]["partitioned"], json!([]));
}

#[test]
fn a_single_table_file_uses_pg_xact_or_gives_a_warning() {
    let shop = Shop::new(15);
    let server = shop.server("ledger").stats.as_ref().unwrap();
    let run = as_json("table", &shop.file("ledger"), &[]);
    assert!(
        testkit::differences(server, &run.row()).is_empty() && run.stderr.is_empty(),
        "{run:?}"
    );

    let alone = shop.copied.home().join("16500");
    std::fs::copy(shop.file("ledger"), &alone).unwrap();
    let run = as_json("table", &alone, &["--pg-version", "15"]);
    assert_eq!(
        run.assert_says("assumed to have committed").row()["free_space"],
        server["free_space"]
    );
    pgscan("table", &shop.file("orders_pkey"), &[]).assert_could_not_run("not of a table");
}

#[test]
fn tables_and_csv_show_the_figures_and_keep_names_as_text() {
    let shop = Shop::new(18);
    let table = pgscan("table", shop.root(), &["shop.public.*"]).stdout;
    let line = table.lines().find(|line| line.starts_with("public.ledger ")).unwrap();
    let stats = shop.server("ledger").stats.as_ref().unwrap();
    for column in ["tuple_count", "dead_tuple_count"] {
        let figure = stats[column].to_string();
        assert!(line.split_whitespace().any(|cell| cell == figure), "{line}");
    }
    assert!(
        table.contains("public.events (3 partitions)") && table.contains("(of orders)"),
        "{table}"
    );

    let odd = ["shop.\"Odd Names\".*"];
    let table = pgscan("list", shop.root(), &odd).stdout;
    assert!(table.contains(r"=1+1\n\u{1b}[31m") && !table.contains('\x1b'), "{table}");
    let text = pgscan("list", shop.root(), &[odd[0], "--format=csv"]).stdout;
    let records = csv::Reader::from_reader(text.as_bytes()).into_records().map(Result::unwrap);
    let names: Vec<Value> = records.map(|record| record[2].into()).collect();
    assert!(
        names.contains(&json!("'=1+1\n\x1b[31m<script>")) && names.contains(&json!("a.b \"c\""))
    );
}
