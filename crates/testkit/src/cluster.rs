//! A data directory and the server that runs on it.

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::path::{self, Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use tempfile::TempDir;

use crate::{Installation, process};

/// Autovacuum is off, because it could change the files after the server has reported on them.
const DEFAULT_SETTINGS: [(&str, &str); 2] = [("autovacuum", "off"), ("fsync", "off")];
/// How long [`Cluster::wait_until`] waits.
const WAIT_TIMEOUT: Duration = Duration::from_secs(300);

/// The options of a [`Cluster`].
#[derive(Debug)]
pub struct ClusterBuilder {
    major: u32,
    checksums: bool,
    directory: Option<PathBuf>,
    settings: BTreeMap<String, String>,
}

impl ClusterBuilder {
    /// Sets whether a new cluster has page checksums. The default is on, for every version.
    pub fn checksums(mut self, checksums: bool) -> Self {
        self.checksums = checksums;
        self
    }

    /// Keeps the cluster in `directory`. If there is a cluster there already, it is reused.
    pub fn persistent(mut self, directory: impl AsRef<Path>) -> Self {
        self.directory = Some(path::absolute(directory).expect("the directory's path is invalid"));
        self
    }

    /// Sets a server parameter. `autovacuum` and `fsync` are off unless set here.
    pub fn setting(mut self, name: &str, value: &str) -> Self {
        self.settings.insert(name.into(), value.into());
        self
    }

    /// Runs `initdb` unless the cluster exists, and starts the server.
    pub fn start(self) -> Cluster {
        let installation = Installation::find(self.major).unwrap_or_else(|why| panic!("{why}"));
        let scratch = TempDir::with_prefix("pgscan-").expect("cannot make a temporary directory");
        process::give_to_server(scratch.path());
        let home = self.directory.unwrap_or_else(|| scratch.path().into());
        let data_dir = make_directory(home.join("data"));
        let settings = self.settings;
        let mut cluster = Cluster {
            installation,
            home,
            data_dir,
            settings,
            environment: BTreeMap::new(),
            running: false,
            scratch,
        };
        if !cluster.data_dir.join("PG_VERSION").exists() {
            cluster.initdb(self.checksums);
        }
        cluster.start();
        cluster
    }
}

/// A PostgreSQL cluster. Dropping it stops the server and, unless it is persistent, removes it.
#[derive(Debug)]
pub struct Cluster {
    installation: Installation,
    /// The directory that contains the data directory and the tablespaces.
    home: PathBuf,
    data_dir: PathBuf,
    settings: BTreeMap<String, String>,
    environment: BTreeMap<String, PathBuf>,
    running: bool,
    /// The directory that contains the log and the socket, whose path must be short.
    scratch: TempDir,
}

impl Cluster {
    /// Returns a builder for a cluster of the given major version.
    pub fn builder(major: u32) -> ClusterBuilder {
        let settings = DEFAULT_SETTINGS.map(|(name, value)| (name.into(), value.into())).into();
        ClusterBuilder { major, checksums: true, directory: None, settings }
    }

    /// The programs that run this cluster.
    pub fn installation(&self) -> &Installation {
        &self.installation
    }

    /// The data directory, as an absolute path.
    pub fn data_dir(&self) -> &Path {
        &self.data_dir
    }

    /// Sets a server parameter. It takes effect at the next start.
    pub fn set(&mut self, name: &str, value: &str) {
        self.settings.insert(name.into(), value.into());
    }

    /// Resets a server parameter to PostgreSQL's default. It takes effect at the next start.
    pub fn reset(&mut self, name: &str) {
        self.settings.remove(name);
    }

    /// Sets a variable in the server's environment. It takes effect at the next start.
    pub fn set_variable(&mut self, name: &str, value: &Path) {
        self.environment.insert(name.into(), value.into());
    }

    /// Starts the stopped server and waits until it accepts connections.
    pub fn start(&mut self) {
        assert!(!self.running, "the server is already running");
        self.write_settings();
        let log = self.scratch.path().join("server.log");
        let outcome = process::try_run(self.pg_ctl("start").arg("--log").arg(&log), "");
        if let Err(failure) = outcome {
            panic!("{failure}\n{}", fs::read_to_string(log).unwrap_or_default());
        }
        self.running = true;
    }

    /// Shuts the server down cleanly, so that all changes are written to the files.
    pub fn stop(&mut self) {
        self.shut_down("fast").unwrap_or_else(|failure| panic!("{failure}"));
    }

    /// Stops the server without a checkpoint, as a crash would.
    pub fn crash(&mut self) {
        self.shut_down("immediate").unwrap_or_else(|failure| panic!("{failure}"));
    }

    /// Runs a psql script on a new connection to the database `postgres`.
    ///
    /// Returns the rows, unaligned and without headers. Panics at the first error.
    pub fn sql(&self, script: &str) -> String {
        self.sql_in("postgres", script)
    }

    /// Like [`sql`](Self::sql), in another database.
    pub fn sql_in(&self, database: &str, script: &str) -> String {
        let rows = process::try_run(&mut self.psql(database), script);
        rows.unwrap_or_else(|why| panic!("{why}")).trim_end().into()
    }

    /// Waits until the SQL expression `condition` is true. Panics after five minutes.
    pub fn wait_until(&self, condition: &str) {
        let started = Instant::now();
        while self.sql(&format!("SELECT {condition}")) != "t" {
            assert!(started.elapsed() < WAIT_TIMEOUT, "timed out waiting for {condition}");
            thread::sleep(Duration::from_millis(20));
        }
    }

    /// Runs a psql script, and keeps its connection open.
    pub fn session(&self, database: &str, script: &str) -> Session {
        const DONE: &str = "the script has run";
        let mut psql = self.psql(database);
        psql.stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = psql.spawn().expect("cannot run psql");
        let stdin = child.stdin.as_mut().expect("stdin is piped");
        writeln!(stdin, "{script}\nSELECT '{DONE}';").expect("psql exited early");
        let mut lines = BufReader::new(child.stdout.as_mut().expect("stdout is piped")).lines();
        assert!(lines.any(|line| line.is_ok_and(|line| line == DONE)), "psql failed: {script}");
        Session(child)
    }

    /// Returns a command for one of the client programs, set up to connect to this server.
    pub fn client(&self, program: &str) -> Command {
        let mut client = self.installation.command(program);
        client.env("PGHOST", self.scratch.path()).env("PGPORT", "5432").env("PGUSER", "postgres");
        client.env("PGCLIENTENCODING", "UTF8");
        client
    }

    pub(crate) fn psql(&self, database: &str) -> Command {
        let mut psql = self.client("psql");
        psql.args([
            "--no-psqlrc",
            "--quiet",
            "--no-align",
            "--tuples-only",
            "--set=ON_ERROR_STOP=1",
        ]);
        psql.env("PGDATABASE", database);
        psql
    }

    /// Creates a tablespace in a directory next to the data directory.
    pub fn create_tablespace(&self, name: &str) {
        let location = make_directory(self.home.join(format!("tablespace-{name}")));
        let location = quote(&location.to_string_lossy());
        self.sql(&format!("CREATE TABLESPACE \"{name}\" LOCATION {location}"));
    }

    /// Runs `pg_controldata`, and returns its values by their labels.
    pub fn controldata(&self) -> BTreeMap<String, String> {
        process::run(self.installation.command("pg_controldata").arg(&self.data_dir))
            .lines()
            .filter_map(|line| line.split_once(':'))
            .map(|(label, value)| (label.into(), value.trim().into()))
            .collect()
    }

    pub(crate) fn is_running(&self) -> bool {
        self.running
    }

    fn initdb(&self, checksums: bool) {
        let mut initdb = self.installation.command("initdb");
        // Trust authentication is safe, because only the server's account can open the socket.
        initdb.args(["--auth=trust", "--username=postgres", "--locale=C", "--encoding=UTF8", "-N"]);
        if checksums {
            initdb.arg("--data-checksums");
        } else if self.installation.major() >= 18 {
            initdb.arg("--no-data-checksums");
        }
        process::run(initdb.arg(&self.data_dir));
    }

    fn write_settings(&self) {
        let socket_dir = self.scratch.path().to_string_lossy();
        // These are written last, so that no other setting can open the server to other users.
        let fixed = [
            ("listen_addresses", ""),
            ("port", "5432"),
            ("unix_socket_directories", &socket_dir),
            ("unix_socket_permissions", "0700"),
        ];
        let chosen = self.settings.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        let lines: Vec<_> = chosen
            .chain(fixed)
            .map(|(name, value)| format!("{name} = {}\n", quote(value)))
            .collect();
        fs::write(self.data_dir.join("postgresql.auto.conf"), lines.concat())
            .expect("cannot write the server's settings");
    }

    fn pg_ctl(&self, action: &str) -> Command {
        let mut pg_ctl = self.installation.command("pg_ctl");
        pg_ctl.args([action, "--wait", "--timeout=600", "--pgdata"]).arg(&self.data_dir);
        pg_ctl.envs(&self.environment);
        pg_ctl
    }

    fn shut_down(&mut self, mode: &str) -> Result<(), String> {
        if self.running {
            process::try_run(self.pg_ctl("stop").args(["--mode", mode]), "")?;
            self.running = false;
        }
        Ok(())
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        let temporary = self.home == self.scratch.path();
        if let Err(failure) = self.shut_down(if temporary { "immediate" } else { "fast" }) {
            eprintln!("{failure}");
        }
    }
}

/// An open connection. Its transaction and temporary tables last until it is dropped.
#[derive(Debug)]
pub struct Session(Child);

impl Drop for Session {
    fn drop(&mut self) {
        // `wait` closes psql's standard input, which makes psql exit.
        self.0.wait().ok();
    }
}

/// Quotes `text` as a string literal, for SQL or a configuration file.
pub(crate) fn quote(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

fn make_directory(path: PathBuf) -> PathBuf {
    fs::create_dir_all(&path)
        .unwrap_or_else(|error| panic!("cannot make {}: {error}", path.display()));
    process::give_to_server(&path);
    path
}
