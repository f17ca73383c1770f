//! The commands `scan` and `table --sample`. The expected values follow from the SQL that filled
//! the test cluster.

use std::fs;
use std::ops::ControlFlow;
use std::process::{Command, Stdio};

use pgscan::pagefile::Direction;
use pgscan::{Input, Job, Query, Selection};
use testkit::runner::{Run, as_json, pgscan};

use super::Shop;
use crate::support::{BLOCK, PGSCAN, writable};

const ORDERS: &str = "shop.public.orders";

/// The keys of `orders_pkey`.
pub fn ids() -> impl DoubleEndedIterator<Item = i64> + Clone {
    (1..500).chain(1901..=4000)
}

/// The key of `orders_customer`, which is a descending index.
fn customer(id: i64) -> i64 {
    id * 37 % 600
}

fn scan(shop: &Shop, args: &str) -> Run {
    shop.json("scan", &[&[ORDERS], &args.split_whitespace().collect::<Vec<_>>()[..]].concat())
}

#[test]
fn every_way_of_scanning_finds_the_rows() {
    let count = |wanted: fn(&i64) -> bool| ids().filter(wanted).count();
    for major in [12, 15, 18] {
        let shop = Shop::new(major);
        for (args, rows) in [
            ("", ids().count()),
            ("--backward --no-prefetch", ids().count()),
            ("--limit 0", 0),
            ("--index orders_pkey", ids().count()),
            ("--index orders_pkey --from -5 --to 2000 --backward", count(|&id| id <= 2000)),
            ("--index orders_pkey --from 9 --to 8", 0),
            ("--index public.orders_customer --from 590", count(|&id| customer(id) >= 590)),
            ("--index orders_customer --to 99 --pool-size 8kB --limit 77", 77),
        ] {
            let run = scan(&shop, args);
            assert_eq!((run.status, &run.row()["rows"]), (0, &rows.into()), "{args}: {run:?}");
        }
        let open = scan(&shop, "--index orders_open --from new --to new");
        assert_eq!(
            open.assert_says("partial").row()["rows"],
            count(|id| id % 3 == 0 && id % 5 != 0)
        );
    }
}

#[test]
fn rows_and_their_tids_come_in_the_order_of_the_index() {
    let shop = Shop::new(18);
    let input = Input::open(shop.root()).unwrap();
    let job = Job::new(&input).selection(Selection::new().include(ORDERS.parse().unwrap()));
    let query = Query::by_index("orders_pkey".parse().unwrap(), ..);
    let (mut found, mut tids) = (Vec::new(), String::new());
    job.scan_rows(&query.direction(Direction::Backward), |row| {
        found.push(i64::from_le_bytes(*row.tuple.data().first_chunk().unwrap()));
        tids += &format!("({},{})\n", row.tid.block, row.tid.offset);
        ControlFlow::Continue(())
    })
    .unwrap();
    assert_eq!(found, ids().rev().collect::<Vec<_>>());

    let [low, high] = [found[40], found[10]].map(|id| id.to_string());
    let half_open = job.scan(&Query::by_index("orders_pkey".parse().unwrap(), &*low..&*high));
    assert_eq!(half_open.unwrap().rows[0].figures.unwrap().rows, 30);

    let args = [ORDERS, "--index", "orders_pkey", "--backward", "--tids", "--io-stats"];
    assert_eq!(pgscan("scan", shop.root(), &args).assert_says("system_calls").stdout, tids);

    let mut command = Command::new(PGSCAN);
    let command = command.arg("scan").arg(shop.root()).args(args).stderr(Stdio::null());
    let mut unread = command.stdout(Stdio::piped()).spawn().unwrap();
    drop(unread.stdout.take());
    assert!(unread.wait().unwrap().success());
}

#[test]
fn a_scan_with_a_limit_reads_few_extra_blocks() {
    let shop = Shop::new(18);
    for index in ["", "--index orders_pkey", "--index orders_customer --backward"] {
        for limit in [1, 3, 20, 400] {
            let [needed, read] = ["--no-prefetch", "--io-method worker --direct"].map(|how| {
                let row = scan(&shop, &format!("{index} --limit {limit} {how}")).row();
                row["table_reads"].as_u64().unwrap()
            });
            let max = if limit == 1 { 4 } else { 2 * needed + 16 };
            assert!((1..=max).contains(&read), "{index}, {limit}: {read} for {needed}");
        }
    }
}

#[test]
fn an_impossible_scan_is_refused_with_the_reason() {
    let shop = Shop::new(18);
    for (args, words) in [
        ("--index orders_by_hash", "a hash index, not a B-tree"),
        ("--index orders_invalid", "it is invalid"),
        ("--index customers_pkey", "has no index customers_pkey; it has orders_"),
        ("--index orders_*", "name one relation"),
        (
            "--index orders_pkey --from 1.5",
            "the lower bound: column \"id\" needs a bigint, not \"1.5\"",
        ),
        ("--index orders_pkey --pool-size 100", "smaller than one block"),
        ("--from 1", "--index"),
    ] {
        scan(&shop, args).assert_could_not_run(words);
    }
    shop.json("scan", &["shop.public.orders_pkey"]).assert_could_not_run("is not a table");
    let (file, by_index) = (shop.file("orders"), ["--index", "orders_pkey"]);
    as_json("scan", &file, &by_index).assert_could_not_run("name the data directory");
    assert_eq!(as_json("scan", &file, &[]).row()["rows"], ids().count());
}

#[test]
fn after_damage_there_is_no_count_but_the_reachable_tids_are_printed() {
    let assert_damaged = |shop: &Shop, block: u64, words: &str| {
        let run = scan(shop, "--index orders_pkey --checksums off");
        let row = run.assert_says(words).row();
        assert_eq!((run.status, &row["problems"][0]["block"]), (1, &block.into()), "{run:?}");
        assert!(row.get("rows").is_none());
    };
    let shop = Shop::new(18);
    // The first leaf's right link.
    shop.patch("orders_pkey", 1, BLOCK - 12, &1_u32.to_le_bytes());
    assert_damaged(&shop, 1, "in a loop");

    let shop = Shop::new(18);
    let whole = scan(&shop, "--index orders_pkey --tids").stdout;
    let last = fs::metadata(shop.file("orders")).unwrap().len() / BLOCK - 1;
    writable(&shop.file("orders")).set_len(last * BLOCK).unwrap();
    assert_damaged(&shop, last, "past the end");
    let (cut, lost) = (scan(&shop, "--index orders_pkey --tids"), format!("({last},"));
    assert_eq!(cut.status, 1);
    assert!(cut.stdout.lines().eq(whole.lines().filter(|tid| !tid.starts_with(&lost))));
}

#[test]
fn a_sample_that_covers_a_table_is_exact() {
    let shop = Shop::new(18);
    let run = shop.json("table", &["shop.public.*", "--sample", "30000"]);
    for name in ["orders", "customers", "events_2025", "empty"] {
        let (row, server) = (run.named(name), shop.server(name).stats.as_ref().unwrap());
        assert_eq!(row["estimated_live_rows"], server["tuple_count"], "{name}");
        assert_eq!(row["sampled_blocks"], server["table_len"].as_u64().unwrap() / BLOCK, "{name}");
    }
    let few = shop.json("table", &[ORDERS, "--sample", "5", "--exclude", "pg_toast.*"]);
    assert_eq!((&few.row()["sampled_blocks"], &few.json()["io"]["blocks"]), (&5.into(), &5.into()));
}
