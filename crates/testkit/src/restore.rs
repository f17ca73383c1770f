//! Starts a server on a copy that may be damaged, to learn whether the copy restores.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::{Copied, Installation, process};

/// A server that waits for more WAL never accepts connections.
const START_TIMEOUT: Duration = Duration::from_secs(60);

impl Copied {
    /// Copies a data directory with everything in it, as `cp -a` does. Links stay links.
    pub fn of(data_dir: &Path) -> Self {
        let copied = Self::new();
        process::run(Command::new("cp").arg("-a").arg(data_dir).arg(&copied.path));
        copied
    }

    /// Starts a server on this copy, runs `query` in the database `postgres`, and stops the server.
    /// That changes the copy.
    ///
    /// # Errors
    /// Returns the server's log if it does not start, or if the query fails.
    pub fn try_query(&self, installation: &Installation, query: &str) -> Result<String, String> {
        let log = self.home().join("server.log");
        let mut postgres = installation.command("postgres");
        // These do not depend on the configuration files, which may be lost.
        postgres.arg("-D").arg(&self.path).arg("-k").arg(self.home()).args([
            "--listen_addresses=",
            "--port=5432",
            "--fsync=off",
            "--autovacuum=off",
            "--shared_buffers=8MB",
            "--max_prepared_transactions=10",
            "--restart_after_crash=off",
        ]);
        postgres.stderr(File::create(&log).expect("cannot create the log"));
        let (mut server, began) = (postgres.spawn().expect("cannot run postgres"), Instant::now());
        let read_log = || String::from_utf8_lossy(&fs::read(&log).unwrap_or_default()).into_owned();
        while !read_log().contains("ready to accept") && began.elapsed() < START_TIMEOUT {
            if server.try_wait().expect("cannot wait for postgres").is_some() {
                return Err(read_log());
            }
            thread::sleep(Duration::from_millis(5));
        }
        let mut psql = installation.command("psql");
        psql.args(["-XqAt", "--set=ON_ERROR_STOP=1", "-U", "postgres", "-h"]).arg(self.home());
        let rows = process::try_run(&mut psql, query);
        kill(Pid::from_raw(server.id() as i32), Signal::SIGQUIT).expect("cannot stop postgres");
        server.wait().expect("cannot wait for postgres");
        rows.map(|it| it.trim().to_owned()).map_err(|why| why + &read_log())
    }
}
