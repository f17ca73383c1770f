//! Counts the bytes that `verify --all` reads of a full backup and six incremental ones.

use std::path::PathBuf;

use lab::{Lab, Table, process, verdict};
use testkit::Cluster;
use testkit::process::sh;

use super::repositories;

const INCREMENTALS: u64 = 6;
const TABLES: u64 = 12;
const MAX_RATIO: f64 = 1.2;

pub fn measure(lab: &Lab) {
    let rows = lab.size(300, 0, 500_000);
    let columns = "repository|its MB|read for --all|ratio|at most 1.2|read for the newest alone";
    let mut table = Table::new("all backups, bytes read", columns.split('|'));
    let found = [
        ("pg_basebackup", Some(base_backups(lab, rows))),
        ("pgBackRest, zstd", pgbackrest(lab, rows)),
    ];
    for (name, repository) in found {
        let Some(repository) = repository else { continue };
        let stored: u64 = sh(&repository, "du -sb | cut -f1").parse().unwrap();
        let (document, read) = super::count_reads("verify --all", &repository);
        assert_eq!(document["backups"].as_array().unwrap().len() as u64, 1 + INCREMENTALS);
        let (ratio, newest) =
            (read as f64 / stored as f64, super::count_reads("verify", &repository).1);
        let [stored, read, newest] = [stored, read, newest].map(|bytes| (bytes >> 20).to_string());
        table.row([
            name.into(),
            stored,
            read,
            format!("{ratio:.2}"),
            verdict(ratio <= MAX_RATIO).into(),
            newest,
        ]);
    }
    lab.table(&table);
}

fn tables(rows: u64) -> String {
    let table = |number| {
        format!(
            "CREATE TABLE t{number} AS SELECT n AS id, md5(n::text) AS receipt, 0 AS state
                 FROM generate_series(1, {rows}) n;
             CREATE UNIQUE INDEX ON t{number} (id); CREATE INDEX ON t{number} (receipt);"
        )
    };
    (0..TABLES).map(table).collect::<String>() + "VACUUM (FREEZE, ANALYZE)"
}

/// Two tables change every day, and one more on this day only.
fn work(day: u64, rows: u64) -> String {
    let change =
        |number| format!("UPDATE t{number} SET state = {day} WHERE id % {} = {day};", rows / 100);
    [0, 1, 1 + day].map(change).concat()
}

fn base_backups(lab: &Lab, rows: u64) -> PathBuf {
    let home = lab.directory(&format!("{rows}-week"));
    if !home.join(format!("backups/{INCREMENTALS}")).exists() {
        sh(&home, "rm -rf ./*; mkdir backups");
        let cluster = Cluster::builder(18).persistent(&home).setting("summarize_wal", "on").start();
        sh(&home, "chown --reference=data . backups");
        for day in 0..=INCREMENTALS {
            cluster.sql(&if day == 0 { tables(rows) } else { work(day, rows) });
            let mut backup = cluster.client("pg_basebackup");
            backup.args(["--checkpoint=fast", "--no-sync", "-D", &day.to_string()]);
            backup.args(
                day.checked_sub(1).map(|prior| format!("--incremental={prior}/backup_manifest")),
            );
            _ = process::time(backup.current_dir(home.join("backups")));
        }
    }
    home.join("backups")
}

fn pgbackrest(lab: &Lab, rows: u64) -> Option<PathBuf> {
    let home =
        repositories::prepare(lab, &format!("{rows}-week"), &tables(rows), 1, "--repo1-bundle")?;
    if !home.join("week").exists() {
        let push = format!(
            "pgbackrest --config={}/data/pgbackrest.conf --stanza=shop archive-push %p",
            home.display()
        );
        let builder = Cluster::builder(repositories::MAJOR).persistent(&home);
        let cluster =
            builder.setting("archive_mode", "on").setting("archive_command", &push).start();
        let socket = cluster.sql("SHOW unix_socket_directories");
        for day in 1..=INCREMENTALS {
            cluster.sql(&work(day, rows));
            let backup = format!(
                "pgbackrest --stanza=shop --pg1-socket-path={socket} backup --type=incr --repo1-bundle"
            );
            _ = process::time(&mut repositories::shell(&home, &backup));
        }
        sh(&home, "touch week");
    }
    Some(home.join("repository"))
}
