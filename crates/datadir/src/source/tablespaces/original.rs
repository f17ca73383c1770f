//! Distinguishes a copy's tablespace from the tablespace of the original cluster.
//!
//! The links in `pg_tblspc` are absolute, so after `cp -a` they still lead to the original's files.

use std::fs;
use std::path::{Path, PathBuf};

use pagefile::{Directory, Files, Oid};

use super::mounted::TABLESPACES;

/// Returns whether both paths exist and lead to the same file or folder.
pub fn is_same_place(a: &Path, b: &Path) -> bool {
    matches!((fs::canonicalize(a), fs::canonicalize(b)), (Ok(a), Ok(b)) if a == b)
}

pub(super) fn link(oid: Oid) -> PathBuf {
    Path::new(TABLESPACES).join(oid.to_string())
}

/// Finds a tablespace that was inside the original data directory, and so was copied with it.
///
/// `place` is its original path, and `others` are the paths of all tablespaces. The result is
/// `root` joined with the longest suffix of `place` under which there is a `version_folder`.
pub(super) fn find_inside_copy(
    root: &Path,
    place: &Path,
    others: &[&Path],
    version_folder: &str,
) -> Option<PathBuf> {
    let holds_it = |inner: &Path| {
        !inner.starts_with(TABLESPACES) && root.join(inner).join(version_folder).is_dir()
    };
    let splits =
        place.ancestors().skip(1).filter_map(|top| Some((top, place.strip_prefix(top).ok()?)));
    let (top, inner) = splits.filter(|(_, inner)| inner.is_relative() && holds_it(inner)).last()?;
    // If the paths of two tablespaces have the same suffix, at most one was inside the original.
    let is_original =
        top.join("global/pg_control").exists() || last_started_in(root).is_some_and(|it| it == top);
    let is_ambiguous = others.iter().any(|other| *other != place && other.ends_with(inner));
    (is_original || !is_ambiguous).then(|| root.join(inner))
}

/// Guesses whether `folder` belongs to the original cluster. Nothing in a tablespace names its
/// cluster, so this relies on the server's files and on creation times.
pub(super) fn may_belong_to_original(root: &Path, oid: Oid, folder: &Path) -> bool {
    let is_within = |it: PathBuf| fs::canonicalize(root).is_ok_and(|root| it.starts_with(root));
    if fs::canonicalize(folder).map_or(true, is_within) {
        return false;
    }
    if let Some(original) = last_started_in(root) {
        let theirs = original.join(link(oid)).join(folder.file_name().unwrap_or_default());
        return !is_same_place(&original, root) && is_same_place(&theirs, folder);
    }
    // Both a server and `pg_basebackup` create a tablespace after the data directory.
    let created = |path: &Path| fs::metadata(path).and_then(|it| it.created()).ok();
    let is_older = created(folder).zip(created(root)).is_some_and(|(folder, root)| folder < root);
    // They also create the link and the folder at the same moment, so a younger link was copied.
    // The folder was copied too if its modification time is before its creation time.
    let link_is_copied = || {
        let (link, folder) =
            (fs::symlink_metadata(root.join(link(oid))).ok()?, fs::metadata(folder).ok()?);
        let later = link.created().ok()?.duration_since(folder.created().ok()?).ok()?;
        Some(later.as_secs() > 0 && folder.created().ok()? <= folder.modified().ok()?)
    };
    is_older
        || !root.join(link(oid)).exists()
        || (!root.join("backup_label").exists() && link_is_copied() == Some(true))
}

/// Returns the data directory of the last server. That is the second line of `postmaster.pid`, or
/// the argument of `-D` in `postmaster.opts`.
fn last_started_in(root: &Path) -> Option<PathBuf> {
    let read =
        |name: &str| String::from_utf8(Directory::new(root).read_small(name.as_ref()).ok()?).ok();
    let running = read("postmaster.pid").and_then(|text| Some(text.lines().nth(1)?.into()));
    let argument =
        || Some(read("postmaster.opts")?.split_once("\"-D\" \"")?.1.split_once('"')?.0.into());
    running.or_else(argument).filter(|path: &PathBuf| path.is_absolute())
}
