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
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use pagefile::release::Release;
use pagefile::span::Fault;
use pagefile::{Directory, FileSpan, Files, Oid, ProblemKind, ScanOptions, Warning, WarningKind};

use crate::error::OpenCause;
use crate::options::OpenOptions;
use crate::source::paths::{distinct, is_same_place};
use crate::source::store::{Store, is_url};
use crate::source::tar::{
    Archive, Parts, Subtree, archive_beside, is_named_as_base, tablespaces_beside,
};

const TABLESPACES: &str = "pg_tblspc";

/// Where a copy is stored. An archive is a path at first, and a [`Subtree`] once it is opened.
#[derive(Clone, Debug)]
pub(crate) enum CopyLocation<A = PathBuf> {
    /// A data directory.
    Directory(PathBuf),
    /// A data directory and the folder of each tablespace. Its own links are not followed.
    WithTablespaces(PathBuf, BTreeMap<Oid, PathBuf>),
    /// An archive of a data directory.
    Archive(A),
    /// The folder of a backup, and the archives in it, which hold its tablespaces too.
    Parts(PathBuf, Arc<Parts>),
}

impl CopyLocation {
    /// Returns the archives of the copy that can be found by their names alone.
    pub fn archives(&self, store: &Store) -> Vec<PathBuf> {
        let Self::Archive(base) = self else { return Vec::new() };
        let tablespaces =
            tablespaces_beside(store, base).into_iter().map(|oid| archive_beside(store, base, oid));
        [base.clone()].into_iter().chain(tablespaces).collect()
    }

    pub fn archive(&self) -> Option<&Path> {
        if let Self::Archive(path) = self { Some(path) } else { None }
    }

    /// Returns the path for messages. For a base backup in tar format, that is its folder.
    pub fn name(&self) -> &Path {
        match self {
            Self::Archive(path) if is_named_as_base(path) => {
                path.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(path)
            }
            Self::Archive(path)
            | Self::Directory(path)
            | Self::WithTablespaces(path, _)
            | Self::Parts(path, _) => path,
        }
    }
}

/// The location of a data directory, before its tablespaces are attached under `pg_tblspc`.
type Base = CopyLocation<Subtree>;

