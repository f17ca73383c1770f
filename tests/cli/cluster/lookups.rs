//! The `lookup` command and its key files.

use std::fs::{self, File};
use std::process::Command;

use testkit::runner::{Run, pgscan};

use super::Shop;
use super::scans::ids;
use crate::support::{BLOCK, PGSCAN};

/// The keys of these three indexes are one `bigint`, two `int`s, and one `text`.
const BY_ID: &str = "shop.public.orders_pkey";
const BY_YEAR_AND_ID: &str = "shop.public.events_2025_pkey";
const BY_EMAIL: &str = "shop.public.customers_email_key";

fn lookup(shop: &Shop, index: &str, keys: impl AsRef<[u8]>, more: &str) -> Run {
    let file = shop.copied.home().join("keys.csv");
    fs::write(&file, keys).unwrap();
    let mut args = vec![index, "--keys", file.to_str().unwrap(), "--pool-size", "1MB"];
    args.extend(more.split_whitespace());
    if !more.contains("--format") {
        args.push("--format=json");
    }
    pgscan("lookup", shop.root(), &args)
}

#[test]
fn each_pool_starts_empty_and_counts_leaves_separately() {
    let shop = Shop::new(18);
    let keys: String = (0..3).flat_map(|_| ids()).map(|id| format!("{id}\n")).collect();
    let leaves = shop.server("orders_pkey").stats.as_ref().unwrap()["leaf_pages"].as_u64().unwrap();
    let lookups = 3 * ids().count() as u64;

    let pools = lookup(&shop, BY_ID, &keys, "24kB,1MB").row()["pools"].take();
    for (pool, size, leaf_reads) in
        [(0, 1 << 20, leaves), (1, 24 << 10, 3 * leaves), (2, 1 << 20, leaves)]
    {
        let number = |name: &str| pools[pool][name].as_u64().unwrap();
        assert_eq!([number("pool_size"), number("found")], [size, lookups]);
        assert_eq!([number("leaf_reads"), number("leaf_hits")], [leaf_reads, lookups - leaf_reads]);
        // Each lookup visits the root, and the metapage is read once.
        assert_eq!(number("internal_reads") + number("internal_hits"), lookups + 1);
    }
    let csv = lookup(&shop, BY_ID, "1\n2\n", "8kB --format csv").stdout;
    let ends: Vec<_> =
        csv.lines().skip(1).map(|line| line.split_once(",ok,,,").unwrap().1).collect();
    assert_eq!(ends, ["2,1048576,2,1,1,1,2,40,50", "2,8192,2,0,2,0,3,0,0"]);
    let table = lookup(&shop, BY_ID, "1\n2\n", "--format table").stdout;
    assert!(table.contains("2 keys, 2 found") && table.contains("40.00%"), "{table}");
}

#[test]
fn keys_are_read_as_spreadsheets_and_psql_write_them() {
    let shop = Shop::new(18);
    let utf16 = "\u{FEFF}id\r\n1\r\n2\r\n700\r\n".encode_utf16().flat_map(u16::to_le_bytes);
    let utf16: Vec<_> = utf16.collect();
    // Each file has three keys, two of which are in the index.
    for (index, keys) in [
        (BY_ID, &b"1\n2\n700"[..]),
        (BY_ID, b"\xEF\xBB\xBF\"ID\"\r\n\"1\"\r\n\r\n 2 \r\n700\r\n\r\n"),
        (BY_ID, b"Order number,\r1,\r,\r2,\r700,\r"),
        (BY_ID, b"1\n\\N\n2\n"),
        (BY_ID, b"1.0\n\"\"\n2.0\n700.0\n"),
        (BY_ID, &utf16),
        (BY_YEAR_AND_ID, b"year,id\n2025,2\n\"2025\",\"4\"\n2025,\n"),
        (BY_YEAR_AND_ID, b"2025\t2\n2025\t\\N\n2025\n"),
        (BY_YEAR_AND_ID, b"2025;2\n2025; 4\n2025;3\n"),
        (BY_EMAIL, b"late1\n\\N\nlate2\n"),
        (BY_EMAIL, b"late1\n \t\n\nlate2\n"),
        (BY_ID, b"1\n \n2\n700\n"),
        (BY_EMAIL, b"email\nlate1\n\"late2\"\nlate3, or so\n"),
        (BY_EMAIL, b"late1\n\"two\nlines, \"\"5\\x\"\nlate2\n"),
    ] {
        let run = lookup(&shop, index, keys, "");
        let counts = [&run.row()["keys"], &run.row()["pools"][0]["found"]].map(|it| it.as_u64());
        assert_eq!(counts, [Some(3), Some(2)], "{}: {run:?}", keys.escape_ascii());
    }
    lookup(&shop, BY_ID, "number\n1\n", "").assert_says("\"number\", is skipped as a header");
    lookup(&shop, BY_EMAIL, "late1,7\nlate2,8\n", "").assert_says("each whole line is a key");
    assert_eq!(lookup(&shop, BY_EMAIL, "\"late1\"\n\\N\n", "").row()["pools"][0]["found"], 0);
    lookup(&shop, BY_EMAIL, "a\\tb\n", "").assert_says("--keys-format csv");

    let file = shop.copied.home().join("piped");
    fs::write(&file, "1\n2\n").unwrap();
    let mut piped = Command::new(PGSCAN);
    piped.arg("lookup").arg(shop.root()).args([BY_ID, "--keys", "-", "--pool-size=1MB"]);
    assert!(Run::of(piped.stdin(File::open(file).unwrap())).stdout.contains("2 keys, 2 found"));
}

