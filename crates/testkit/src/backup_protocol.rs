//! Takes base backups of a server whose installation has no `pg_basebackup`.
//!
//! An older `pg_basebackup` refuses to connect to a newer server. Instead, psql sends the
//! replication command `BASE_BACKUP`, and the server writes the archives and the manifest into a
//! directory. Only the client's part is imitated here: unpacking, compressing, and creating
//! `pg_wal.tar`.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use crate::cluster::quote;
use crate::{Cluster, Copied, process};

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
pub(crate) fn take(cluster: &Cluster, arguments: &[&str], copied: &Copied) {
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
    let mut shell = Command::new("sh");
    process::run_as_server(&mut shell);
    process::run(shell.args(["-ec", script]).current_dir(directory));
}