impl Base {
    pub fn files(&self, store: &Store) -> Arc<dyn Files> {
        match self {
            Self::Directory(root) | Self::WithTablespaces(root, _) => store.folder(root),
            Self::Archive(subtree) => Arc::new(subtree.clone()),
            Self::Parts(_, parts) => parts.clone(),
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
    options: &'a OpenOptions,
    /// The archives whose first pass is done, and which no backup has taken yet.
    ready: HashMap<PathBuf, Result<Archive, OpenCause>>,
    is_mapping_used: Vec<bool>,
    /// The archives of the current backup: its own, followed by those of its tablespaces.
    pub archives: Vec<Arc<Archive>>,
    warnings: Vec<Warning>,
}

impl<'a> Resolver<'a> {
    /// Takes the first pass over these archives in parallel.
    pub fn new(paths: Vec<PathBuf>, options: &'a OpenOptions) -> Self {
        let opened = Archive::open_all(&paths, None, options);
        Self {
            options,
            ready: paths.into_iter().zip(opened).collect(),
            is_mapping_used: vec![false; options.mappings.len()],
            archives: Vec::new(),
            warnings: Vec::new(),
        }
    }

    /// Finds the data directory at `location`.
    pub fn open_base(&mut self, location: &CopyLocation) -> Result<Base, OpenCause> {
        Ok(match location.clone() {
            CopyLocation::Directory(root) => Base::Directory(root),
            CopyLocation::WithTablespaces(root, folders) => Base::WithTablespaces(root, folders),
            CopyLocation::Parts(folder, parts) => Base::Parts(folder, parts),
            CopyLocation::Archive(path) => {
                let subtree = Subtree::data_directory(self.take_archive(&path)?)?;
                self.archives.push(Arc::clone(&subtree.archive));
                Base::Archive(subtree)
            }
        })
    }

    fn take_archive(&mut self, path: &Path) -> Result<Archive, OpenCause> {
        let open = || Archive::open(path, self.options);
        self.ready.remove(path).unwrap_or_else(open)
    }

    /// Returns the files of `base` combined with those of its tablespaces.
    pub fn mount(&mut self, base: &Base, release: &Release) -> Result<Arc<dyn Files>, OpenCause> {
        let store = &self.options.store;
        let places = places(store, base, release);
        let all: Vec<_> = places.values().filter_map(RecordedPath::path).collect();
        let mut tablespaces = BTreeMap::new();
        for (&oid, place) in &places {
            let mount = match (place.path().and_then(|path| self.mapping(base, path)), base) {
                (Some(new), _) if store.find(new).is_ok() => Some(self.open_archive(new)?),
                (Some(new), _) => Some(Ok(store.folder(new))),
                (None, Base::Parts(..)) => None,
                (None, Base::WithTablespaces(_, folders)) => {
                    folders.get(&oid).map(|it| Ok(store.folder(it)))
                }
                // A path that is recorded in an object store is not opened on this machine.
                (None, Base::Directory(root)) if is_url(root) => place.path().map(|path| {
                    let link = root.join(link(oid));
                    Err(format!("{}, which was at {}, is missing", link.display(), path.display()))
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
            true => base.files(store),
            false => Arc::new(Mounted { base: base.files(store), tablespaces }),
        })
    }

    /// Returns the warnings. Call this after every backup is mounted.
    pub fn into_warnings(self) -> Vec<Warning> {
        let unused = self.options.mappings.iter().zip(self.is_mapping_used).filter(|it| !it.1);
        unused.map(|((old, _), _)| unused_mapping(old)).chain(self.warnings).collect()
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
        if is_shared_with_original(root, oid, &place.join(folder)) {
            let message = format!(
                "the copy's link to a tablespace leads to {}, which holds the original cluster's \
                 files and not the copy's",
                place.display()
            );
            self.warnings
                .push(Warning::new(WarningKind::TablespaceNotCopied(place.clone()), message));
        }
        Ok(Arc::new(Directory::new(place)))
    }

    fn beside(
        &mut self,
        base: &Subtree,
        oid: Oid,
        place: &RecordedPath,
    ) -> Result<Mount, OpenCause> {
        let path = archive_beside(&self.options.store, &base.archive.path, oid);
        if self.options.store.exists(&path) {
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
    fn open_archive(&mut self, path: &Path) -> Result<Mount, OpenCause> {
        let why = match self.take_archive(path) {
            Ok(archive) => {
                let subtree = Subtree::tablespace(archive);
                self.archives.push(Arc::clone(&subtree.archive));
                return Ok(Ok(Arc::new(subtree)));
            }
            Err(OpenCause::NotADataDirectory(what)) => what,
            Err(other) => other.into_file_error()?.to_string(),
        };
        Ok(Err(format!("{}: {why}", path.display())))
    }
}

pub(crate) fn unused_mapping(old: &Path) -> Warning {
    let message = format!("a mapping is not used: no tablespace is in {}", old.display());
    Warning::new(WarningKind::UnusedMapping, message)
}

fn places(store: &Store, base: &Base, release: &Release) -> BTreeMap<Oid, RecordedPath> {
    let files = base.files(store);
    let text = files.read_small(Path::new("tablespace_map")).unwrap_or_default();
    let map = parse_tablespace_map(&text, release.escapes_backslashes);
    let mut places: BTreeMap<_, _> =
        map.into_iter().map(|(oid, it)| (oid, RecordedPath::InMap(it))).collect();
    for name in files.list(Path::new(TABLESPACES)).unwrap_or_default() {
        let Some(oid) = name.to_str().and_then(|name| name.parse().ok()) else { continue };
        let target = match base {
            Base::Directory(root) | Base::WithTablespaces(root, _) => {
                fs::read_link(root.join(link(oid))).ok().map(|it| root.join(TABLESPACES).join(it))
            }
            Base::Archive(subtree) => subtree.read_link(TABLESPACES, &name),
            Base::Parts(..) => None,
        };
        // In a directory, a folder means that the files were copied instead of the link. That
        // overrides the map.
        if target.is_some() || !matches!(base, Base::Archive(_)) || !places.contains_key(&oid) {
            places.insert(oid, target.map_or(RecordedPath::None, RecordedPath::Link));
        }
    }
    let others = match base {
        Base::Directory(_) | Base::Parts(..) => return places,
        Base::WithTablespaces(_, folders) => folders.keys().copied().collect(),
        // The archive's name is the only sign of an in-place tablespace.
        Base::Archive(subtree) => tablespaces_beside(store, &subtree.archive.path),
    };
    for oid in others {
        places.entry(oid).or_insert(RecordedPath::None);
    }
    places
}

/// Parses `tablespace_map`, which a backup in tar format has instead of symbolic links, as
/// `read_tablespace_map` does. Each line has an OID and a path. If `escapes_backslashes` is set, a
/// backslash escapes any byte. Older servers escape only line breaks.
pub(crate) fn parse_tablespace_map(
    text: &[u8],
    escapes_backslashes: bool,
) -> BTreeMap<Oid, PathBuf> {
    let (mut lines, mut bytes) = (vec![Vec::new()], text.iter().copied().peekable());
    while let Some(byte) = bytes.next() {
        let last = lines.len() - 1;
        let is_escaped = |next: &u8| escapes_backslashes || matches!(next, b'\n' | b'\r');
        match byte {
            b'\\' => lines[last].push(bytes.next_if(is_escaped).unwrap_or(byte)),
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

fn link(oid: Oid) -> PathBuf {
    Path::new(TABLESPACES).join(oid.to_string())
}

/// Finds a tablespace that was inside the original data directory, and so was copied with it.
///
/// `place` is its original path, and `others` are the paths of all tablespaces. The result is
/// `root` joined with the longest suffix of `place` under which there is a `version_folder`.
fn find_inside_copy(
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

/// Whether the cluster that the copy was taken from has a link to `folder` too. The links in
/// `pg_tblspc` are absolute, so after `cp -a` they still lead to the original's files. If the original
/// cannot be found, only pages that are newer than the copy show that.
fn is_shared_with_original(root: &Path, oid: Oid, folder: &Path) -> bool {
    let is_within = |it: PathBuf| fs::canonicalize(root).is_ok_and(|root| it.starts_with(root));
    let is_shared = |original: PathBuf| {
        let theirs = original.join(link(oid)).join(folder.file_name().unwrap_or_default());
        !is_same_place(&original, root) && is_same_place(&theirs, folder)
    };
    !fs::canonicalize(folder).map_or(true, is_within)
        && last_started_in(root).is_some_and(is_shared)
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

/// A tablespace's files, or the reason why they cannot be reached.
type Mount = Result<Arc<dyn Files>, String>;

/// A data directory and its tablespaces, wherever they are stored.
#[derive(Debug)]
struct Mounted {
    pub base: Arc<dyn Files>,
    /// The tablespaces that are stored outside `base`.
    pub tablespaces: BTreeMap<Oid, Mount>,
}

impl Mounted {
    /// Returns the mounted tablespace that holds `path`, and the path within it.
    fn tablespace_of<'a>(&self, path: &'a Path) -> Option<(Oid, &'a Path)> {
        let mut names = path.strip_prefix(TABLESPACES).ok()?.iter();
        let oid = names.next()?.to_str()?.parse().ok()?;
        self.tablespaces.contains_key(&oid).then_some((oid, names.as_path()))
    }

    fn holder<'a>(&self, path: &'a Path) -> io::Result<(&dyn Files, &'a Path)> {
        let Some((oid, rest)) = self.tablespace_of(path) else { return Ok((&*self.base, path)) };
        let files = self.tablespaces[&oid].as_deref();
        Ok((files.map_err(|why| Fault::error(ProblemKind::Tablespace, why))?, rest))
    }
}

impl Files for Mounted {
    fn find(&self, path: &Path) -> io::Result<FileSpan> {
        self.holder(path).and_then(|(files, path)| files.find(path))
    }

    fn list(&self, directory: &Path) -> io::Result<Vec<OsString>> {
        let listed = self.holder(directory).and_then(|(files, path)| files.list(path));
        if directory != Path::new(TABLESPACES) {
            return listed;
        }
        // A base backup in tar format has no links in `pg_tblspc`, so add the mounted tablespaces.
        let mut names = listed.unwrap_or_default();
        names.extend(self.tablespaces.keys().map(|oid| oid.to_string().into()));
        Ok(distinct(names))
    }

    fn full_path(&self, path: &Path) -> PathBuf {
        let (files, path) = self.holder(path).unwrap_or((&*self.base, path));
        files.full_path(path)
    }

    fn prefetch(&self, paths: &[PathBuf], options: &ScanOptions) -> io::Result<()> {
        let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for path in paths {
            let (oid, rest) = self.tablespace_of(path).unzip();
            groups.entry(oid).or_default().push(rest.unwrap_or(path).to_owned());
        }
        groups.into_iter().try_for_each(|(oid, paths)| match oid.map(|it| &self.tablespaces[&it]) {
            None => self.base.prefetch(&paths, options),
            Some(Ok(files)) => files.prefetch(&paths, options),
            Some(Err(_)) => Ok(()),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_map_may_have_spaces_escapes_and_noise() {
        let map =
            parse_tablespace_map(b"16400 /mnt/my disk\r\n16401 /a\\\nb\\\\c\nnoise\n\n", true);
        let expected = [(16400, "/mnt/my disk".into()), (16401, "/a\nb\\c".into())];
        assert_eq!(map, BTreeMap::from(expected));
    }

    #[test]
    fn old_servers_escape_only_line_breaks() {
        let map = parse_tablespace_map(b"16400 /a\\b\\\nc\n", false);
        assert_eq!(map, BTreeMap::from([(16400, "/a\\b\nc".into())]));
    }
}
