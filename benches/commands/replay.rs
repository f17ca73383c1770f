//! Compares `pgscan index` on a backup of a running server with the server's replay of the same
//! WAL.

use std::fs;
use std::os::unix::fs::{MetadataExt, chown};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use lab::cache::State;
use lab::process::{self, checked};
use lab::{Goal, Lab, Sample, Table, verdict};
use serde_json::Value;
use testkit::process::sh;
use testkit::{Cluster, ClusterBuilder};

const MAJOR: u32 = 18;
const MEBIBYTE: f64 = (1 << 20) as f64;
/// The server is timed with each, and the faster one counts.
const SHARED_BUFFERS: [&str; 2] = ["128MB", "1GB"];

/// A backup whose files were copied first, so that all the work is in its WAL.
struct Backup {
    home: PathBuf,
    data: PathBuf,
    segments: Vec<PathBuf>,
    wal_mebibytes: f64,
}

pub fn measure(lab: &Lab) {
    let rows = lab.size(2000, 0, 500_000);
    let records = Backup::prepare(lab, "records", rows, &small_records(rows, 1));
    let tenfold = Backup::prepare(lab, "tenfold", rows, &small_records(rows, 10));
    let images = Backup::prepare(lab, "images", 5 * rows, &page_images(5 * rows));

    for (name, backup) in [("small records", &records), ("page images", &images)] {
        let case = format!("replay, {:.0} MiB of {name}", backup.wal_mebibytes);
        let mut trial = State::Cached.trial(case, &backup.segments);
        for buffers in SHARED_BUFFERS {
            trial.cell(format!("PostgreSQL's redo, {buffers}"), || backup.recover(buffers).0);
        }
        trial.cell("index", backup.index()).against("PostgreSQL", Goal::Time(0.5));
        lab.run(trial);
    }

    // `index` reads only GIN of these, and `verify` reads all four.
    let others = Backup::prepare(lab, "others", rows / 10, &other_indexes(rows));
    let case = format!("replay, {:.0} MiB for GIN, GiST, SP-GiST and BRIN", others.wal_mebibytes);
    let mut trial = State::Cached.trial(case, &others.segments);
    trial.cell("PostgreSQL's redo", || others.recover(SHARED_BUFFERS[0]).0);
    let verify = || checked(lab::pgscan!("verify", &others.data, ""), assert_replayed);
    trial.cell("verify", verify).against("PostgreSQL", Goal::Time(0.5));
    lab.run(trial);

    let segments = [&records.segments[..], &tenfold.segments].concat();
    let mut trial = State::Cached.trial("replay, ten times the WAL", &segments);
    let name = |backup: &Backup| format!("index, {:.0} MiB", backup.wal_mebibytes);
    trial.cell(name(&records), records.index());
    trial.cell(name(&tenfold), tenfold.index()).against(&name(&records), Goal::Time(12.0));
    lab.run(trial);

    let mut table = Table::new("replay, peak memory", "command|MiB|limit|result".split('|'));
    for (command, backup) in [("index", &records), ("index", &tenfold), ("verify", &tenfold)] {
        let peak = lab.peak(&lab::pgscan!(command, &backup.data, ""), assert_replayed);
        let limit = 256.0 + backup.wal_mebibytes / 50.0;
        let name = format!("{command}, {:.0} MiB of WAL", backup.wal_mebibytes);
        table.row([
            name,
            format!("{peak:.0}"),
            format!("{limit:.0}"),
            verdict(peak <= limit).into(),
        ]);
    }
    lab.table(&table);
}

/// Each round inserts, updates and deletes rows, so it is mostly records of under 100 bytes.
pub fn small_records(rows: u64, rounds: u64) -> String {
    let round = |round| {
        let (first, last) = (round * rows + 1, (round + 1) * rows);
        format!(
            "{};
             UPDATE orders SET customer = customer + 1 WHERE id >= {first} AND id % 2 = 0;
             DELETE FROM orders WHERE id >= {first} AND id % 10 = 1;\n",
            insert(first, last)
        )
    };
    (1..=rounds).map(round).collect::<String>() + "VACUUM orders;"
}

/// The GIN index has no pending list, so most of its records change a posting tree.
fn other_indexes(rows: u64) -> String {
    format!(
        "CREATE TABLE places (id int, place point, tags int[]);
         CREATE INDEX ON places USING gist (place); CREATE INDEX ON places USING spgist (place);
         CREATE INDEX ON places USING gin (tags) WITH (fastupdate = off);
         CREATE INDEX ON places USING brin (id);
         INSERT INTO places SELECT n, point(random(), random()), ARRAY[n % 10, n % 5000]
             FROM generate_series(1, {rows}) n;
         DELETE FROM places WHERE id % 10 = 1; VACUUM places;"
    )
}

