//! The output formats, and the values that options accept.

use std::collections::HashMap;
use std::process::Command;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use testkit::fixtures;
use testkit::runner::Run;

use crate::support::{PGSCAN, json, methods, plain};

#[test]
fn json_describes_the_cluster_as_pg_controldata_does() {
    for fixture in fixtures::all() {
        let document = json(&fixture.path("ordered"), &[]).json();
        let control = |label: &str| &fixture.controldata[label];
        // Such as "Sat Jan 31 02:00:07 2026".
        let time: Vec<_> = control("Time of latest checkpoint").split_whitespace().collect();
        let month = "JanFebMarAprMayJunJulAugSepOctNovDec".find(time[1]).unwrap() / 3 + 1;
        let expected = json!({
            "version": fixture.major,
            "system_identifier": control("Database system identifier"),
            "as_of": format!("{}-{month:02}-{:0>2}T{}Z", time[4], time[2], time[3]),
            "state": control("Database cluster state"),
            "consistent": true,
            "checksums": fixture.has_checksums(),
            "replayed_to": null,
            "backup": null,
        });
        assert_eq!(document["cluster"], expected);
        assert_eq!(document["warnings"], json!([]));
        assert_eq!(document["pgscan_version"], env!("CARGO_PKG_VERSION"));

        let row = document["relations"][0].as_object().unwrap();
        assert_eq!(row["path"], json!(fixture.relation("ordered").path));
        assert_eq!([&row["kind"], &row["access_method"], &row["status"]], ["index", "btree", "ok"]);
        for unknown in
            "database schema name table parent toast_of tablespace valid reason".split(' ')
        {
            assert_eq!(row[unknown], Value::Null);
        }
    }
}

/// Parses printed values, so that they can be compared with the server's.
fn as_row<'a>(cells: impl Iterator<Item = (&'a str, &'a str)>, nan: &str) -> Value {
    let value = |text: &str| match text {
        _ if text == nan => Value::Null,
        _ => serde_json::from_str(text).unwrap_or_else(|_| text.into()),
    };
    cells.map(|(name, text)| (name, value(text))).collect()
}

#[test]
fn the_table_and_csv_hold_the_servers_figures() {
    let fixture = fixtures::for_major(18);
    let mut headers = Vec::new();
    for name in ["random", "empty", "hash"] {
        let (path, server) = (fixture.path(name), fixture.relation(name));
        let table = plain(&path, &[]).stdout;
        let lines = table.lines().skip(1).map(|line| line.trim().split_once(' ').unwrap());
        let row = as_row(lines.map(|(name, text)| (name, text.trim())), "NaN");
        assert!(server.differences(&row).is_empty(), "{table}");

        let text = plain(&path, &["--format", "csv"]).stdout;
        let mut reader = csv::Reader::from_reader(text.as_bytes());
        let header = reader.headers().unwrap().clone();
        let records: Vec<_> = reader.records().map(Result::unwrap).collect();
        let row = as_row(header.iter().zip(&records[0]), "");
        assert!(records.len() == 1 && server.differences(&row).is_empty(), "{text}");
        assert!(
            json(&path, &[]).row().as_object().unwrap().keys().all(|key| row.get(key).is_some())
        );
        headers.push(header);
    }
    assert_eq!(headers[0], headers[2]);
}

#[test]
fn io_stats_follow_the_table() {
    let fixture = fixtures::for_major(18);
    let blocks = fixture.relation("random").count("index_size") / 8192;
    let args = ["--io-stats", "--io-method", "sync", "--io-combine-limit", "32 KiB"];
    let table = plain(&fixture.path("random"), &args).stdout;
    let lines = table.lines().filter_map(|line| line.trim().split_once(' '));
    let values: HashMap<_, _> = lines.map(|(name, value)| (name, value.trim())).collect();
    assert_eq!(values["blocks"], blocks.to_string());
    assert_eq!(values["reads"], blocks.div_ceil(4).to_string());
}

#[test]
fn values_from_a_list_can_be_in_any_letter_case() {
    let fixture = fixtures::for_major(18);
    let path = fixture.path("random");
    let args = ["--format", "JSON", "--checksums", "On", "--wal", "FALSE", "--io-method", "Worker"];
    let run = plain(&path, &args);
    assert_eq!(run.assert_equals_server(&fixture, "random").json()["io"]["method"], "worker");

    let has_io_uring = methods().contains(&"io_uring");
    for spelling in ["io-uring", "IO_URING"] {
        let run = json(&path, &["--io-method", spelling]);
        if has_io_uring {
            assert_eq!(run.json()["io"]["method"], "io_uring");
        } else {
            run.assert_could_not_run("io_uring is not available");
        }
    }

    let script = Run::of(Command::new(PGSCAN).args(["completions", "PowerShell"])).stdout;
    assert!(script.contains("Register-ArgumentCompleter"), "{script}");
}

#[test]
fn sizes_and_rates_can_have_their_units_written_out() {
    let fixture = fixtures::for_major(18);
    let blocks = fixture.relation("random").count("index_size") / 8192;
    for limit in ["2 blocks", "16384 bytes"] {
        let args = ["--io-combine-limit", limit, "--max-rate", "50MB/s", "--io-method", "sync"];
        assert_eq!(json(&fixture.path("random"), &args).json()["io"]["reads"], blocks.div_ceil(2));
    }
}

#[test]
fn bad_options_are_refused() {
    let path = fixtures::for_major(18).path("ordered");
    for args in [
        ["--io-combine-limit", "0"],
        ["--io-combine-limit", "129"],
        ["--io-combine-limit", "2MB"],
        ["--io-combine-limit", "4kB"],
        ["--io-concurrency", "0"],
        ["--io-method", "mmap"],
        ["--jobs", "0"],
        ["--pg-version", "new"],
        ["--max-rate", "50"],
    ] {
        plain(&path, &args).assert_could_not_run(args[0]);
    }
}

/// This checks only a lower bound on the time, so a busy machine cannot make it fail.
#[test]
fn max_rate_slows_the_scan() {
    let fixture = fixtures::for_major(18);
    let began = Instant::now();
    json(&fixture.path("random"), &["--max-rate", "256kB", "--io-combine-limit", "1"])
        .assert_equals_server(&fixture, "random");
    assert!(began.elapsed() > Duration::from_millis(200));
}
