//! Finds the copy that a path or an S3 address refers to, and detects whether a server is running
//! on it.

use std::path::{self, Path, PathBuf};
use std::{fs, io};

use nix::errno::Errno;
use nix::sys::signal::kill;
use nix::unistd::Pid;
use pagefile::{Directory, Files, Oid};

use crate::error::OpenCause;
use crate::source::{CopyLocation, Store, is_same_place, is_url, locate_archive};

/// The search goes deep enough to find `var/lib/postgresql/18/main`.
const MAX_SEARCH_DEPTH: usize = 5;
/// Limits the search, so that a path such as `/` is refused quickly.
const MAX_SEARCHED_ENTRIES: usize = 5000;

/// Returns the location of the copy. If `given` is the directory of one database, also returns that
/// database's OID.
pub(crate) fn locate(
    store: &Store,
    given: &Path,
) -> Result<(CopyLocation, Option<Oid>), OpenCause> {
    match locate_archive(store, given)? {
        Some(archive) => Ok((CopyLocation::Archive(archive), None)),
        None if is_url(given) => Ok((locate_in_s3(store, given)?, None)),
        None => locate_directory(given)
            .map(|(root, database)| (CopyLocation::Directory(root), database)),
    }
}

/// Finds the data directory at an S3 address that is neither an archive nor a repository.
fn locate_in_s3(store: &Store, path: &Path) -> Result<CopyLocation, OpenCause> {
    let what = if !cfg!(feature = "s3") {
        return Err(OpenCause::NoS3);
    } else if store.exists(&path.join("global/pg_control")) {
        return Ok(CopyLocation::Directory(path.to_owned()));
    } else if store.exists(path) {
        "it is one object, and not a tar archive; a single relation's file must be downloaded"
    } else {
        store.list(path)?;
        "there is no global/pg_control under this prefix, and no repository or base backup"
    };
    Err(OpenCause::NotADataDirectory(what.to_owned()))
}

fn is_data_directory(path: &Path) -> io::Result<bool> {
    match fs::metadata(path.join("global/pg_control")) {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Err(error),
        found => Ok(found.is_ok()),
    }
}

fn locate_directory(given: &Path) -> Result<(PathBuf, Option<Oid>), OpenCause> {
    if !fs::metadata(given)?.is_dir() {
        return Err(OpenCause::NotADataDirectory("it is a file".to_owned()));
    }
    if is_data_directory(given)? {
        return Ok((given.to_owned(), None));
    }
    if let Some((root, database)) = enclosing_data_directory(given)? {
        return Ok((root, Some(database)));
    }
    let has = |name: &str| given.join(name).exists();
    let what = if has("pg_filenode.map") && has("PG_VERSION") {
        "it is the directory of one database, and its catalogs cannot be read without the cluster's \
         global and pg_xact directories; copy the whole data directory, or name a single file"
    } else if has("PG_VERSION") && has("base") {
        "global/pg_control is missing, so the copy is incomplete or was cut short"
    } else if has("toc.dat") {
        "it is a pg_dump archive, which holds no pages; a physical copy is needed"
    } else {
        match data_directories_below(given) {
            several if several.len() > 1 => return Err(OpenCause::Several(several)),
            mut one if one.len() == 1 => return Ok((one.remove(0), None)),
            _ if has("postgresql.conf") => {
                "it holds only configuration files; give the path that their data_directory setting has"
            }
            _ => "there is no global/pg_control in it or beneath it",
        }
    };
    Err(OpenCause::NotADataDirectory(what.to_owned()))
}

/// Looks for a data directory that contains `given`. The directory of a database selects that
/// database. Any other path inside a data directory is an error.
fn enclosing_data_directory(given: &Path) -> Result<Option<(PathBuf, Oid)>, OpenCause> {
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
            return Ok(Some((root.to_owned(), database)));
        }
        let what = format!("it is inside a data directory; name {}", root.display());
        return Err(OpenCause::NotADataDirectory(what));
    }
    Ok(None)
}

/// Looks for data directories below `top`. The search is breadth-first, so that the limit cuts off
/// the least likely paths.
fn data_directories_below(top: &Path) -> Vec<PathBuf> {
    let (mut level, mut found, mut budget) =
        (vec![top.to_owned()], Vec::new(), MAX_SEARCHED_ENTRIES);
    for _ in 0..MAX_SEARCH_DEPTH {
        let entries = level.iter().flat_map(fs::read_dir).flatten().flatten().take(budget);
        let paths: Vec<_> = entries.map(|entry| entry.path()).collect();
        budget -= paths.len();
        let (clusters, others): (Vec<_>, _) =
            paths.into_iter().partition(|path| is_data_directory(path).unwrap_or(false));
        found.extend(clusters);
        level = others;
    }
    // A symbolic link such as `latest` must not count as a second cluster.
    found.sort_by_cached_key(|path| (fs::canonicalize(path).ok(), path.is_symlink()));
    found.dedup_by_key(|path| fs::canonicalize(path).ok());
    found
}

/// Returns the process ID of the server that is running on `root`, if any. A copy can contain the
/// `postmaster.pid` of the original, so the path in the file's second line must match too.
pub(crate) fn running_server(root: &Path) -> Option<u32> {
    let text = Directory::new(root).read_small(Path::new("postmaster.pid")).ok()?;
    let text = String::from_utf8_lossy(&text);
    let mut lines = text.lines();
    // A server in single-user mode writes its process ID as a negative number.
    let pid = lines.next()?.trim().parse::<i32>().ok()?.checked_abs().filter(|&pid| pid > 0)?;
    let is_running = is_same_place(Path::new(lines.next()?), root)
        // Without a signal, kill() only checks whether the process exists.
        && matches!(kill(Pid::from_raw(pid), None), Ok(()) | Err(Errno::EPERM));
    is_running.then_some(pid as u32)
}
