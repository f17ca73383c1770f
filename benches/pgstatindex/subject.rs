//! The index under test, and the two ways of getting its statistics.

use std::iter;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::time::{Duration, Instant};

use serde_json::Value;
use testkit::{Cluster, Relation};

pub const MAJOR: u32 = 18;
pub const INDEX: &str = "numbers_k";

/// A running cluster that holds the index.
pub struct Subject {
    pub cluster: Cluster,
    pub index: Relation,
}

impl Subject {
    /// Starts the cluster kept for this many rows, building whatever it lacks.
    pub fn open(directory: &Path, rows: usize) -> Self {
        let directory = directory.join(format!("{rows}-rows"));
        eprintln!("Preparing {}", directory.display());
        let cluster = Cluster::builder(MAJOR)
            .checksums(true)
            .persistent(directory)
            // Spares the build from writing everything to the WAL as well.
            .setting("wal_level", "minimal")
            .setting("max_wal_senders", "0")
            .start();
        cluster.sql(&format!(
            "CREATE EXTENSION IF NOT EXISTS pgstattuple;
             CREATE EXTENSION IF NOT EXISTS pg_prewarm;
             CREATE EXTENSION IF NOT EXISTS pg_buffercache;
             CREATE TABLE IF NOT EXISTS numbers AS SELECT generate_series(1::bigint, {rows}) AS k;
             CREATE INDEX IF NOT EXISTS {INDEX} ON numbers (k);"
        ));
        let mut subject = Self { index: cluster.relation(INDEX), cluster };
        subject.restart();
        // Otherwise the table would be written back in the middle of the measurements.
        nix::unistd::sync();
        subject
    }

    /// Restarts the server, which empties shared_buffers.
    pub fn restart(&mut self) {
        self.cluster.stop();
        self.cluster.start();
    }

    /// The index's segment files.
    pub fn files(&self) -> Vec<PathBuf> {
        let first = self.cluster.data_dir().join(&self.index.path);
        let later = (1..).map(|segment| first.with_extension(segment.to_string()));
        iter::once(first.clone()).chain(later.take_while(|path| path.exists())).collect()
    }

    /// The query's time on a new connection, as psql reports it: connecting is not counted.
    pub fn time_server(&self) -> Duration {
        let output =
            self.cluster.sql(&format!("\\timing on\nSELECT * FROM pgstatindex('{INDEX}')"));
        let milliseconds = output
            .split_once("Time: ")
            .and_then(|(_, rest)| rest.split(' ').next()?.parse::<f64>().ok())
            .unwrap_or_else(|| panic!("psql gave no time: {output}"));
        Duration::from_secs_f64(milliseconds / 1000.0)
    }

    /// The time of the whole pgscan process, from before its start until after its exit.
    pub fn time_pgscan(&self, options: &str) -> Duration {
        let mut command = self.pgscan(options);
        let start = Instant::now();
        let output = command.output().expect("cannot run pgscan");
        let elapsed = start.elapsed();
        self.check(options, &output);
        elapsed
    }

    /// Whether pgscan can run with these options here. Containers often forbid io_uring.
    pub fn can_run(&self, options: &str) -> bool {
        let output = self.pgscan(options).output().expect("cannot run pgscan");
        let refused = options.contains("io_uring") && output.status.code() == Some(2);
        if refused {
            eprint!("SKIPPED {options}: {}", String::from_utf8_lossy(&output.stderr));
        }
        !refused
    }

    /// The command that prints the index's statistics.
    pub fn pgscan(&self, options: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_pgscan"));
        command.arg("index").arg(self.cluster.data_dir().join(&self.index.path));
        command.args(["--format", "json"]).args(options.split_whitespace());
        command
    }

    /// Panics unless pgscan gave the server's answer.
    pub fn check(&self, options: &str, output: &Output) {
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "pgscan {options}: {}\n{stderr}", output.status);
        let report: Value = serde_json::from_slice(&output.stdout).expect("pgscan printed no JSON");
        let differences = self.index.differences(&report["relations"][0]);
        assert!(differences.is_empty(), "pgscan {options}: {differences:#?}");
    }
}
