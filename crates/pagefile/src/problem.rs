//! Damage, as a finding that does not stop the work.

use std::fmt;
use std::path::PathBuf;

use crate::{BlockNumber, ForkKind};

/// One fault in a relation. It displays as `file: block N: message`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Problem {
    /// The segment file.
    pub path: PathBuf,
    /// The fork; the main one for a file of no relation.
    pub fork: ForkKind,
    /// The block, counted over the whole fork; `None` for a fault of the file.
    pub block: Option<BlockNumber>,
    /// What is wrong, for a person.
    pub message: String,
    /// What is wrong, for a program.
    pub kind: ProblemKind,
}

/// The kind of a [`Problem`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ProblemKind {
    /// A file or a directory is missing.
    Missing,
    /// A file or a directory exists, but cannot be read.
    Unreadable,
    /// The directory or archive of a tablespace cannot be reached.
    Tablespace,
    /// A file is shorter or longer than it should be.
    FileLength,
    /// A page's checksum does not match its contents.
    PageChecksum,
    /// A page's header or contents are not valid.
    InvalidPage,
    /// A page may have been copied while the server was writing it.
    TornPage,
    /// The pages of one relation disagree with each other.
    Structure,
    /// The keys of an index are out of order.
    KeyOrder,
    /// An index disagrees with its table.
    IndexEntries,
    /// A tuple's header, a redirect or a HOT chain is not valid.
    Tuple,
    /// The catalogs or a relation map lack something, or contradict each other.
    Catalog,
    /// An archive is cut off or damaged.
    Archive,
    /// A backup's manifest is damaged.
    Manifest,
    /// A file's checksum is not the one in the backup's manifest.
    FileChecksum,
    /// The WAL is damaged, or ends too early.
    Wal,
}

impl ProblemKind {
    /// Its name in snake case, such as `page_checksum`. A name never changes.
    pub fn name(self) -> &'static str {
        match self {
            Self::Missing => "missing",
            Self::Unreadable => "unreadable",
            Self::Tablespace => "tablespace",
            Self::FileLength => "file_length",
            Self::PageChecksum => "page_checksum",
            Self::InvalidPage => "invalid_page",
            Self::TornPage => "torn_page",
            Self::Structure => "structure",
            Self::KeyOrder => "key_order",
            Self::IndexEntries => "index_entries",
            Self::Tuple => "tuple",
            Self::Catalog => "catalog",
            Self::Archive => "archive",
            Self::Manifest => "manifest",
            Self::FileChecksum => "file_checksum",
            Self::Wal => "wal",
        }
    }
}

impl Problem {
    /// A fault of a whole file, of the kind [`ProblemKind::Unreadable`].
    pub fn of_file(path: impl Into<PathBuf>, message: impl fmt::Display) -> Self {
        let (path, message) = (path.into(), message.to_string());
        Self { path, fork: ForkKind::Main, block: None, message, kind: ProblemKind::Unreadable }
    }

    /// The same problem, of another kind.
    #[must_use]
    pub fn of_kind(self, kind: ProblemKind) -> Self {
        Self { kind, ..self }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: ", self.path.display())?;
        if let Some(block) = self.block {
            write!(f, "block {block}: ")?;
        }
        f.write_str(&self.message)
    }
}

/// A relation's faults: the first hundred, and the number of all. A terabyte of noise must not take
/// a gigabyte to describe.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Problems {
    listed: Vec<Problem>,
    count: u64,
}

impl Problems {
    const MOST_LISTED: usize = 100;

    /// Adds one.
    pub fn push(&mut self, problem: Problem) {
        self.count += 1;
        if self.listed.len() < Self::MOST_LISTED {
            self.listed.push(problem);
        }
    }

    /// Adds those that were found later. Several parts of a scan can meet one fault of a file.
    pub fn append(&mut self, later: Self) {
        self.count += later.count - later.listed.len() as u64;
        for problem in later.listed {
            if self.listed.last() != Some(&problem) {
                self.push(problem);
            }
        }
    }

    /// The first ones: those of files, and then those of blocks in order.
    pub fn listed(&self) -> &[Problem] {
        &self.listed
    }

    /// How many there are, listed or not.
    pub fn count(&self) -> u64 {
        self.count
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.count == 0
    }
}

impl From<Problem> for Problems {
    fn from(problem: Problem) -> Self {
        Self { listed: vec![problem], count: 1 }
    }
}

/// The first, and how many more there are.
impl fmt::Display for Problems {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.listed.first(), self.count) {
            (None, _) => f.write_str("no problems"),
            (Some(first), 1) => first.fmt(f),
            (Some(first), count) => write!(f, "{first} (and {} more)", count - 1),
        }
    }
}

/// All that was wrong with a fork.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Findings {
    /// Damage.
    pub problems: Problems,
    /// Signs of damage that can have a harmless cause, such as a copy of a running server.
    pub doubts: Problems,
}

impl Findings {
    /// Adds those that were found later.
    pub fn append(&mut self, later: Self) {
        self.problems.append(later.problems);
        self.doubts.append(later.doubts);
    }
}

#[doc(hidden)]
impl Findings {
    /// Adds a problem, or a doubt if it may have a harmless cause.
    pub fn push(&mut self, problem: Problem, may_be_harmless: bool) {
        if may_be_harmless { &mut self.doubts } else { &mut self.problems }.push(problem);
    }

    /// Begins each message with the name of what was being read.
    pub fn about(mut self, subject: &str) -> Self {
        for problem in self.problems.listed.iter_mut().chain(&mut self.doubts.listed) {
            problem.message = format!("{subject}: {}", problem.message);
        }
        self
    }
}
