//! Compares a chain of incremental backups with the output of `pg_combinebackup`, and compressed
//! tablespaces on two threads with one thread.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use lab::cache::State;
use lab::process::{self, checked};
use lab::{Goal, Lab, Server};
use serde_json::Value;
use testkit::process::sh;

const DAYS: [&str; 3] = ["monday", "tuesday", "wednesday"];
/// WAL replay has its own benchmark.
const AS_COPIED: &str = "--wal off";

pub fn measure(lab: &Lab) {
    if !testkit::process::exists("zstd") {
        return lab.skip("backups", "zstd is not installed");
    }
    let home = prepare(lab, lab.size(5000, 0, 2_000_000));
    let [monday, tuesday, wednesday] = DAYS.map(|day| home.join(day));
    let priors = format!("--prior {} --prior {} {AS_COPIED}", monday.display(), tuesday.display());

    let large =
        process::time(Command::new("find").arg(&home).args(["-type", "f", "-size", "+100k"]));
    let files: Vec<_> =
        String::from_utf8_lossy(&large.1.stdout).lines().map(PathBuf::from).collect();

    let mut trial = State::Cached.trial("backups, a chain of three", &files);
    for command in ["index", "table", "report"] {
        let (peer, whole) = (format!("{command}, combined"), home.join("combined"));
        trial.cell(&peer, on(command, &whole, AS_COPIED, &whole)).against(&peer, None);
        trial
            .cell(format!("{command}, chain"), on(command, &wednesday, &priors, &whole))
            .against(&peer, Goal::Time(1.2));
    }
    lab.run(trial);

    let mut trial = State::Cached.trial("backups, two compressed tablespaces", &files);
    let run = |threads: u32| {
        on(
            "table",
            &home.join("compressed"),
            &format!("-j{threads} {AS_COPIED}"),
            &home.join("combined"),
        )
    };
    trial.cell("one thread", run(1));
    trial.cell("two threads", run(2)).against("one thread", Goal::Speed(1.6));
    lab.run(trial);
}

/// Two tables of `rows` rows, each in a tablespace of its own. Each day changes some 5% of their blocks,
/// at random places.
fn prepare(lab: &Lab, rows: u64) -> PathBuf {
    let name = format!("{rows}-backed-up");
    let home = lab.directory(&name).join("backups");
    if home.join("done").exists() {
        return home;
    }
    let server = lab.start_server(&name);
    server.cluster().set("summarize_wal", "on");
    server.cluster().set("wal_level", "replica");
    server.cluster().set("max_wal_senders", "4");
    server.restart();
    for table in ["east", "west"] {
        server.cluster().create_tablespace(table);
        server.sql(&format!(
            "SET default_tablespace = {table};
             CREATE TABLE {table} WITH (fillfactor = 90) AS
                 SELECT n AS id, md5(n::text) AS receipt, 'Leave it at number ' || n % 200 AS note
                 FROM generate_series(1, {rows}) n;
             CREATE INDEX ON {table} (id); CREATE INDEX ON {table} (receipt); VACUUM FREEZE {table}"
        ));
    }
    fs::create_dir_all(&home).expect("cannot make a directory");
    // The server's programs may run under another account.
    sh(&home, "rm -rf ./*; chmod 777 .");
    for (day, name) in DAYS.iter().enumerate() {
        let mut arguments = tablespace_mappings(&server, &home.join(name));
        if let Some(prior) = day.checked_sub(1) {
            let change = |table| {
                format!(
                    "UPDATE {table} SET receipt = md5(random()::text) WHERE id IN
                         (SELECT (random() * {rows})::int FROM generate_series(1, {rows} / 4000));"
                )
            };
            server.sql(&["east", "west"].map(change).concat());
            arguments.push(format!(
                "--incremental={}/backup_manifest",
                home.join(DAYS[prior]).display()
            ));
        }
        back_up(&server, &home.join(name), &arguments);
    }
    back_up(&server, &home.join("compressed"), &["--format=tar".to_owned()]);
    sh(&home, "zstd -q --rm compressed/*.tar");

    let mut combine = server.cluster().installation().command("pg_combinebackup");
    for table in ["east", "west"] {
        combine.arg(format!(
            "--tablespace-mapping={0}/wednesday-{table}={0}/combined-{table}",
            home.display()
        ));
    }
    _ = process::time(combine.current_dir(&home).args(["--output", "combined"]).args(DAYS));
    sh(&home, "sync; touch done");
    home
}

fn tablespace_mappings(server: &Server, backup: &Path) -> Vec<String> {
    let places =
        "SELECT spcname, pg_tablespace_location(oid) FROM pg_tablespace WHERE oid >= 16384";
    let mapping =
        |(name, place)| format!("--tablespace-mapping={place}={}-{name}", backup.display());
    server.sql(places).lines().filter_map(|line| line.split_once('|')).map(mapping).collect()
}

fn back_up(server: &Server, to: &Path, arguments: &[String]) {
    let mut backup = server.cluster().client("pg_basebackup");
    backup.args(["--checkpoint=fast", "--wal-method=none", "--no-sync", "--pgdata"]).arg(to);
    _ = process::time(backup.args(arguments));
}

/// Checks that the user's relations have the same figures as in `whole`.
fn on(
    command: &'static str,
    path: &Path,
    more: &str,
    whole: &Path,
) -> impl FnMut() -> lab::Sample + use<> {
    let (path, more) = (path.to_owned(), format!("postgres.public.* {more}"));
    let (_, expected) =
        process::time_json(&mut lab::pgscan!(command, whole, "postgres.public.* --wal off"));
    let check = move |document: &Value| {
        assert!(document["relations"] == expected["relations"], "the answers differ")
    };
    move || checked(lab::pgscan!(command, &path, more), &check)
}
