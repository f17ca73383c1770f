//! The library's results other than statistics: typed warnings, the SQL script, baselines,
//! totals and JSON.

use std::fs;

use pgscan::pagefile::{MajorVersion, ProblemKind};
use pgscan::{Input, Job, KeyList, OpenOptions, Query, Selection, Status, WarningKind};
use testkit::cluster_fixtures;

fn only(pattern: &str) -> Selection {
    Selection::new().include(pattern.parse().unwrap())
}

#[test]
fn warnings_have_kinds_and_name_no_flag() {
    let (copy, _) = cluster_fixtures::unpack(18);
    let options =
        OpenOptions::new().pg_version(MajorVersion(16)).tablespace_mapping("/old", "/new");
    let input = Input::open_with(&copy.path, &options).unwrap();
    let selection = only("customers_email*").exclude("nothing".parse().unwrap());
    let job = Job::new(&input).selection(selection);
    let warnings = job.table().unwrap().warnings;
    use WarningKind::*;
    let kinds: Vec<_> =
        warnings.iter().map(|it| it.kind.clone()).filter(|it| *it != IoFallback).collect();
    assert_eq!(kinds, [UnusedMapping, VersionOverruled, NothingSelected, UnusedExclusion]);
    assert_eq!(warnings[..2], *input.warnings());

    let lookup = |keys: &str| job.lookup(&KeyList::new("keys", keys.as_bytes()), &[1 << 20]);
    let mut warnings = lookup("a\\tb\n").unwrap().warnings;
    warnings.retain(|it| it.kind != IoFallback);
    let [.., guess, few] = &warnings[..] else { panic!("{warnings:?}") };
    assert_eq!([&guess.kind, &few.kind], [&KeyBackslashes, &FewKeysFound]);
    let quote = lookup("\"a\nb\n").unwrap_err();
    assert!(matches!(quote, pgscan::Error::BadKey { has_unclosed_quote: true, .. }), "{quote}");
    let query = Query::by_index("orders_pkey".parse().unwrap(), "x"..);
    let bound = job.clone().selection(only("public.orders")).scan(&query).unwrap_err();
    let texts = job.table().unwrap().warnings.into_iter().map(|it| it.message);
    for text in texts.chain([guess.to_string(), quote.to_string(), bound.to_string()]) {
        assert!(!text.contains("--"), "{text}");
    }
}

#[test]
fn a_missing_file_and_a_missing_tablespace_have_their_own_kinds() {
    let (copy, answers) = cluster_fixtures::unpack(18);
    fs::remove_file(copy.path.join(answers.census.get("shop", "orders_pkey").text("path")))
        .unwrap();
    let tablespace = fs::read_dir(copy.path.join("pg_tblspc")).unwrap().next().unwrap().unwrap();
    fs::remove_dir_all(tablespace.path()).unwrap();

    let input = Input::open(&copy.path).unwrap();
    let mut kinds = Vec::new();
    for row in Job::new(&input).selection(only("shop.public.*")).list().unwrap().rows {
        let Status::Damaged(problems) = row.status else { continue };
        let is_index = row.subject.entry().is_some_and(|it| it.name == "orders_pkey");
        let expected = if is_index { ProblemKind::Missing } else { ProblemKind::Tablespace };
        assert_eq!(problems.listed()[0].kind, expected, "{problems}");
        assert!(!problems.to_string().contains("--"), "{problems}");
        kinds.push(expected);
    }
    assert!(kinds.contains(&ProblemKind::Missing) && kinds.contains(&ProblemKind::Tablespace));
}

