//! Compares whole commands with the server's equivalents, on cached files. The commands need
//! catalogs, so only the set `full` runs them.

mod all_backups;
mod application;
mod archives;
mod backups;
mod codecs;
mod large;
mod manifests;
mod other_binary;
mod passes;
mod replay;
mod repositories;
mod small;
mod verify;
mod wal_archive;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;

use lab::{Lab, Relation, Sample, process};
use serde_json::Value;

lab::main!("The commands", measure);

const MAX_MEBIBYTES: f64 = 128.0;

fn measure(lab: &Lab) {
    if !lab.has_peers() {
        return lab.skip("all", "they need a server; set PGSCAN_BENCH=full");
    }
    let parts: &[(_, fn(&Lab))] = &[
        ("report", large::report),
        ("scan", large::scan),
        ("table, verify", large::table_and_verify),
        ("verify backup deeply manifest", verify::measure),
        ("application", application::measure),
        ("indexes", small::measure),
        ("archives", archives::measure),
        ("codecs", codecs::measure),
        ("backups", backups::measure),
        ("manifests", manifests::measure),
        ("replay", replay::measure),
        ("recoverable, speed", wal_archive::speed),
        ("recoverable, memory", wal_archive::memory),
        ("all backups", all_backups::measure),
        ("repositories, pgbackrest", repositories::pgbackrest),
        ("repositories, s3", repositories::s3),
        ("repositories, tenfold", repositories::tenfold),
        ("passes, sparse, 1 GB", |lab| passes::sparse(lab, 1)),
        ("passes, sparse, 100 GB", |lab| passes::sparse(lab, lab.size(5, 0, 96))),
        ("passes, mixed", passes::mixed),
        ("passes, pgbackrest", passes::pgbackrest),
        ("passes, s3", passes::s3),
        ("another binary", other_binary::measure),
    ];
    parts.iter().filter(|(name, _)| lab.wants(name)).for_each(|(_, part)| part(lab));
}

/// Removes the WAL that a stopped cluster no longer needs, so that an archive holds mostly relations.
const TRIM_WAL: &str = "ls -t data/pg_wal/0* | tail -n +2 | xargs -r rm";

/// Returns the command for a line such as `verify --deep`, on `path` and with JSON output.
fn pgscan(line: &str, path: impl AsRef<Path>) -> Command {
    let (command, arguments) = line.split_once(' ').unwrap_or((line, ""));
    lab::pgscan!(command, path.as_ref(), arguments)
}

/// Runs `pgscan` and returns its output, and the number of bytes that it has read.
///
/// Linux adds the bytes that a child has read to its parent's count, but not those read with
/// io_uring.
fn count_reads(line: &str, path: &Path) -> (Value, u64) {
    let pgscan = pgscan(&format!("{line} --io-method sync"), path);
    let mut shell = Command::new("sh");
    shell.args(["-ec", r#""$@"; grep rchar /proc/$$/io >&2"#, "sh"]);
    let output = process::time(process::wrap(&mut shell, &pgscan)).1;
    let count =
        String::from_utf8_lossy(&output.stderr).rsplit_once("rchar: ").unwrap().1.trim().parse();
    (serde_json::from_slice(&output.stdout).unwrap(), count.unwrap())
}

/// Lets `zstd` decompress the files on two threads, without keeping the result.
fn only_decompress(files: &[PathBuf]) -> Sample {
    let size = |path: &PathBuf| path.metadata().unwrap().len();
    // Each file goes to the thread that has less so far, the largest first.
    let (mut files, mut shares) = (files.to_vec(), [(0, Vec::new()), (0, Vec::new())]);
    files.sort_by_cached_key(|path| std::cmp::Reverse(size(path)));
    for file in files {
        let (bytes, share) = shares.iter_mut().min_by_key(|it| it.0).unwrap();
        *bytes += size(&file);
        share.push(file);
    }
    let test = |share| _ = process::time(Command::new("zstd").arg("-qt").args(share));
    let shares = shares.iter().map(|it| &it.1).filter(|it| !it.is_empty());
    Sample::of(|| thread::scope(|scope| shares.for_each(|it| _ = scope.spawn(move || test(it))))).0
}

/// Returns the segment files of the relations that a command selects in a data directory.
fn files(command: &str, data_dir: &Path, patterns: &str) -> Vec<PathBuf> {
    let (_, listed) = process::time_json(&mut lab::pgscan!(command, data_dir, patterns));
    let rows = listed["relations"].as_array().into_iter().flatten();
    let paths = rows.filter_map(|row| row["path"].as_str());
    paths.flat_map(|path| Relation::segments(&data_dir.join(path))).collect()
}
