//! Damage in a cluster that was shut down cleanly. Each problem is reported, and everything that it
//! does not affect is still read.

use std::fs;
use std::iter::repeat_with;
use std::os::unix::fs::FileExt;

use serde_json::json;
use testkit::runner::pgscan;
use testkit::shop::SHOP;

use super::Shop;
use crate::support::{BLOCK, writable};

#[test]
fn verify_names_the_fork_and_block_of_each_problem() {
    let shop = Shop::new(18);
    shop.patch("customers_home", 2, 5000, b"rot");
    let map = format!("{}_vm", shop.file("orders").display());
    writable(map.as_ref()).write_all_at(b"rot", 5000).unwrap();
    fs::remove_file(shop.file("takings")).unwrap();
    fs::write(shop.file("orders").with_file_name("999999"), [7; BLOCK as usize]).unwrap();

    let run = shop.json("verify", &[]);
    let found = run.damaged().into_iter().map(|row| {
        json!([
            row["name"],
            row["problems"][0]["fork"],
            row["problems"][0]["block"],
            row["problems"][1]
        ])
    });
    let expected = json!([
        [null, "main", 0, null],
        ["customers_home", "main", 2, null],
        ["orders", "vm", 0, null],
        ["takings", "main", null, null]
    ]);
    assert_eq!((run.status, found.collect()), (1, expected));
    run.assert_says("shop.public.takings").assert_says("the file is missing").assert_says("999999");
    assert!(
        pgscan("verify", shop.root(), &[]).stdout.contains("4 problems in 4 relations or files")
    );
    assert_eq!(shop.json("verify", &["ledger"]).status, 0);
    assert_eq!(shop.json("verify", &["-d", "postgres"]).status, 0);
}

#[test]
fn without_checksums_verify_checks_headers_and_tuples() {
    let shop = Shop::new(16);
    shop.patch("ledger", 1, 24, &[0xFF, 0x9F, 0x50, 0]);
    shop.patch("orders_pkey", 2, 12, &[0xFF, 0xFF]);
    let run = shop.json("verify", &[]);
    run.assert_says("block 1: tuple 1 is malformed").assert_says("block 2: invalid page header");
    assert_eq!(run.damaged().len(), 2);
    assert_eq!(run.json()["checks"]["page_checksums"]["reason"], "checksums are off");
    pgscan("verify", shop.root(), &["--checksums=on"]).assert_could_not_run("have none");
}

#[test]
fn a_damaged_catalog_affects_only_its_database() {
    type Damage = fn(&Shop);
    let damages: [(&str, Damage); 6] = [
        ("pg_class: wrong checksum", |shop| shop.patch("pg_class", 0, 5000, b"rot")),
        ("pg_index: the file is missing", |shop| fs::remove_file(shop.file("pg_index")).unwrap()),
        ("disagree", |shop| shop.patch("pg_index", 1, 0, &[0; BLOCK as usize])),
        ("pg_inherits", |shop| shop.patch("pg_inherits", 0, 0, &[0; BLOCK as usize])),
        ("wrong CRC", |shop| {
            let map = shop.file("pg_class").with_file_name("pg_filenode.map");
            writable(&map).write_all_at(b"rot", 20).unwrap();
        }),
        ("may be encrypted", |shop| {
            let (mut random, size) =
                (fastrand::Rng::with_seed(1), shop.file("pg_class").metadata().unwrap().len());
            shop.patch(
                "pg_class",
                0,
                0,
                &repeat_with(|| random.u8(..)).take(size as usize).collect::<Vec<_>>(),
            );
        }),
    ];
    for (words, damage) in damages {
        let shop = Shop::new(18);
        damage(&shop);
        let run = shop.json("index", &[]);
        let [row] = &run.assert_says(words).damaged()[..] else { panic!("{}", run.stderr) };
        assert_eq!(
            (run.status, [&row["database"], &row["kind"]]),
            (1, [&json!(SHOP), &json!("database")])
        );
        let differences = shop.answers.census.differences("index", &run.json());
        assert!(differences.iter().all(|it| it.starts_with("[\"shop\"")), "{differences:#?}");
        // The index could be in the damaged part of the catalog, so this is damage and not a usage
        // error.
        assert_eq!(shop.json("index", &["no_such_index"]).status, 1);

        shop.patch("orders", 3, 5000, b"rot");
        shop.json("verify", &[])
            .assert_says(&format!("{}: block 3", shop.file("orders").display()));
    }
}

#[test]
fn without_the_list_of_databases_only_verify_runs() {
    let shop = Shop::new(18);
    let file = shop.root().join(shop.answers.census.get("", "pg_database").text("path"));
    writable(&file).write_all_at(b"rot", 5000).unwrap();
    shop.patch("orders", 3, 5000, b"rot");
    pgscan("index", shop.root(), &[]).assert_could_not_run("pg_database: wrong checksum");
    assert_eq!(shop.json("verify", &[]).assert_says("block 3: wrong checksum").status, 1);
}

#[test]
fn a_lost_transaction_log_gives_no_figures() {
    for (file, words) in
        [("pg_multixact/members/0001", "multixact"), ("pg_xact/0001", "status of transaction")]
    {
        let shop = Shop::new(17);
        fs::remove_file(shop.root().join(file)).unwrap();
        let run = super::as_json("table", &shop.file("ledger"), &[]);
        assert_eq!(run.assert_says(words).assert_says(file).status, 1);
        assert!(run.row().get("tuple_count").is_none());
    }
}

#[test]
fn a_damaged_file_of_a_prepared_transaction_gives_a_warning() {
    let shop = Shop::new(18);
    assert_eq!(shop.json("table", &["ledger"]).stderr, "");
    let file = fs::read_dir(shop.root().join("pg_twophase")).unwrap().next().unwrap().unwrap();
    writable(&file.path()).write_all_at(b"rot", 100).unwrap();
    shop.json("table", &["ledger"]).assert_says("its CRC is wrong");
}

#[test]
fn an_emptied_table_is_damaged_or_not_verified() {
    let shop = Shop::new(14);
    writable(&shop.file("ledger")).set_len(0).unwrap();
    for command in ["table", "verify", "report", "scan"] {
        let run = shop.json(command, &["ledger"]);
        assert_eq!(run.assert_says("the index shop.public.ledger_pkey refers to block").status, 1);
    }
    shop.json("table", &["ledger", "--exclude=ledger_*"])
        .assert_not_verified("fewer than pg_class says");
}

#[test]
fn page_shows_a_page_with_a_wrong_checksum_and_says_so() {
    let shop = Shop::new(18);
    let page = shop
        .answers
        .pages
        .iter()
        .find(|it| it.relation.ends_with("pkey") && it.block == 1)
        .unwrap();
    shop.patch("orders_pkey", 1, 8, b"??");
    let run = shop.json("page", &[&page.relation, "--block=1"]);
    assert_eq!(run.assert_says("wrong checksum").status, 1);
    assert!(page.differences(&run.row()).is_empty());
}
