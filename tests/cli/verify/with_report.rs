//! `report --verify`, which must give the results of `report` and of `verify --deep`.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use testkit::runner::{Run, as_json, pgscan};
use testkit::{MAJORS, cluster_fixtures};

use super::{change_first_key, problems, statuses};
use crate::cluster::Shop;
use crate::support::BLOCK;

/// With these thresholds, `orders_pkey` is worth rebuilding.
const ANY_BLOAT: [&str; 2] = ["--min-size=1", "--min-percent=1"];

fn with_verify(path: &Path, args: &[&str]) -> Run {
    pgscan("report", path, &[&ANY_BLOAT, args, &["--verify"]].concat())
}

/// Runs all three commands, and compares the checks and the warnings. Returns the runs of
/// `report --verify`, `report` and `verify --deep`.
#[track_caller]
fn compare(path: &Path) -> [Run; 3] {
    let runs = [
        with_verify(path, &["--format=json"]),
        as_json("report", path, &ANY_BLOAT),
        as_json("verify", path, &["--deep"]),
    ];
    let [both, report, verify] = runs.each_ref().map(Run::json);
    assert_eq!(runs[0].status, runs[2].status, "{}", runs[0].stderr);
    for field in ["cluster", "checks", "omissions"] {
        assert_eq!(both[field], verify[field], "{field} of {}", path.display());
    }
    let warnings = |document: &Value| document["warnings"].as_array().unwrap().clone();
    let mut expected = warnings(&report);
    expected.extend(warnings(&verify).into_iter().filter(|it| !warnings(&report).contains(it)));
    assert_eq!(warnings(&both), expected);
    runs
}

#[test]
fn every_version_gives_the_results_of_both_commands() {
    for major in MAJORS {
        let (shop, archive) = (Shop::new(major), cluster_fixtures::archive(major));
        let archive = cfg!(feature = "zstd").then_some(&*archive);
        for path in archive.into_iter().chain([shop.root()]) {
            let [both, report, _] = compare(path);
            let [both, report] = [both, report].map(|run| run.assert_succeeded().json());
            for field in ["relations", "totals"] {
                assert!(both[field] == report[field], "{field} of {}", path.display());
            }
        }
    }
}

#[test]
#[cfg(feature = "zstd")]
fn damage_that_only_the_deep_check_finds_fails_the_report() {
    if !crate::archives::has_programs(&["tar", "zstd"]) {
        return;
    }
    let shop = Shop::new(18);
    change_first_key(&shop);
    assert_eq!(shop.json("verify", &[]).status, 0);
    shop.sh("tar c data | zstd -1 >copy.tar.zst");
    for path in [shop.root(), &shop.beside("copy.tar.zst")] {
        let [both, report, verify] = compare(path);
        assert_eq!((both.status, report.status), (1, 0));
        assert_eq!(statuses(&both), ["passed", "passed", "failed"]);
        assert_eq!((problems(&both), both.damaged().len()), (problems(&verify), 1));
        let actions = [&both, &report].map(|run| run.named("orders_pkey")["action"].take());
        assert_eq!(json!(actions), json!(["none", "reindex"]));
        // A rewrite would also rebuild the index, and so remove the evidence.
        let rewrites = [&both, &report].map(|run| run.named("orders")["rewrite_sql"].is_string());
        assert_eq!(rewrites, [false, true]);
        assert_eq!(both.named("customers_tags"), report.named("customers_tags"));
    }
}

#[test]
fn every_output_shows_the_damage_once_and_does_not_advise_a_rebuild() {
    const MESSAGE: &str = "which has a different key";
    const REBUILD: &str = r#"CONCURRENTLY "public"."orders_pkey""#;
    let shop = Shop::new(18);
    let output = |flag: &str| with_verify(shop.root(), &["shop.public.orders", flag]);
    assert!(output("--sql=-").stdout.contains(REBUILD));
    let quiet = output("--quiet");
    assert_eq!((quiet.status, &*quiet.stdout, &*quiet.stderr), (0, "", ""));

    change_first_key(&shop);
    let failed = |flag: &str| {
        let run = output(flag);
        assert_eq!((run.status, run.stderr.matches(MESSAGE).count()), (1, 1), "{run:?}");
        run.stdout
    };
    let text = failed("--max-age=1s");
    let verdict = pgscan("verify", shop.root(), &["shop.public.orders", "--deep"]).stdout;
    assert_eq!(text.lines().last(), verdict.lines().last());
    assert_eq!(
        [MESSAGE, "public.orders_pkey"].map(|it| text.matches(it).count()),
        [1, 1],
        "{text}"
    );
    assert_eq!(failed("--quiet"), "");
    assert_eq!(failed("--json=-").matches(r#""status":"damaged""#).count(), 1);
    assert_eq!(failed("--format=csv").matches(",damaged,").count(), 1);
    assert!(!failed("--sql=-").contains(REBUILD));
    let page = failed("--html=-");
    assert!(page.contains("Failed: deep.") && !page.contains("&quot;orders_pkey&quot;"));
    let metrics = failed("--prometheus=-");
    for end in [r#"check="deep",result="failed"} 1"#, r#"check="deep",result="passed"} 0"#] {
        let is_it = |line: &str| line.starts_with("pgscan_check_result{") && line.ends_with(end);
        assert!(metrics.lines().any(is_it), "{end} in {metrics}");
    }
}

#[test]
fn a_warning_of_either_command_is_printed_once() {
    let shop = Shop::new(18);
    fs::remove_dir_all(shop.root().join("pg_wal")).unwrap();
    let run = with_verify(shop.root(), &["shop.public.orders", "--exclude=none"]);
    let counts = ["last checkpoint", "check --exclude"].map(|it| run.stderr.matches(it).count());
    assert_eq!((run.status, counts), (4, [1, 1]), "{}", run.stderr);
}

#[test]
fn a_damaged_file_that_only_verify_reads_gets_a_row() {
    let shop = Shop::new(18);
    fs::write(shop.file("orders").with_file_name("999999"), [7; BLOCK as usize]).unwrap();
    let [both, report, verify] = compare(shop.root());
    assert_eq!((both.status, report.status), (1, 0));
    assert_eq!((problems(&both), both.rows().len()), (problems(&verify), report.rows().len() + 1));
}
