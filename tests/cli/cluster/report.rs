//! Tests the outputs and options of `report`. The live tests compare its estimates with a real
//! `REINDEX`.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use testkit::runner::{as_json, pgscan};
use testkit::{MAJORS, fixtures};

use super::Shop;

fn text(path: &Path) -> &str {
    path.to_str().unwrap()
}

#[test]
fn every_version_gets_advice_and_the_servers_statistics() {
    for major in MAJORS {
        let shop = Shop::new(major);
        let run = shop.json("report", &["--min-size=0", "-d", "shop"]);
        assert_eq!(run.status, 0, "{}", run.stderr);
        let rows = run.rows();
        let named = |name: &str| {
            let path = shop.server(name).text("path");
            rows.iter().find(|row| row["path"] == path).unwrap()
        };
        for name in ["orders", "orders_pkey", "orders_by_hash"] {
            for (column, value) in shop.server(name).stats.iter().flatten() {
                assert_eq!(named(name)[column].as_f64(), value.as_f64(), "{name}: {column}");
            }
        }
        // This index has not changed since it was built.
        let fresh = named("takings_customer");
        assert_eq!((&fresh["rebuilt_size"], &fresh["action"]), (&fresh["size"], &json!("none")));
        // A fifth of this table's rows were updated after the last VACUUM.
        let key = named("orders_pkey");
        assert_eq!(json!([key["action"], key["approximate"]]), json!(["reindex", false]));
        assert!(named("customers_tags")["rebuilt_size"].is_u64());
        // A rewrite is not in `sql`, which a job may run unattended.
        let orders = named("orders");
        assert!(orders["rewritten_size"].as_u64() < orders["size"].as_u64());
        let released = ["action", "sql", "reclaimable_bytes"].map(|field| &orders[field]);
        assert_eq!(json!(released), json!(["rewrite", null, null]));
        for row in &rows {
            let is_rewrite = row["action"] == "rewrite";
            assert_eq!(row["rewrite_sql"].is_string(), is_rewrite, "{row}");
            assert_eq!(row["sql"].is_null(), is_rewrite || row["action"] == "none", "{row}");
            let is_droppable = row["valid"] == false || row["duplicate_of"].is_string();
            assert_eq!(is_droppable, row["action"] == "review", "{row}");
        }
    }
}

#[test]
fn damage_affects_only_its_relation_and_its_exit_status_overrides_fail_above() {
    let (shop, args) = (Shop::new(18), ["--min-size=0", "--fail-above=0"]);
    assert_eq!(shop.json("report", &args).assert_says("above --fail-above").status, 3);
    shop.patch("orders", 3, 5000, b"rot");
    shop.patch("customers_pkey", 1, 5000, b"rot");
    let run = shop.json("report", &args);
    assert_eq!((run.status, run.damaged().len()), (1, 2));
    assert_eq!(run.named("customers_pkey")["reclaimable_bytes"], Value::Null);
    assert_eq!(run.named("orders_pkey")["approximate"], true);
    let table = pgscan("report", shop.root(), &[]).stdout;
    assert!(table.contains("1 damaged") && table.contains("wrong checksum"), "{table}");

    let alone = shop.json("report", &["shop.public.orders_pkey"]);
    // The estimate for the index reads its table, so the damage there is reported too.
    assert_eq!((alone.assert_says("no rebuild of its indexes").status, alone.rows().len()), (1, 2));
    assert_eq!(alone.named("orders")["status"], "damaged");
}

#[test]
fn a_quiet_run_prints_only_damage_and_exceeded_limits() {
    let shop = Shop::new(18);
    // This pattern matches nothing, which causes a warning.
    let args = ["-q", "--exclude=nothing", "-d", "shop"];
    for command in ["list", "index", "table", "verify", "report"] {
        let run = pgscan(command, shop.root(), &args);
        assert_eq!((run.status, &*run.stdout, &*run.stderr), (0, "", ""), "{command}");
    }
    assert!(!shop.json("report", &args).rows().is_empty());
    let report = |more| pgscan("report", shop.root(), &[&args[..], &[more]].concat());
    for age in ["--max-age=100years", "--max-age=5000 weeks", "--max-age=36500d 12h"] {
        assert_eq!(report(age).status, 0, "{age}");
    }
    let old = report("--max-age=1s");
    assert_eq!((old.assert_says("older than --max-age 1s").status, &*old.stdout), (3, ""));
    shop.patch("orders", 3, 5000, b"rot");
    assert_eq!(report("--max-age=1s").assert_says("wrong checksum").status, 1);
}

