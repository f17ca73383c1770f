//! Compares whole commands with the server's equivalents, on cached files. The commands need
//! catalogs, so only the set `full` runs them.

mod archives;
mod backups;
mod large;
mod manifests;
mod other_binary;
mod passes;
mod replay;
mod repositories;
mod small;
mod verify;

use std::path::{Path, PathBuf};
use std::process::Command;

use lab::{Lab, Relation, process};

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
        ("indexes", small::measure),
        ("archives", archives::measure),
        ("backups", backups::measure),
        ("manifests", manifests::measure),
        ("replay", replay::measure),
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

/// Returns the segment files of the relations that a command selects in a data directory.
fn files(command: &str, data_dir: &Path, patterns: &str) -> Vec<PathBuf> {
    let (_, listed) = process::time_json(&mut lab::pgscan!(command, data_dir, patterns));
    let rows = listed["relations"].as_array().into_iter().flatten();
    let paths = rows.filter_map(|row| row["path"].as_str());
    paths.flat_map(|path| Relation::segments(&data_dir.join(path))).collect()
}
