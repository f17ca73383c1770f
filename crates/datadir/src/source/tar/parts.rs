//! Presents several archives that together hold one data directory as [`Files`].

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};

use pagefile::span::Fault;
use pagefile::{FileSpan, Files, Problem, ProblemKind, Problems, ScanOptions, Sealed, parallel};

use super::archive::{Archive, ArchiveHints};
use super::member::Member;
use super::tree::{Node, TOP, Tree};
use crate::source::error::Error;
use crate::source::options::Options;

#[derive(Debug)]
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
    loss: Option<String>,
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
        options: &Options,
    ) -> Result<Self, Error> {
        let (files, folders) = (HashMap::new(), HashMap::new());
        let mut parts = Self {
            path,
            archives: Vec::new(),
            files,
            folders,
            problems: Problems::default(),
            loss: None,
        };
        let paths: Vec<_> = archives.iter().map(|(_, path)| path.clone()).collect();
        for ((folder, path), archive) in
            archives.iter().zip(Archive::open_with_hints(&paths, hints, options))
        {
            match archive {
                Ok(archive) => parts.add(folder, archive),
                Err(Error::NotADataDirectory(why)) => {
                    parts.record_loss(Problem::of_file(path, why).with_kind(ProblemKind::Archive))
                }
                Err(Error::Io(error)) if error.kind() != io::ErrorKind::OutOfMemory => {
                    parts.record_loss(
                        Problem::of_file(path, &error).with_kind(ProblemKind::of_io(&error)),
                    );
                }
                Err(error) => return Err(error),
            }
        }
        Ok(parts)
    }

    /// Records that a whole archive is missing or unusable.
    pub fn record_loss(&mut self, problem: Problem) {
        self.loss.get_or_insert_with(|| problem.to_string());
        self.problems.push(problem);
    }

    pub fn has_lost_members(&self) -> bool {
        self.loss.is_some()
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
                match node {
                    Node::Folder(inner) if path.iter().count() < Self::MAX_DEPTH => {
                        waiting.push((path, *inner))
                    }
                    Node::File(member) => {
                        drop(self.files.insert(path, Ok((self.archives.len(), member.clone()))))
                    }
                    Node::Unreadable(why) => drop(self.files.insert(path, Err(why.clone()))),
                    // A link is not followed, but it must not count as a missing file. The files
                    // of a tablespace are stored under the name of its link.
                    Node::Link(_) => {
                        drop(self.files.insert(path, Err("it is a symbolic link".into())))
                    }
                    Node::Folder(_) => {}
                }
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

impl Sealed for Parts {}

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
        for (archive, member) in paths.iter().filter_map(|path| self.files.get(path)?.as_ref().ok())
        {
            members.entry(*archive).or_default().push(member.clone());
        }
        let prefetch =
            |(at, members): &(usize, Vec<_>)| self.archives[*at].prefetch(members.clone(), options);
        parallel::map_each(&Vec::from_iter(members), options.max_threads(), prefetch)
            .into_iter()
            .collect()
    }
}
