//! Compares `scan`, `table --sample` and `lookup` with the server's own scans.

mod hit_ratio;
mod orders;
mod tables;

use std::process::Command;

use fastrand::Rng;
use serde_json::Value;
use testkit::Cluster;
use testkit::runner::{self, Run};

use self::tables::TestTable;
use crate::options::Options;

const RANGES_PER_INDEX: usize = 4;
/// Each table has one index, so these settings force the planner to use it.
const BY_INDEX: &str =
    "SET enable_seqscan = off; SET enable_bitmapscan = off; SET enable_sort = off;
    SET jit = off;";

crate::test_each_major!(agree_with_server);

fn agree_with_server(major: u32) {
    let rng = &mut crate::rng(major);
    let builder = Cluster::builder(major).checksums(rng.bool());
    let mut cluster = builder.setting("max_prepared_transactions", "2").start();
    let subjects = tables::create(&cluster, rng);
    let scans = random_scans(&cluster, &subjects, rng);
    cluster.sql(&tables::changes(&subjects));

    // Run pgscan first, because the server's scans set hint bits, prune pages and mark index
    // entries as dead.
    cluster.stop();
    let untouched = run_all(&cluster, &scans, rng);
    cluster.start();
    let expected = ask_server(&cluster, &scans);
    cluster.sql("ANALYZE int8s");
    cluster.stop();
    compare(&scans, &untouched, &expected);
    compare(&scans, &run_all(&cluster, &scans, rng), &expected);
    let sample = row(pgscan(&cluster, "table", &["int8s", "--sample", "30000"]));

    cluster.start();
    let analyzed = "SELECT n_live_tup, n_dead_tup FROM pg_stat_user_tables WHERE relname = 'int8s'";
    let estimated = format!("{}|{}", sample["estimated_live_rows"], sample["estimated_dead_rows"]);
    assert_eq!(estimated, cluster.sql(analyzed));
    cluster.sql("COMMIT PREPARED 'pending'; VACUUM");
    let scans = random_scans(&cluster, &subjects, rng);
    let extremes = orders::extremes(&cluster);
    let expected = ask_server(&cluster, &scans);
    orders::create(&cluster);
    cluster.stop();
    compare(&scans, &run_all(&cluster, &scans, rng), &expected);
    orders::check_extremes(&cluster, &extremes);
    orders::check_refusals_and_encodings(&cluster);

    let with_rows = expected.iter().filter(|tids| tids.lines().count() > 1).count();
    assert!(with_rows * 2 > scans.len(), "most scans were empty");
    println!("{} scans agree", 3 * scans.len());
    if major == 18 {
        hit_ratio::agrees_with_server(&mut cluster);
    }
}

/// One scan, both as SQL and as arguments for pgscan.
struct Scan {
    sql: String,
    arguments: Vec<String>,
}

impl Scan {
    fn new(sql: String, arguments: &[&str]) -> Self {
        Self { sql, arguments: arguments.iter().map(|&it| it.into()).collect() }
    }
}

fn random_scans(cluster: &Cluster, subjects: &[&TestTable], rng: &mut Rng) -> Vec<Scan> {
    let mut scans = Vec::new();
    for (subject, bounds) in subjects.iter().zip(tables::bounds(cluster, subjects, rng)) {
        scans.extend((0..RANGES_PER_INDEX).map(|_| by_index(subject, &bounds, rng)));
    }
    let table = subjects[rng.usize(..subjects.len())].name;
    scans.extend([
        Scan::new(format!("SELECT count(*) FROM {table}"), &[table]),
        Scan::new(format!("SELECT ctid FROM {table} ORDER BY 1"), &[table, "--tids"]),
        Scan::new(
            format!("SELECT ctid FROM {table} ORDER BY 1 DESC"),
            &[table, "--tids", "--backward"],
        ),
    ]);
    scans
}

