//! Compares the check of a WAL archive with `pg_waldump`, and with only decompressing the archive.
//!
//! The backup is of an empty cluster, so nearly all the work is in the WAL after it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use lab::cache::State;
use lab::{Goal, Lab, Sample, process};
use serde_json::Value;
use testkit::process::sh;
use testkit::{Cluster, Installation};

use super::replay::{insert, small_records};

const MAJOR: u32 = 18;
const MAX_MEBIBYTES: f64 = 64.0;
const SEGMENT_MEBIBYTES: usize = 16;
const TABLE: &str = "CREATE TABLE orders (id bigint, customer int, receipt text);
                     CREATE UNIQUE INDEX ON orders (id); CREATE INDEX ON orders (customer);";

pub fn speed(lab: &Lab) {
    let rows = lab.size(2000, 0, 500_000);
    // After each checkpoint, the first change to a page logs its image.
    let with_images = (0..lab.size(1, 0, 9)).map(|round| {
        format!("CHECKPOINT; UPDATE orders SET customer = customer + 1 WHERE id % 20 = {round};")
    });
    let with_images = format!("{}; {}", insert(1, 4 * rows), with_images.collect::<String>());
    for (name, work) in
        [("small records", small_records(rows, lab.size(1, 0, 12))), ("page images", with_images)]
    {
        let Some(home) = prepare(lab, &format!("{rows}-{}", &name[..4]), &work) else { return };
        if !home.join("plain").exists() {
            sh(&home, "mkdir part; zstd -qd --output-dir-flat part zstd/*; mv part plain");
        }
        let [plain, zstd] = ["plain", "zstd"].map(|form| segments(&home.join(form)));
        let case = format!("recoverable, speed, {} MiB of {name}", plain.len() * SEGMENT_MEBIBYTES);

        let mut trial = State::Cached.trial(format!("{case}, plain"), &plain);
        trial.cell("pg_waldump --quiet", || {
            let mut waldump = Installation::find(MAJOR).unwrap().command("pg_waldump");
            process::time(waldump.arg("--quiet").args([&plain[0], &plain[plain.len() - 1]])).0
        });
        trial.cell("verify", || verify(&home, "plain")).against("pg_waldump", Goal::Speed(2.0));
        lab.run(trial);

        let mut trial = State::Cached.trial(format!("{case}, zstd"), &zstd);
        trial.cell("zstd -t on two threads", || super::only_decompress(&zstd));
        trial.cell("verify", || verify(&home, "zstd")).against("zstd", Goal::Time(1.3));
        lab.run(trial);
    }
}

pub fn memory(lab: &Lab) {
    let peak = |count: u64| {
        let work = format!(
            "SELECT count(pg_logical_emit_message(true, '', repeat(md5(n::text), 320)))
             FROM generate_series(1, {count}) n"
        );
        let home = prepare(lab, &format!("{count}-messages"), &work)?;
        let mebibytes = segments(&home.join("zstd")).len() * SEGMENT_MEBIBYTES;
        let peak = lab.peak(&command(&home, "zstd"), check(&home));
        Some((format!("verify, {mebibytes} MiB of WAL with zstd"), peak))
    };
    let counts = lab.size(&[10][..], &[], &[210_000, 2_100_000]);
    lab.peaks("recoverable, memory", MAX_MEBIBYTES, counts.iter().copied().filter_map(peak));
}

/// Returns the directory that holds `backup`, its archive `zstd`, and the start of the last record in
/// `last_record`.
fn prepare(lab: &Lab, name: &str, work: &str) -> Option<PathBuf> {
    if !testkit::process::exists("zstd") {
        lab.skip("recoverable", "zstd is not installed");
        return None;
    }
    let home = lab.directory(&format!("{name}-archive"));
    if home.join("last_record").exists() {
        return Some(home);
    }
    sh(&home, "rm -rf ./*; mkdir zstd");
    let cluster = Cluster::builder(MAJOR)
        .persistent(&home)
        .setting("shared_buffers", lab.size("16MB", "", "1GB"))
        .setting("max_wal_size", "4GB")
        .setting("archive_mode", "on")
        .setting("archive_command", "case %f in *.backup) ;; *) zstd -q %p -o ../zstd/%f.zst; esac")
        .start();
    sh(&home, "chown --reference=data . zstd");
    let mut backup = cluster.client("pg_basebackup");
    _ = process::time(
        backup.args(["--checkpoint=fast", "--no-sync", "-D"]).arg(home.join("backup")),
    );
    // A switch record has only a header.
    let script =
        format!("{TABLE} {work}; SELECT it - 24, pg_walfile_name(it) FROM pg_switch_wal() it");
    let rows = cluster.sql(&script);
    let (last_record, last_segment) = rows.lines().last()?.split_once('|')?;
    cluster.wait_until(&format!("last_archived_wal = '{last_segment}' FROM pg_stat_archiver"));
    drop(cluster);
    sh(
        &home,
        &format!("rm -r data; ls zstd/* | awk '$0 > \"zstd/{last_segment}.zst\"' | xargs -r rm"),
    );
    fs::write(home.join("last_record"), last_record).unwrap();
    Some(home)
}

fn segments(directory: &Path) -> Vec<PathBuf> {
    let mut paths = Vec::from_iter(fs::read_dir(directory).unwrap().map(|it| it.unwrap().path()));
    paths.sort();
    paths
}

fn command(home: &Path, form: &str) -> Command {
    let mut verify = super::pgscan("verify", home.join("backup"));
    verify.arg("--wal-dir").arg(home.join(form));
    verify
}

fn check(home: &Path) -> impl Fn(&Value) + use<> {
    let expected = fs::read_to_string(home.join("last_record")).unwrap();
    move |document| assert_eq!(document["recoverable"]["to_lsn"], expected)
}

fn verify(home: &Path, form: &str) -> Sample {
    process::checked(command(home, form), check(home))
}
