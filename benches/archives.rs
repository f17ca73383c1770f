//! Archives beside the directory and the decompressors, all cached: `cargo bench --bench archives`.
//!
//! It needs tar, gzip and zstd. `PGSCAN_BENCH_ROWS` sets the rows of the table (default 6,000,000).

mod support;

use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Output};

use serde_json::Value;

use crate::support::memory::Peak;
use crate::support::report::{self, Spread, Timing};
use crate::support::{Settings, json, pgscan, time};

/// pgscan's time over its peer's.
const IN_PLACE_TARGET: f64 = 1.1;
const COMPRESSED_TARGET: f64 = 2.3;
const PEAK_TARGET_MEBIBYTES: u64 = 128;
/// The program, and its archive.
const COMPRESSIONS: [(&str, &str); 2] = [("zstd", "copy.tar.zst"), ("gzip", "copy.tar.gz")];

fn main() -> ExitCode {
    support::main("archives", measure)
}

fn measure(settings: &Settings) -> Result<(), String> {
    let rows = support::setting("PGSCAN_BENCH_ROWS", 6_000_000)?;
    let [small, large] = [rows / 10, rows].map(|rows| prepare(settings, rows));
    let (mut timings, mut peaks) = (Vec::new(), Vec::new());
    for command in ["index", "table", "verify", "report"] {
        let peer = pgscan(command, &large.join("data"), "");
        // These runs are short, and the difference is small.
        let timing = compare(command, &large, "copy.tar", peer, settings.runs * 3);
        timings.push((timing, "the directory".to_owned(), IN_PLACE_TARGET));
    }
    for ((program, archive), runs) in
        COMPRESSIONS.into_iter().zip([settings.runs, settings.runs.div_ceil(4)])
    {
        for command in ["verify", "report"] {
            let mut peer = Command::new(program);
            peer.arg("-t").arg(large.join(archive));
            let timing = compare(command, &large, archive, peer, runs);
            timings.push((timing, format!("`{program} -t`"), COMPRESSED_TARGET));
        }
    }
    for home in [&small, &large] {
        let (archive, expected) = (home.join("copy.tar.zst"), on_directory("report", home));
        let mebibytes = home.join("copy.tar").metadata().map_err(|it| it.to_string())?.len() >> 20;
        let check = |output: &Output| assert!(json(output)["relations"] == expected);
        let case = format!("`report`, {mebibytes} MiB in copy.tar.zst");
        peaks.push(Peak::of(case, &pgscan("report", &archive, ""), check));
    }

    println!("\nMedians in milliseconds, with the fastest and slowest run.\n");
    println!("| Case | Peer | Its time | pgscan | Times as long | Target | Result |");
    println!("|---|---|--:|--:|--:|--:|---|");
    for (timing, peer, target) in timings {
        let (theirs, ours) = (Spread::of(&timing.peer), Spread::of(&timing.pgscan));
        let (case, ratio) = (timing.case, ours.median / theirs.median);
        let result = report::verdict(ratio <= target);
        println!("| {case} | {peer} | {theirs} | {ours} | {ratio:.2}x | {target}x | {result} |");
    }
    report::print_peaks(&peaks, PEAK_TARGET_MEBIBYTES);
    Ok(())
}

/// Returns the directory that holds `data` and its archives.
fn prepare(settings: &Settings, rows: usize) -> PathBuf {
    let name = format!("{rows}-archived");
    let home = settings.directory.join(&name);
    if home.join("copy.tar.gz").exists() {
        return home;
    }
    let mut cluster = settings.cluster(
        &name,
        &format!(
            "CREATE TABLE IF NOT EXISTS orders AS
                 SELECT n::bigint AS id, (random() * {rows} / 10)::int AS customer,
                     timestamp '2026-01-01' + n * interval '1 s' AS placed,
                     (ARRAY['new', 'paid', 'sent'])[n % 3 + 1] AS state, md5(n::text) AS receipt,
                     'Leave it with the neighbour at number ' || n % 200 AS note
                 FROM generate_series(1, {rows}) n;
             CREATE UNIQUE INDEX IF NOT EXISTS orders_id ON orders (id);
             CREATE INDEX IF NOT EXISTS orders_customer ON orders (customer, placed);
             VACUUM ANALYZE orders;"
        ),
    );
    report::print_setup(&cluster, &format!("a table of {rows} rows and two indexes"));
    cluster.stop();
    let script = "tar cf copy.tar --exclude=pg_wal data; zstd -qf copy.tar; gzip -1 <copy.tar >part
                  mv part copy.tar.gz; sync";
    time(Command::new("sh").args(["-ec", script]).current_dir(&home));
    home
}

fn on_directory(command: &str, home: &Path) -> Value {
    json(&time(&mut pgscan(command, &home.join("data"), "")).1)["relations"].take()
}

fn compare(command: &str, home: &Path, archive: &str, mut peer: Command, runs: usize) -> Timing {
    let (path, expected) = (home.join(archive), on_directory(command, home));
    support::cache::load(std::slice::from_ref(&path));
    let mut timing = Timing::new(format!("`{command}`, {archive}"), "", None);
    for _ in 0..runs {
        let (theirs, (ours, output)) = (time(&mut peer).0, time(&mut pgscan(command, &path, "")));
        assert!(json(&output)["relations"] == expected, "{} differs", timing.case);
        timing.add(theirs, ours);
    }
    timing
}
