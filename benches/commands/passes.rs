//! Counts how often the commands read the bytes of an archive, of a repository and of S3.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::Ordering::Relaxed;

use lab::cache::State;
use lab::process::{self, checked};
use lab::{Goal, Lab, Server, Table, verdict};
use serde_json::Value;
use testkit::mock_s3::{Behaviour, MockS3};
use testkit::process::{exists, sh, succeeds};

use crate::{TRIM_WAL, pgscan, repositories};

const MAX_MEBIBYTES: f64 = 256.0;
const BOTH: &str = "report --verify";

/// Reads one archive of tables that zero pages have extended to 1 GB each.
pub fn sparse(lab: &Lab, tables: u64) {
    if !has_tools(lab) {
        return;
    }
    let (rows, table_bytes) = lab.size((2000, 1 << 20), (0, 0), (1_000_000, 1 << 30));
    let home = stopped_cluster(lab, &format!("{tables}-sparse"), |server| {
        let rows = rows / tables;
        let create = |number| {
            server.sql(&format!(
                "CREATE TABLE t{number} AS SELECT k, md5(k || '/{number}') FROM generate_series(1, {rows}) k;
                 ALTER TABLE t{number} ADD PRIMARY KEY (k); DELETE FROM t{number} WHERE k % 3 = 0"
            ));
            server.path(&format!("t{number}"))
        };
        let paths: Vec<_> = (0..tables).map(create).collect();
        server.cluster().stop();
        for path in paths {
            let file = fs::File::options().write(true).open(path);
            file.and_then(|it| it.set_len(table_bytes)).expect("cannot extend a table");
        }
    });
    let archive = archive(&home);
    let mut counts = Counts::new(&format!("passes, {tables} sparse GB in a zstd archive"));
    let (simple, paired) = (["index", "table", "verify"], ["report", "verify --deep", BOTH]);
    for (line, target) in simple.map(|it| (it, 2.0)).into_iter().chain(paired.map(|it| (it, 3.0))) {
        let (command, check) = (pgscan(line, &archive), same_as(line, &home.join("data")));
        counts.add(line, bytes_read(&command, &archive), size(&archive), target);
        counts.add_peak(line, lab.peak(&command, check));
    }
    counts.write(lab);
}

/// Compares both jobs on one archive with only decompressing it.
pub fn mixed(lab: &Lab) {
    if !has_tools(lab) {
        return;
    }
    let (case, home) = ("passes, a mixed cluster in a zstd archive", mixed_cluster(lab));
    let (files, check) = ([archive(&home)], same_as(BOTH, &home.join("data")));
    let both = || pgscan(BOTH, &files[0]);
    let mut trial = State::Cached.trial(case, &files);
    trial.cell("zstd -t", || process::time(Command::new("zstd").arg("-qt").arg(&files[0])).0);
    trial.cell(BOTH, || checked(both(), &check)).against("zstd", Goal::Time(3.0));
    lab.run(trial);

    let mut counts = Counts::new(case);
    counts.add(BOTH, bytes_read(&both(), &files[0]), size(&files[0]), 3.0);
    counts.add_peak(BOTH, lab.peak(&both(), check));
    counts.write(lab);
}

pub fn pgbackrest(lab: &Lab) {
    let Some(home) = has_tools(lab).then(|| repositories::repository(lab, 1)).flatten() else {
        return;
    };
    let repository = home.join("repository");
    let both = pgscan(BOTH, &repository);
    let mut counts = Counts::new("passes, a pgBackRest repository");
    counts.add(BOTH, bytes_read(&both, &repository), size(&repository), 1.2);
    counts.add_peak(BOTH, lab.peak(&both, repositories::check(&home)));
    counts.write(lab);
}

