//! Presents archives as [`Files`]: one folder of an archive, or several archives that together hold
//! one data directory.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use pagefile::span::Fault;
use pagefile::{FileSpan, Files, Problem, ProblemKind, Problems, ScanOptions, parallel};

use super::archive::Archive;
use super::format::Member;
use super::names::SUFFIXES;
use super::tree::{FolderId, Node, TOP, Tree};
use super::wanted::ArchiveHints;
use crate::error::{OpenCause, io_problem};
use crate::options::OpenOptions;
use crate::source::paths::is_wal;

/// One folder of an archive.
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
    pub fn data_directory(archive: Archive) -> Result<Self, OpenCause> {
        let tree = &archive.tree;
        let has = |path: &str| !tree.folders_with(path.as_bytes()).is_empty();
        let what = match &tree.folders_with(b"global/pg_control")[..] {
            &[one] => return Ok(Self::new(archive, one)),
            [] if !archive.problems.is_empty() => {
                return Err(OpenCause::DamagedArchive(archive.problems.clone()));
            }
            [] if has("toc.dat") => {
                "it is a pg_dump archive, which holds no pages; a physical copy is needed"
            }
            [] if is_tablespace(tree, TOP) => {
                "it holds one tablespace of a base backup; name the backup's directory"
            }
            [] if has_wal(tree, TOP) => {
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
                return Err(OpenCause::NotADataDirectory(what));
            }
        };
        Err(OpenCause::NotADataDirectory(what.to_owned()))
    }

    /// Finds the tablespace in an archive, below any leading folders.
    pub fn tablespace(archive: Archive) -> Self {
        Self::first_that(archive, is_tablespace)
    }

    /// Finds the folder of WAL files in an archive, below any leading folders.
    pub fn wal(archive: Archive) -> Self {
        Self::first_that(archive, has_wal)
    }

    fn first_that(archive: Archive, is_wanted: fn(&Tree, FolderId) -> bool) -> Self {
        let mut folder = TOP;
        while !is_wanted(&archive.tree, folder)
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
        let members = paths.iter().filter_map(|path| Some((&**path, self.member(path).ok()?)));
        self.archive.prefetch(members.collect(), options)
    }
}

fn is_tablespace(tree: &Tree, folder: FolderId) -> bool {
    let mut children = tree.children(folder);
    children
        .any(|(name, node)| name.as_bytes().starts_with(b"PG_") && matches!(node, Node::Folder(_)))
}

fn has_wal(tree: &Tree, folder: FolderId) -> bool {
    tree.children(folder).any(|(name, _)| name.to_str().is_some_and(is_wal))
}

/// Several archives that together hold one data directory.
#[derive(Debug, Default)]
pub(crate) struct Parts {
    /// The path of the data directory in messages.
    path: PathBuf,
    archives: Vec<Archive>,
    /// For each file, the index of its archive and its member, or the reason why it cannot be read.
    files: HashMap<PathBuf, Result<(usize, Member), Box<str>>>,
    folders: HashMap<PathBuf, BTreeSet<OsString>>,
    /// The problems of the archives themselves.
    pub problems: Problems,
    /// The reason why members may be missing, if there is one.
    pub loss: Option<String>,
}

impl Parts {
    /// Deeper members are ignored. No file of a cluster is that deep, and long paths take memory.
    pub const MAX_DEPTH: usize = 16;

    /// Takes the first pass over `archives`. Each pair is the folder into which an archive would be
    /// unpacked, and the archive's path. If two members have the same name, the later one is used.
    pub fn open(
        path: PathBuf,
        archives: &[(PathBuf, PathBuf)],
        hints: Option<&ArchiveHints<'_>>,
        options: &OpenOptions,
    ) -> Result<Self, OpenCause> {
        let mut parts = Self { path, ..Self::default() };
        let paths: Vec<_> = archives.iter().map(|(_, path)| path.clone()).collect();
        for ((folder, path), archive) in
            archives.iter().zip(Archive::open_all(&paths, hints, options))
        {
            match archive {
                Ok(archive) => parts.add(folder, archive),
                Err(OpenCause::NotADataDirectory(why)) => {
                    parts.record_loss(Problem::of_file(path, why).with_kind(ProblemKind::Archive))
                }
                Err(other) => parts.record_loss(io_problem(path, &other.into_file_error()?)),
            }
        }
        Ok(parts)
    }