/// Returns a random index scan. `bounds` are keys from the table, in ascending order and in the
/// server's text format.
fn by_index(subject: &TestTable, bounds: &[Vec<String>], rng: &mut Rng) -> Scan {
    let (table, is_backward) = (subject.name, rng.bool());
    let sql = format!("SELECT ctid FROM {table} WHERE true");
    let mut scan = Scan::new(sql, &[table, "--index", &format!("{table}_keys"), "--tids"]);
    let first = rng.usize(..bounds.len().max(1));
    let last = [first, first + 1, rng.usize(first..=bounds.len())][rng.usize(..3)];
    for (option, operator, place) in [("--from", ">=", first), ("--to", "<=", last)] {
        let Some(key) = bounds.get(place).filter(|_| rng.u8(..5) > 0) else { continue };
        let key = &key[..rng.usize(1..=key.len())];
        let quoted = |quote: &str| {
            let quoted =
                |it: &String| format!("{quote}{}{quote}", it.replace(quote, &quote.repeat(2)));
            key.iter().map(quoted).collect::<Vec<_>>().join(",")
        };
        let columns = subject.columns()[..key.len()].join(", ");
        scan.sql += &format!(" AND ({columns}) {operator} ({})", quoted("'"));
        let text = if subject.keys.len() == 1 { key[0].clone() } else { quoted("\"") };
        scan.arguments.extend([option.into(), text]);
    }
    scan.sql += &format!(" ORDER BY {}", subject.order(is_backward));
    if rng.u8(..4) == 0 {
        let limit = rng.u32(1..300);
        scan.sql += &format!(" LIMIT {limit}");
        scan.arguments.push(format!("--limit={limit}"));
    }
    scan.arguments.extend(is_backward.then(|| "--backward".into()));
    scan.arguments.extend((rng.u8(..5) == 0).then(|| "--no-prefetch".into()));
    scan.arguments.extend(rng.bool().then(|| format!("--pool-size={}kB", 8 << rng.u32(..8))));
    scan
}

fn ask_server(cluster: &Cluster, scans: &[Scan]) -> Vec<String> {
    let script: String = scans.iter().map(|scan| format!("{};\n\\echo end\n", scan.sql)).collect();
    let answers = cluster.sql(&format!("{BY_INDEX}\n{script}"));
    answers.split_terminator("end").map(|answer| answer.trim().to_owned()).collect()
}

fn run_all(cluster: &Cluster, scans: &[Scan], rng: &mut Rng) -> Vec<String> {
    let run = |(turn, scan): (usize, &Scan)| {
        let mut command = pgscan(cluster, "scan", &scan.arguments);
        Options::in_rotation(turn, rng).add_to(&mut command);
        if !scan.arguments.iter().any(|it| it == "--tids") {
            return row(command)["rows"].to_string();
        }
        testkit::process::run(&mut command)
    };
    scans.iter().enumerate().map(run).collect()
}

fn compare(scans: &[Scan], found: &[String], expected: &[String]) {
    assert_eq!(expected.len(), scans.len());
    for ((scan, found), expected) in scans.iter().zip(found).zip(expected) {
        let same = found.lines().zip(expected.lines()).take_while(|(a, b)| a == b).count();
        let [ours, servers] = [found, expected].map(|answer| answer.lines().nth(same));
        assert_eq!(ours, servers, "line {same} of {:?}: {}", scan.arguments, scan.sql);
    }
}

/// Returns a pgscan command. The first argument is the relation, which is looked up in the database
/// `postgres` unless its name is qualified.
fn pgscan(cluster: &Cluster, name: &str, arguments: &[impl AsRef<str>]) -> Command {
    let mut command = runner::command(name);
    let (relation, rest) = (arguments[0].as_ref(), arguments[1..].iter().map(AsRef::as_ref));
    command.arg(cluster.data_dir()).arg(relation).args(rest).arg("--format=json");
    command.args((!relation.contains('.')).then_some("--database=postgres"));
    command
}

fn row(mut command: Command) -> Value {
    Run::of(&mut command).assert_succeeded().row()
}
