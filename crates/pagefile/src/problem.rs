//! Damage, as a finding that does not stop the work.

use std::fmt;
use std::path::PathBuf;

use crate::internal::FindingsExt;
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
    /// What is wrong.
    pub message: String,
}

impl Problem {
    /// A fault of a whole file.
    pub fn of_file(path: impl Into<PathBuf>, message: impl fmt::Display) -> Self {
        Self { path: path.into(), fork: ForkKind::Main, block: None, message: message.to_string() }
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

impl FindingsExt for Findings {
    fn push(&mut self, problem: Problem, has_excuse: bool) {
        if has_excuse { &mut self.doubts } else { &mut self.problems }.push(problem);
    }

    fn about(mut self, subject: &str) -> Self {
        for problem in self.problems.listed.iter_mut().chain(&mut self.doubts.listed) {
            problem.message = format!("{subject}: {}", problem.message);
        }
        self
    }
}
