//! Backups of a running server, taken step by step so that the caller decides when each file is
//! copied. The tests of WAL replay use them, and so does the program that remakes their fixture.

mod indexes;
pub mod workload;

use std::collections::BTreeSet;
use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{panic, thread};

use fastrand::Rng;
use tempfile::TempDir;

use crate::Cluster;
use crate::process::run;

/// Starts a server that keeps all its WAL, and whose `max_wal_size` is so large that the WAL never
/// triggers a checkpoint.
///
/// Its background writer is off. `lazy_scan_heap` does not prune a page that another process has
/// pinned, so with few buffers the writer would now and then make `VACUUM` leave dead rows behind.
pub fn start(major: u32, checksums: bool, settings: &[(&str, &str)]) -> Cluster {
    let keep = if major >= 13 { "wal_keep_size" } else { "wal_keep_segments" };
    let common = [
        (keep, "10000"),
        ("max_wal_size", "10GB"),
        ("max_prepared_transactions", "10"),
        ("bgwriter_lru_maxpages", "0"),
    ];
    let builder = Cluster::builder(major).checksums(checksums);
    common.iter().chain(settings).fold(builder, |it, (name, value)| it.setting(name, value)).start()
}

/// A backup that was started in SQL. Its connection must stay open until it ends.
#[derive(Debug)]
pub struct Backup {
    psql: Child,
    has_new_names: bool,
}

impl Backup {
    /// Calls `pg_backup_start`, or `pg_start_backup` before PostgreSQL 15.
    pub fn start(cluster: &Cluster) -> Self {
        let has_new_names = cluster.installation().major() >= 15;
        let mut psql = cluster.client("psql");
        psql.args(["-XqAt", "--set=ON_ERROR_STOP=1", "postgres"]);
        let mut psql = psql.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let call = if has_new_names {
            "pg_backup_start('', true)"
        } else {
            "pg_start_backup('', true, false)"
        };
        writeln!(psql.stdin.as_mut().unwrap(), "SELECT {call};").unwrap();
        let mut lsn = String::new();
        BufReader::new(psql.stdout.as_mut().unwrap()).read_line(&mut lsn).unwrap();
        assert!(lsn.contains('/'), "the backup did not start");
        Self { psql, has_new_names }
    }

    /// Ends the backup, and returns the content of its `backup_label`.
    pub fn stop(mut self) -> String {
        let call = if self.has_new_names {
            "pg_backup_stop(false)"
        } else {
            "pg_stop_backup(false, false)"
        };
        writeln!(self.psql.stdin.take().unwrap(), "SELECT labelfile FROM {call};").unwrap();
        let mut label = String::new();
        self.psql.stdout.take().unwrap().read_to_string(&mut label).unwrap();
        assert!(self.psql.wait().unwrap().success());
        label.trim_end().to_owned() + "\n"
    }
}

/// A copy of a data directory, which is removed when this is dropped.
#[derive(Debug)]
pub struct HotCopy {
    /// The temporary directory that contains the copy.
    pub home: TempDir,
    /// The data directory.
    pub path: PathBuf,
}

/// Gives `path` and everything in it the same owner as `model`, which a server created.
fn chown_like(path: &Path, model: &Path) {
    let owner = fs::metadata(model).unwrap();
    run(Command::new("chown").arg("-R").arg(format!("{}:{}", owner.uid(), owner.gid())).arg(path));
}

/// Returns the relative paths of all files and directories in `root`. A directory sorts before its
/// contents.
pub fn walk(root: &Path) -> BTreeSet<PathBuf> {
    let (mut found, mut pending) = (BTreeSet::new(), vec![PathBuf::new()]);
    while let Some(directory) = pending.pop() {
        for entry in fs::read_dir(root.join(&directory)).unwrap() {
            let path = directory.join(entry.unwrap().file_name());
            if root.join(&path).is_dir() {
                pending.push(path.clone());
            }
            found.insert(path);
        }
    }
    found
}

impl HotCopy {
    /// Creates an empty copy, with the owner and permissions of the data directory `model`.
    fn like(model: &Path) -> Self {
        let home = TempDir::with_prefix("pgscan-").unwrap();
        let path = home.path().join("data");
        for directory in ["pg_wal", "pg_stat_tmp"] {
            fs::create_dir_all(path.join(directory)).unwrap();
        }
        fs::set_permissions(&path, fs::metadata(model).unwrap().permissions()).unwrap();
        chown_like(home.path(), model);
        Self { home, path }
    }

