//! Damages a stopped cluster, and compares `verify` with `pg_checksums` and amcheck. Each fault has
//! its own table, so one run of `verify` covers all of them.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use fastrand::Rng;
use serde_json::Value;
use testkit::Cluster;
use testkit::hot_backup::{Backup, HotCopy};

use super::faults::{self, Depth, Fault, TableFiles};
use super::{VerifyRun, checksum_settings, rounds, table_of};

const RANDOM_FLIPS: usize = 24;
/// On every version, PostgreSQL's tools must reject at least this many of the listed faults.
const MIN_REJECTED: usize = 30;

crate::test_each_major!(finds_what_the_server_finds: pg13 13, pg14 14, pg15 15, pg16 16, pg17 17, pg18 18, pg19 19);

fn finds_what_the_server_finds(major: u32) {
    let mut rng = crate::rng(major);
    for checksums in checksum_settings(major.is_multiple_of(2)) {
        damage_and_compare(major, checksums, &mut rng);
    }
}

fn damage_and_compare(major: u32, checksums: bool, rng: &mut Rng) {
    let mut listed = faults::all();
    listed.retain(|fault| checksums || fault.depth != Depth::Checksum);
    // The last tables are left undamaged. There is one for each kind of index.
    let mut sound: Vec<_> = listed.iter().map(|fault| fault.index).collect();
    sound.sort_unstable();
    sound.dedup();
    let flipped = [faults::BTREE, faults::LISTS, faults::TEXT].into_iter().cycle();
    let indexes =
        listed.iter().map(|fault| fault.index).chain(flipped.take(RANDOM_FLIPS * rounds()));
    let indexes: Vec<_> = indexes.chain(sound.iter().copied()).collect();

    let mut cluster = Cluster::builder(major).checksums(checksums).start();
    let mut tables = build(&mut cluster, &indexes, rng);
    tables.truncate(indexes.len() - sound.len());
    let damage = |(number, files): (usize, &mut TableFiles)| match listed.get(number) {
        Some(Fault { name, apply, .. }) => {
            apply(files);
            name.to_string()
        }
        None => faults::flip_random_bit(files),
    };
    let names: Vec<_> = tables.iter_mut().enumerate().map(damage).collect();

    let [default, deep] =
        [&[][..], &["--deep"]].map(|args| VerifyRun::of(cluster.data_dir(), args));
    let bad_checksums = if checksums { pg_checksums(&cluster) } else { String::new() };
    cluster.start();
    let (mut failures, mut rejected) = (Vec::new(), 0);
    if major == 18 {
        let in_backup = verify_a_backup(&cluster);
        let is_missed = |row: &&Value| in_backup.problems_of(table_of(row)).is_empty();
        failures
            .extend(deep.damaged().filter(is_missed).map(|row| format!("not in a backup: {row}")));
    }
    for (number, (files, name)) in tables.iter().zip(&names).enumerate() {
        let table = format!("t{number}");
        let is_named = |file: &Path| bad_checksums.contains(&format!("{}\"", file.display()));
        let verdict = match is_named(&files.table) || is_named(&files.index) {
            true => Some("pg_checksums".to_owned()),
            false => amcheck(&cluster, &table, indexes[number]),
        };
        rejected += usize::from(verdict.is_some() && number < listed.len());
        if let Some(verdict) = verdict.filter(|_| deep.problems_of(&table).is_empty()) {
            failures.push(format!(
                "{name} of {}: passed, but the server says {verdict}",
                indexes[number]
            ));
        }
        if let Some(fault) = listed.get(number) {
            let found = if fault.depth == Depth::Deep { &deep } else { &default };
            let problems = found.problems_of(&table);
            if deep.problems_of(&table).is_empty()
                || !problems.iter().any(|it| it["kind"] == fault.kind)
            {
                failures.push(format!(
                    "{name}: no problem of kind {}: {:?}",
                    fault.kind,
                    problems.first()
                ));
            }
        }
    }
    let was_damaged =
        |name: &str| name[1..].parse().is_ok_and(|number: usize| number < tables.len());
    let false_alarms =
        deep.damaged().chain(default.damaged()).filter(|row| !was_damaged(table_of(row)));
    failures.extend(false_alarms.map(|row| format!("false alarm: {row}")));
    for (number, index) in indexes.iter().enumerate().skip(tables.len()) {
        let complaint = amcheck(&cluster, &format!("t{number}"), index);
        assert_eq!(complaint, None, "amcheck rejects an undamaged table");
    }
    assert!(failures.is_empty(), "checksums {checksums}: {failures:#?}");
    assert!(rejected >= MIN_REJECTED, "the server rejects only {rejected} faults");
    assert_eq!((default.status, default.check("structure")), (1, "failed"));
    assert_eq!([default.check("deep"), deep.check("deep")], ["not_checked", "failed"]);
    assert_eq!(default.check("page_checksums"), if checksums { "failed" } else { "not_checked" });
    println!(
        "checksums {checksums}: all {} faults found; the server finds {rejected}",
        listed.len()
    );
}

