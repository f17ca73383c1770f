//! The rebuilt sizes. With `--nocapture` it prints the errors, as `docs/report.md` has them.

use std::collections::{BTreeMap, HashMap};

use serde_json::Value;
use testkit::Cluster;

use super::{histories, json, number, rows};

const BLOCK: u64 = 8192;

/// One index's pages.
struct Outcome {
    name: String,
    is_btree: bool,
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
    cluster.stop();

    // Every REINDEX changes pg_class, so its indexes would not be measured as they were read.
    let args = ["-d", "postgres", "--exclude=pg_class", "--min-size=0", "-j"];
    let report = |jobs| json(cluster.data_dir(), &[&args[..], &[jobs]].concat());
    let (report, threaded) = (report("1"), report("5"));
    assert_eq!(report["relations"], threaded["relations"]);
    let indexes: Vec<_> = rows(&report).iter().filter(|row| row["kind"] == "index").collect();
    check_coverage(&indexes);

    cluster.start();
    let real = sizes_after_reindex(&cluster);
    let outcome = |row: &&Value| {
        let name = format!("{}.{}", row["schema"].as_str().unwrap(), row["name"].as_str().unwrap());
        let (is_btree, real) = (row["access_method"] == "btree", real[&name] / BLOCK);
        Outcome { name, is_btree, predicted: number(row, "rebuilt_size") / BLOCK, real }
    };
    let outcomes: Vec<_> = indexes.iter().map(outcome).collect();
    print_errors(major, &outcomes);
    for it in &outcomes {
        assert!(it.is_within(5.0, 3), "{}: {} pages, not {}", it.name, it.real, it.predicted);
    }
    // The catalogs are small and many, and would make this too easy.
    let own: Vec<_> = outcomes.iter().filter(|it| it.is_btree && it.name.contains("__")).collect();
    let close = own.iter().filter(|it| it.is_within(2.0, 2)).count();
    assert!(close * 100 >= own.len() * 95, "{close} of {}", own.len());
}

fn check_coverage(indexes: &[&Value]) {
    for (field, least) in [("leaf_pages", 10_000), ("deleted_pages", 10), ("overflow_pages", 10)] {
        let most = indexes.iter().filter_map(|row| row[field].as_u64()).max();
        assert!(most > Some(least), "the most {field} are {most:?}");
    }
    let is_fresh = |row: &&&Value| row["name"].as_str().unwrap().starts_with("fresh__");
    let fresh: Vec<_> = indexes.iter().filter(is_fresh).collect();
    assert!(fresh.len() > 10);
    for row in fresh.iter().filter(|row| row["access_method"] == "btree") {
        assert_eq!(
            (number(row, "reclaimable_bytes"), &row["action"]),
            (0, &"none".into()),
            "{row}"
        );
        assert_eq!(row["approximate"], false, "{row}");
    }
}

fn sizes_after_reindex(cluster: &Cluster) -> HashMap<String, u64> {
    let sizes = cluster.sql(
        "REINDEX SYSTEM postgres; REINDEX SCHEMA history;
         SELECT relnamespace::regnamespace || '.' || relname, pg_relation_size(oid)
         FROM pg_class WHERE relkind = 'i'",
    );
    let pairs = sizes.lines().map(|line| line.split_once('|').unwrap());
    pairs.map(|(name, size)| (name.to_owned(), size.parse().unwrap())).collect()
}

fn print_errors(major: u32, outcomes: &[Outcome]) {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for outcome in outcomes {
        let group = match outcome.name.split_once("__") {
            _ if !outcome.is_btree => "hash",
            Some((history, _)) => history,
            None => "catalogs and TOAST",
        };
        groups.entry(group).or_default().push(outcome);
    }
    let mut table = String::from("| Version | Indexes | Number | Exact | Within 2% or 2 pages ");
    table += "| Most pages off | Most % off |\n";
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
    println!("{table}");
}