/// Counts the bytes that are downloaded for many small tables.
pub fn s3(lab: &Lab) {
    if !cfg!(feature = "s3") {
        return lab.skip("passes, s3", "it needs the feature s3");
    }
    let tables = lab.size(10, 0, 3000);
    // One transaction could not hold all the locks.
    let script = format!(
        "SELECT format('CREATE TABLE t%s AS SELECT k, md5(k || ''/%1$s'') FROM generate_series(1, 400) k;
                        ALTER TABLE t%1$s ADD PRIMARY KEY (k)', n)
         FROM generate_series(1, {tables}) n WHERE to_regclass('t' || n) IS NULL \\gexec"
    );
    let name = format!("{tables}-tables");
    let Some(home) = repositories::prepare(lab, &name, &script, 1, "--repo1-bundle") else {
        return;
    };
    sh(&home, &format!("[ -e copy.tar ] || {{ {TRIM_WAL}; tar cf part data; mv part copy.tar; }}"));

    let mut counts = Counts::new(&format!("passes, {tables} small tables in S3"));
    for (form, key, target) in [("bundles", "repository", 1.3), ("a plain tar", "copy.tar", 2.2)] {
        for line in ["verify", BOTH] {
            let (server, stored) = (MockS3::start(&home, Behaviour::default()), home.join(key));
            let mut command = pgscan(line, format!("s3://backups/{key}"));
            _ = process::time(server.configure(&mut command));
            let cell = format!("{line}, {form}");
            counts.add(&cell, server.counts.body_bytes.load(Relaxed), size(&stored), target);
            counts.add_peak(&cell, lab.peak(&command, same_as(line, &stored)));
        }
    }
    counts.write(lab);
}

/// Returns the home of a cluster of about 1.5 GB, with B-tree, hash and GIN indexes, TOAST and dead
/// rows.
pub fn mixed_cluster(lab: &Lab) -> PathBuf {
    let rows = lab.size(4000, 0, 4_000_000);
    stopped_cluster(lab, &format!("{rows}-mixed"), |server| {
        server.sql(&format!(
            "SET maintenance_work_mem = '1GB';
             CREATE TABLE orders AS
                 SELECT n::bigint AS id, (random() * {rows} / 10)::int AS customer,
                     timestamp '2026-01-01' + n * interval '1 s' AS placed, md5(n::text) AS receipt,
                     'Leave it with the neighbour at number ' || n % 200 AS note
                 FROM generate_series(1, {rows}) n;
             ALTER TABLE orders ADD PRIMARY KEY (id); CREATE INDEX ON orders (customer, placed);
             CREATE INDEX ON orders (receipt); CREATE INDEX ON orders USING hash (customer);
             CREATE TABLE events AS
                 SELECT n AS id, ARRAY[n % 7, n % 1000, n / 100] AS tags FROM generate_series(1, {rows} / 4) n;
             ALTER TABLE events ADD PRIMARY KEY (id); CREATE INDEX ON events USING gin (tags);
             CREATE TABLE documents AS
                 SELECT n AS id, (SELECT string_agg(md5(n || '/' || part), ' ') FROM generate_series(1, 200) part) AS body
                 FROM generate_series(1, {rows} / 100) n;
             ALTER TABLE documents ADD PRIMARY KEY (id);
             VACUUM ANALYZE;
             UPDATE orders SET customer = customer + 1 WHERE id % 20 = 0;
             DELETE FROM orders WHERE id % 10 = 1; DELETE FROM events WHERE id % 4 = 0;
             DELETE FROM documents WHERE id % 5 = 0"
        ));
    })
}

/// Returns the directory that holds `data`, a cluster that `fill` has filled and that was then shut
/// down.
fn stopped_cluster(lab: &Lab, name: &str, fill: impl FnOnce(&Server)) -> PathBuf {
    let home = lab.directory(name);
    if !home.join("done").exists() {
        eprintln!("Building {name}");
        sh(&home, "rm -rf data copy.tar.zst");
        fill(&lab.start_server(name));
        sh(&home, "sync -f .; touch done");
    }
    home
}

