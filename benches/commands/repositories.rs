//! Compares reading a pgBackRest repository with restoring it and with only decompressing it. It
//! also measures the cost of latency in S3.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use lab::cache::State;
use lab::{Goal, Lab, Sample, process};
use serde_json::Value;
use testkit::Cluster;

/// The newest version that Debian 12's pgBackRest 2.45 supports.
pub const MAJOR: u32 = 15;
const MAX_MEBIBYTES: f64 = 256.0;
const INDEX: &str = "postgres.public.orders_receipt";
const LEAF_PAGES: &str = "SELECT sum((pgstatindex(c.oid::regclass)).leaf_pages) FROM pg_class c
                          WHERE relkind = 'i' AND relnamespace = 'public'::regnamespace";

pub fn pgbackrest(lab: &Lab) {
    let Some(home) = repository(lab, 1) else { return };
    beside_its_peers(lab, &home);
    bytes_of_one_index(lab, &home);
    lab.peaks("repositories", MAX_MEBIBYTES, [("report, pgBackRest".into(), peak(lab, &home))]);
}

pub fn s3(lab: &Lab) {
    let Some(home) = repository(lab, 1) else { return };
    with_latency(lab, &home, "data", "a data directory");
    with_latency(lab, &home, "repository", "pgBackRest");
}

pub fn tenfold(lab: &Lab) {
    let Some(home) = repository(lab, lab.size(1, 10, 10)) else { return };
    let peaks = [("report, pgBackRest".into(), peak(lab, &home))];
    lab.peaks("repositories, ten times the size", MAX_MEBIBYTES, peaks);
}

/// Returns the home of a large cluster and its repository. The cluster has that many `databases`
/// with the same contents.
pub fn repository(lab: &Lab, databases: u64) -> Option<PathBuf> {
    let rows = lab.size(5000, 0, 9_000_000);
    let mut script = large_script(rows);
    for copy in 1..databases {
        script += &format!("; CREATE DATABASE copy{copy} TEMPLATE postgres STRATEGY file_copy");
    }
    prepare(lab, &format!("{rows}-{databases}"), &script, databases, "")
}

/// Makes one table of `rows` rows with three indexes.
pub fn large_script(rows: u64) -> String {
    format!(
        "DROP TABLE IF EXISTS orders; SET maintenance_work_mem = '1GB';
         CREATE TABLE orders AS
             SELECT n::bigint AS id, (random() * {rows} / 10)::int AS customer,
                 timestamp '2026-01-01' + n * interval '1 s' AS placed, md5(n::text) AS receipt,
                 'Leave it with the neighbour at number ' || n % 200 AS note
             FROM generate_series(1, {rows}) n;
         CREATE UNIQUE INDEX ON orders (id); CREATE INDEX ON orders (customer, placed);
         CREATE INDEX orders_receipt ON orders (receipt); VACUUM (FREEZE, ANALYZE) orders"
    )
}

fn peak(lab: &Lab, home: &Path) -> f64 {
    lab.peak(&lab::pgscan!("report", home.join("repository"), ""), check(home))
}

/// A shell in `home` under the server's account, where `pgbackrest` knows the repository.
pub fn shell(home: &Path, script: &str) -> Command {
    let mut shell = testkit::Installation::find(MAJOR).unwrap().command("/bin/bash");
    shell
        .args(["-euc", script])
        .current_dir(home)
        .env("PGBACKREST_CONFIG", home.join("data/pgbackrest.conf"));
    shell
}

/// Returns the directory that holds `data`, `repository`, and the server's answer in `leaf_pages`.
/// `script` fills that many `databases` alike, and `options` are those of `pgbackrest backup`.
pub fn prepare(
    lab: &Lab,
    name: &str,
    script: &str,
    databases: u64,
    options: &str,
) -> Option<PathBuf> {
    if !["pgbackrest", "zstd"].into_iter().all(testkit::process::exists) {
        lab.skip("repositories", "pgbackrest or zstd is not installed");
        return None;
    }
    let home = lab.directory(&format!("{name}-pgbackrest"));
    if home.join("leaf_pages").exists() {
        return Some(home);
    }
    let mut cluster = Cluster::builder(MAJOR)
        .persistent(&home)
        .setting("wal_level", "minimal")
        .setting("max_wal_senders", "0")
        .start();
    cluster.sql(&format!("CREATE EXTENSION IF NOT EXISTS pgstattuple; {script}"));
    let (socket, path) = (cluster.sql("SHOW unix_socket_directories"), home.display());
    let settings = format!(
        "[global]\nrepo1-path={path}/repository\nlock-path={path}/repository/lock\nlog-level-file=off\nstart-fast=y\n\
         spool-path={path}/repository/spool\ncompress-type=zst\nprocess-max=2\nrepo1-retention-full=1\n\
         [shop]\npg1-path={path}/data\npg1-socket-path={socket}\npg1-user=postgres\n"
    );
    fs::write(home.join("data/pgbackrest.conf"), settings).unwrap();
    let mut chown = Command::new("chown");
    _ = process::time(chown.arg("--reference=data").arg(".").current_dir(&home));
    cluster.stop();
    cluster.reset("wal_level");
    cluster.set("archive_mode", "on");
    cluster.set(
        "archive_command",
        &format!("pgbackrest --config={path}/data/pgbackrest.conf --stanza=shop archive-push %p"),
    );
    cluster.start();
    _ = process::time(&mut shell(
        &home,
        &format!(
            "pgbackrest --stanza=shop stanza-create; pgbackrest --stanza=shop backup --type=full {options}"
        ),
    ));
    let leaf_pages = databases * cluster.sql(LEAF_PAGES).parse::<u64>().unwrap();
    fs::write(home.join("leaf_pages"), leaf_pages.to_string()).unwrap();
    Some(home)
}

