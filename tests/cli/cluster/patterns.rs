//! Selecting relations by name.

use testkit::runner::pgscan;

use super::Shop;

fn names(shop: &Shop, command: &str, args: &[&str]) -> Vec<String> {
    let run = shop.json(command, args);
    assert_eq!(run.status, 0, "{run:?}");
    let name = |row: &serde_json::Value| {
        let parts = ["database", "schema", "name"].map(|it| row[it].as_str().unwrap_or("-"));
        parts.join("/").replace(|it: char| it.is_ascii_digit() && parts[1] == "pg_toast", "")
    };
    run.rows().iter().map(name).collect()
}

#[test]
fn a_table_includes_its_indexes_partitions_and_toast() {
    let shop = Shop::new(18);
    assert_eq!(
        names(&shop, "index", &["SHOP.Public.orders", "--exclude", "orders_[cio]*"]),
        ["shop/pg_toast/pg_toast__index", "shop/public/orders_by_hash", "shop/public/orders_pkey"]
    );
    assert_eq!(
        names(&shop, "list", &["events", "--exclude", "pg_toast.*", "--exclude", "events_2026"]),
        ["shop/public/events_2025", "shop/public/events_2025_pkey"]
    );
    assert_eq!(names(&shop, "table", &["base"]), ["shop/public/base"]);
}

#[test]
fn patterns_handle_quotes_encodings_and_databases() {
    let shop = Shop::new(14);
    assert_eq!(names(&shop, "table", &["\"a.b \"\"c\"\"\""]), ["shop/Odd Names/a.b \"c\""]);
    assert_eq!(names(&shop, "table", &["\"Café\".été.\"Cr\"?me*"]), ["Café/été/Crème brûlée"]);
    assert_eq!(
        names(&shop, "table", &["pg_am", "-d", "template?", "--database", "\"Café\""]),
        ["Café/pg_catalog/pg_am", "template0/pg_catalog/pg_am", "template1/pg_catalog/pg_am"]
    );
    for pattern in ["pg_auth_members", "shop.pg_catalog.pg_auth_members"] {
        assert_eq!(names(&shop, "table", &[pattern]), ["-/pg_catalog/pg_auth_members"]);
    }
    for args in [&["-d", "shop"][..], &["shop.*.*"]] {
        assert!(names(&shop, "verify", args).iter().all(|name| name.starts_with("shop/")));
    }
}

#[test]
fn a_pattern_that_matches_nothing_or_too_much_is_explained() {
    let shop = Shop::new(16);
    for (command, args, words) in [
        ("index", &["orders", "ordres_pkey"][..], "did you mean shop.public.orders_pkey"),
        ("table", &["shop.ledger"], "did you mean shop.public.ledger"),
        ("table", &["Crème brûlée"], "\"Café\".\"été\".\"Crème brûlée\""),
        ("list", &["-d", "shpo"], "no database matches shpo; did you mean shop"),
        ("list", &["shpo.public.orders"], "no database matches"),
        ("list", &["not_yet_made"], "no relation matches"),
        ("list", &["a.b.c.d"], "double quotes"),
        ("page", &["orders", "--block=0"], "shop.public.orders, shop.\"Odd Names\".orders"),
        ("page", &["events", "--block=0"], "shop.public.events_2026_b"),
        ("page", &["--block=0"], "name one relation"),
        ("page", &["ledger", "--block=99"], "no block 99"),
        ("prewarm", &["--direct"], "load nothing"),
    ] {
        pgscan(command, shop.root(), args).assert_could_not_run(words);
    }
    pgscan("index", &shop.file("orders_pkey"), &["orders"]).assert_could_not_run("data directory");
    shop.json("list", &["orders", "--exclude", "ordres"]).assert_says("ordres excludes nothing");
    assert!(shop.json("index", &["narrow"]).assert_says("no index").rows().is_empty());
}