/// Returns the archive of the cluster in `home`.
fn archive(home: &Path) -> PathBuf {
    if !home.join("copy.tar.zst").exists() {
        sh(home, TRIM_WAL);
        sh(home, "tar c --sparse data | zstd -q >part; sync part; mv part copy.tar.zst");
    }
    home.join("copy.tar.zst")
}

/// Checks that a command gives the same results as it does for `path`.
fn same_as(line: &str, path: &Path) -> impl Fn(&Value) + use<> {
    let (_, expected) = process::time_json(&mut pgscan(line, path));
    move |document| {
        for field in ["relations", "checks", "omissions"] {
            assert!(document[field] == expected[field], "the {field} differ");
        }
    }
}

fn has_tools(lab: &Lab) -> bool {
    let works =
        exists("zstd") && succeeds(Command::new("strace").args(["-o", "/dev/null", "true"]));
    if !works {
        lab.skip("passes", "zstd or strace is missing or forbidden");
    }
    works
}

/// Returns the size of a file, or of all files in a directory. Links are not counted.
fn size(path: &Path) -> u64 {
    let metadata = fs::symlink_metadata(path).expect("a file has gone");
    if !metadata.is_dir() {
        return if metadata.is_file() { metadata.len() } else { 0 };
    }
    let entries = fs::read_dir(path).expect("cannot list a directory");
    entries.flatten().map(|entry| size(&entry.path())).sum()
}

/// Returns the bytes that a command reads from the file `path`, or from the files under it.
///
/// The counter in `/proc` would include the temporary files, so strace lists the reads. It cannot
/// see those of io_uring.
fn bytes_read(command: &Command, path: &Path) -> u64 {
    let logs = tempfile::tempdir().expect("cannot make a directory");
    let mut strace = Command::new("strace");
    // With a log for each thread, no call is split over two lines.
    strace.args(["-ff", "-y", "-s0", "--seccomp-bpf", "--trace=read,readv,pread64,preadv,preadv2"]);
    strace.arg("-o").arg(logs.path().join("thread"));
    _ = process::time(process::wrap(&mut strace, command).arg("--io-method=sync"));
    let file = format!("<{}", path.canonicalize().expect("the input has gone").display());
    let bytes_in = |log: fs::DirEntry| -> u64 {
        let calls = fs::read_to_string(log.path()).expect("cannot read strace's log");
        let reads = calls.lines().filter(|call| call.contains(&file));
        reads.filter_map(|call| call.rsplit_once(" = ")?.1.parse::<u64>().ok()).sum()
    };
    fs::read_dir(&logs).expect("cannot list strace's logs").flatten().map(bytes_in).sum()
}

/// The bytes that the cells of one case have read, and their peak memory.
struct Counts {
    case: String,
    bytes: Table,
    peaks: Vec<(String, f64)>,
}

impl Counts {
    fn new(case: &str) -> Self {
        let columns = ["cell", "bytes read", "bytes stored", "ratio", "target", "result"];
        let bytes = Table::new(&format!("{case}: bytes read"), columns);
        Self { case: case.into(), bytes, peaks: Vec::new() }
    }

    fn add(&mut self, cell: &str, read: u64, stored: u64, target: f64) {
        assert!(read > 0, "{cell}: no read was counted");
        // The first bytes of a file are read once more, to recognize its format.
        let ratio = (read as f64 / stored as f64 * 100.0).round() / 100.0;
        let [read, stored] = [read, stored].map(|it| it.to_string());
        let result = verdict(ratio <= target).into();
        self.bytes.row([
            cell.into(),
            read,
            stored,
            format!("{ratio:.2}"),
            target.to_string(),
            result,
        ]);
    }

    fn add_peak(&mut self, cell: &str, mebibytes: f64) {
        self.peaks.push((cell.into(), mebibytes));
    }

    fn write(self, lab: &Lab) {
        lab.table(&self.bytes);
        lab.peaks(&self.case, MAX_MEBIBYTES, self.peaks);
    }
}
