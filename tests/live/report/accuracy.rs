//! Checks the estimates of rebuilt and rewritten sizes. With `--nocapture` the test prints the
//! table of errors for `docs/report.md`. `PGSCAN_REPORT_LARGE=1` adds cases that take minutes.

use std::collections::{BTreeMap, HashMap};

use serde_json::Value;
use testkit::Cluster;

use super::{BLOCK_SIZE, churn, histories, json, number, rows, store};

/// The predicted and the real number of pages of one relation.
struct Outcome {
    name: String,
    /// The relation's access method, or `toast`.
    kind: String,
    is_approximate: bool,
    predicted: u64,
    real: u64,
}

impl Outcome {
    fn pages_off(&self) -> u64 {
        self.predicted.abs_diff(self.real)
    }

    fn percent_off(&self) -> f64 {
        100.0 * self.pages_off() as f64 / self.real as f64
    }

    fn is_within(&self, percent: f64, pages: u64) -> bool {
        self.percent_off() <= percent || self.pages_off() <= pages
    }
}

crate::test_each_major!(matches_reindex);

fn matches_reindex(major: u32) {
    let mut rng = crate::rng(major);
    let mut cluster = Cluster::builder(major)
        .setting("shared_buffers", "512MB")
        .setting("maintenance_work_mem", "256MB")
        .setting("max_parallel_maintenance_workers", "0")
        .start();
    cluster.sql(&histories::script(major, &mut rng));
    cluster.sql("VACUUM (INDEX_CLEANUP ON)");
    let is_large = std::env::var_os("PGSCAN_REPORT_LARGE").is_some();
    cluster.sql(&format!(
        "{} SELECT setseed({}); {} {} {} {}",
        churn::FUNCTIONS,
        rng.f64(),
        histories::unvacuumed(major, &mut rng),
        churn::tables(if is_large { 200_000 } else { 8000 }, &mut rng),
        churn::gin(if is_large { 200_000 } else { 10_000 }, &mut rng),
        if is_large && major >= 13 { histories::LONG_DUPLICATES } else { "" },
    ));
    cluster.stop();

    // Every REINDEX changes pg_class, so its indexes would have other contents when they are
    // measured than when they were read.
    let args = ["-d", "postgres", "--exclude=pg_class", "--min-size=0", "-j"];
    let report = |jobs| json(cluster.data_dir(), &[&args[..], &[jobs]].concat());
    let (report, threaded) = (report("1"), report("5"));
    assert_eq!(report["relations"], threaded["relations"]);
    let indexes: Vec<_> = rows(&report).iter().filter(|row| row["kind"] == "index").collect();
    check_coverage(&indexes);

    cluster.start();
    let real = real_sizes(&cluster);
    let outcome = |row: &Value| {
        let text = |field: &str| row[field].as_str().unwrap();
        let name = format!("{}.{}", text("schema"), text("name"));
        let predicted = if row["kind"] == "index" { "rebuilt_size" } else { "rewritten_size" };
        Some(Outcome {
            real: real.get(&name)? / BLOCK_SIZE,
            name,
            kind: if row["kind"] == "toast" { "toast" } else { text("access_method") }.into(),
            is_approximate: row["approximate"] == true || row["rewrite_approximate"] == true,
            predicted: number(row, predicted) / BLOCK_SIZE,
        })
    };
    let mut outcomes: Vec<_> = rows(&report).iter().filter_map(outcome).collect();
    outcomes.retain(|it| it.kind != "toast" || it.real + it.predicted > 0);
    print_errors(major, &outcomes);
    check_errors(&outcomes);
    store::check(&mut cluster, &mut rng);
}