    /// Records that a whole archive is missing or unusable.
    pub fn record_loss(&mut self, problem: Problem) {
        self.loss.get_or_insert_with(|| problem.to_string());
        self.problems.push(problem);
    }

    fn add(&mut self, top: &Path, mut archive: Archive) {
        if archive.has_lost_members {
            self.loss.get_or_insert_with(|| format!("{} is damaged", archive.path.display()));
        }
        self.problems.append(archive.problems.clone());
        top.ancestors().for_each(|folder| self.add_name(folder));
        let tree = std::mem::replace(&mut archive.tree, Tree::new());
        let mut waiting = vec![(top.to_owned(), TOP)];
        while let Some((folder, id)) = waiting.pop() {
            for (name, node) in tree.children(id).filter(|(name, _)| *name != "..") {
                let path = folder.join(name);
                self.add_name(&path);
                let file = match node {
                    Node::File(member) => Ok((self.archives.len(), member.clone())),
                    Node::Unreadable(why) => Err(why.clone()),
                    // A link is not followed, but it must not count as a missing file. The files
                    // of a tablespace are stored under the name of its link.
                    Node::Link(_) => Err("it is a symbolic link".into()),
                    &Node::Folder(inner) => {
                        waiting.extend(
                            (path.iter().count() < Self::MAX_DEPTH).then_some((path, inner)),
                        );
                        continue;
                    }
                };
                self.files.insert(path, file);
            }
            self.folders.entry(folder).or_default();
        }
        self.archives.push(archive);
    }

    fn add_name(&mut self, path: &Path) {
        if let (Some(parent), Some(name)) = (path.parent(), path.file_name()) {
            self.folders.entry(parent.to_owned()).or_default().insert(name.to_owned());
        }
    }

    /// Returns the error for a path that no part has. After a loss this must not be `NotFound`,
    /// which callers take for a dropped relation or for the end of a relation's segments.
    fn absent(&self) -> io::Error {
        match &self.loss {
            Some(why) => Fault::error(
                ProblemKind::Archive,
                format!("it is not in any part that can be read ({why})"),
            ),
            None => io::Error::new(io::ErrorKind::NotFound, "it is not in the backup"),
        }
    }
}

impl Files for Parts {
    fn find(&self, path: &Path) -> io::Result<FileSpan> {
        match self.files.get(path) {
            Some(Ok((archive, member))) => Ok(self.archives[*archive].span(member)),
            Some(Err(why)) => Err(Fault::error(ProblemKind::Archive, why)),
            None => Err(self.absent()),
        }
    }

    fn list(&self, directory: &Path) -> io::Result<Vec<OsString>> {
        Ok(self.folders.get(directory).ok_or_else(|| self.absent())?.iter().cloned().collect())
    }

    fn full_path(&self, path: &Path) -> PathBuf {
        self.path.join(path)
    }

    fn prefetch(&self, paths: &[PathBuf], options: &ScanOptions) -> io::Result<()> {
        let mut members: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for path in paths {
            if let Some(Ok((archive, member))) = self.files.get(path) {
                members.entry(*archive).or_default().push((&**path, member.clone()));
            }
        }
        let prefetch =
            |(at, members): &(usize, Vec<_>)| self.archives[*at].prefetch(members.clone(), options);
        let results = parallel::map_each(&Vec::from_iter(members), options.max_threads(), prefetch);
        results.into_iter().collect()
    }
}
