//! Where the tablespaces of an archived data directory are.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use pagefile::{Directory, Files, Oid, ScanOptions};

use super::files::{Mount, Subtree, TABLESPACES};
use super::format::Format;
use super::index::Archive;
use super::names;
use super::tree::{FolderId, Node, TOP, Tree};
use crate::tablespace::parse_map;
use crate::{Note, OpenCause, OpenOptions};

/// Each is where it was mapped to, or else in `base` itself, or else in an archive beside that. No
/// path that an archive names is looked for in the file system.
pub(super) fn mount(
    base: &Subtree,
    options: &OpenOptions,
    notes: &mut Vec<Note>,
) -> Result<BTreeMap<Oid, Mount>, OpenCause> {
    let tree = &base.archive.tree;
    let map = parse_map(&base.read_small(Path::new("tablespace_map")).unwrap_or_default());
    let mut places: BTreeMap<_, _> = map.iter().map(|(&oid, it)| (oid, Some(&**it))).collect();
    // Nothing else tells of a tablespace that was made in place.
    for oid in names::tablespaces_beside(&base.archive.path) {
        places.entry(oid).or_default();
    }
    let links = tree.find_folder(base.root, TABLESPACES.as_bytes());
    for (name, node) in links.into_iter().flat_map(|folder| tree.children(folder)) {
        let Some(oid) = name.to_str().and_then(|name| name.parse().ok()) else { continue };
        let place = places.entry(oid).or_default();
        if let Node::Link(target) = node {
            *place = Some(Path::new(OsStr::from_bytes(target)));
        }
    }
    let unused =
        options.mappings.iter().filter(|(old, _)| !places.values().any(|it| *it == Some(old)));
    notes.extend(unused.map(|(old, _)| Note::UnusedMapping(old.clone())));

    let mut mounts = BTreeMap::new();
    for (oid, place) in places {
        let within = tree.find_folder(base.root, format!("{TABLESPACES}/{oid}").as_bytes());
        let mount = match options.mappings.iter().find(|(old, _)| place == Some(old)) {
            Some((_, new)) if new.is_file() => open(new, &options.scan)?,
            Some((_, new)) => Mount::Directory(Directory::new(new)),
            None if within.is_some_and(|folder| is_tablespace(tree, folder)) => continue,
            None => match names::of_tablespace(&base.archive.path, oid) {
                beside if beside.exists() => open(&beside, &options.scan)?,
                beside => Mount::Missing(match place {
                    Some(place) if !map.contains_key(&oid) => {
                        format!("the archive has only a link to {}", place.display())
                    }
                    Some(place) => {
                        format!(
                            "{}, the archive of {}, is missing",
                            beside.display(),
                            place.display()
                        )
                    }
                    None => format!("its archive, {}, is missing", beside.display()),
                }),
            },
        };
        mounts.insert(oid, mount);
    }
    Ok(mounts)
}

/// An archive that is of no use costs only its own tablespace.
fn open(path: &Path, options: &ScanOptions) -> Result<Mount, OpenCause> {
    let missing =
        |why: &dyn std::fmt::Display| Mount::Missing(format!("{}: {why}", path.display()));
    let archive = match Format::of(path) {
        Ok(Some(format)) => Archive::open(path, format, options),
        Ok(None) => return Ok(missing(&"it is no tar archive")),
        Err(error) => Err(error.into()),
    };
    match archive {
        Ok(archive) => {
            let root = find_tablespace(&archive.tree);
            Ok(Mount::Archive(Subtree::new(archive, root)))
        }
        Err(OpenCause::Io(error)) => Ok(missing(&error)),
        Err(OpenCause::NotADataDirectory(what)) => Ok(missing(&what)),
        Err(other) => Err(other),
    }
}

pub(super) fn is_tablespace(tree: &Tree, folder: FolderId) -> bool {
    let mut children = tree.children(folder);
    children
        .any(|(name, node)| name.as_bytes().starts_with(b"PG_") && matches!(node, Node::Folder(_)))
}

/// Goes down through leading folders.
fn find_tablespace(tree: &Tree) -> FolderId {
    let mut folder = TOP;
    while !is_tablespace(tree, folder)
        && let Some((_, Node::Folder(inner))) = tree.children(folder).next()
    {
        folder = *inner;
    }
    folder
}
