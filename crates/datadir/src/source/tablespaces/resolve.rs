//! Finds where the tablespaces of a copy are stored.
//!
//! A copy records a tablespace's path as the target of its link or, without a link, in
//! `tablespace_map`. If the user has mapped that path, the mapping is used. Otherwise:
//!
//! - For a directory, the tablespace is looked for inside the copy, and then at the recorded path.
//! - For an archive, it is looked for inside the archive, and then in an archive beside it.
//!
//! A path that an archive records is never opened in the file system.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use pagefile::release::Release;
use pagefile::{Directory, Files, Oid};

use super::map;
use super::mounted::{Mount, Mounted, TABLESPACES};
use super::original::{find_inside_copy, is_same_place, link, may_belong_to_original};
use crate::source::error::{Error, Note};
use crate::source::options::Options;
use crate::source::storage::{Storage, is_url};
use crate::source::tar::{Archive, Subtree, archive_beside, tablespaces_beside};

/// The location of a data directory, before its tablespaces are attached under `pg_tblspc`.
#[derive(Clone, Debug)]
pub(crate) enum Base {
    Directory(PathBuf),
    /// A data directory and the folder of each tablespace.
    WithTablespaces(PathBuf, BTreeMap<Oid, PathBuf>),
    Archive(Subtree),
}

impl Base {
    pub fn files(&self, storage: &Storage) -> Arc<dyn Files> {
        match self {
            Self::Directory(root) | Self::WithTablespaces(root, _) => storage.folder(root),
            Self::Archive(subtree) => Arc::new(subtree.clone()),
        }
    }
}

/// The path that a copy records for a tablespace.
enum RecordedPath {
    Link(PathBuf),
    InMap(PathBuf),
    /// There is no path: the files were copied instead of the link, or it is an in-place
    /// tablespace.
    None,
}

impl RecordedPath {
    fn path(&self) -> Option<&Path> {
        match self {
            Self::Link(path) | Self::InMap(path) => Some(path),
            Self::None => None,
        }
    }
}

/// Finds the tablespaces of all backups in a chain.
pub(crate) struct Resolver<'a> {
    options: &'a Options,
    /// The archives whose first pass is done, and which no backup has taken yet.
    ready: HashMap<PathBuf, Result<Archive, Error>>,
    is_mapping_used: Vec<bool>,
    /// The archives of the tablespaces that have been mounted.
    pub archives: Vec<Arc<Archive>>,
    notes: Vec<Note>,
}

impl<'a> Resolver<'a> {
    /// Takes the first pass over these archives in parallel.
    pub fn new(paths: Vec<PathBuf>, options: &'a Options) -> Self {
        let opened = Archive::open_all(&paths, options);
        Self {
            options,
            ready: paths.into_iter().zip(opened).collect(),
            is_mapping_used: vec![false; options.mappings.len()],
            archives: Vec::new(),
            notes: Vec::new(),
        }
    }

    pub fn take_archive(&mut self, path: &Path) -> Result<Archive, Error> {
        let open = || Archive::open_all(&[path.to_owned()], self.options).remove(0);
        self.ready.remove(path).unwrap_or_else(open)
    }

    /// Returns the files of `base` combined with those of its tablespaces.
    pub fn mount(&mut self, base: &Base, release: &Release) -> Result<Arc<dyn Files>, Error> {
        let storage = &self.options.storage;
        let places = places(storage, base, release);
        let all: Vec<_> = places.values().filter_map(RecordedPath::path).collect();
        let mut tablespaces = BTreeMap::new();
        for (&oid, place) in &places {
            let mount = match (place.path().and_then(|path| self.mapping(base, path)), base) {
                (Some(new), _) if storage.find(new).is_ok() => Some(self.open_archive(new)?),
                (Some(new), _) => Some(Ok(storage.folder(new))),
                (None, Base::WithTablespaces(_, folders)) => {
                    folders.get(&oid).map(|it| Ok(storage.folder(it)))
                }
                // A path that is recorded in S3 is not opened on this machine.
                (None, Base::Directory(root)) if is_url(root) => place.path().map(|path| {
                    Err(format!(
                        "{}, which was at {}, is missing",
                        root.join(link(oid)).display(),
                        path.display()
                    ))
                }),
                (None, Base::Directory(root)) => {
                    place.path().map(|path| self.in_file_system(root, oid, path, &all, release))
                }
                (None, Base::Archive(subtree)) if subtree.has_tablespace(&link(oid)) => None,
                (None, Base::Archive(subtree)) => Some(self.beside(subtree, oid, place)?),
            };
            tablespaces.extend(mount.map(|mount| (oid, mount)));
        }
        Ok(match tablespaces.is_empty() {
            true => base.files(storage),
            false => Arc::new(Mounted { base: base.files(storage), tablespaces }),
        })
    }

