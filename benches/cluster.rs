//! Whole-cluster commands beside PostgreSQL 18, all cached: `cargo bench --bench cluster`.
//!
//! `PGSCAN_BENCH_ROWS` sets the rows of the table (default 10,000,000), and `PGSCAN_BENCH_INDEXES` the
//! small indexes (default 20,000).

mod support;

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Output};
use std::thread;
use std::time::{Duration, Instant};

use serde_json::Value;
use testkit::Cluster;

use crate::support::memory::Peak;
use crate::support::report::{self, Spread, Timing};
use crate::support::{Settings, cache, json, pgscan, restart, time, time_sql};

const INDEXES_PER_TABLE: usize = 10;
const PEAK_TARGET_MEBIBYTES: u64 = 128;
/// For ten times the relations.
const GROWTH_TARGET: f64 = 12.0;

fn main() -> ExitCode {
    support::main("cluster", measure)
}

fn measure(settings: &Settings) -> Result<(), String> {
    let rows = support::setting("PGSCAN_BENCH_ROWS", 10_000_000)?;
    let indexes = support::setting("PGSCAN_BENCH_INDEXES", 20_000)?;
    let mut large = settings.cluster(
        &format!("{rows}-accounts"),
        &format!(
            "CREATE EXTENSION IF NOT EXISTS pgstattuple;
             CREATE TABLE IF NOT EXISTS integers AS SELECT generate_series(1, {rows}) AS k;
             CREATE TABLE IF NOT EXISTS accounts AS
                 SELECT n AS id, 0 AS balance, ''::char(84) AS filler FROM generate_series(1, {rows}) n;
             CREATE INDEX IF NOT EXISTS accounts_id ON accounts (id);"
        ),
    );
    let mut timings =
        Vec::from(["integers", "accounts"].map(|it| table(&mut large, it, settings.runs)));
    report::print_setup(&large, &format!("tables of {rows} rows, and {indexes} small indexes"));
    timings.push(verify(large, settings.runs));

    let [few, many] = [indexes / 10, indexes].map(|count| small_indexes(settings, count));
    let mut timing = Timing::new(format!("`index`, {indexes} indexes"), "", Some(5.0));
    let mut floor = Timing::new(&timing.case, "bare open, read and close loop", None);
    let files = files(&time(&mut index(many.data_dir())).1, many.data_dir());
    let mut times_of_few = Vec::new();
    let query = "SELECT sum((pgstatindex(oid::regclass)).leaf_pages) FROM pg_class
                 WHERE relkind = 'i' AND relnamespace = 'public'::regnamespace";
    let (_, leaves) = time_sql(&many, query);
    let check = |output: &Output| {
        assert_eq!(json(output)["totals"]["databases"][0]["leaf_pages"].to_string(), leaves);
    };
    for _ in 0..settings.runs {
        let (server, (ours, output)) =
            (time_sql(&many, query).0, time(&mut index(many.data_dir())));
        check(&output);
        timing.add(server, ours);
        floor.add(server, read_each(&files));
        times_of_few.push(time(&mut index(few.data_dir())).0);
    }
    let growth = Spread::of(&timing.pgscan).median / Spread::of(&times_of_few).median;
    let peak = Peak::of(&timing.case, &index(many.data_dir()), check);
    timings.extend([timing, floor]);

    report::print_timings(&timings);
    let verdict = report::verdict(growth <= GROWTH_TARGET);
    println!(
        "\nTen times the indexes take {growth:.1} times as long (target {GROWTH_TARGET}: {verdict})."
    );
    report::print_peaks(&[peak], PEAK_TARGET_MEBIBYTES);
    Ok(())
}

fn table(cluster: &mut Cluster, name: &'static str, runs: usize) -> Timing {
    let query = format!("SELECT to_json(pgstattuple('{name}'))");
    // The first scan sets the hint bits, and the restart writes them.
    let server: Value = serde_json::from_str(&time_sql(cluster, &query).1).expect("no JSON");
    restart(cluster);
    cache::load(&support::segments(&cluster.data_dir().join(cluster.relation(name).path)));
    let mut timing = Timing::new(format!("`table`, {name}"), "", Some(10.0));
    for _ in 0..runs {
        let (ours, output) =
            time(&mut pgscan("table", cluster.data_dir(), &format!("postgres.public.{name}")));
        let differences = testkit::differences(
            server.as_object().expect("a row"),
            &json(&output)["relations"][0],
        );
        assert!(differences.is_empty(), "{differences:#?}");
        timing.add(time_sql(cluster, &query).0, ours);
    }
    timing
}

fn verify(mut cluster: Cluster, runs: usize) -> Timing {
    cluster.stop();
    cache::load(&files(&time(&mut pgscan("list", cluster.data_dir(), "")).1, cluster.data_dir()));
    let mut timing = Timing::new("`verify`", "", Some(4.0));
    for _ in 0..runs {
        let (peer, theirs) = time(
            cluster.installation().command("pg_checksums").arg("--check").arg(cluster.data_dir()),
        );
        let (ours, output) = time(&mut pgscan("verify", cluster.data_dir(), ""));
        let theirs = String::from_utf8_lossy(&theirs.stdout);
        let blocks = theirs.lines().find_map(|line| line.strip_prefix("Blocks scanned:"));
        assert_eq!(blocks.map(str::trim), Some(&*json(&output)["io"]["blocks"].to_string()));
        timing.add(peer, ours);
    }
    timing
}

fn small_indexes(settings: &Settings, count: usize) -> Cluster {
    let tables = count.div_ceil(INDEXES_PER_TABLE);
    let build = format!(
        "CREATE EXTENSION IF NOT EXISTS pgstattuple;
         SELECT format('CREATE TABLE t%s AS SELECT generate_series(1, 100) AS k; ', n)
             || repeat(format('CREATE INDEX ON t%s (k); ', n), {INDEXES_PER_TABLE})
         FROM generate_series(1, {tables}) n WHERE to_regclass('t' || n) IS NULL \\gexec"
    );
    let cluster = settings.cluster(&format!("{count}-indexes"), &build);
    // Brings the files into the cache.
    time(&mut index(cluster.data_dir()));
    cluster
}

/// The segments of the relations in pgscan's output.
fn files(output: &Output, data_dir: &Path) -> Vec<PathBuf> {
    let listed = json(output);
    let rows = listed["relations"].as_array().into_iter().flatten();
    rows.filter_map(|it| it["path"].as_str())
        .flat_map(|it| support::segments(&data_dir.join(it)))
        .collect()
}

/// The limit for small files: it knows their names, and looks at nothing.
fn read_each(files: &[PathBuf]) -> Duration {
    let (threads, start) = (thread::available_parallelism().map_or(1, usize::from), Instant::now());
    pgscan::parallel::map(files, threads, |path| {
        let read = File::open(path).and_then(|mut file| file.read(&mut [0; 16384]));
        read.expect("cannot read an index")
    });
    start.elapsed()
}

/// Under `ulimit -n 256`.
fn index(data_dir: &Path) -> Command {
    let (inner, mut shell) = (pgscan("index", data_dir, "postgres.public.*"), Command::new("sh"));
    shell
        .args(["-c", "ulimit -n 256 && exec \"$@\"", "sh"])
        .arg(inner.get_program())
        .args(inner.get_args());
    shell
}