/// Checks that the indexes have as many leaf pages as the server counted.
pub fn check(home: &Path) -> impl Fn(&Value) + use<> {
    let expected: u64 = fs::read_to_string(home.join("leaf_pages")).unwrap().parse().unwrap();
    move |document| {
        let rows = document["relations"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|row| row["schema"] == "public");
        assert_eq!(rows.filter_map(|row| row["leaf_pages"].as_u64()).sum::<u64>(), expected);
    }
}

/// The compressed files of the backup that `find` accepts.
fn stored_files(home: &Path, test: &str) -> Vec<PathBuf> {
    let script = format!("find $PWD/repository/backup/shop/latest/ -name '*.zst' {test}");
    let output = process::time(&mut shell(home, &script)).1;
    String::from_utf8(output.stdout).unwrap().lines().map(PathBuf::from).collect()
}

fn size(files: &[PathBuf]) -> u64 {
    files.iter().map(|path| path.metadata().unwrap().len()).sum()
}

fn beside_its_peers(lab: &Lab, home: &Path) {
    let files = stored_files(home, "");
    let check = check(home);
    let mut trial = State::Cached.trial("repositories, pgBackRest with zstd", &files);
    trial.cell("restore, recovery, pgstatindex", || restore_and_ask(home));
    trial.cell("zstd -t on two threads", || super::only_decompress(&files));
    trial
        .cell("report", || {
            process::checked(lab::pgscan!("report", home.join("repository"), ""), &check)
        })
        .against("restore", Goal::Speed(2.0))
        .against("zstd", Goal::Time(1.3));
    lab.run(trial);
}

fn restore_and_ask(home: &Path) -> Sample {
    let restored = home.join("restored");
    let pgbackrest = format!(
        "pgbackrest --config={0}/data/pgbackrest.conf --stanza=shop --pg1-path={0}/restored/data",
        home.display()
    );
    let (sample, (server, answer)) = Sample::of(|| {
        _ = process::time(&mut shell(
            home,
            &format!("mkdir restored; {pgbackrest} restore --type=immediate"),
        ));
        let server = Cluster::builder(MAJOR)
            .persistent(&restored)
            .setting("restore_command", &format!("{pgbackrest} archive-get %f %p"))
            .setting("recovery_target", "immediate")
            .start();
        let answer = server.sql(LEAF_PAGES);
        (server, answer)
    });
    drop(server);
    fs::remove_dir_all(restored).unwrap();
    assert_eq!(answer, fs::read_to_string(home.join("leaf_pages")).unwrap());
    sample
}

fn bytes_of_one_index(lab: &Lab, home: &Path) {
    let (document, read) = super::count_reads(&format!("index {INDEX}"), &home.join("repository"));
    let own = size(&stored_files(
        home,
        &format!("-path '*/{}.*'", document["relations"][0]["path"].as_str().unwrap()),
    ));
    let mut table = lab::Table::new(
        "repositories, bytes read for one index",
        ["its stored bytes", "read, with catalogs and WAL", "at most twice"],
    );
    table.row([own.to_string(), read.to_string(), lab::verdict(read <= 2 * own).to_owned()]);
    lab.table(&table);
}

#[cfg(not(feature = "s3"))]
fn with_latency(lab: &Lab, _: &Path, _: &str, _: &str) {
    lab.skip("repositories, s3", "it needs the feature s3");
}

/// `list` opens the copy and reads the same catalogs, so the difference is the scan.
#[cfg(feature = "s3")]
fn with_latency(lab: &Lab, home: &Path, folder: &str, name: &str) {
    use std::time::{Duration, Instant};

    use testkit::mock_s3::{Behaviour, MockS3};

    let files = crate::files("list", &home.join("data"), INDEX);
    let expected = process::time_json(&mut lab::pgscan!("index", home.join("data"), INDEX)).1;
    let latencies = [0, lab.size(1, 30, 30)].map(Duration::from_millis);
    let servers =
        latencies.map(|latency| MockS3::start(home, Behaviour { latency, ..Behaviour::default() }));
    let time = |server: &MockS3, command: &str| {
        let mut pgscan = lab::pgscan!(command, format!("s3://backups/{folder}"), INDEX);
        server.configure(&mut pgscan);
        let (start, (_, document)) = (Instant::now(), process::time_json(&mut pgscan));
        let elapsed = start.elapsed();
        assert!(
            command == "list" || document["relations"] == expected["relations"],
            "the answers differ"
        );
        elapsed
    };
    let scan = |server| {
        let elapsed = time(server, "index").saturating_sub(time(server, "list"));
        Sample::reported(elapsed.max(Duration::from_micros(1)))
    };
    let mut trial = State::Cached.trial(format!("repositories, S3, one index of {name}"), &files);
    trial.cell("scan, no latency", || scan(&servers[0]));
    trial.cell("scan, 30 ms", || scan(&servers[1])).against("scan, no latency", Goal::Speed(0.8));
    trial
        .cell("command, no latency", || Sample::reported(time(&servers[0], "index")))
        .against("command, no", None);
    trial
        .cell("command, 30 ms", || Sample::reported(time(&servers[1], "index")))
        .against("command, no", Goal::Speed(0.6));
    lab.run(trial);
}
