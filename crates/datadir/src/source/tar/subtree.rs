//! Presents one folder of an archive as [`Files`].

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use pagefile::span::Fault;
use pagefile::{FileSpan, Files, ProblemKind, ScanOptions, Sealed};

use super::archive::Archive;
use super::member::Member;
use super::names::SUFFIXES;
use super::tree::{FolderId, Node, TOP, Tree};
use super::wanted::is_wal;
use crate::source::error::Error;

#[derive(Clone, Debug)]
pub(crate) struct Subtree {
    pub archive: Arc<Archive>,
    root: FolderId,
    path: PathBuf,
}

impl Subtree {
    fn new(archive: Archive, root: FolderId) -> Self {
        let path = archive.path.join(archive.tree.path_of(root));
        Self { archive: Arc::new(archive), root, path }
    }

    /// Finds the data directory in an archive, which must have exactly one.
    pub fn data_directory(archive: Archive) -> Result<Self, Error> {
        let root = find_data_directory(&archive)?;
        Ok(Self::new(archive, root))
    }

    /// Finds the tablespace in an archive, below any leading folders.
    pub fn tablespace(archive: Archive) -> Self {
        let mut folder = TOP;
        while !is_tablespace(&archive.tree, folder)
            && let Some((_, Node::Folder(inner))) = archive.tree.children(folder).next()
        {
            folder = *inner;
        }
        Self::new(archive, folder)
    }

    /// Finds the folder of WAL files in an archive, below any leading folders.
    pub fn wal(archive: Archive) -> Self {
        let has_wal = |folder| {
            archive.tree.children(folder).any(|(name, _)| name.to_str().is_some_and(is_wal))
        };
        let mut folder = TOP;
        while !has_wal(folder)
            && let Some((_, Node::Folder(inner))) = archive.tree.children(folder).next()
        {
            folder = *inner;
        }
        Self::new(archive, folder)
    }

    /// Returns whether `path` leads to a tablespace inside the archive.
    pub fn has_tablespace(&self, path: &Path) -> bool {
        let folder = self.archive.tree.find_folder(self.root, path.as_os_str().as_bytes());
        folder.is_some_and(|folder| is_tablespace(&self.archive.tree, folder))
    }

    /// Returns the target of `name` in `directory`, if that is a symbolic link.
    pub fn read_link(&self, directory: &str, name: &OsStr) -> Option<PathBuf> {
        let folder = self.archive.tree.find_folder(self.root, directory.as_bytes())?;
        match self.archive.tree.child(folder, name.as_bytes())? {
            Node::Link(target) => Some(OsStr::from_bytes(target).into()),
            _ => None,
        }
    }

    fn node(&self, path: &Path) -> io::Result<Node> {
        match self.archive.tree.find(self.root, path.as_os_str().as_bytes()) {
            Some(Node::Link(target)) => Err(io::Error::other(format!(
                "its path leads through a link to {}, which is not in the archive",
                String::from_utf8_lossy(&target)
            ))),
            Some(Node::Unreadable(why)) => Err(Fault::error(ProblemKind::Archive, why)),
            Some(node) => Ok(node),
            // Callers would take `NotFound` for a dropped relation, or for the end of its segments.
            None if self.archive.has_lost_members => {
                let message = "it is not in the part of the archive that can be read";
                Err(Fault::error(ProblemKind::Archive, message))
            }
            None => Err(io::Error::new(io::ErrorKind::NotFound, "it is not in the archive")),
        }
    }

    fn member(&self, path: &Path) -> io::Result<Member> {
        match self.node(path)? {
            Node::File(member) => Ok(member),
            _ => Err(io::Error::other("not a regular file")),
        }
    }
}

impl Sealed for Subtree {}

impl Files for Subtree {
    fn find(&self, path: &Path) -> io::Result<FileSpan> {
        self.member(path).map(|member| self.archive.span(&member))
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

    fn prefetch(&self, paths: &[PathBuf], options: &ScanOptions) -> io::Result<()> {
        self.archive.prefetch(paths.iter().flat_map(|path| self.member(path)).collect(), options)
    }
}

fn is_tablespace(tree: &Tree, folder: FolderId) -> bool {
    let mut children = tree.children(folder);
    children
        .any(|(name, node)| name.as_bytes().starts_with(b"PG_") && matches!(node, Node::Folder(_)))
}

fn find_data_directory(archive: &Archive) -> Result<FolderId, Error> {
    let tree = &archive.tree;
    let has = |path: &str| !tree.folders_with(path.as_bytes()).is_empty();
    let what = match &tree.folders_with(b"global/pg_control")[..] {
        [one] => return Ok(*one),
        [] if !archive.problems.is_empty() => {
            return Err(Error::DamagedArchive(archive.problems.clone()));
        }
        [] if has("toc.dat") => {
            "it is a pg_dump archive, which holds no pages; a physical copy is needed"
        }
        [] if is_tablespace(tree, TOP) => {
            "it holds one tablespace of a base backup; name the backup's directory"
        }
        [] if tree.children(TOP).any(|(name, _)| name.to_str().is_some_and(is_wal)) => {
            "it holds the WAL of a base backup; name the backup's directory"
        }
        [] if SUFFIXES.iter().any(|suffix| has(&format!("base.{suffix}"))) => {
            "it holds the archives of a base backup; unpack those, and name their directory"
        }
        [] => "there is no global/pg_control in the archive",
        several => {
            let paths: Vec<_> =
                several.iter().map(|&it| tree.path_of(it).display().to_string()).collect();
            let what =
                format!("the archive holds several ({}); unpack one of them", paths.join(", "));
            return Err(Error::NotADataDirectory(what));
        }
    };
    Err(Error::NotADataDirectory(what.to_owned()))
}
