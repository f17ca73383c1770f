//! Finding the data directory that someone means by a path, and whether a server is using it.

use std::path::{self, Path, PathBuf};
use std::{fs, io};

use backups::is_same_place;
use nix::errno::Errno;
use nix::sys::signal::kill;
use nix::unistd::Pid;
use pagefile::{Directory, Files, Oid};

use crate::OpenCause;

/// As in `var/lib/postgresql/18/main`.
const DEEPEST: usize = 5;
/// Someone who names `/` should not wait for a search of it.
const MAX_SEARCHED: usize = 5000;

pub(crate) struct Located {
    pub root: PathBuf,
    /// The database whose folder was named.
    pub database: Option<Oid>,
}

fn is_data_directory(path: &Path) -> io::Result<bool> {
    match fs::metadata(path.join("global/pg_control")) {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Err(error),
        found => Ok(found.is_ok()),
    }
}

pub(crate) fn locate(given: &Path) -> Result<Located, OpenCause> {
    if !fs::metadata(given)?.is_dir() {
        return Err(OpenCause::NotADataDirectory("it is a file".to_owned()));
    }
    if is_data_directory(given)? {
        return Ok(Located { root: given.to_owned(), database: None });
    }
    if let Some(located) = above(given)? {
        return Ok(located);
    }
    let has = |name: &str| given.join(name).exists();
    let what = if has("pg_filenode.map") && has("PG_VERSION") {
        "it is the folder of one database, whose names cannot be read without the cluster's global \
         and pg_xact folders; copy the whole data directory, or name a single file"
    } else if has("PG_VERSION") && has("base") {
        "global/pg_control is missing, so the copy is incomplete or was cut short"
    } else if has("toc.dat") {
        "it is a pg_dump archive, which holds no pages; a physical copy is needed"
    } else {
        match beneath(given) {
            several if several.len() > 1 => return Err(OpenCause::Several(several)),
            mut one if one.len() == 1 => {
                return Ok(Located { root: one.remove(0), database: None });
            }
            _ if has("postgresql.conf") => "it holds only settings; name their data_directory",
            _ => "there is no global/pg_control in it or beneath it",
        }
    };
    Err(OpenCause::NotADataDirectory(what.to_owned()))
}

/// A database's folder stands for that database. No other part of a data directory can.
fn above(given: &Path) -> Result<Option<Located>, OpenCause> {
    for inner in [fs::canonicalize(given)?, path::absolute(given)?] {
        let mut ancestors = inner.ancestors().skip(1).take(4);
        let Some(root) = ancestors.find(|it| is_data_directory(it).unwrap_or(false)) else {
            continue;
        };
        let within = inner.strip_prefix(root).unwrap_or(&inner).iter().map(|name| name.to_str());
        if let [Some("base"), Some(number)] | [Some("pg_tblspc"), _, _, Some(number)] =
            within.collect::<Vec<_>>()[..]
            && let Ok(database) = number.parse()
        {
            return Ok(Some(Located { root: root.to_owned(), database: Some(database) }));
        }
        let what = format!("it lies within one; name {}", root.display());
        return Err(OpenCause::NotADataDirectory(what));
    }
    Ok(None)
}

/// Level by level, so that the bound cuts off what is least likely.
fn beneath(top: &Path) -> Vec<PathBuf> {
    let (mut level, mut found, mut budget) = (vec![top.to_owned()], Vec::new(), MAX_SEARCHED);
    for _ in 0..DEEPEST {
        let entries = level.iter().flat_map(fs::read_dir).flatten().flatten().take(budget);
        let paths: Vec<_> = entries.map(|entry| entry.path()).collect();
        budget -= paths.len();
        let (clusters, others): (Vec<_>, _) =
            paths.into_iter().partition(|path| is_data_directory(path).unwrap_or(false));
        found.extend(clusters);
        level = others;
    }
    // A link such as `latest` is no second cluster.
    found.sort_by_cached_key(|path| (fs::canonicalize(path).ok(), path.is_symlink()));
    found.dedup_by_key(|path| fs::canonicalize(path).ok());
    found
}

/// A copy has the `postmaster.pid` of its original, whose second line names that.
pub(crate) fn running_server(root: &Path) -> Option<u32> {
    let text = Directory::new(root).read_small(Path::new("postmaster.pid")).ok()?;
    let text = String::from_utf8_lossy(&text);
    let mut lines = text.lines();
    // A server in single-user mode writes its id as a negative number.
    let pid = lines.next()?.trim().parse::<i32>().ok()?.checked_abs().filter(|&pid| pid > 0)?;
    let is_running = is_same_place(Path::new(lines.next()?), root)
        // Without a signal, this only asks whether there is such a process.
        && matches!(kill(Pid::from_raw(pid), None), Ok(()) | Err(Errno::EPERM));
    is_running.then_some(pid as u32)
}