/// The expected values are those that release 0.1.0 wrote for the same archive.
#[test]
#[cfg(all(feature = "baseline", feature = "zstd"))]
fn statements_totals_and_changes_agree_with_the_release() {
    use pgscan::{AdviceTotals, Baseline, ReportOptions, StatementKind, Totals};
    use testkit::fixtures;

    let json = fs::read(fixtures::path("baselines/0.1.0.json")).unwrap();
    let input = Input::open(fixtures::path("demo.tar.zst")).unwrap();
    let job = Job::new(&input).selection(only("shop.public.*"));
    let mut report = job.report(&ReportOptions::new()).unwrap();
    Baseline::from_json(&json[..]).unwrap().compare(&mut report);

    let advice = || report.rows.iter().flat_map(|row| &row.figures);
    assert!(advice().all(|it| it.change.unwrap().size == 0));
    let (totals, sums) = (Totals::of(&report.rows), AdviceTotals::of(advice()));
    assert_eq!((totals.relations, totals.skipped, totals.size), (24, 1, 32_202_752));
    assert_eq!((sums.recommended_bytes, sums.with_toast.dead_bytes), (13_295_616, 1_664_000));

    let rebuild = r#"REINDEX INDEX CONCURRENTLY "public"."jobs_task_idx";"#;
    let [statement] = &advice().next().unwrap().statements[..] else { panic!() };
    assert_eq!((statement.kind, &*statement.sql), (StatementKind::Reindex, rebuild));
    // A line break in the caller's comment must not turn the rest into a statement.
    let script = report.psql_script(|_| Some("a\nDROP TABLE jobs;".into()));
    assert!(script.contains(&format!("\n{rebuild} -- a\\nDROP TABLE jobs;\n")), "{script}");
}

#[test]
#[cfg(feature = "baseline")]
fn the_library_writes_the_json_of_the_command() {
    use pgscan::{ReportOptions, VerifyOptions};

    let (copy, _) = cluster_fixtures::unpack(18);
    let input = Input::open(&copy.path).unwrap();
    let job = Job::new(&input).selection(only("shop.public.*"));
    let compare = |command, flags: &[&str], write: &dyn Fn(&mut Vec<u8>) -> std::io::Result<()>| {
        let run =
            testkit::runner::as_json(command, &copy.path, &[&["shop.public.*"], flags].concat());
        let mut json = Vec::new();
        write(&mut json).unwrap();
        // The I/O counters come last, and differ from run to run.
        let [ours, theirs] = [str::from_utf8(&json).unwrap(), &run.stdout]
            .map(|text| text.rsplit_once("\"io\":").unwrap().0);
        assert_eq!(ours, theirs, "{command} {flags:?}");
    };
    let (advice, deep) = (ReportOptions::new(), VerifyOptions::new().deep(true));
    compare("list", &[], &|out| job.list().unwrap().write_json(out));
    compare("index", &[], &|out| job.index().unwrap().write_json(out));
    compare("table", &[], &|out| job.table().unwrap().write_json(out));
    compare("report", &[], &|out| job.report(&advice).unwrap().write_json(out));
    compare("verify", &["--deep"], &|out| job.verify(&deep).unwrap().write_json(out));
    compare("report", &["--verify"], &|out| {
        let (report, verification) = job.report_and_verify(&advice, &deep).unwrap();
        report.write_json_with_checks(&verification, out)
    });
}

/// Counts pages.
struct Pages(u64);

impl pagefile::Fold for Pages {
    type Error = std::convert::Infallible;

    fn add(&mut self, _: u32, _: pagefile::Page<'_>) -> Result<(), Self::Error> {
        self.0 += 1;
        Ok(())
    }

    fn merge(&mut self, next: Self) {
        self.0 += next.0;
    }
}

#[test]
fn a_fold_of_ones_own_sees_every_page_of_every_fork_in_an_archive() {
    let (copy, _) = cluster_fixtures::unpack(18);
    let input = Input::open(cluster_fixtures::archive(18)).unwrap();
    let report = Job::new(&input).fold(|_, _| Pages(0)).unwrap();
    let mut kinds = std::collections::BTreeSet::new();
    for row in &report.rows {
        for (kind, Pages(count)) in row.figures.iter().flatten() {
            let file = kind.path(&copy.path.join(row.subject.path().unwrap()));
            assert_eq!(count * 8192, file.metadata().unwrap().len(), "{}", file.display());
            kinds.insert(*kind);
        }
    }
    assert_eq!(kinds.len(), 4);
}
