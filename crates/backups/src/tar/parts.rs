//! Several archives that make one data directory, as [`Files`].

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};

use pagefile::span::Fault;
use pagefile::{FileSpan, Files, Problem, ProblemKind, Problems, ScanOptions, Sealed, parallel};

use super::archive::{Archive, Known};
use super::member::Member;
use super::tree::{Node, TOP, Tree};
use crate::error::Error;
use crate::options::Options;

/// No file of a cluster lies deeper, and each level costs memory for a path.
const MAX_DEPTH: usize = 16;

#[derive(Debug)]
pub(crate) struct Parts {
    /// What to call the data directory.
    path: PathBuf,
    archives: Vec<Archive>,
    /// Each with the position of its archive, or the reason why it cannot be read.
    files: HashMap<PathBuf, Result<(usize, Member), Box<str>>>,
    folders: HashMap<PathBuf, BTreeSet<OsString>>,
    /// What is wrong with the archives themselves.
    pub problems: Problems,
    /// Why members may be missing, if some may.
    loss: Option<String>,
}

impl Parts {
    /// Takes the first pass over archives. Each comes with the folder that it would be unpacked in.
    /// Of two members with one name, that of the later archive is taken.
    pub fn open(
        path: PathBuf,
        archives: &[(PathBuf, PathBuf)],
        known: Option<&Known<'_>>,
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
            archives.iter().zip(Archive::open_known(&paths, known, options))
        {
            match archive {
                Ok(archive) => parts.add(folder, archive),
                Err(Error::NotADataDirectory(why)) => {
                    parts.lose(Problem::of_file(path, why).of_kind(ProblemKind::Archive))
                }
                Err(Error::Io(error)) if error.kind() != io::ErrorKind::OutOfMemory => {
                    parts.lose(Problem::of_file(path, &error).of_kind(ProblemKind::of_io(&error)));
                }
                Err(error) => return Err(error),
            }
        }
        Ok(parts)
    }

    /// Records why a whole archive is lost.
    pub fn lose(&mut self, problem: Problem) {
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
                    Node::Folder(inner) if path.iter().count() < MAX_DEPTH => {
                        waiting.push((path, *inner))
                    }
                    Node::File(member) => {
                        drop(self.files.insert(path, Ok((self.archives.len(), member.clone()))))
                    }
                    Node::Unreadable(why) => drop(self.files.insert(path, Err(why.clone()))),
                    // The files of a tablespace come under the name of its link.
                    Node::Folder(_) | Node::Link(_) => {}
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

    /// A lost file would pass for one that was dropped, and a lost segment for a relation's end.
    fn absent(&self) -> io::Error {
        match &self.loss {
            Some(why) => Fault::error(
                ProblemKind::Archive,
                format!("it is in no part that can be read ({why})"),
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
        parallel::map_each(&Vec::from_iter(members), options.most_threads(), prefetch)
            .into_iter()
            .collect()
    }
}