#[test]
fn metrics_and_json_have_the_same_figures() {
    let shop = Shop::new(18);
    let metrics = pgscan("report", shop.root(), &["shop.public.*", "--prometheus=-"]).stdout;
    let run = shop.json("report", &["shop.public.*"]);
    for (metric, name, field) in [
        ("relation_size_bytes", "orders", "size"),
        ("table_rewritten_size_bytes", "orders", "rewritten_size"),
        ("index_reclaimable_bytes", "orders_pkey", "reclaimable_bytes"),
    ] {
        let (start, label) = (format!("pgscan_{metric}{{"), format!("name=\"{name}\""));
        let line = metrics.lines().find(|it| it.starts_with(&start) && it.contains(&label));
        assert_eq!(line.unwrap().rsplit_once(' ').unwrap().1, run.named(name)[field].to_string());
    }
}

#[test]
fn a_single_file_is_approximate_and_gets_no_sql() {
    let fixture = fixtures::for_major(18);
    let run = as_json("report", &fixture.path("deleted"), &["--min-size=0"]);
    let row = run.assert_equals_server(&fixture, "deleted").assert_says("fillfactor").row();
    let advice = ["approximate", "cause", "action", "sql"].map(|field| &row[field]);
    assert_eq!(json!(advice), json!([true, "deleted_pages", "reindex", null]));
    let script = pgscan("report", &fixture.path("deleted"), &["--min-size=0", "--sql=-"]).stdout;
    assert!(script.lines().all(|line| line.is_empty() || line.starts_with("-- ")), "{script}");
    // The table has the numbers 1 to 200, except every tenth.
    let table = as_json("report", &fixture.path("table"), &[]).row();
    let figures = ["tuple_count", "rewrite_approximate", "approximate"].map(|field| &table[field]);
    assert_eq!(json!(figures), json!([180, true, false]));
}

#[test]
fn one_scan_writes_every_output() {
    let (shop, out) = (Shop::new(17), tempfile::tempdir().unwrap());
    let [saved, script, page] = ["json", "sql", "html"].map(|name| out.path().join(name));
    let args =
        ["--min-size=0", "--json", text(&saved), "--sql", text(&script), "--html", text(&page)];
    let run = pgscan("report", shop.root(), &[&args[..], &["--top=2"]].concat());
    let ranking = run.stdout.split("\n\n").nth(1).unwrap();
    assert!(ranking.lines().nth(3).is_some_and(|it| it.starts_with("... and")), "{ranking}");

    let saved: Value = serde_json::from_slice(&fs::read(saved).unwrap()).unwrap();
    assert_eq!(saved["relations"], shop.json("report", &["--min-size=0"]).json()["relations"]);
    let script = fs::read_to_string(script).unwrap();
    assert!(
        script.contains("\\connect shop\n")
            && script.contains("VACUUM FULL \"public\".\"orders\";")
    );
    let page = fs::read_to_string(page).unwrap().replace("<wbr>", "");
    assert!(page.contains("shop.public.orders_pkey") && page.ends_with("</html>\n"));
    // The page names its cluster, and has no age, which would soon be wrong.
    assert!(page.contains(saved["cluster"]["system_identifier"].as_str().unwrap()));
    assert!(page.contains(&format!("as of {}.", saved["cluster"]["as_of"].as_str().unwrap())));

    let csv = pgscan("report", shop.root(), &["--format=csv"]).stdout;
    let header: Vec<_> = csv.lines().next().unwrap().split(',').collect();
    for field in
        saved["relations"].as_array().unwrap().iter().flat_map(|it| it.as_object().unwrap())
    {
        assert_eq!(header.iter().filter(|name| *name == field.0).count(), 1, "{}", field.0);
    }
}

#[test]
fn unusable_outputs_and_options_are_refused_and_nothing_is_written() {
    let (shop, out) = (Shop::new(18), tempfile::tempdir().unwrap());
    let (file, inside) = (out.path().join("out"), shop.file("orders"));
    let before = fs::read(&inside).unwrap();
    let (archive, segment, saved) =
        (out.path().join("base.tar"), out.path().join("16402.1"), out.path().join("saved"));
    [&archive, &segment, &saved].into_iter().for_each(|it| fs::write(it, &before).unwrap());
    for (args, words) in [
        (&["--json", text(&archive)][..], "only read"),
        (&["--json", text(&segment)], "only read"),
        (&["--baseline", text(&saved), "--html", text(&saved)], "also an input"),
        (&["--sql=-", "--html=-"], "only one of"),
        (&["--sql=-", "--format=json"], "only one of"),
        (&["--sql", text(&file), "--json", text(&file)], "another output"),
        (&["--html", text(&inside)], "only read"),
        (&["--html", text(out.path())], "cannot write"),
        (&["--html", text(&file.join("page"))], "cannot write"),
        (&["--json", text(&file), "no_such_table"], "no relation matches"),
        (&["--baseline", text(&file)], "--baseline"),
        (&["--baseline", text(&inside)], "not pgscan's JSON"),
        (&["--prometheus", text(&inside)], "only read"),
        (&["--max-age=3"], "such as 36h"),
        (&["--max-age=-3h"], "such as 36h"),
        (&["--max-age=1.5d"], "such as 36h"),
        (&["--min-percent=101"], "from 0 to 100"),
    ] {
        pgscan("report", shop.root(), args).assert_could_not_run(words);
    }
    assert!(!file.exists() && fs::read(inside).unwrap() == before);
}

