//! Damage, as a finding that does not stop the work.

use std::fmt;
use std::path::PathBuf;

use readstream::BlockError;

use crate::BlockNumber;

/// One fault in a relation. It displays as `file: block N: message`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Problem {
    /// The segment file.
    pub path: PathBuf,
    /// The block, counted over the whole fork; `None` for a fault of the file.
    pub block: Option<BlockNumber>,
    /// What is wrong.
    pub message: String,
}

impl From<BlockError> for Problem {
    fn from(error: BlockError) -> Self {
        let (path, block) = (error.path().to_owned(), Some(error.block().number));
        Self { path, block, message: error.cause().to_string() }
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

    pub(crate) fn append(&mut self, later: Self) {
        self.count += later.count - later.listed.len() as u64;
        later.listed.into_iter().for_each(|problem| self.push(problem));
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
