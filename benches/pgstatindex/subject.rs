//! The index under test, and the two ways of getting its statistics.

use std::path::PathBuf;
use std::process::{Command, Output};
use std::time::Duration;

use testkit::{Cluster, Relation};

use crate::support::{self, Settings};

pub const INDEX: &str = "numbers_k";

/// A running cluster that holds the index.
pub struct Subject {
    pub cluster: Cluster,
    pub index: Relation,
}

impl Subject {
    /// Starts the cluster kept for this many rows, building whatever it lacks.
    pub fn open(settings: &Settings, rows: usize) -> Self {
        let build = format!(
            "CREATE EXTENSION IF NOT EXISTS pgstattuple;
             CREATE EXTENSION IF NOT EXISTS pg_prewarm;
             CREATE EXTENSION IF NOT EXISTS pg_buffercache;
             CREATE TABLE IF NOT EXISTS numbers AS SELECT generate_series(1::bigint, {rows}) AS k;
             CREATE INDEX IF NOT EXISTS {INDEX} ON numbers (k);"
        );
        let cluster = settings.cluster(&format!("{rows}-rows"), &build);
        Self { index: cluster.relation(INDEX), cluster }
    }

    /// The index's first segment.
    pub fn path(&self) -> PathBuf {
        self.cluster.data_dir().join(&self.index.path)
    }

    /// The index's segment files.
    pub fn files(&self) -> Vec<PathBuf> {
        support::segments(&self.path())
    }

    pub fn time_server(&self) -> Duration {
        support::time_sql(&self.cluster, &format!("SELECT * FROM pgstatindex('{INDEX}')")).0
    }

    pub fn time_pgscan(&self, options: &str) -> Duration {
        let (elapsed, output) = support::time(&mut self.pgscan(options));
        self.check(&output);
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
        support::pgscan("index", &self.path(), options)
    }

    /// Panics unless pgscan gave the server's answer.
    pub fn check(&self, output: &Output) {
        let differences = self.index.differences(&support::json(output)["relations"][0]);
        assert!(differences.is_empty(), "{differences:#?}");
    }
}