fn check_errors(outcomes: &[Outcome]) {
    for it in outcomes {
        assert!(it.kind == "hash" || it.kind == "gin" || !it.is_approximate, "{}", it.name);
        let is_close = if it.kind == "gin" { it.is_within(25.0, 3) } else { it.is_within(5.0, 3) };
        assert!(is_close, "{}: {} pages, not {}", it.name, it.real, it.predicted);
    }
    // The catalogs are left out, because their many tiny indexes would make the target too easy.
    let own = || outcomes.iter().filter(|it| it.name.contains("__") || it.kind == "toast");
    for (kinds, share, percent) in
        [(&["btree", "hash"][..], 95, 2.0), (&["heap", "toast"], 95, 2.0), (&["gin"], 90, 10.0)]
    {
        let all: Vec<_> = own().filter(|it| kinds.contains(&&*it.kind)).collect();
        let close = all.iter().filter(|it| it.is_within(percent, 2)).count();
        assert!(
            all.len() > 10 && close * 100 >= all.len() * share,
            "{kinds:?}: {close} of {}",
            all.len()
        );
    }
}

/// Checks that the workload has produced the cases that the test is meant to cover.
fn check_coverage(indexes: &[&Value]) {
    for (field, minimum) in [
        ("leaf_pages", 10_000),
        ("deleted_pages", 10),
        ("overflow_pages", 10),
        ("pending_pages", 10),
    ] {
        let maximum = indexes.iter().filter_map(|row| row[field].as_u64()).max();
        assert!(maximum > Some(minimum), "the maximum of {field} is only {maximum:?}");
    }
    let is_fresh = |row: &&&Value| row["name"].as_str().unwrap().starts_with("fresh__");
    let fresh: Vec<_> = indexes.iter().filter(is_fresh).collect();
    assert!(fresh.len() > 10);
    for row in fresh.iter().filter(|row| row["access_method"] == "btree") {
        let action = if row["duplicate_of"].is_null() { "none" } else { "review" };
        assert_eq!(
            (number(row, "reclaimable_bytes"), &row["action"]),
            (0, &action.into()),
            "{row}"
        );
        assert_eq!(row["approximate"], false, "{row}");
    }
}

/// Returns the size of every index after `REINDEX`, and of each table in the schema `history` after
/// `VACUUM FULL`.
fn real_sizes(cluster: &Cluster) -> HashMap<String, u64> {
    let sizes = cluster.sql(
        "REINDEX SYSTEM postgres; REINDEX SCHEMA history;
         SELECT relnamespace::regnamespace || '.' || relname, pg_relation_size(oid)
         FROM pg_class WHERE relkind = 'i';
         SELECT 'DROP INDEX ' || oid::regclass FROM pg_class
         WHERE relkind = 'i' AND relnamespace = 'history'::regnamespace \\gexec
         SELECT 'VACUUM FULL ' || oid::regclass FROM pg_class
         WHERE relnamespace = 'history'::regnamespace \\gexec
         SELECT relnamespace::regnamespace || '.' || relname, pg_relation_size(oid)
         FROM pg_class WHERE relkind IN ('r', 't') AND oid >= 16384",
    );
    let pairs = sizes.lines().map(|line| line.split_once('|').unwrap());
    pairs.map(|(name, size)| (name.to_owned(), size.parse().unwrap())).collect()
}

fn print_errors(major: u32, outcomes: &[Outcome]) {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for outcome in outcomes {
        let group = match outcome.name.split_once("__") {
            _ if outcome.kind != "btree" => &*outcome.kind,
            Some((history, _)) => history,
            None => "catalogs and TOAST",
        };
        groups.entry(group).or_default().push(outcome);
    }
    let mut table = String::from("| Version | Relations | Number | Exact | Within 2% or 2 pages ");
    table += "| Maximum error in pages | Maximum error in % |\n";
    for (group, all) in groups {
        let exact = all.iter().filter(|it| it.pages_off() == 0).count();
        let close = all.iter().filter(|it| it.is_within(2.0, 2)).count();
        let pages = all.iter().map(|it| it.pages_off()).max().unwrap();
        let percent = all.iter().map(|it| it.percent_off()).fold(0.0, f64::max);
        let number = all.len();
        table += &format!(
            "| {major} | {group} | {number} | {exact} | {close} | {pages} | {percent:.2} |\n"
        );
    }
    for it in outcomes.iter().filter(|it| !it.is_within(2.0, 2)) {
        table += &format!("{major}: {} has {} pages, not {}\n", it.name, it.real, it.predicted);
    }
    println!("{table}");
}