    fn without(data_dir: &Path, left_out: &[&str]) -> Self {
        let copy = Self::like(data_dir);
        let entries = fs::read_dir(data_dir).unwrap().map(|entry| entry.unwrap());
        let wanted = entries.filter(|it| !left_out.iter().any(|name| it.file_name() == *name));
        run(Command::new("cp").arg("-aL").args(wanted.map(|it| it.path())).arg(&copy.path));
        // Without this setting, a server refuses to recover a backup whose links were followed.
        if fs::read(data_dir.join("PG_VERSION")).unwrap() != b"12\n" {
            let path = copy.path.join("postgresql.auto.conf");
            let settings = fs::read_to_string(&path).unwrap() + "allow_in_place_tablespaces = on\n";
            fs::write(path, settings).unwrap();
        }
        chown_like(&copy.path, data_dir);
        copy
    }

    /// Copies all files except the WAL, as they are on disk now. The link to each tablespace is
    /// replaced by a copy of the tablespace's directory.
    pub fn of_files(cluster: &Cluster) -> Self {
        Self::without(cluster.data_dir(), &["pg_wal", "postmaster.pid", "pg_stat_tmp"])
    }

    /// Copies all files including the WAL, as a file system snapshot would.
    pub fn of_directory(data_dir: &Path) -> Self {
        Self::without(data_dir, &["postmaster.pid", "pg_stat_tmp"])
    }

    /// Takes each file from a random one of three copies, as a slow backup would, and the control
    /// file from the last one. In the database that has the most files, each relation is mixed from
    /// two copies, so that its pages are torn.
    pub fn mixed(copies: [&Self; 3], rng: &mut Rng) -> Self {
        let mixed = Self::like(&copies[0].path);
        let busiest =
            fs::read_dir(copies[0].path.join("base")).unwrap().map(|it| it.unwrap().path());
        let busiest = busiest.max_by_key(|it| fs::read_dir(it).unwrap().count()).unwrap();
        let paths: BTreeSet<_> = copies.iter().flat_map(|copy| walk(&copy.path)).collect();
        for path in paths {
            if copies.iter().any(|copy| copy.path.join(&path).is_dir()) {
                fs::create_dir_all(mixed.path.join(&path)).unwrap();
                continue;
            }
            // Like pg_basebackup, leave out the data of unlogged relations.
            if copies[2].path.join(format!("{}_init", path.display())).exists() {
                continue;
            }
            let turn = if path.ends_with("pg_control") { 2 } else { rng.usize(..3) };
            let Ok(mut bytes) = fs::read(copies[turn].path.join(&path)) else { continue };
            let is_main_fork = path.file_name().unwrap().to_str().unwrap().parse::<u32>().is_ok();
            if is_main_fork && copies[0].path.join(&path).starts_with(&busiest) && turn < 2 {
                let later = fs::read(copies[turn + 1].path.join(&path)).unwrap_or_default();
                for (old, new) in bytes.chunks_exact_mut(4096).zip(later.chunks_exact(4096)) {
                    if rng.bool() {
                        old.copy_from_slice(new);
                    }
                }
            }
            fs::write(mixed.path.join(&path), bytes).unwrap();
        }
        chown_like(&mixed.path, &copies[0].path);
        mixed
    }

    /// Writes `backup_label`.
    pub fn add_label(&self, label: &str) {
        fs::write(self.path.join("backup_label"), label).unwrap();
    }

    /// Copies the server's `pg_wal`.
    pub fn add_wal(&self, cluster: &Cluster) {
        run(Command::new("cp").arg("-a").arg(cluster.data_dir().join("pg_wal")).arg(&self.path));
    }
}

/// Lets a server recover a duplicate of `data_dir`, and stops it. No client connects, because even
/// a query would set hint bits and prune pages.
pub fn recover(data_dir: &Path, major: u32) -> HotCopy {
    let duplicate = HotCopy::of_directory(data_dir);
    let mut builder = Cluster::builder(major)
        .persistent(duplicate.home.path())
        .setting("hot_standby", "off")
        .setting("logging_collector", "on")
        .setting("log_filename", "recovery")
        .setting("max_logical_replication_workers", "0")
        .setting("max_prepared_transactions", "10");
    if major >= 13 {
        builder = builder.setting("allow_in_place_tablespaces", "on");
    }
    _ = fs::remove_file(duplicate.path.join("standby.signal"));
    if duplicate.path.join("backup_label").exists() {
        fs::write(duplicate.path.join("recovery.signal"), "").unwrap();
        builder = builder
            .setting("restore_command", "false")
            .setting("recovery_target", "immediate")
            .setting("recovery_target_action", "promote");
    }
    let log = || fs::read_to_string(duplicate.path.join("log/recovery")).unwrap_or_default();
    let mut server = panic::catch_unwind(|| builder.start())
        .unwrap_or_else(|_| panic!("recovery failed:\n{}", log()));
    let started = Instant::now();
    let status = || fs::read_to_string(duplicate.path.join("postmaster.pid"));
    while !status().unwrap_or_else(|_| panic!("recovery failed:\n{}", log())).contains("\nready") {
        assert!(started.elapsed() < Duration::from_secs(300), "recovery did not finish");
        thread::sleep(Duration::from_millis(10));
    }
    server.stop();
    duplicate
}
