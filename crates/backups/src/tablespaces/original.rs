//! Telling a copy's tablespace from that of the cluster it was copied from.
//!
//! The links in `pg_tblspc` are absolute, so after `cp -a` they still lead to the original's files.

use std::fs;
use std::path::{Path, PathBuf};

use pagefile::{Directory, Files, Oid};

use super::mounted::TABLESPACES;

/// Whether both paths exist and lead to one file or directory.
pub fn is_same_place(a: &Path, b: &Path) -> bool {
    matches!((fs::canonicalize(a), fs::canonicalize(b)), (Ok(a), Ok(b)) if a == b)
}

pub(super) fn link(oid: Oid) -> PathBuf {
    Path::new(TABLESPACES).join(oid.to_string())
}

/// A tablespace that lay within the original data directory was copied along with it. This finds the
/// copy of `place` under `root`, by the longest end of its path that holds a `version_folder` there.
pub(super) fn copied_along(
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
    // Of two tablespaces whose paths end alike, only one can have been within the original.
    let is_original =
        top.join("global/pg_control").exists() || last_started_in(root).is_some_and(|it| it == top);
    let is_contested = others.iter().any(|other| *other != place && other.ends_with(inner));
    (is_original || !is_contested).then(|| root.join(inner))
}

/// Nothing in a tablespace names its cluster, so this goes by circumstance.
pub(super) fn may_be_the_originals(root: &Path, oid: Oid, folder: &Path) -> bool {
    let is_within = |it: PathBuf| fs::canonicalize(root).is_ok_and(|root| it.starts_with(root));
    if fs::canonicalize(folder).map_or(true, is_within) {
        return false;
    }
    if let Some(original) = last_started_in(root) {
        let theirs = original.join(link(oid)).join(folder.file_name().unwrap_or_default());
        return !is_same_place(&original, root) && is_same_place(&theirs, folder);
    }
    // A server makes a tablespace after its data directory, and so does pg_basebackup.
    let born = |path: &Path| fs::metadata(path).and_then(|it| it.created()).ok();
    let is_older = born(folder).zip(born(root)).is_some_and(|(folder, root)| folder < root);
    // It also makes the link at the same moment, and a folder that was copied with its times seems to
    // have changed before it was made.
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

/// From the second line of `postmaster.pid`, or from `postmaster.opts`, which has the last server's
/// arguments in double quotes.
fn last_started_in(root: &Path) -> Option<PathBuf> {
    let read =
        |name: &str| String::from_utf8(Directory::new(root).read_small(name.as_ref()).ok()?).ok();
    let running = read("postmaster.pid").and_then(|text| Some(text.lines().nth(1)?.into()));
    let argument =
        || Some(read("postmaster.opts")?.split_once("\"-D\" \"")?.1.split_once('"')?.0.into());
    running.or_else(argument).filter(|path: &PathBuf| path.is_absolute())
}
