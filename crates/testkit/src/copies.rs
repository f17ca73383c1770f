//! Copies of a cluster, taken with `cp` or `pg_basebackup`.
//!
//! Some installations have no `pg_basebackup`, and an older one refuses to connect to a newer
//! server. Then psql sends the replication command `BASE_BACKUP`, and the server writes the
//! archives and the manifest into a directory. Only the client's part is imitated here: unpacking,
//! compressing, and creating `pg_wal.tar`.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::cluster::quote;
use crate::{Cluster, process};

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
            imitate_base_backup(self, arguments, &copied);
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

/// The arguments of a `pg_basebackup` that is imitated.
#[derive(Default)]
struct Request {
    is_tar: bool,
    /// `none`, `fetch` or `stream`.
    wal_method: String,
    writes_signal: bool,
    /// The program that compresses the archives afterwards.
    compressor: Option<String>,
    /// Further options of `BASE_BACKUP`.
    options: Vec<String>,
}

impl Request {
    fn parse(arguments: &[&str]) -> Self {
        let mut request = Self { wal_method: "stream".into(), ..Self::default() };
        let mut manifest = "yes";
        for argument in arguments {
            let long_form = argument.strip_prefix("-X").map(|method| ("--wal-method", method));
            match long_form.or(argument.split_once('=')).unwrap_or((argument, "")) {
                ("-Ft", "") | ("--format", "t" | "tar") => request.is_tar = true,
                ("-Fp", "") | ("--format", "p" | "plain") => request.is_tar = false,
                ("--wal-method", method @ ("none" | "fetch" | "stream")) => {
                    request.wal_method = method.into();
                }
                ("-R" | "--write-recovery-conf", "") => request.writes_signal = true,
                ("--no-manifest", "") => manifest = "no",
                ("--manifest-force-encode", "") => manifest = "force-encode",
                ("--manifest-checksums", kind) => {
                    request.options.push(format!("MANIFEST_CHECKSUMS '{kind}'"));
                }
                ("--no-verify-checksums", "") => {
                    request.options.push("VERIFY_CHECKSUMS false".into())
                }
                ("--max-rate", rate) => {
                    request.options.push(format!("MAX_RATE {}", kilobytes(rate)))
                }
                ("-z" | "--gzip", "") => request.compressor = Some("gzip".into()),
                ("--compress", how) => request.compress(how),
                _ => panic!("{argument} needs pg_basebackup, which this installation lacks"),
            }
        }
        request.options.push(format!("MANIFEST '{manifest}'"));
        request
    }

    /// `how` is the value of `--compress`: a gzip level, or `[client-|server-]METHOD[:DETAIL]`.
    fn compress(&mut self, how: &str) {
        let method = how.split(':').next().unwrap_or(how).trim_start_matches("client-");
        if let Some(method) = method.strip_prefix("server-") {
            self.options.push(format!("COMPRESSION '{method}'"));
        } else {
            self.compressor =
                Some(if method.parse::<u8>().is_ok() { "gzip" } else { method }.into());
        }
    }
}

fn kilobytes(rate: &str) -> u32 {
    let (digits, unit) =
        rate.strip_suffix('M').map_or((rate.trim_end_matches('k'), 1), |it| (it, 1024));
    digits.parse::<u32>().expect("the rate is not a whole number") * unit
}

/// Writes into `copied` the backup that `pg_basebackup` would write with these arguments.
fn imitate_base_backup(cluster: &Cluster, arguments: &[&str], copied: &Copied) {
    let request = Request::parse(arguments);
    let archives =
        if request.is_tar { copied.path.clone() } else { copied.home().join("archives") };
    let command = format!(
        "BASE_BACKUP (TARGET 'server', TARGET_DETAIL {}, CHECKPOINT 'fast', WAL {}, WAIT false, \
         TABLESPACE_MAP {}, {})",
        quote(&archives.to_string_lossy()),
        request.wal_method != "none",
        request.is_tar,
        request.options.join(", "),
    );
    let mut psql = cluster.psql("postgres");
    psql.arg("--dbname=replication=true");
    if request.wal_method == "stream" {
        // The slot keeps the WAL until the backup ends, so the backup has all that it needs.
        let name = copied.home().file_name().unwrap_or_default().as_encoded_bytes();
        let slot = format!("backup_{:x}", crc32c::crc32c(name));
        psql.arg(format!(
            "--command=CREATE_REPLICATION_SLOT {slot} TEMPORARY PHYSICAL RESERVE_WAL"
        ));
    }
    // psql does not expect the rows that follow the COPY, so it prints an empty line and exits with
    // status 1. A real failure always has a message.
    let output = psql.args(["--command", &command]).output().expect("cannot run psql");
    let errors = String::from_utf8_lossy(&output.stderr);
    let has_ended = matches!(output.status.code(), Some(0 | 1));
    assert!(
        has_ended && errors.trim().is_empty(),
        "{command} failed ({}): {errors}",
        output.status
    );

    if request.is_tar {
        finish_archives(&request, &archives);
    } else {
        unpack(&archives, copied);
        if request.writes_signal {
            shell(&copied.path, ": >standby.signal");
        }
    }
}

fn finish_archives(request: &Request, archives: &Path) {
    if request.wal_method == "stream" {
        shell(
            archives,
            // GNU tar's `--delete` can corrupt an archive, so the archive is created again.
            "mkdir all && tar -xf base.tar -C all
             (cd all/pg_wal && tar -cf ../../pg_wal.tar -- *)
             tar -tf base.tar | grep -v 'pg_wal/.*0000' >members
             tar -cf base.tar -C all --no-recursion -T members
             rm -r all members",
        );
    }
    if request.writes_signal {
        shell(archives, ": >standby.signal; tar -rf base.tar --remove-files standby.signal");
    }
    match request.compressor.as_deref() {
        None | Some("none") => {}
        Some("gzip") => shell(archives, "gzip -1 *.tar"),
        Some("lz4") => shell(archives, "lz4 -q -m --rm *.tar"),
        // pg_basebackup cannot compress the WAL with zstd.
        Some("zstd") => shell(archives, "zstd -q --rm $(ls *.tar | grep -v pg_wal)"),
        Some(other) => panic!("{other} is not a compression method"),
    }
}

fn unpack(archives: &Path, copied: &Copied) {
    let extract = |archive: &str, into: &Path| {
        let mut shell = Command::new("sh");
        shell.args(["-ec", r#"mkdir -p -m 700 "$2"; tar -xf "$1" -C "$2"; rm "$1""#, "sh"]);
        process::run_as_server(&mut shell);
        process::run(shell.arg(archives.join(archive)).arg(into));
    };
    extract("base.tar", &copied.path);
    for entry in fs::read_dir(archives).expect("cannot list the archives").flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        let Some(oid) = name.strip_suffix(".tar") else {
            fs::rename(entry.path(), copied.path.join(name)).expect("cannot move the manifest");
            continue;
        };
        let link = copied.path.join("pg_tblspc").join(oid);
        if link.is_symlink() {
            let place = copied.home().join(oid);
            extract(&name, &place);
            fs::remove_file(&link)
                .and_then(|()| symlink(place, &link))
                .expect("cannot move a link");
        } else {
            extract(&name, &link);
        }
    }
    fs::remove_dir(archives).expect("cannot remove the archives");
}

/// Runs a script in `directory`, under the servers' account.
fn shell(directory: &Path, script: &str) {
    let mut shell = process::shell(directory, script);
    process::run_as_server(&mut shell);
    process::run(shell.current_dir(directory));
}