#[test]
fn a_warning_names_the_likely_cause_if_few_keys_are_found() {
    let shop = Shop::new(18);
    for (index, keys, found, cause) in [
        // From `psql -t`, and from `psql -At` with two columns.
        (BY_EMAIL, " late1\n late2\n\n", 0, "start with a space"),
        (BY_EMAIL, "late1|7\nlate2|8\n", 0, "contain a |"),
        (BY_EMAIL, "late1 \nlate2 \n", 0, "end with a space"),
        (BY_EMAIL, "'late1'\n'late2'\n", 0, "single quotes"),
        (BY_EMAIL, "late1\n a\nb\nc\n", 1, "check that the keys"),
        (BY_ID, " 1\n 700\n 701\n", 1, "check that the keys"),
    ] {
        let run = lookup(&shop, index, keys, "");
        assert_eq!((run.status, &run.row()["pools"][0]["found"]), (0, &found.into()), "{keys}");
        run.assert_says(&format!("the index has {found} of the")).assert_says(cause);
    }
    assert_eq!(lookup(&shop, BY_EMAIL, "email\nlate1\nnobody\n", "").stderr, "");
    lookup(&shop, BY_EMAIL, "late1\n late2\n", "").assert_says("spaces in 1 of its values");
    lookup(&shop, BY_EMAIL, "sep=,\nemail\nlate1\nlate2\n", "")
        .assert_says("not on the first line");
    lookup(&shop, BY_YEAR_AND_ID, "2025|2\n", "").assert_could_not_run("with commas, not |");
}

#[test]
fn a_bad_key_is_reported_with_its_line() {
    let shop = Shop::new(18);
    for (index, keys, words) in [
        (BY_ID, &b"id\r\n1\r\n\r\nabc\r\n"[..], "keys.csv: line 4: column \"id\" needs a bigint"),
        (BY_ID, b"1x\n2\n", "line 1"),
        (BY_ID, b"1\r2\r1,234\r", "line 3: 2 values, but the index has 1 key column"),
        (BY_ID, b"1\n99999999999999999999\n", "line 2"),
        (BY_ID, b"id\n\n", "there are no keys"),
        (
            BY_YEAR_AND_ID,
            b"id,year\n2,2025\n",
            "line 1: the columns must be in the order of the index: year, id",
        ),
        (BY_EMAIL, b"\"a\nb\"\n\"c\nd\n", "line 3: a quote is not closed"),
        (BY_EMAIL, b"a\ncaf\xE9\n", "line 2: this is not UTF-8"),
        ("shop.public.orders", b"1\n", "is not an index"),
    ] {
        lookup(&shop, index, keys, "").assert_could_not_run(words);
    }
    assert_eq!(lookup(&shop, BY_EMAIL, "\"c\nd\n", "--keys-format text").row()["keys"], 2);
}

#[test]
fn a_damaged_leaf_gives_no_hit_ratios() {
    let shop = Shop::new(18);
    shop.patch("orders_pkey", 1, BLOCK - 100, b"noise");
    let run = lookup(&shop, BY_ID, "4000\n1\n", "");
    assert_eq!((run.status, run.row().get("pools")), (1, None));
    run.assert_says("block 1: wrong checksum");
}
