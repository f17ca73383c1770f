//! Removes, empties, cuts or zeroes each directory and each file outside the relations. Whenever a
//! server does not start on the result, `verify --quiet` must say why, and must not exit with 0.

use std::fs;
use std::path::{Path, PathBuf};

use testkit::hot_backup::walk;
use testkit::runner::pgscan;
use testkit::{Cluster, Copied};

use super::{sample, writable};

/// The number of cases for each version, unless the full sweep is wanted.
const SAMPLE: usize = 24;

crate::test_each_major!(verify_fails_whenever_the_server_does_not_start:
    pg13 13, pg14 14, pg15 15, pg16 16, pg17 17, pg18 18, pg19 19);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Harm {
    Remove,
    Empty,
    Cut,
    Zero,
}

fn verify_fails_whenever_the_server_does_not_start(major: u32) {
    let (mut rng, mut cluster) = (crate::rng(major), cluster_with_every_state_file(major));
    let (listed, unlisted) = (cluster.base_backup(&[]), cluster.base_backup(&["--no-manifest"]));
    cluster.sql("INSERT INTO t VALUES (0)");
    let crashed = Copied::of(cluster.data_dir());
    // No process has this ID, as on another machine.
    let lock_file = fs::read_to_string(crashed.path.join("postmaster.pid")).unwrap();
    let lines: Vec<_> = ["4999999"].into_iter().chain(lock_file.lines().skip(1).take(3)).collect();
    fs::write(crashed.path.join("postmaster.pid"), lines.join("\n") + "\n").unwrap();
    cluster.stop();
    let stopped = Copied::of(cluster.data_dir());

    let mut cases = Vec::new();
    for (name, copy) in [
        ("a backup", &listed),
        ("a backup without a manifest", &unlisted),
        ("a snapshot", &crashed),
        ("a stopped copy", &stopped),
    ] {
        let sound = pgscan("verify", &copy.path, &["--quiet"]);
        assert_eq!((sound.status, &*sound.stdout, &*sound.stderr), (0, "", ""), "{name}");
        Copied::of(&copy.path).try_query(cluster.installation(), "TABLE t").unwrap();
        for path in walk(&copy.path).into_iter().filter(|it| !is_relation(it)) {
            let harms = harms_for(&copy.path.join(&path));
            cases.extend(harms.iter().map(|&harm| (name, copy, path.clone(), harm)));
        }
    }

    let cases = sample(cases, SAMPLE, &mut rng);
    let (mut missed, mut refused, mut stricter) = (Vec::new(), 0, 0);
    for (name, copy, path, harm) in &cases {
        let (harmed, case) =
            (Copied::of(&copy.path), format!("{name}: {harm:?} {}", path.display()));
        apply(*harm, &harmed.path.join(path));
        let run = pgscan("verify", &harmed.path, &["--quiet"]);
        match harmed.try_query(cluster.installation(), "SELECT") {
            // The server may still have lost data, or fail later.
            Ok(_) => stricter += usize::from(run.status != 0),
            Err(log) if run.status == 0 || !names_the_cause(&run.stderr, path) => {
                missed.push(format!("{case}: status {}\n{}{log}", run.status, run.stderr));
            }
            Err(_) => refused += 1,
        }
    }
    let (all, refused) = (cases.len(), refused + missed.len());
    println!("{all} cases: the server refused {refused}, and verify objected to {stricter} more");
    assert!(missed.is_empty(), "{}", missed.join("\n"));
}

/// The cluster is on its second timeline, and has two pages of `pg_xact`, multixacts, a prepared
/// transaction, a replication slot and a replication origin.
fn cluster_with_every_state_file(major: u32) -> Cluster {
    let mut cluster = Cluster::builder(major)
        .checksums(major.is_multiple_of(2))
        .setting("max_prepared_transactions", "10")
        .setting("track_commit_timestamp", if major.is_multiple_of(3) { "on" } else { "off" })
        .setting("min_wal_size", "32MB")
        .start();
    cluster.stop();
    fs::write(cluster.data_dir().join("standby.signal"), "").unwrap();
    cluster.start();
    cluster.sql(
        "SELECT pg_promote();
         CREATE TABLE t (k int PRIMARY KEY);
         INSERT INTO t SELECT generate_series(1, 100);
         DO $$ BEGIN FOR i IN 1..33000 LOOP PERFORM txid_current(); COMMIT; END LOOP; END $$;",
    );
    let share_and_update = |k| {
        format!(
            "BEGIN; SELECT FROM t WHERE k = {k} FOR SHARE;
             SAVEPOINT s; UPDATE t SET k = -k WHERE k = {k}; COMMIT;"
        )
    };
    cluster.sql(&(1..5).map(share_and_update).collect::<String>());
    cluster.sql(
        "BEGIN; INSERT INTO t VALUES (101); PREPARE TRANSACTION 'waiting';
         SELECT pg_create_physical_replication_slot('standby');
         SELECT pg_replication_origin_create('upstream');
         SELECT pg_replication_origin_advance('upstream', '0/100');
         CHECKPOINT;",
    );
    cluster
}

fn is_relation(path: &Path) -> bool {
    let name = path.file_name().unwrap().to_str().unwrap();
    let in_database = path.starts_with("base") && path.iter().count() == 3;
    (in_database || path.starts_with("global")) && name.starts_with(|it: char| it.is_ascii_digit())
}

fn harms_for(path: &Path) -> &'static [Harm] {
    let is_empty = match fs::read_dir(path) {
        Ok(mut entries) => entries.next().is_none(),
        Err(_) => path.metadata().unwrap().len() == 0,
    };
    match (path.is_dir(), is_empty) {
        (_, true) => &[Harm::Remove],
        (true, _) => &[Harm::Remove, Harm::Empty],
        (false, _) => &[Harm::Remove, Harm::Empty, Harm::Cut, Harm::Zero],
    }
}

fn apply(harm: Harm, path: &Path) {
    let remove = |path: &Path| fs::remove_dir_all(path).or_else(|_| fs::remove_file(path)).unwrap();
    let len = path.metadata().unwrap().len();
    match harm {
        Harm::Remove => remove(path),
        Harm::Empty if path.is_dir() => {
            fs::read_dir(path).unwrap().for_each(|entry| remove(&entry.unwrap().path()));
        }
        Harm::Empty => writable(path).set_len(0).unwrap(),
        Harm::Cut => writable(path).set_len(len / 2).unwrap(),
        Harm::Zero => [0, len].into_iter().for_each(|len| writable(path).set_len(len).unwrap()),
    }
}

/// The message must have the path, or that of a file below it, or the name of the WAL file.
fn names_the_cause(messages: &str, path: &Path) -> bool {
    let path: PathBuf = match path.starts_with("pg_wal") {
        true => "WAL".into(),
        // Without its label, a backup seems to lack WAL.
        false if path == Path::new("backup_label") && messages.contains("WAL") => return true,
        false => path.into(),
    };
    messages.contains(path.to_str().unwrap())
}