/// Few rows change, each on another page, so nearly all of the WAL is full-page images.
fn page_images(rows: u64) -> String {
    format!("UPDATE orders SET customer = customer + 1 WHERE id % 70 = 0 AND id <= {rows};")
}

pub fn insert(first: u64, last: u64) -> String {
    format!(
        "INSERT INTO orders SELECT n, random() * 1e6, md5(n::text) FROM generate_series({first}, {last}) n"
    )
}

fn server(home: &Path) -> ClusterBuilder {
    Cluster::builder(MAJOR).persistent(home).setting("max_wal_size", "20GB")
}

fn assert_replayed(document: &Value) {
    assert!(document["cluster"]["replayed_to"].is_string(), "the WAL was not replayed");
}

impl Backup {
    fn prepare(lab: &Lab, name: &str, rows: u64, work: &str) -> Self {
        let home = lab.directory(&format!("{rows}-replay-{name}"));
        let data = home.join("backup");
        if !data.exists() {
            eprintln!("Building the backup {name}");
            sh(&home, "rm -rf data part");
            let mut cluster = server(&home)
                .setting("shared_buffers", lab.size("16MB", "", "1GB"))
                .setting("checkpoint_timeout", "1d")
                .start();
            // The script's own commands run as the server's account.
            let owner = fs::metadata(cluster.data_dir()).expect("the cluster has gone");
            chown(&home, Some(owner.uid()), Some(owner.gid())).expect("cannot change the owner");
            cluster.sql(&format!(
                "CREATE TABLE orders (id bigint, customer int, receipt text); {};
                 CREATE UNIQUE INDEX ON orders (id); CREATE INDEX ON orders (customer);
                 VACUUM ANALYZE orders; SELECT pg_backup_start('', true);
                 \\cd '{}'
                 \\! cp -a data part && rm -r part/pg_wal part/postmaster.pid
                 {work}
                 SELECT labelfile FROM pg_backup_stop(false) \\g part/backup_label",
                insert(1, rows),
                home.display()
            ));
            cluster.crash();
            sh(&home, "mv data/pg_wal part; rm -r data; sync -f part; mv part backup");
        }

        let files = Arc::new(pagefile::Directory::new(&data));
        let cluster = pagefile::Cluster::read(&*files).expect("the backup is damaged");
        let wal = wal::WalDirectory::new(files.clone(), "pg_wal");
        let end = wal::replay(files, &cluster, &wal, &Default::default()).expect("no replay").lsn;
        let entries = fs::read_dir(data.join("pg_wal")).expect("the WAL has gone").flatten();
        let segments = entries.map(|it| it.path()).filter(|it| it.is_file()).collect();
        let wal_mebibytes = (end.0 - cluster.control.redo.0) as f64 / MEBIBYTE;
        Self { home, data, segments, wal_mebibytes }
    }

    /// Lets a server recover a copy of the backup. The time runs from its log line "redo starts" to
    /// "redo done", so it does not include starting up or writing the changed pages.
    fn recover(&self, shared_buffers: &str) -> (Sample, Cluster) {
        sh(&self.home, "rm -rf data; cp -a backup data");
        let cluster = server(&self.home)
            .setting("shared_buffers", shared_buffers)
            .setting("logging_collector", "on")
            .setting("log_filename", "redo")
            .setting("log_line_prefix", "%n ")
            .start();
        let log = fs::read_to_string(cluster.data_dir().join("log/redo")).expect("there is no log");
        let [start, end] = ["redo starts", "redo done"].map(|words| {
            let line = log.lines().find(|line| line.contains(words));
            let seconds = line.and_then(|line| line.split(' ').next()?.parse::<f64>().ok());
            seconds.unwrap_or_else(|| panic!("the log lacks \"{words}\":\n{log}"))
        });
        (Sample::reported(Duration::from_secs_f64((end - start).max(0.001))), cluster)
    }

    /// The figures must be those of the files that a server recovered.
    fn index(&self) -> impl FnMut() -> Sample {
        self.recover(SHARED_BUFFERS[0]).1.stop();
        let (_, expected) =
            process::time_json(&mut lab::pgscan!("index", self.home.join("data"), ""));
        sh(&self.home, "rm -r data");
        move || {
            checked(lab::pgscan!("index", &self.data, ""), |document| {
                assert_replayed(document);
                assert!(document["relations"] == expected["relations"], "the answers differ");
            })
        }
    }
}
