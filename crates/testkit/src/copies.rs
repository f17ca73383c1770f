//! Copies of a cluster, taken with `cp` or `pg_basebackup`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::{Cluster, backup_protocol, process};

/// A copy in a temporary directory, which is removed when this is dropped.
#[derive(Debug)]
pub struct Copied {
    /// The data directory or, for a backup in tar format, the directory of the archives.
    pub path: PathBuf,
    home: TempDir,
}

impl Copied {
    pub(crate) fn new() -> Self {
        let home = TempDir::with_prefix("pgscan-").expect("cannot make a temporary directory");
        process::give_to_server(home.path());
        let path = home.path().canonicalize().expect("the directory was just created").join("data");
        Self { path, home }
    }

    /// The parent directory of `path`, in which a test may create other files.
    pub fn home(&self) -> &Path {
        self.path.parent().unwrap_or(self.home.path())
    }
}

impl Cluster {
    /// Copies the files of a stopped or idle server, without its WAL. The link to each tablespace
    /// is replaced by a copy of the tablespace's directory.
    pub fn copy(&self) -> Copied {
        let copied = Copied::new();
        fs::create_dir(&copied.path).expect("cannot make a directory");
        let entries = fs::read_dir(self.data_dir()).expect("cannot list the data directory");
        let wanted = entries.flatten().filter(|it| it.file_name() != "pg_wal").map(|it| it.path());
        process::run(Command::new("cp").arg("-RL").args(wanted).arg(&copied.path));
        copied
    }

    /// Runs `pg_basebackup` with these additional arguments. In plain format, each tablespace is
    /// placed next to the data directory, in a directory named after its OID.
    ///
    /// If the installation has no `pg_basebackup`, the same replication command is sent through
    /// psql. That panics on an argument that it cannot imitate.
    pub fn base_backup(&self, arguments: &[&str]) -> Copied {
        let copied = Copied::new();
        if !self.installation().has("pg_basebackup") {
            backup_protocol::take(self, arguments, &copied);
            return copied;
        }
        let mut backup = self.client("pg_basebackup");
        backup
            .args(["--checkpoint=fast", "--no-sync", "--pgdata"])
            .arg(&copied.path)
            .args(arguments);
        if !arguments.iter().any(|it| it.starts_with("-Ft") || it.starts_with("--format=t")) {
            let places =
                "SELECT oid, pg_tablespace_location(oid) FROM pg_tablespace WHERE oid >= 16384";
            for (oid, place) in self.sql(places).lines().filter_map(|line| line.split_once('|')) {
                backup.arg(format!(
                    "--tablespace-mapping={place}={}",
                    copied.home().join(oid).display()
                ));
            }
        }
        process::run(&mut backup);
        copied
    }
}
