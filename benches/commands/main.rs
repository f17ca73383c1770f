//! Compares whole commands with the server's equivalents, on cached files. The commands need
//! catalogs, so only the set `full` runs them.

mod archives;
mod backups;
mod large;
mod replay;
mod repositories;
mod small;
mod verify;

use std::path::{Path, PathBuf};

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
        ("replay", replay::measure),
        ("repositories, pgbackrest", repositories::pgbackrest),
        ("repositories, s3", repositories::s3),
        ("repositories, tenfold", repositories::tenfold),
    ];
    parts.iter().filter(|(name, _)| lab.wants(name)).for_each(|(_, part)| part(lab));
}

/// Returns the segment files of the relations that a command selects in a data directory.
fn files(command: &str, data_dir: &Path, patterns: &str) -> Vec<PathBuf> {
    let (_, listed) = process::time_json(&mut lab::pgscan!(command, data_dir, patterns));
    let rows = listed["relations"].as_array().into_iter().flatten();
    let paths = rows.filter_map(|row| row["path"].as_str());
    paths.flat_map(|path| Relation::segments(&data_dir.join(path))).collect()
}
