//! Sorts backups into the order of their chain, with the checks of `check_backup_label_files` and
//! `check_control_files` in `pg_combinebackup`.

use std::fs;
use std::path::{Path, PathBuf};

use pagefile::{BackupLabel, ControlFile, Directory, Files, Lsn};

use crate::source::error::Error;

/// Limits the search for a missing prior backup, which only serves to improve a message.
const MAX_SIBLINGS: usize = 2000;
/// This much of the end of a manifest holds its `WAL-Ranges`.
const MANIFEST_TAIL_BYTES: u64 = 4096;

/// The facts that determine a backup's place in a chain.
pub(crate) struct Link<'a> {
    /// The folder that holds the backup.
    pub path: &'a Path,
    pub control: &'a ControlFile,
    pub label: Option<&'a BackupLabel>,
}

/// Returns the indexes of `links` in order, from the newest backup to the full one. The newest must
/// be `links[0]`.
pub(crate) fn chain_order(links: &[Link<'_>]) -> Result<Vec<usize>, Error> {
    let (mut order, mut unused) = (vec![0], (1..links.len()).collect::<Vec<_>>());
    let mut newer = &links[0];
    while let Some(label) = newer.label.filter(|label| label.is_incremental()) {
        let Some((start, timeline)) = label.prior() else {
            let path = newer.path.display();
            return Err(Error::Chain(format!("the backup_label of {path} is damaged")));
        };
        let is_needed = |link: &Link<'_>| {
            let starts_there = |it: &BackupLabel| {
                it.start() == Some(start) && timeline.is_none_or(|_| it.timeline() == timeline)
            };
            link.label.is_some_and(starts_there) && is_same_cluster(link, newer)
        };
        let Some(at) = unused.iter().position(|&it| is_needed(&links[it])) else {
            let needed = describe_needed(newer, start, timeline);
            if links.len() == 1 {
                return Err(Error::NoPrior(format!("it needs {needed}")));
            }
            let others = unused.iter().map(|&it| format!("; {}", why_not(&links[it], newer)));
            let (path, others) = (newer.path.display(), others.collect::<String>());
            return Err(Error::Chain(format!("{path} is incremental, and needs {needed}{others}")));
        };
        order.push(unused.remove(at));
        newer = &links[order[order.len() - 1]];
    }
    // It is harmless if the user names a prior backup twice.
    let is_duplicate = |a: &Link<'_>, b: &Link<'_>| {
        let start = |link: &Link<'_>| link.label.and_then(BackupLabel::start);
        is_same_cluster(a, b) && start(a).is_some() && start(a) == start(b)
    };
    unused.retain(|&it| !order[1..].iter().any(|&used| is_duplicate(&links[it], &links[used])));
    match unused.first().map(|&it| links[it].path.display()) {
        None => Ok(order),
        Some(extra) if order.len() == 1 => Err(Error::Chain(format!(
            "this is not an incremental backup, so it does not need {extra}; name the \
             newest backup first"
        ))),
        Some(extra) => Err(Error::Chain(format!(
            "{extra} is not a part of its chain, which is complete without it and begins with {}",
            newer.path.display()
        ))),
    }
}

fn is_same_cluster(a: &Link<'_>, b: &Link<'_>) -> bool {
    let identity = |it: &ControlFile| (it.system_identifier, it.version, it.layout);
    identity(a.control) == identity(b.control)
}

fn describe_needed(newer: &Link<'_>, start: Lsn, timeline: Option<u32>) -> String {
    let timeline = timeline.map(|it| format!(" on timeline {it}")).unwrap_or_default();
    let found = sibling_starting_at(newer.path, start);
    let found =
        found.map(|path| format!(", which seems to be {}", path.display())).unwrap_or_default();
    format!("the backup that started at WAL location {start}{timeline}{found}")
}

fn why_not(link: &Link<'_>, newer: &Link<'_>) -> String {
    let path = link.path.display();
    match link.label.and_then(BackupLabel::start) {
        _ if !is_same_cluster(link, newer) => format!("{path} is a backup of another cluster"),
        Some(start) => format!("{path} started at {start}"),
        None => {
            format!("{path} has no backup_label, so it is not a backup or a server has run on it")
        }
    }
}

/// Looks beside `backup` for a backup whose WAL begins at `start`. It reads only the end of each
/// manifest, which also works for backups in tar format.
fn sibling_starting_at(backup: &Path, start: Lsn) -> Option<PathBuf> {
    let starts_there = |path: &PathBuf| {
        let manifest = Directory::new(path).find(Path::new("backup_manifest")).ok()?;
        let tail = manifest
            .read(manifest.size().saturating_sub(MANIFEST_TAIL_BYTES)..manifest.size())
            .ok()?;
        let tail = String::from_utf8_lossy(&tail);
        let starts = tail.split("\"Start-LSN\": \"").skip(1);
        starts.filter_map(|it| Lsn::parse(it.split_once('"')?.0)).min().filter(|&it| it == start)
    };
    let siblings = fs::read_dir(Path::new(".").join(backup.parent()?)).ok()?.flatten();
    let paths = siblings.take(MAX_SIBLINGS).map(|entry| backup.with_file_name(entry.file_name()));
    paths.filter(|path| starts_there(path).is_some()).min()
}