    /// Returns the notes. Call this after every backup is mounted.
    pub fn into_notes(self) -> Vec<Note> {
        let unused = self.options.mappings.iter().zip(self.is_mapping_used).filter(|it| !it.1);
        unused.map(|((old, _), _)| Note::UnusedMapping(old.clone())).chain(self.notes).collect()
    }

    fn mapping(&mut self, base: &Base, place: &Path) -> Option<&'a Path> {
        let is_local = matches!(base, Base::Directory(_));
        let is_for =
            |(old, _): &(PathBuf, _)| old == place || (is_local && is_same_place(old, place));
        let at = self.options.mappings.iter().position(is_for)?;
        self.is_mapping_used[at] = true;
        Some(&self.options.mappings[at].1)
    }

    fn in_file_system(
        &mut self,
        root: &Path,
        oid: Oid,
        place: &Path,
        all: &[&Path],
        release: &Release,
    ) -> Mount {
        let folder = release.tablespace_folder();
        let place = find_inside_copy(root, place, all, &folder).unwrap_or_else(|| place.to_owned());
        if may_belong_to_original(root, oid, &place.join(folder)) {
            self.notes.push(Note::TablespaceNotCopied(place.clone()));
        }
        Ok(Arc::new(Directory::new(place)))
    }

    fn beside(&mut self, base: &Subtree, oid: Oid, place: &RecordedPath) -> Result<Mount, Error> {
        let path = archive_beside(&self.options.storage, &base.archive.path, oid);
        if self.options.storage.exists(&path) {
            return self.open_archive(&path);
        }
        let path = path.display();
        Ok(Err(match place {
            RecordedPath::Link(target) => {
                format!("the archive has only a link to {}", target.display())
            }
            RecordedPath::InMap(place) => {
                format!("{path}, the archive of {}, is missing", place.display())
            }
            RecordedPath::None => format!("its archive, {path}, is missing"),
        }))
    }

    /// Opens the archive of a tablespace. If it is unusable, only that tablespace is lost.
    fn open_archive(&mut self, path: &Path) -> Result<Mount, Error> {
        let why = match self.take_archive(path) {
            Ok(archive) => {
                let subtree = Subtree::tablespace(archive);
                self.archives.push(Arc::clone(&subtree.archive));
                return Ok(Ok(Arc::new(subtree)));
            }
            Err(Error::Io(error)) if error.kind() != std::io::ErrorKind::OutOfMemory => {
                error.to_string()
            }
            Err(Error::NotADataDirectory(what)) => what,
            Err(other) => return Err(other),
        };
        Ok(Err(format!("{}: {why}", path.display())))
    }
}

fn places(storage: &Storage, base: &Base, release: &Release) -> BTreeMap<Oid, RecordedPath> {
    let files = base.files(storage);
    let text = files.read_small(Path::new("tablespace_map")).unwrap_or_default();
    let map = map::parse(&text, release.escapes_backslashes);
    let mut places: BTreeMap<_, _> =
        map.into_iter().map(|(oid, it)| (oid, RecordedPath::InMap(it))).collect();
    for name in files.list(Path::new(TABLESPACES)).unwrap_or_default() {
        let Some(oid) = name.to_str().and_then(|name| name.parse().ok()) else { continue };
        let target = match base {
            Base::Directory(root) | Base::WithTablespaces(root, _) => {
                fs::read_link(root.join(link(oid))).ok().map(|it| root.join(TABLESPACES).join(it))
            }
            Base::Archive(subtree) => subtree.read_link(TABLESPACES, &name),
        };
        match (target, base) {
            (Some(target), _) => drop(places.insert(oid, RecordedPath::Link(target))),
            // The files were copied instead of the link.
            (None, Base::Directory(_) | Base::WithTablespaces(..)) => {
                drop(places.insert(oid, RecordedPath::None))
            }
            (None, Base::Archive(_)) => drop(places.entry(oid).or_insert(RecordedPath::None)),
        }
    }
    if let Base::WithTablespaces(_, folders) = base {
        for &oid in folders.keys() {
            places.entry(oid).or_insert(RecordedPath::None);
        }
    } else if let Base::Archive(subtree) = base {
        // The archive's name is the only sign of an in-place tablespace.
        for oid in tablespaces_beside(storage, &subtree.archive.path) {
            places.entry(oid).or_insert(RecordedPath::None);
        }
    }
    places
}
