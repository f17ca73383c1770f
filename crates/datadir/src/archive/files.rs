//! A data directory in one archive, and its tablespaces wherever they are, as [`Files`].

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use pagefile::packed::Member;
use pagefile::{Directory, FileSpan, Files, Oid, Sealed};

use super::index::Archive;
use super::tree::{FolderId, Node};

pub(super) const TABLESPACES: &str = "pg_tblspc";

#[derive(Debug)]
pub(super) struct ArchivedFiles {
    pub base: Subtree,
    /// Those that `base` does not hold.
    pub tablespaces: BTreeMap<Oid, Mount>,
}

/// Where a tablespace is.
#[derive(Debug)]
pub(super) enum Mount {
    Archive(Subtree),
    Directory(Directory),
    /// For this reason.
    Missing(String),
}

/// A folder of an archive.
#[derive(Clone, Debug)]
pub(super) struct Subtree {
    pub archive: Arc<Archive>,
    pub root: FolderId,
    path: PathBuf,
}

impl Subtree {
    pub fn new(archive: Archive, root: FolderId) -> Self {
        let path = archive.path.join(archive.tree.path_of(root));
        Self { archive: Arc::new(archive), root, path }
    }

    fn node(&self, path: &Path) -> io::Result<Node> {
        match self.archive.tree.find(self.root, path.as_os_str().as_bytes()) {
            Some(Node::Link(target)) => Err(io::Error::other(format!(
                "it lies behind a link to {}, which is not in the archive",
                String::from_utf8_lossy(&target)
            ))),
            Some(Node::Unreadable(why)) => Err(io::Error::other(&*why)),
            Some(node) => Ok(node),
            // A missing file would pass for one that was dropped, and a segment for a relation's end.
            None if self.archive.has_lost_members => {
                Err(io::Error::other("it is not in the part of the archive that can be read"))
            }
            None => Err(io::Error::new(io::ErrorKind::NotFound, "it is not in the archive")),
        }
    }

    fn member(&self, path: &Path) -> io::Result<Member> {
        match self.node(path)? {
            Node::File(member) => Ok(self.archive.nearest(member)),
            _ => Err(io::Error::other("not a regular file")),
        }
    }
}

impl Sealed for Subtree {}

impl Files for Subtree {
    fn find(&self, path: &Path) -> io::Result<FileSpan> {
        self.member(path).map(Member::into_span)
    }

    fn list(&self, directory: &Path) -> io::Result<Vec<OsString>> {
        let Node::Folder(folder) = self.node(directory)? else {
            return Err(io::ErrorKind::NotADirectory.into());
        };
        Ok(self.archive.tree.children(folder).map(|(name, _)| name.to_owned()).collect())
    }

    fn full_path(&self, path: &Path) -> PathBuf {
        self.path.join(path)
    }
}

impl ArchivedFiles {
    pub fn archives(&self) -> impl Iterator<Item = &Archive> {
        let others = self.tablespaces.values().filter_map(|mount| match mount {
            Mount::Archive(subtree) => Some(subtree),
            Mount::Directory(_) | Mount::Missing(_) => None,
        });
        [&self.base].into_iter().chain(others).map(|subtree| &*subtree.archive)
    }

    /// `None` unless the file is in an archive, and whole.
    pub fn member(&self, path: &Path) -> Option<Member> {
        match self.mount(path) {
            None => self.base.member(path).ok(),
            Some((Mount::Archive(subtree), rest)) => subtree.member(rest).ok(),
            Some(_) => None,
        }
    }

    /// With the rest of the path.
    fn mount<'a>(&self, path: &'a Path) -> Option<(&Mount, &'a Path)> {
        let mut names = path.strip_prefix(TABLESPACES).ok()?.iter();
        let mount = self.tablespaces.get(&names.next()?.to_str()?.parse().ok()?)?;
        Some((mount, names.as_path()))
    }

    fn holder<'a>(&self, path: &'a Path) -> io::Result<(&dyn Files, &'a Path)> {
        match self.mount(path) {
            None => Ok((&self.base, path)),
            Some((Mount::Archive(subtree), rest)) => Ok((subtree, rest)),
            Some((Mount::Directory(directory), rest)) => Ok((directory, rest)),
            Some((Mount::Missing(why), _)) => Err(io::Error::other(why.as_str())),
        }
    }
}

impl Sealed for ArchivedFiles {}

impl Files for ArchivedFiles {
    fn find(&self, path: &Path) -> io::Result<FileSpan> {
        self.holder(path).and_then(|(files, path)| files.find(path))
    }

    fn list(&self, directory: &Path) -> io::Result<Vec<OsString>> {
        let listed = self.holder(directory).and_then(|(files, path)| files.list(path));
        if directory != Path::new(TABLESPACES) {
            return listed;
        }
        // A base backup has no links there.
        let mut names = listed.unwrap_or_default();
        names.extend(self.tablespaces.keys().map(|oid| oid.to_string().into()));
        names.sort();
        names.dedup();
        Ok(names)
    }

    fn full_path(&self, path: &Path) -> PathBuf {
        let (files, path) = self.holder(path).unwrap_or((&self.base, path));
        files.full_path(path)
    }
}
