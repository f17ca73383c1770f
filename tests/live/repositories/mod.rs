//! pgBackRest and Barman make backups while a client writes. The tests compare pgscan's figures
//! with those of a server after the tool's own restore. They also read from real servers for S3 and
//! Azure.
//!
//! `scripts/install-backup-tools` installs the programs.
#![cfg(all(
    feature = "azure",
    feature = "bzip2",
    feature = "encryption",
    feature = "gzip",
    feature = "lz4",
    feature = "s3",
    feature = "snappy",
    feature = "xz",
    feature = "zstd"
))]

#[path = "../../cli/repositories/answers.rs"]
mod answers;
mod archive;
mod azurite;
mod barman;
mod barman_cloud;
mod barman_layouts;
mod pgbackrest;
mod seaweed;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{env, thread};

use serde_json::Value;
use testkit::runner::Run;
use testkit::{Cluster, process};

const SCHEMA: &str = "
    CREATE EXTENSION pgstattuple;
    CREATE TABLE orders (id serial PRIMARY KEY, state int, note text);
    CREATE INDEX ON orders USING hash (state);
    CREATE TABLE events (id serial PRIMARY KEY, tags int[]) TABLESPACE fast;
    CREATE INDEX ON events USING gin (tags) TABLESPACE fast;
    INSERT INTO orders (state, note) SELECT n % 500, 'note ' || n FROM generate_series(1, 10000) n;
    ALTER DATABASE template1 IS_TEMPLATE false; DROP DATABASE template1";
const WRITES: &str = "
    INSERT INTO orders (state, note) SELECT n, 'later' FROM generate_series(1, 50) n;
    UPDATE orders SET state = state + 1 WHERE id % 997 = (random() * 996)::int;
    INSERT INTO events (tags) SELECT ARRAY[n, n % 7] FROM generate_series(1, 20) n;
    BEGIN; DELETE FROM events WHERE id % 5 = 0; ROLLBACK;
    DELETE FROM events WHERE id % 31 = 0";
const ANSWERS: &str = "
    SET extra_float_digits = 3;
    SELECT json_agg(json_build_object('database', 'postgres', 'schema', 'public', 'name', relname,
        'access_method', amname, 'stats', CASE amname
            WHEN 'btree' THEN row_to_json(pgstatindex(c.oid::regclass))
            WHEN 'hash' THEN row_to_json(pgstathashindex(c.oid::regclass))
            WHEN 'gin' THEN row_to_json(pgstatginindex(c.oid::regclass))
            ELSE row_to_json(pgstattuple(c.oid::regclass))
        END))
    FROM pg_class c JOIN pg_am ON pg_am.oid = relam
    WHERE relnamespace = 'public'::regnamespace AND relkind IN ('r', 'i')";

/// Returns the folder in which `scripts/install-backup-tools` puts a package's programs.
fn tools(package: &str) -> PathBuf {
    let root = match env::var_os("PGSCAN_BACKUP_TOOLS") {
        Some(root) => root.into(),
        None if nix::unistd::geteuid().is_root() => PathBuf::from("/opt/pgscan-backup-tools"),
        None => Path::new(&env::var_os("HOME").unwrap()).join(".cache/pgscan-backup-tools"),
    };
    let bin = root.join(package).join("bin");
    assert!(bin.is_dir(), "{} is missing; run scripts/install-backup-tools", bin.display());
    bin
}

/// Runs `pgscan verify` on one table. `name_it` adds the arguments that select the backup.
fn verify(name_it: impl FnOnce(&mut Command)) -> Run {
    let mut command = answers::pgscan("verify");
    name_it(&mut command);
    Run::of(command.args(["orders", "--format=json"]))
}

/// A server that archives its WAL. `home` is the folder that holds its data directory.
struct ArchivingServer {
    cluster: Cluster,
    home: PathBuf,
    major: u32,
}

impl ArchivingServer {
    /// Starts a server. `configure` is called before WAL archiving is switched on.
    fn start(major: u32, configure: impl FnOnce(&mut Self)) -> Self {
        let cluster = Cluster::builder(major).start();
        cluster.create_tablespace("fast");
        cluster.sql(SCHEMA);
        let home = cluster.data_dir().parent().unwrap().to_owned();
        let mut source = Self { cluster, home, major };
        source.cluster.sql("SELECT pg_switch_wal()");
        configure(&mut source);
        source.cluster.stop();
        source.cluster.set("archive_mode", "on");
        source.cluster.start();
        source
    }

    /// Returns a command that runs a shell script in `home`, as the server's user.
    fn shell(&self, script: &str) -> Command {
        let mut shell = self.cluster.client("/bin/bash");
        shell.args(["-euc", script]).current_dir(&self.home).env("HOME", &self.home);
        shell
    }

    fn sh(&self, script: &str) -> String {
        process::run(&mut self.shell(script))
    }

    /// Returns the path of one of the server's programs.
    fn program(&self, name: &str) -> String {
        self.cluster
            .sql(&format!("SELECT setting || '/{name}' FROM pg_config WHERE name = 'BINDIR'"))
    }

    /// Makes the server copy each WAL file into a folder of `home`, under its name once it is whole.
    fn archive_to(&mut self, folder: &str) {
        self.sh(&format!("mkdir -p {folder}"));
        let file = format!("{}/{folder}/%f", self.home.display());
        self.cluster.set("archive_command", &format!("cp %p {file}.tmp && mv {file}.tmp {file}"));
    }

    /// Ends the current WAL segment, and waits until it is archived.
    fn switch_wal(&self) {
        // An empty segment would not be ended.
        self.cluster.sql("SELECT pg_logical_emit_message(false, '', '')");
        let last = self.cluster.sql("SELECT pg_walfile_name(pg_switch_wal())");
        let is_archived = format!("'{last}' <= left(last_archived_wal, 24) FROM pg_stat_archiver");
        self.cluster.wait_until(&is_archived);
    }

    fn while_writing<T>(&self, work: impl FnOnce() -> T) -> T {
        struct Stop<'a>(&'a AtomicBool);
        impl Drop for Stop<'_> {
            fn drop(&mut self) {
                self.0.store(true, Ordering::Relaxed);
            }
        }
        let is_done = AtomicBool::new(false);
        thread::scope(|scope| {
            scope.spawn(|| {
                while !is_done.load(Ordering::Relaxed) {
                    self.cluster.sql(WRITES);
                    thread::sleep(Duration::from_millis(40));
                }
            });
            let _stop = Stop(&is_done);
            work()
        })
    }

    /// Runs a script that restores a backup to `restored/data`, and returns the answers of a server
    /// that has recovered it.
    fn answers_after(&self, mut restore: Command, restore_command: &str) -> Value {
        self.sh("rm -rf restored; mkdir restored");
        process::run(&mut restore);
        self.sh("touch restored/data/recovery.signal; chmod 700 restored/data");
        let restored = Cluster::builder(self.major)
            .persistent(self.home.join("restored"))
            .setting("restore_command", restore_command)
            .setting("recovery_target", "immediate")
            .setting("recovery_target_action", "promote")
            .start();
        while restored.sql("SELECT pg_is_in_recovery()") == "t" {
            thread::sleep(Duration::from_millis(20));
        }
        serde_json::from_str(&restored.sql(ANSWERS)).unwrap()
    }
}