/// Takes a backup during which a new table is written, and runs `verify --deep` on it.
fn verify_a_backup(cluster: &Cluster) -> VerifyRun {
    let backup = Backup::start(cluster);
    let copy = HotCopy::of_files(cluster);
    cluster.sql("CREATE TABLE busy (k int[]); CREATE INDEX ON busy USING gin (k); INSERT INTO busy VALUES ('{1}')");
    copy.add_label(&backup.stop());
    copy.add_wal(cluster);
    VerifyRun::of(&copy.path, &["--deep"])
}

/// Creates a table for each index definition, and stops the server.
fn build(cluster: &mut Cluster, indexes: &[&str], rng: &mut Rng) -> Vec<TableFiles> {
    let for_each = |script: &str| -> String {
        let one = |(number, index)| {
            script.replace("{t}", &format!("t{number}")).replace("{index}", index)
        };
        indexes.iter().copied().enumerate().map(one).collect()
    };
    cluster.sql("CREATE EXTENSION amcheck");
    let paths = cluster.sql(&for_each(&format!(
        "{} CREATE SEQUENCE {{t}}_s; SELECT pg_relation_filepath('{{t}}' || suffix)
         FROM unnest(ARRAY['', '_i', '_s']) suffix;",
        faults::FIRST_ROWS
    )));
    cluster.sql("CHECKPOINT");
    let paths: Vec<PathBuf> = paths.lines().map(|path| cluster.data_dir().join(path)).collect();
    let files = |[table, index, sequence]: [PathBuf; 3]| TableFiles {
        old_index: fs::read(&index).unwrap(),
        old_table: fs::read(&table).unwrap(),
        table,
        index,
        sequence,
        rng: rng.fork(),
    };
    let tables = paths.as_chunks().0.iter().cloned().map(files).collect();
    cluster.sql(&for_each(faults::LATER_ROWS));
    cluster.stop();
    tables
}

/// Runs `pg_checksums` and returns its messages, which name the files with bad pages.
fn pg_checksums(cluster: &Cluster) -> String {
    if !cluster.installation().has_or_skips("pg_checksums") {
        return String::new();
    }
    let mut command = cluster.installation().command("pg_checksums");
    let output = command.arg("--check").arg(cluster.data_dir()).output().unwrap();
    assert!(!output.status.success(), "pg_checksums found no damage");
    String::from_utf8(output.stderr).unwrap()
}

/// Runs amcheck on a table and its index. Returns its error or finding, if there is one.
fn amcheck(cluster: &Cluster, table: &str, index: &str) -> Option<String> {
    let mut psql = cluster.client("psql");
    psql.args(["-XAtq", "--set=ON_ERROR_STOP=1", "-c", "SET statement_timeout = '10s'"]);
    if cluster.installation().major() >= 14 {
        psql.args(["-c", &format!("SELECT msg FROM verify_heapam('{table}') LIMIT 1")]);
    }
    if !index.starts_with("USING") {
        psql.args(["-c", &format!("SELECT bt_index_parent_check('{table}_i', true)")]);
    }
    let output = psql.output().unwrap();
    let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).trim().to_owned();
    // A damaged page can crash the server, which then restarts.
    let deadline = Instant::now() + Duration::from_secs(60);
    while output.status.code() == Some(2)
        && !cluster.client("psql").args(["-Xc", "SELECT"]).output().unwrap().status.success()
    {
        assert!(Instant::now() < deadline, "the server did not restart: {said}");
        std::thread::sleep(Duration::from_millis(50));
    }
    (!said.is_empty()).then_some(said)
}
