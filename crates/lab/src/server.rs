//! PostgreSQL, as the builder of the data and as a peer.

use std::cell::{Cell, RefCell, RefMut};
use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::Duration;

use testkit::Cluster;

use crate::{Sample, Trial};

pub(crate) const MAJOR: u32 = 18;
const DEFAULT_METHOD: &str = "worker";

/// A running cluster with checksums, whose files are kept between runs.
#[derive(Debug)]
pub struct Server {
    cluster: RefCell<Cluster>,
    methods: Vec<&'static str>,
    refusals: Vec<String>,
    method: Cell<&'static str>,
    /// Under `cargo test` the times are ignored, so restarts and flushes are skipped.
    is_check: bool,
}

impl Server {
    pub(crate) fn start(directory: &Path, is_check: bool) -> Self {
        let cluster = Cluster::builder(MAJOR)
            .checksums(true)
            .persistent(directory)
            // With this level, a table that one transaction creates and fills is not written to the
            // WAL.
            .setting("wal_level", "minimal")
            .setting("max_wal_senders", "0")
            .start();
        let extensions = ["pgstattuple", "pg_prewarm", "pg_buffercache"];
        cluster.sql(&extensions.map(|it| format!("CREATE EXTENSION IF NOT EXISTS {it};")).concat());
        let built_in = cluster.sql("SELECT enumvals FROM pg_settings WHERE name = 'io_method'");
        let (mut methods, mut refusals) = (vec!["sync", DEFAULT_METHOD], Vec::new());
        match ring_refusal() {
            _ if !built_in.contains("io_uring") => refusals.push("it lacks io_uring".into()),
            Some(refusal) => refusals.push(refusal),
            None => methods.push("io_uring"),
        }
        Self { cluster: cluster.into(), methods, refusals, method: DEFAULT_METHOD.into(), is_check }
    }

    pub(crate) fn version(&self) -> String {
        self.sql("SHOW server_version")
    }

    pub(crate) fn refusals(&self) -> &[String] {
        &self.refusals
    }

    /// The cluster itself.
    pub fn cluster(&self) -> RefMut<'_, Cluster> {
        self.cluster.borrow_mut()
    }

    /// Its data directory.
    pub fn data_dir(&self) -> PathBuf {
        self.cluster().data_dir().into()
    }

    /// Runs a script on a new connection, and returns its rows.
    pub fn sql(&self, script: &str) -> String {
        self.cluster().sql(script)
    }

    /// The first segment of a relation.
    pub fn path(&self, relation: &str) -> PathBuf {
        self.data_dir().join(self.sql(&format!("SELECT pg_relation_filepath('{relation}')")))
    }

    /// Unless `table` exists, runs the script that makes it, and vacuums it.
    pub fn build(&self, table: &str, script: &str) {
        let is_done = format!("SELECT obj_description(to_regclass('{table}')) = 'built'");
        if self.sql(&is_done) == "t" {
            return;
        }
        eprintln!("Building {table}");
        let build = || {
            self.sql(&format!(
                "SET maintenance_work_mem = '1GB';
                 BEGIN; DROP TABLE IF EXISTS {table}; {script}; COMMIT;
                 VACUUM (FREEZE, ANALYZE) {table}; COMMENT ON TABLE {table} IS 'built'"
            ))
        };
        // Random inserts into an index that does not fit would take many times as long.
        if script.contains("INSERT") && !self.is_check {
            self.with_shared_buffers(3072, build)
        } else {
            build()
        };
        self.settle();
    }

    /// Writes all changes to the disk now, so that this does not happen during a measurement.
    pub fn settle(&self) {
        self.sql("CHECKPOINT");
        if !self.is_check {
            let directory = File::open(self.data_dir()).expect("the data directory has gone");
            nix::unistd::syncfs(directory).expect("cannot flush the file system");
        }
    }

    /// Restarts the server, which empties `shared_buffers`.
    pub fn restart(&self) {
        let mut cluster = self.cluster();
        cluster.stop();
        cluster.set("io_method", self.method.get());
        cluster.start();
    }

    /// Restarts with this much `shared_buffers` for `work`, and with the default afterwards.
    pub fn with_shared_buffers<T>(&self, mebibytes: u64, work: impl FnOnce() -> T) -> T {
        self.cluster().set("shared_buffers", &format!("{mebibytes}MB"));
        self.restart();
        let result = work();
        self.cluster().reset("shared_buffers");
        self.restart();
        result
    }

    /// Runs a script on a new connection. Returns the time of its last statement, as psql reports
    /// it, and the last row.
    pub fn time(&self, script: &str) -> (Sample, String) {
        let output = self.sql(&format!("\\timing on\n{script}"));
        let (rows, time) = output.rsplit_once("Time: ").expect("psql gave no time");
        let millis = time.split(' ').next().and_then(|number| number.parse::<f64>().ok());
        let elapsed = Duration::from_secs_f64(millis.expect("psql's time is no number") / 1000.0);
        (Sample::reported(elapsed), rows.lines().last().unwrap_or_default().into())
    }

    /// Adds a cell for the script under each `io_method`, each time after a restart. `check` is given
    /// its last row.
    pub fn add_cells<'a>(
        &'a self,
        trial: &mut Trial<'a>,
        script: &str,
        check: impl Fn(&str) + Clone + 'a,
    ) {
        for &method in &self.methods {
            let (script, check) = (script.to_owned(), check.clone());
            trial.cell(format!("PostgreSQL, {method}"), move || {
                if !self.is_check {
                    self.method.set(method);
                    self.restart();
                }
                let (sample, row) = self.time(&script);
                check(&row);
                sample
            });
        }
    }
}

/// Returns why io_uring is not available. If we cannot use it, the server cannot either.
fn ring_refusal() -> Option<String> {
    use pagefile::readstream::{FileStorage, IoMethod, StreamOptions};

    let options = StreamOptions::new().io_method(IoMethod::IoUring);
    options.open(FileStorage::new(1), 0..0).err().map(|why| why.to_string())
}
