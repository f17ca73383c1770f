//! Putting backups in the order of their chain, by the checks of `check_backup_label_files` and
//! `check_control_files`.

use std::fs;
use std::path::{Path, PathBuf};

use pagefile::{BackupLabel, ControlFile, Directory, Files, Lsn};

use crate::error::Error;

/// Looking for the backup that is needed should not take long beside a folder of millions of files.
const MAX_NEIGHBOURS: usize = 2000;

/// What a backup says of its place in a chain.
pub(crate) struct Link<'a> {
    /// The directory that holds it.
    pub path: &'a Path,
    pub control: &'a ControlFile,
    pub label: Option<&'a BackupLabel>,
}

/// The positions of the backups, from the newest, which is the first, to the full one.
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
    // To name one backup twice does no harm.
    let is_twin = |a: &Link<'_>, b: &Link<'_>| {
        let start = |link: &Link<'_>| link.label.and_then(BackupLabel::start);
        is_same_cluster(a, b) && start(a).is_some() && start(a) == start(b)
    };
    unused.retain(|&it| !order[1..].iter().any(|&used| is_twin(&links[it], &links[used])));
    match unused.first().map(|&it| links[it].path.display()) {
        None => Ok(order),
        Some(extra) if order.len() == 1 => Err(Error::Chain(format!(
            "this is not an incremental backup, so it has no use for {extra}; name the newest backup first"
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
    let found = neighbour_starting_at(newer.path, start);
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

/// Goes by the ends of the manifests, which backups in tar format have beside their archives too.
fn neighbour_starting_at(backup: &Path, start: Lsn) -> Option<PathBuf> {
    let starts_there = |path: &PathBuf| {
        let manifest = Directory::new(path).find(Path::new("backup_manifest")).ok()?;
        let tail = manifest.read(manifest.size().saturating_sub(4096)..manifest.size()).ok()?;
        let tail = String::from_utf8_lossy(&tail);
        let starts = tail.split("\"Start-LSN\": \"").skip(1);
        starts.filter_map(|it| Lsn::parse(it.split_once('"')?.0)).min().filter(|&it| it == start)
    };
    let neighbours = fs::read_dir(Path::new(".").join(backup.parent()?)).ok()?.flatten();
    let paths =
        neighbours.take(MAX_NEIGHBOURS).map(|entry| backup.with_file_name(entry.file_name()));
    paths.filter(|path| starts_there(path).is_some()).min()
}
