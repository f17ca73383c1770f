//! Where a copy's tablespaces lie in the file system.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use pagefile::release::Release;
use pagefile::{Directory, Files, Oid};

use super::{link, version_folder};
use crate::Note;
use crate::locate::is_same_place;

/// Where each tablespace is said to be, for messages.
pub(crate) type Locations = BTreeMap<Oid, PathBuf>;

/// Follows the links in `pg_tblspc`, or else `tablespace_map`, and then `mappings`.
pub(crate) fn resolve(
    root: &Path,
    release: &Release,
    mappings: &[(PathBuf, PathBuf)],
    notes: &mut Vec<Note>,
) -> (Directory, Locations) {
    let mut files = Directory::new(root);
    let mut locations =
        parse_map(&files.read_small(Path::new("tablespace_map")).unwrap_or_default());
    for name in files.list(Path::new("pg_tblspc")).unwrap_or_default() {
        let Some(oid) = name.to_str().and_then(|name| name.parse().ok()) else { continue };
        match fs::read_link(root.join(link(oid))) {
            Ok(target) => locations.insert(oid, root.join("pg_tblspc").join(target)),
            // The files were copied in place of the link.
            Err(_) => locations.remove(&oid),
        };
    }
    let is_for = |old: &Path, place: &Path| old == place || is_same_place(old, place);
    let unused = |(old, _): &&(PathBuf, _)| !locations.values().any(|place| is_for(old, place));
    notes.extend(mappings.iter().filter(unused).map(|(old, _)| Note::UnusedMapping(old.clone())));
    for (&oid, place) in &mut locations {
        match mappings.iter().find(|(old, _)| is_for(old, place)) {
            Some((_, new)) => place.clone_from(new),
            None if may_be_the_originals(root, oid, &place.join(version_folder(release))) => {
                notes.push(Note::TablespaceNotCopied(place.clone()));
            }
            None => {}
        }
        files.redirect(link(oid), &*place);
    }
    (files, locations)
}

/// Nothing in a tablespace names its cluster, so this goes by circumstance.
fn may_be_the_originals(root: &Path, oid: Oid, folder: &Path) -> bool {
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

/// Each line is a number and a path, in which a backslash makes the next byte literal.
pub(crate) fn parse_map(text: &[u8]) -> Locations {
    let (mut lines, mut bytes) = (vec![Vec::new()], text.iter().copied());
    while let Some(byte) = bytes.next() {
        let last = lines.len() - 1;
        match byte {
            b'\\' => lines[last].extend(bytes.next()),
            b'\n' | b'\r' => lines.push(Vec::new()),
            _ => lines[last].push(byte),
        }
    }
    let parse = |mut line: Vec<u8>| {
        let path = line.split_off(line.iter().position(|&byte| byte == b' ')? + 1);
        Some((str::from_utf8(&line).ok()?.trim().parse().ok()?, OsString::from_vec(path).into()))
    };
    lines.into_iter().filter_map(parse).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_map_may_have_spaces_escapes_and_noise() {
        let map = parse_map(b"16400 /mnt/my disk\r\n16401 /a\\\nb\\\\c\nnoise\n\n");
        let expected = [(16400, "/mnt/my disk".into()), (16401, "/a\nb\\c".into())];
        assert_eq!(map, Locations::from(expected));
    }
}
