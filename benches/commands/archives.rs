//! Compares reading an archive with reading its directory, and with only decompressing it.

use std::path::{Path, PathBuf};
use std::process::Command;

use lab::cache::State;
use lab::process::{self, checked};
use lab::{Goal, Lab};
use serde_json::Value;

/// Each compression program, and the name of its archive.
const COMPRESSIONS: [(&str, &str); 2] = [("zstd", "copy.tar.zst"), ("gzip", "copy.tar.gz")];

pub fn measure(lab: &Lab) {
    if !testkit::process::exists("zstd") {
        return lab.skip("archives", "zstd is not installed");
    }
    let rows = lab.size(5000, 0, 3_000_000);
    let [small, large] = [rows / 10, rows].map(|rows| prepare(lab, rows));
    let (directory, tar) = (large.join("data"), large.join("copy.tar"));

    let mut files = crate::files("list", &directory, "postgres.public.*");
    files.push(tar.clone());
    let mut trial = State::Cached.trial("archives, not compressed", &files);
    for command in ["index", "table", "verify", "report"] {
        let peer = format!("{command}, directory");
        trial.cell(&peer, on(command, &directory, &large)).against(&peer, None);
        trial
            .cell(format!("{command}, tar"), on(command, &tar, &large))
            .against(&peer, Goal::Time(1.1));
    }
    lab.run(trial);

    for (program, archive) in COMPRESSIONS {
        let files = [large.join(archive)];
        let mut trial = State::Cached.trial(format!("archives, {program}"), &files);
        trial.cell(format!("{program} -t"), || {
            process::time(Command::new(program).arg("-t").arg(&files[0])).0
        });
        for command in ["verify", "report"] {
            trial.cell(command, on(command, &files[0], &large)).against(program, Goal::Time(2.3));
        }
        lab.run(trial);
    }
    let peak = |home: &Path| {
        lab.peak(&lab::pgscan!("report", home.join("copy.tar.zst"), ""), check("report", home))
    };
    let peaks = [("report, zstd".into(), peak(&large)), ("a tenth of it".into(), peak(&small))];
    lab.peaks("archives", crate::MAX_MEBIBYTES, peaks);
}

/// Returns the directory that holds `data` and its archives.
pub fn prepare(lab: &Lab, rows: u64) -> PathBuf {
    let name = format!("{rows}-archived");
    let home = lab.directory(&name);
    if !home.join("copy.tar.gz").exists() {
        lab.start_server(&name).build(
            "orders",
            &format!(
                "CREATE TABLE orders AS
                     SELECT n::bigint AS id, (random() * {rows} / 10)::int AS customer,
                         timestamp '2026-01-01' + n * interval '1 s' AS placed,
                         (ARRAY['new', 'paid', 'sent'])[n % 3 + 1] AS state, md5(n::text) AS receipt,
                         'Leave it with the neighbour at number ' || n % 200 AS note
                     FROM generate_series(1, {rows}) n;
                 CREATE UNIQUE INDEX ON orders (id); CREATE INDEX ON orders (customer, placed)"
            ),
        );
        testkit::process::sh(&home, crate::TRIM_WAL);
        let script = "tar cf copy.tar data; zstd -qf copy.tar; gzip -1 <copy.tar >part
                      sync part copy.tar*; mv part copy.tar.gz";
        testkit::process::sh(&home, script);
    }
    home
}

pub fn on(command: &'static str, path: &Path, home: &Path) -> impl FnMut() -> lab::Sample + use<> {
    let (path, check) = (path.to_owned(), check(command, home));
    move || checked(lab::pgscan!(command, &path, ""), &check)
}

/// Checks that an archive gives the same figures as its directory.
fn check(command: &str, home: &Path) -> impl Fn(&Value) + use<> {
    let (_, expected) = process::time_json(&mut lab::pgscan!(command, home.join("data"), ""));
    move |document| assert!(document["relations"] == expected["relations"], "the answers differ")
}
