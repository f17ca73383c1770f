//! Compares `verify` with `pg_verifybackup` and `pg_amcheck`.

use std::fs;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::process::Command;

use lab::cache::State;
use lab::process::{self, checked};
use lab::{Goal, Lab, Relation, Server};
use serde_json::Value;

use crate::MAX_MEBIBYTES;

const MANIFEST_MEBIBYTES: f64 = 256.0;
const TABLES: &str = "postgres.public.*";

/// Panics unless these checks have passed.
fn passes(checks: &'static [&str]) -> impl Fn(&Value) + Copy {
    move |document| {
        for check in checks {
            assert_eq!(document["checks"][check]["result"], "passed", "{}", document["checks"]);
        }
    }
}

pub fn measure(lab: &Lab) {
    let (rows, server) = (lab.size(5000, 0, 5_000_000), lab.start_server("verify"));
    // A table like pgbench's, and one with a key in no order, few distinct values, and text.
    server.build(
        "accounts",
        &format!(
            "CREATE TABLE accounts AS SELECT k, 0 AS balance, ''::char(84) AS filler
                 FROM generate_series(1, {rows}) k;
             ALTER TABLE accounts ADD PRIMARY KEY (k)"
        ),
    );
    server.build(
        "orders",
        &format!(
            "CREATE TABLE orders AS SELECT hashint4(k)::bigint AS k, k % 1000 AS customer, md5(k::text) AS code
                 FROM generate_series(1, {rows} / 2) k;
             CREATE INDEX ON orders (k); CREATE INDEX ON orders (customer); CREATE INDEX ON orders (code)"
        ),
    );
    server.sql("CREATE EXTENSION IF NOT EXISTS amcheck");
    let backup = base_backup(lab, &server);
    if lab.wants("verify a backup") {
        against_pg_verifybackup(lab, &server, &backup);
    }
    if lab.wants("verify deeply") {
        against_pg_amcheck(lab, &server);
    }
    if lab.wants("verify a long manifest") {
        long_manifest(lab, &server, &backup);
    }
}

/// Takes a base backup, which is kept between runs.
fn base_backup(lab: &Lab, server: &Server) -> PathBuf {
    let path = lab.directory("verify-backup").join("data");
    if !path.exists() {
        server.cluster().set("wal_level", "replica");
        server.cluster().set("max_wal_senders", "2");
        server.restart();
        copy(&server.cluster().base_backup(&[]).path, &path);
    }
    path
}

fn copy(from: &Path, to: &Path) {
    fs::create_dir_all(to.parent().expect("it has a parent")).expect("cannot make a directory");
    _ = process::time(Command::new("cp").arg("-aT").arg(from).arg(to));
}

/// `pg_amcheck` needs a running server, so pgscan gets a copy that was made while it was stopped.
pub fn stopped_copy(lab: &Lab, server: &Server, name: &str) -> PathBuf {
    let stopped = lab.directory(name).join("data");
    if !stopped.exists() {
        server.cluster().stop();
        copy(&server.data_dir(), &stopped);
        server.cluster().start();
    }
    stopped
}

fn against_pg_verifybackup(lab: &Lab, server: &Server, backup: &Path) {
    let mut peer = server.cluster().installation().command("pg_verifybackup");
    peer.arg("--no-parse-wal").arg(backup);
    let files = crate::files("list", backup, TABLES);
    let mut trial = State::Cached.trial("verify a backup", &files);
    trial.cell("pg_verifybackup -n", || process::time(&mut peer).0);
    let check = passes(&["manifest", "page_checksums", "structure"]);
    let run = || checked(lab::pgscan!("verify", backup, ""), check);
    trial.cell("pgscan verify", run).against("pg_verifybackup", Goal::Speed(2.0));
    lab.run(trial);
}

fn against_pg_amcheck(lab: &Lab, server: &Server) {
    let largest = Relation::segments(&server.path("accounts"));
    let largest: u64 = largest.iter().map(|it| fs::metadata(it).expect("no table").len()).sum();
    let stopped = stopped_copy(lab, server, "verify-stopped");
    let mut peer = server.cluster().client("pg_amcheck");
    peer.args(["--heapallindexed", "--parent-check", "-j2", "postgres"]);
    let files = [
        crate::files("list", &stopped, TABLES),
        crate::files("list", &server.data_dir(), &format!("{TABLES} --wal off")),
    ];
    let (files, check) = (files.concat(), passes(&["page_checksums", "structure", "deep"]));
    let deep = || lab::pgscan!("verify", &stopped, "-d postgres --deep -j2");

    let mut trial = State::Cached.trial("verify deeply", &files);
    trial.cell("pg_amcheck -j2", || process::time(&mut peer).0);
    trial
        .cell("pgscan verify --deep", || checked(deep(), check))
        .against("pg_amcheck", Goal::Speed(3.0));
    lab.run(trial);
    let limit = MAX_MEBIBYTES + 0.005 * largest as f64 / f64::from(1 << 20);
    lab.peaks("verify deeply", limit, [("pgscan verify --deep".into(), lab.peak(&deep(), check))]);
}

/// Adds empty files to a copy of the backup, and lists them in its manifest.
fn long_manifest(lab: &Lab, server: &Server, backup: &Path) {
    const FILES_PER_FOLDER: u64 = 10_000;
    let (count, root) =
        (lab.size(1000, 0, 1_000_000), lab.directory("verify-manifest").join("data"));
    let (path, done) = (root.join("backup_manifest"), root.with_extension("done"));
    if !done.exists() {
        copy(backup, &root);
        let old = fs::read_to_string(&path).expect("the backup has no manifest");
        let (head, rest) = old.split_once("\"Files\": [\n").expect("it lists no files");
        let (rest, _) = rest.split_once("\"Manifest-Checksum\"").expect("it has no checksum");
        let mut manifest =
            BufWriter::new(fs::File::create(&path).expect("cannot write the manifest"));
        let mut write =
            |text: &str| manifest.write_all(text.as_bytes()).expect("cannot write the manifest");
        write(&format!("{head}\"Files\": [\n"));
        for number in 0..count {
            let folder = format!("extra/{}", 100_000 + number / FILES_PER_FOLDER);
            if number % FILES_PER_FOLDER == 0 {
                fs::create_dir_all(root.join(&folder)).expect("cannot make a directory");
            }
            let name = format!("{folder}/{}", 10_000_000 + number);
            fs::write(root.join(&name), "").expect("cannot make a file");
            write(&format!(
                "{{ \"Path\": \"{name}\", \"Size\": 0, \"Last-Modified\": \"2026-01-01 00:00:00 GMT\", \
                 \"Checksum-Algorithm\": \"CRC32C\", \"Checksum\": \"00000000\" }},\n"
            ));
        }
        write(rest);
        manifest.flush().expect("cannot write the manifest");
        let sum = process::time(Command::new("sha256sum").arg(&path)).1.stdout;
        let end = format!("\"Manifest-Checksum\": \"{}\"}}\n", String::from_utf8_lossy(&sum[..64]));
        manifest
            .write_all(end.as_bytes())
            .and_then(|()| manifest.flush())
            .expect("cannot write the manifest");
        _ = process::time(
            server.cluster().installation().command("pg_verifybackup").arg("-n").arg(&root),
        );
        fs::write(done, "").expect("cannot make a file");
    }
    let peak = lab.peak(&lab::pgscan!("verify", &root, ""), passes(&["manifest"]));
    let name = format!("{} files", lab::short(count));
    lab.peaks("verify a long manifest", MANIFEST_MEBIBYTES, [(name, peak)]);
}
