//! Corrupt counts and lengths that would need gigabytes of memory if they were trusted. Every run
//! has the limits of [`capped`].

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::{Command, Stdio};

use testkit::runner::Run;

use super::Shop;
use crate::support::{BLOCK, Copy, PGSCAN, writable};

const HUGE: [u8; 4] = 4_000_000_000_u32.to_le_bytes();
const LOOKUP: [&str; 2] = ["shop.public.orders_pkey", "--pool-size=1MB"];

/// Returns a command that is limited to 256 MB of memory and a minute of CPU time. The timeout is
/// only there to catch a deadlock.
pub(super) fn capped(command: &str, path: &Path) -> Command {
    let mut shell = Command::new("sh");
    shell.args(["-c", "ulimit -d 262144 && ulimit -t 60 && exec timeout 600 \"$@\"", "sh"]);
    shell.args([PGSCAN, command]).arg(path);
    shell
}

fn run(command: &str, path: &Path, args: &[&str]) -> Run {
    Run::of(capped(command, path).args(args).arg("--format=json"))
}

fn patch(path: &Path, offset: usize, bytes: &[u8]) {
    writable(path).write_all_at(bytes, offset as u64).unwrap();
}

/// Extends a file with a hole, which takes no disk space.
fn lengthen(path: &Path, gigabytes: u64) {
    writable(path).set_len(gigabytes << 30).unwrap();
}

#[test]
fn huge_counts_in_a_metapage_are_reported() {
    for (name, offset, status, words) in [
        ("random", 32, 1, "root, block 4000000000, lies past the end"),
        ("random", 36, 1, "level is 4000000000"),
        ("hash", 48, 1, "links between its pages are broken"),
        ("hash", 60, 1, "split point is 4000000000"),
    ] {
        let copy = Copy::new(16, name);
        copy.patch(offset, &HUGE);
        for command in ["index", "report"] {
            assert_eq!(run(command, &copy.file, &[]).assert_says(words).status, status);
        }
    }
    let shop = Shop::new(16);
    shop.patch("orders_pkey", 0, 44, &HUGE);
    let scan = run("scan", shop.root(), &["shop.public.orders", "--index=orders_pkey"]);
    assert_eq!(scan.assert_says("instead of level 4000000000").status, 1);
}

#[test]
fn impossible_sizes_in_the_control_file_are_refused() {
    for (offset, value, words) in [(216, 1 << 30, "block size is"), (220, 0, "segment size is 0")] {
        let copy = Copy::new(18, "random");
        copy.set_control(offset, value);
        run("list", &copy.root, &[]).assert_could_not_run(words);
    }
    let copy = Copy::new(18, "random");
    copy.set_control(220, u32::MAX);
    run("index", &copy.file, &[]).assert_equals_server(&copy.fixture, "random");
}

#[test]
fn a_huge_count_in_a_relation_map_is_refused() {
    let shop = Shop::new(18);
    let path = shop.root().join("global/pg_filenode.map");
    patch(&path, 4, &HUGE);
    patch(&path, 520, &crc32c::crc32c(&fs::read(&path).unwrap()[..520]).to_le_bytes());
    run("list", shop.root(), &[]).assert_could_not_run("impossible count");
}

#[test]
fn huge_counts_in_pg_class_are_not_trusted() {
    let shop = Shop::new(16);
    let (path, pristine) = (shop.file("pg_class"), fs::read(shop.file("pg_class")).unwrap());
    let places = |text: &[u8]| {
        let windows = pristine.windows(text.len()).enumerate();
        windows.filter(|(_, it)| *it == text).map(|(at, _)| at).collect::<Vec<_>>()
    };
    // This is `reltuples`, from which a new hash index gets its number of buckets.
    for name in places(b"orders\0\0") {
        patch(&path, name + 96, &f32::MAX.to_le_bytes());
    }
    let report = run("report", shop.root(), &["shop.public.orders"]);
    // The statistics disagree with the table, so the live rows are used, and the size is not exact.
    assert_eq!((report.status, &report.named("orders_by_hash")["approximate"]), (0, &true.into()));
    // The length of `reloptions`.
    for option in places(b"fillfactor=90") {
        patch(&path, option - 12, &HUGE);
    }
    assert_eq!(run("list", shop.root(), &["-d", "shop"]).assert_says("is malformed").status, 1);
}

#[test]
fn huge_counts_of_subtransactions_and_multixact_members_are_reported() {
    let shop = Shop::new(18);
    for file in fs::read_dir(shop.root().join("pg_twophase")).unwrap() {
        let path = file.unwrap().path();
        patch(&path, 28, &HUGE);
        lengthen(&path, 20);
    }
    let table = || run("table", shop.root(), &["shop.public.ledger"]);
    table().assert_not_verified("not the state of a prepared transaction");

    let offsets: Vec<_> = (0..2048_u32).flat_map(|it| (it << 30 | 1).to_le_bytes()).collect();
    patch(&shop.root().join("pg_multixact/offsets/0001"), 0, &offsets);
    assert_eq!(table().assert_says("pg_multixact/offsets is not valid").status, 1);
}

