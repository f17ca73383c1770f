//! Copies of a running server, taken step by step so that a test decides when each file is read.

use std::collections::BTreeSet;
use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;

use fastrand::Rng;
use pagefile::{Directory, Files, ScanOptions};
use tempfile::TempDir;
use testkit::Cluster;
use wal::{ReplayError, Replayed, WalDirectory};

/// A backup that was started in SQL. Its connection must stay open until it ends.
pub struct Backup {
    psql: Child,
    has_new_names: bool,
}

impl Backup {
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

    /// Returns the label.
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

/// A data directory in a temporary place.
pub struct Copy {
    pub home: TempDir,
    pub path: PathBuf,
}

/// Gives `path`, and all below it, the owner of `model`, who is the one that runs the servers.
fn chown_like(path: &Path, model: &Path) {
    let owner = fs::metadata(model).unwrap();
    run(Command::new("chown").arg("-R").arg(format!("{}:{}", owner.uid(), owner.gid())).arg(path));
}

pub fn run(command: &mut Command) {
    assert!(command.status().unwrap().success(), "{command:?}");
}

/// The files and directories below `root`, relative to it, with directories before their contents.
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

impl Copy {
    /// An empty one, with the owner and permissions of the data directory `model`.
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
        chown_like(&copy.path, data_dir);
        copy
    }

    /// All files but the WAL, as they are on disk now. A tablespace takes the place of its link.
    pub fn of_files(cluster: &Cluster) -> Self {
        Self::without(cluster.data_dir(), &["pg_wal", "postmaster.pid", "pg_stat_tmp"])
    }

    /// The same with the WAL, as a snapshot of the file system would have it.
    pub fn of_directory(data_dir: &Path) -> Self {
        Self::without(data_dir, &["postmaster.pid", "pg_stat_tmp"])
    }

    /// Takes each file from any of the copies, as a slow backup would, and the control file from the
    /// last. The relations of the database `postgres` get parts of two, so that pages are torn.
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

    pub fn add_label(&self, label: &str) {
        fs::write(self.path.join("backup_label"), label).unwrap();
    }

    pub fn add_wal(&self, cluster: &Cluster) {
        run(Command::new("cp").arg("-a").arg(cluster.data_dir().join("pg_wal")).arg(&self.path));
    }

    pub fn replay(&self) -> Result<Replayed, ReplayError> {
        let (files, cluster, wal) = open(&self.path);
        wal::replay(files, &cluster, &wal, &ScanOptions::new())
    }
}

pub fn open(data_dir: &Path) -> (Arc<dyn Files>, pagefile::Cluster, WalDirectory) {
    let files: Arc<dyn Files> = Arc::new(Directory::new(data_dir));
    let cluster = pagefile::Cluster::read(&*files).unwrap();
    (Arc::clone(&files), cluster, WalDirectory::new(files, "pg_wal"))
}
