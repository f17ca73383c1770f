//! A connection that stays open.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Stdio};

use crate::Cluster;

const DONE: &str = "the script has run";

/// Holds its transaction and temporary tables until it is dropped.
#[derive(Debug)]
pub struct Session(Child);

impl Cluster {
    /// Runs a psql script, and keeps its connection.
    pub fn session(&self, database: &str, script: &str) -> Session {
        let mut psql = self.psql(database);
        let mut child = psql.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().expect("no psql");
        let stdin = child.stdin.as_mut().expect("stdin is piped");
        writeln!(stdin, "{script}\nSELECT '{DONE}';").expect("psql has gone");
        let mut lines = BufReader::new(child.stdout.as_mut().expect("stdout is piped")).lines();
        assert!(lines.any(|line| line.is_ok_and(|line| line == DONE)), "psql failed: {script}");
        Session(child)
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        // This closes its input, at which it leaves.
        self.0.wait().ok();
    }
}