#[test]
fn huge_files_that_should_be_small_are_not_read_whole() {
    let shop = Shop::new(18).with_label("START WAL LOCATION: 0/1000028\n");
    let names = "global/pg_control global/pg_filenode.map pg_xact/0001 backup_label \
        backup_manifest tablespace_map postmaster.pid postmaster.opts";
    names.split_whitespace().for_each(|name| lengthen(&shop.root().join(name), 20));
    let rows = &shop.server("ledger").stats.as_ref().unwrap()["tuple_count"];
    assert_eq!(&run("table", shop.root(), &["shop.public.ledger"]).row()["tuple_count"], rows);
}

#[test]
fn a_segment_is_read_no_further_than_its_size() {
    let copy = Copy::new(18, "random");
    copy.set_control(220, 16);
    lengthen(&copy.file, 1000);
    let verify = run("verify", &copy.file, &[]);
    assert_eq!(verify.assert_says("a segment has at most").row()["blocks"], 16);
}

#[test]
fn huge_lengths_in_an_archive_are_refused() {
    let header = |kind: u8, size: u64| {
        let mut block = [0; 512];
        (block[0], block[156]) = (b'x', kind);
        block[124..135].copy_from_slice(format!("{size:011o}").as_bytes());
        block[148..156].fill(b' ');
        let sum: u32 = block.iter().copied().map(u32::from).sum();
        block[148..155].copy_from_slice(format!("{sum:06o}\0").as_bytes());
        block.to_vec()
    };
    let padded = |text: &str| format!("{text:\0<512}").into_bytes();
    let sparse = "22 GNU.sparse.major=1\n25 GNU.sparse.realsize=1\n";
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("copy.tar");
    for blocks in [
        vec![header(b'L', 4 << 30)],
        vec![header(b'x', 4 << 30)],
        vec![header(b'x', 47), padded(sparse), header(b'0', 4 << 30), padded("4000000000\n")],
    ] {
        fs::write(&path, blocks.concat()).unwrap();
        run("list", &path, &[]).assert_could_not_run("is damaged");
    }
    if cfg!(feature = "zstd") {
        // Frames with windows of 4 GB and of 2 GB.
        for (window, words) in
            [(22 << 3, "too much memory"), (21 << 3, "no memory for zstd's window")]
        {
            fs::write(&path, [0x28, 0xB5, 0x2F, 0xFD, 0, window, 9, 0, 0, b'x']).unwrap();
            run("list", &path, &[]).assert_could_not_run(words);
        }
    }
}

#[test]
fn key_files_beyond_the_limits_are_refused() {
    let shop = Shop::new(18);
    let lookup = || capped("lookup", shop.root());
    Run::of(lookup().args(LOOKUP).args(["--keys", "/dev/zero"]))
        .assert_could_not_run("/dev/zero: line 1 is longer than 1 MB");

    let mut yes = Command::new("yes").arg("1").stdout(Stdio::piped()).spawn().unwrap();
    Run::of(lookup().args(LOOKUP).stdin(yes.stdout.take().unwrap()))
        .assert_could_not_run("stdin: there are more than 50 million lines");
    yes.wait().unwrap();

    let file = shop.copied.home().join("keys");
    lengthen(&file, 3);
    Run::of(lookup().args(LOOKUP).arg("--keys").arg(file)).assert_could_not_run("larger than 2 GB");
}

#[test]
fn a_huge_baseline_is_refused() {
    let copy = Copy::new(18, "random");
    let path = copy.root.join("baseline.json");
    lengthen(&path, 5);
    run("report", &copy.file, &["--baseline", path.to_str().unwrap()])
        .assert_could_not_run("larger than 4 GB");
}

#[test]
fn huge_option_values_work_or_are_refused() {
    let shop = Shop::new(18);
    let (root, max) = (shop.root(), u64::MAX.to_string());
    let ledger =
        |command, args: &[&str]| run(command, root, &[&["shop.public.ledger"], args].concat());
    assert_eq!(ledger("table", &["-j", &max, "--io-concurrency=1000"]).status, 0);
    assert_eq!(ledger("table", &["--sample", &max]).status, 0);
    ledger("table", &["--io-concurrency=1001"]).assert_could_not_run("1000");
    ledger("table", &["--io-combine-limit=1TB"]).assert_could_not_run("1 to 128 blocks");
    run("list", root, &["((a{999}){999}){999}"]).assert_could_not_run("size limit");
    run("list", root, &[&"a".repeat(100_000)]).assert_could_not_run("no relation matches");

    let scan = ["shop.public.orders", "--index=orders_pkey", "--pool-size=1000TB"];
    assert_eq!(run("scan", root, &scan).status, 0);
    writable(&shop.file("orders")).set_len(100_000 * BLOCK).unwrap();
    run("scan", root, &scan).assert_could_not_run("no memory for a pool");
}

#[test]
fn a_low_limit_on_open_files_is_not_reported_as_damage() {
    let shop = Shop::new(18);
    let verify = |limit: &str| {
        let script = format!("ulimit {limit} && exec \"$@\"");
        Run::of(Command::new("sh").args(["-c", &script, "sh", PGSCAN, "verify"]).arg(shop.root()))
    };
    assert_eq!(verify("-S -n 4").status, 0);
    verify("-n 100").assert_could_not_run("256 open files");
}
