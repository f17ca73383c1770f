//! Finds the installed PostgreSQL programs, and reports the tests that cannot run on this machine.

use std::env;
use std::fmt::Display;
use std::io::{self, Write};
use std::path::{self, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use nix::unistd::Uid;

use crate::process;

/// The major versions that pgscan supports.
pub const MAJORS: [u32; 8] = [12, 13, 14, 15, 16, 17, 18, 19];

/// These programs only send SQL, so an installation that lacks them can use another version's.
const PORTABLE_CLIENTS: [&str; 3] = ["psql", "pgbench", "pg_amcheck"];
/// The version whose clients are used in that case. It must match scripts/install-postgres.
const CLIENTS_MAJOR: u32 = 18;

/// Whether tests should run on `major`. They do unless `PGSCAN_PG_MAJORS` is set and does not list
/// it, which is reported as a [`skip`].
pub fn is_selected(major: u32) -> bool {
    let Some(list) = setting("PGSCAN_PG_MAJORS") else { return true };
    let parse = |word: &str| {
        let major = word.trim().parse().ok().filter(|major| MAJORS.contains(major));
        major.unwrap_or_else(|| panic!("PGSCAN_PG_MAJORS: {word:?} is not one of {MAJORS:?}"))
    };
    let majors: Vec<u32> = list.split(',').map(parse).collect();
    let selected = majors.contains(&major);
    if !selected {
        skip(&format!("PostgreSQL {major}"), format!("PGSCAN_PG_MAJORS={list}"));
    }
    selected
}

/// The programs of one major version.
#[derive(Debug, Clone)]
pub struct Installation {
    major: u32,
    bin_dir: PathBuf,
}

impl Installation {
    /// Looks in `PGSCAN_PG<major>_BIN`, or else in `$PGSCAN_PG_ROOT/<major>/bin`.
    ///
    /// # Errors
    /// If the server is not there. The message says how to install it.
    pub fn find(major: u32) -> Result<Self, String> {
        let variable = format!("PGSCAN_PG{major}_BIN");
        let bin_dir = setting(&variable)
            .map_or_else(|| root().join(major.to_string()).join("bin"), PathBuf::from);
        let bin_dir = path::absolute(bin_dir).map_err(|error| error.to_string())?;
        let installation = Self { major, bin_dir };
        installation.check_version().map_err(|cause| {
            format!(
                "PostgreSQL {major} is not usable in {}: {cause}\n\
                 Run `scripts/install-postgres {major}`, or set {variable} to the bin \
                 directory of an installation that has the contrib modules.",
                installation.bin_dir.display()
            )
        })?;
        Ok(installation)
    }

    /// The major version.
    pub fn major(&self) -> u32 {
        self.major
    }

    /// The directory of the server's shared libraries, which include its ICU.
    pub fn library_dir(&self) -> PathBuf {
        self.bin_dir.with_file_name("lib")
    }

    /// Whether the installation includes `program`. The package of PostgreSQL 19 has only
    /// `postgres`, `initdb` and `pg_ctl`.
    pub fn has(&self, program: &str) -> bool {
        self.bin_dir.join(program).is_file()
    }

    /// Like [`has`](Self::has), but reports a [`skip`] if the program is missing.
    pub fn has_or_skips(&self, program: &str) -> bool {
        let (has, major) = (self.has(program), self.major);
        if !has {
            skip(&format!("{program} on PostgreSQL {major}"), "it is not installed");
        }
        has
    }

    /// Returns a command that runs a program under the server's account, in the C locale and UTC.
    ///
    /// If `psql`, `pgbench` or `pg_amcheck` is missing, the one from PostgreSQL 18 is used.
    pub fn command(&self, program: &str) -> Command {
        if PORTABLE_CLIENTS.contains(&program) && !self.has(program) && self.major != CLIENTS_MAJOR
        {
            static FALLBACK: LazyLock<Installation> = LazyLock::new(|| {
                Installation::find(CLIENTS_MAJOR).unwrap_or_else(|why| panic!("{why}"))
            });
            return FALLBACK.command(program);
        }
        let mut command = Command::new(self.bin_dir.join(program));
        // Variables such as PGHOSTADDR and PGSERVICE could point psql at somebody's real server.
        for (name, _) in env::vars_os() {
            if name.as_encoded_bytes().starts_with(b"PG") {
                command.env_remove(name);
            }
        }
        command.env("LC_ALL", "C").env("TZ", "UTC");
        process::run_as_server(&mut command);
        command
    }

    fn check_version(&self) -> Result<(), String> {
        if !self.has("postgres") {
            return Err("there is no `postgres` program".into());
        }
        let banner = process::try_run(self.command("postgres").arg("--version"), "")?;
        let number = banner.split(|c: char| !c.is_ascii_digit()).find(|word| !word.is_empty());
        if number == Some(&self.major.to_string()) {
            Ok(())
        } else {
            Err(format!("it is {}", banner.trim()))
        }
    }
}

/// The directory that contains the installations. It must match scripts/install-postgres.
fn root() -> PathBuf {
    if let Some(root) = setting("PGSCAN_PG_ROOT") {
        root.into()
    } else if Uid::effective().is_root() {
        // The account that runs the servers has no access to root's home directory.
        "/opt/pgscan-servers".into()
    } else {
        env::home_dir().unwrap_or_default().join(".cache/pgscan-servers")
    }
}

fn setting(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// The only skips that continuous integration accepts, each with its reason.
const ALLOWED_IN_CI: [(&str, &str); 10] = [
    ("extensions", "installing PostGIS would take minutes"),
    ("lz4 on PostgreSQL 14", BUILT_WITHOUT_IT),
    ("lz4 on PostgreSQL 15", BUILT_WITHOUT_IT),
    ("zstd on PostgreSQL 15", BUILT_WITHOUT_IT),
    ("lz4 on PostgreSQL 16", BUILT_WITHOUT_IT),
    ("zstd on PostgreSQL 16", BUILT_WITHOUT_IT),
    ("lz4 on PostgreSQL 19", BUILT_WITHOUT_IT),
    ("zstd on PostgreSQL 19", BUILT_WITHOUT_IT),
    ("pg_checksums on PostgreSQL 19", NOT_IN_THE_PACKAGE),
    ("pg_verifybackup on PostgreSQL 19", NOT_IN_THE_PACKAGE),
];
const BUILT_WITHOUT_IT: &str = "the package of that server is built without this compression";
const NOT_IN_THE_PACKAGE: &str = "the only package of that server lacks this program";

/// Reports on stderr that the check `what` is skipped, and why.
///
/// If the variable `CI` is set, this panics unless the check is on a short list of accepted skips.
/// Otherwise a missing program could switch tests off, and nobody would notice.
pub fn skip(what: &str, why: impl Display) {
    // The test harness would hide the output of `eprintln!`.
    writeln!(io::stderr().lock(), "SKIPPED {what}: {why}").ok();
    if env::var_os("CI").is_some_and(|value| !value.is_empty() && value != "false") {
        let allowed = ALLOWED_IN_CI.iter().find(|(allowed, _)| *allowed == what);
        let (_, reason) = allowed.unwrap_or_else(|| panic!("CI must not skip {what}: {why}"));
        writeln!(io::stderr().lock(), "CI accepts that, because {reason}.").ok();
    }
}