#[test]
fn no_rebuild_is_advised_if_the_table_is_damaged() {
    let shop = Shop::new(18);
    let advice =
        || shop.json("report", &["shop.public.orders_pkey", "--min-size=1", "--min-percent=1"]);
    assert!(advice().row()["sql"].as_str().unwrap().contains("REINDEX"));
    shop.patch("orders", 1, 5000, b"rot");
    assert_eq!(advice().assert_says("no rebuild").row()["sql"], Value::Null);
    fs::remove_file(shop.file("orders")).unwrap();
    assert_eq!(advice().assert_says("no rebuild").row()["sql"], Value::Null);
}

#[test]
fn a_baseline_needs_only_names_and_sizes() {
    let (shop, out) = (Shop::new(18), tempfile::tempdir().unwrap());
    let baseline = out.path().join("last.json");
    let relation = |name: &str, size: Value, reclaimable: Value| {
        json!({"database": "shop", "schema": "public", "name": name, "size": size,
               "reclaimable_bytes": reclaimable, "action": {"from": "a later release"}})
    };
    let relations = [
        relation("orders_pkey", json!(8192.0), json!(0)),
        relation("orders", json!(1 << 30), json!("unknown")),
        relation("customers", json!({"bytes": 1}), Value::Null),
        relation("dropped_since", json!(1), json!(1)),
        json!({}),
    ];
    let earlier =
        json!({"news": [], "cluster": {"system_identifier": "1"}, "relations": relations});
    fs::write(&baseline, earlier.to_string()).unwrap();

    let run = shop.json("report", &["--baseline", text(&baseline)]);
    let (index, table) =
        (run.assert_says("another cluster").named("orders_pkey"), run.named("orders"));
    assert_eq!(index["size_change"], index["size"].as_i64().unwrap() - 8192);
    assert_eq!(index["reclaimable_change"], index["reclaimable_bytes"]);
    assert_eq!(table["size_change"], table["size"].as_i64().unwrap() - (1 << 30));
    assert_eq!(run.named("customers")["size_change"], Value::Null);
    let table = pgscan("report", shop.root(), &["--baseline", text(&baseline)]).stdout;
    let grown = table.split("\n\n").find(|part| part.starts_with("Grown")).unwrap();
    assert_eq!(grown.matches("shop.public.").count(), 1, "{grown}");
}

#[test]
fn the_bloat_of_a_table_counts_for_the_limit_and_the_baseline() {
    let (shop, out) = (Shop::new(18), tempfile::tempdir().unwrap());
    let args = ["shop.public.orders", "--exclude=orders_*", "--min-size=0"];
    let with = |more: &[&str]| pgscan("report", shop.root(), &[&args, more].concat());
    let mut saved = with(&["--format=json"]).json();
    let [indexes, tables] = ["recommended_bytes", "rewrite_recommended_bytes"].map(|field| {
        saved["relations"]
            .as_array()
            .unwrap()
            .iter()
            .filter_map(|it| it[field].as_u64())
            .sum::<u64>()
    });
    assert!(tables > 0);
    for (limit, status) in [(indexes + tables - 1, 3), (indexes + tables, 0)] {
        assert_eq!(with(&["--fail-above", &limit.to_string()]).status, status);
    }

    // In the baseline, the table had the same size and one page less of bloat.
    let mut rows = saved["relations"].as_array_mut().unwrap().iter_mut();
    let bloat = &mut rows.find(|it| it["name"] == "orders").unwrap()["rewrite_reclaimable_bytes"];
    *bloat = json!(bloat.as_u64().unwrap() - 8192);
    let baseline = out.path().join("last.json");
    fs::write(&baseline, saved.to_string()).unwrap();
    let orders = with(&["--format=json", "--baseline", text(&baseline)]).named("orders");
    assert_eq!(json!([orders["size_change"], orders["reclaimable_change"]]), json!([0, 8192]));
    let table = with(&["--baseline", text(&baseline)]).stdout;
    let grown = table.split("\n\n").find(|part| part.starts_with("Grown")).expect(&table);
    assert!(grown.contains("shop.public.orders") && grown.contains("+8"), "{grown}");
}

