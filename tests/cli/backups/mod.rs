//! Incremental backups and manifests. The tests build them from a fixture, following the formats.

mod incremental;
mod manifests;

use std::fs;
use std::path::{Path, PathBuf};

/// Returns the relative paths of all files under `root`.
fn files_in(root: &Path) -> Vec<PathBuf> {
    let (mut files, mut folders) = (Vec::new(), vec![root.to_owned()]);
    while let Some(folder) = folders.pop() {
        for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
            match path.is_dir() {
                true => folders.push(path),
                false => files.push(path.strip_prefix(root).unwrap().to_owned()),
            }
        }
    }
    files.sort();
    files
}

fn label(start: &str, prior: Option<&str>) -> String {
    let prior = prior.map(|it| format!("INCREMENTAL FROM LSN: {it}\nINCREMENTAL FROM TLI: 1\n"));
    format!(
        "START WAL LOCATION: {start} (file x)\nSTART TIMELINE: 1\n{}",
        prior.unwrap_or_default()
    )
}