/// Each file is the JSON that one release wrote for the demo archive. Never change or remove one.
#[test]
fn the_baseline_of_every_release_is_read() {
    let saved: Vec<_> = fs::read_dir(fixtures::path("baselines")).unwrap().collect();
    assert!(!saved.is_empty());
    for path in saved.into_iter().map(|it| it.unwrap().path()) {
        let then: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        let args = ["shop.public.*", "--baseline", text(&path)];
        let run = as_json("report", &fixtures::path("demo.tar.zst"), &args);
        assert_eq!(run.status, 0, "{}", run.stderr);
        for name in ["jobs", "jobs_pkey", "sessions_pkey"] {
            let then = then["relations"].as_array().unwrap().iter().find(|it| it["name"] == name);
            let (then, now) = (then.unwrap(), run.named(name));
            let change = |field| Some(now[field].as_i64()? - then[field].as_i64()?);
            assert!(change("size").is_some());
            assert_eq!(now["size_change"].as_i64(), change("size"), "{name}");
            let bloat = change("reclaimable_bytes").or(change("rewrite_reclaimable_bytes"));
            assert_eq!(now["reclaimable_change"].as_i64(), bloat, "{name}");
        }
        let table = pgscan("report", &fixtures::path("demo.tar.zst"), &args).stdout;
        assert!(
            table.contains(&format!("baseline of {}", then["cluster"]["as_of"].as_str().unwrap()))
        );
    }
}

#[test]
fn a_job_can_overwrite_its_own_baseline_under_any_spelling_of_the_path() {
    let (shop, out) = (Shop::new(18), tempfile::tempdir().unwrap());
    let file = out.path().join("last.json");
    let other_spelling = out.path().join("jobs/../last.json");
    fs::create_dir(out.path().join("jobs")).unwrap();
    for baseline in [&file, &other_spelling] {
        let args = ["-d", "shop", "--baseline", text(baseline), "--json", text(&file)];
        let run = || pgscan("report", shop.root(), &args);
        assert_eq!(run().assert_says("no baseline yet").status, 0);
        let second = run().stdout;
        assert!(second.contains("Nothing grew") && !second.contains("Not in the"), "{second}");
        fs::remove_file(&file).unwrap();
    }
}

#[test]
fn a_baseline_can_have_a_byte_order_mark_or_be_in_utf16() {
    let (index, out) = (fixtures::for_major(18).path("deleted"), tempfile::tempdir().unwrap());
    let baseline = out.path().join("last.json");
    let json = "\u{FEFF}{\"note\": \"café\",\r\n\"relations\": [{\"size\": 8192}]}\r\n";
    let utf16 = |to_bytes: fn(u16) -> [u8; 2]| json.encode_utf16().flat_map(to_bytes).collect();
    let run = |bytes: Vec<u8>| {
        fs::write(&baseline, bytes).unwrap();
        as_json("report", &index, &["--baseline", text(&baseline)])
    };
    for bytes in [json.into(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)] {
        assert_eq!(run(bytes).row()["size_change"], fs::metadata(&index).unwrap().len() - 8192);
    }
    run(b"{\"note\": \"caf\xE9\", \"relations\": []}".into())
        .assert_could_not_run("not valid UTF-8");
}

/// The largest relation of the demo is a table, which must not take the place of the largest index.
#[test]
#[cfg(feature = "zstd")]
fn block_maps_counts_indexes_and_tables_separately() {
    let input = pgscan::Input::open(fixtures::path("demo.tar.zst")).unwrap();
    let options = pgscan::ReportOptions::new().block_maps(1);
    let report = pgscan::Job::new(&input).report(&options).unwrap();
    let has_map = |advice: &pgscan::Advice| {
        advice.index.as_ref().is_some_and(|it| it.map.is_some())
            || advice.rewrite.as_ref().is_some_and(|it| it.map.is_some())
    };
    let mapped = report.rows.iter().filter(|row| row.figures.as_ref().is_some_and(has_map));
    let names: Vec<_> = mapped.map(|row| row.subject.to_string()).collect();
    assert_eq!(names, ["shop.public.jobs_task_idx", "shop.public.jobs"]);
}
