//! Problems: reports of damage that do not stop the work.

use std::fmt;
use std::path::PathBuf;

use crate::{BlockNumber, ForkKind, Trust};

/// One finding about a page or a file. It displays as `file: block N: message`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Problem {
    /// The file. For a relation, this is the segment that has the problem.
    pub path: PathBuf,
    /// The fork. It is the main fork if the file does not belong to a relation.
    pub fork: ForkKind,
    /// The block number within the fork, or `None` if the problem concerns the whole file.
    pub block: Option<BlockNumber>,
    /// A description of the problem, for people to read.
    pub message: String,
    /// The kind of problem, for programs to act on.
    pub kind: ProblemKind,
    /// Whether this is damage only if the copy is exact.
    pub(crate) needs_exact_copy: bool,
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
    /// The catalogs or a relation map are incomplete, or contradict each other.
    Catalog,
    /// An archive is truncated or damaged.
    Archive,
    /// A backup's manifest is damaged.
    Manifest,
    /// A file's checksum is not the one in the backup's manifest.
    FileChecksum,
    /// The WAL is damaged, or ends too early.
    Wal,
    /// A page was changed after the copy ended, so it does not belong to the copy.
    NewerPage,
    /// A file or directory that a server needs at startup is missing or damaged.
    Startup,
    /// A backup that is newer than the one that was read is broken.
    NewerBackup,
    /// A default restore cannot reach the end of the WAL archive.
    WalArchive,
    /// Two live rows have the same key in a unique index.
    DuplicateKey,
    /// The chunks of a live row's value are missing from the TOAST table, or have the wrong size.
    Toast,
    /// A page is marked as all-visible or all-frozen, but it is not.
    VisibilityMap,
}

impl ProblemKind {
    /// The name in snake case, such as `page_checksum`. These names never change.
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
            Self::NewerPage => "newer_page",
            Self::Startup => "startup",
            Self::NewerBackup => "newer_backup",
            Self::WalArchive => "wal_archive",
            Self::DuplicateKey => "duplicate_key",
            Self::Toast => "toast",
            Self::VisibilityMap => "visibility_map",
        }
    }
}

impl Problem {
    /// Creates a problem that concerns a whole file. Its kind is [`ProblemKind::Unreadable`].
    pub fn of_file(path: impl Into<PathBuf>, message: impl fmt::Display) -> Self {
        let (path, message) = (path.into(), message.to_string());
        let (fork, kind) = (ForkKind::Main, ProblemKind::Unreadable);
        Self { path, fork, block: None, message, kind, needs_exact_copy: false }
    }

    /// Returns the same problem with another kind.
    #[must_use]
    pub fn with_kind(self, kind: ProblemKind) -> Self {
        Self { kind, ..self }
    }

    /// Marks a problem that a server can cause by writing during the copy. [`Findings::excuse`]
    /// removes it if the copy turns out not to be exact.
    #[must_use]
    pub fn if_exact(self) -> Self {
        Self { needs_exact_copy: true, ..self }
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

/// The problems of a relation. All are counted, but only the first 100 are kept, so that a large
/// damaged file does not use much memory.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Problems(Option<Box<ProblemList>>);

/// This is boxed because a job holds several lists for each relation, and nearly all are empty.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct ProblemList {
    listed: Vec<Problem>,
    /// The problems that are damage in any copy, and those that are damage only in an exact one.
    tallies: [Tally; 2],
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Tally {
    count: u64,
    /// One bit for each kind that was found, also among the problems that were not kept.
    kinds: u32,
}

impl Problems {
    const MAX_LISTED: usize = 100;

    /// Adds a problem.
    pub fn push(&mut self, problem: Problem) {
        let ProblemList { listed, tallies } = &mut **self.0.get_or_insert_default();
        let tally = &mut tallies[usize::from(problem.needs_exact_copy)];
        tally.count += 1;
        tally.kinds |= 1 << problem.kind as u32;
        // The first problem of each tally is kept, so that `Findings::excuse` leaves one to show.
        if tally.count == 1 {
            listed.truncate(Self::MAX_LISTED - 1);
        }
        if listed.len() < Self::MAX_LISTED {
            listed.push(problem);
        }
    }

    /// Adds problems that were found later. A problem that repeats the previous one is dropped,
    /// because several parts of a scan can find the same problem with a file.
    pub fn append(&mut self, later: Self) {
        let Some(mut later) = later.0 else { return };
        for problem in later.listed {
            later.tallies[usize::from(problem.needs_exact_copy)].count -= 1;
            if self.listed().last() != Some(&problem) {
                self.push(problem);
            }
        }
        for (tally, unlisted) in self.0.iter_mut().flat_map(|it| &mut it.tallies).zip(later.tallies)
        {
            tally.count += unlisted.count;
            tally.kinds |= unlisted.kinds;
        }
    }

    /// The problems that were kept. Problems with files come first, followed by problems with
    /// blocks in block order.
    pub fn listed(&self) -> &[Problem] {
        self.0.as_ref().map_or(&[], |it| &it.listed)
    }

    fn tallies(&self) -> [Tally; 2] {
        self.0.as_ref().map(|it| it.tallies).unwrap_or_default()
    }

    /// The total number of problems, including those that were not kept.
    pub fn count(&self) -> u64 {
        self.tallies().iter().map(|tally| tally.count).sum()
    }

    /// Whether any problem has this kind, including those that were not kept.
    pub fn has_kind(&self, kind: ProblemKind) -> bool {
        self.tallies().iter().any(|tally| tally.kinds & (1 << kind as u32) != 0)
    }

    /// Whether any problem is damage even if the copy is not exact.
    pub fn is_certain(&self) -> bool {
        self.tallies()[0].count > 0
    }

    /// Whether a problem of this kind is damage even if the copy is not exact.
    pub fn has_certain(&self, kind: ProblemKind) -> bool {
        self.tallies()[0].kinds & (1 << kind as u32) != 0
    }

    /// Whether there are no problems.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    fn of(listed: Vec<Problem>, tallies: [Tally; 2]) -> Self {
        Self((!listed.is_empty()).then(|| Box::new(ProblemList { listed, tallies })))
    }
}

impl From<Problem> for Problems {
    fn from(problem: Problem) -> Self {
        let mut problems = Self::default();
        problems.push(problem);
        problems
    }
}

/// Shows the first problem, and the number of further problems.
impl fmt::Display for Problems {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.listed().first(), self.count()) {
            (None, _) => f.write_str("no problems"),
            (Some(first), 1) => first.fmt(f),
            (Some(first), count) => write!(f, "{first} (and {} more)", count - 1),
        }
    }
}

/// All problems and doubts that were found in a fork.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Findings {
    /// The findings that are certainly damage.
    pub problems: Problems,
    /// The findings that may be damage, but can also have a harmless cause, such as copying a
    /// running server.
    pub doubts: Problems,
}

impl Findings {
    /// Adds findings that were made later.
    pub fn append(&mut self, later: Self) {
        self.problems.append(later.problems);
        self.doubts.append(later.doubts);
    }

    /// Adds a finding that a server can cause by writing during the copy. It is a problem if the
    /// pages are exact, and otherwise a doubt.
    pub fn push(&mut self, problem: Problem, trust: Trust) {
        match trust {
            Trust::Exact => self.problems.push(problem.if_exact()),
            Trust::NotVerified(_) => self.doubts.push(problem),
        }
    }

    /// Removes and returns the problems that are damage only in an exact copy. Call this when the
    /// copy has turned out not to be exact after all.
    pub fn excuse(&mut self) -> Problems {
        let Some(all) = self.problems.0.take() else { return Problems::default() };
        let [certain, excused] = all.tallies;
        let (excused_list, listed) = all.listed.into_iter().partition(|it| it.needs_exact_copy);
        self.problems = Problems::of(listed, [certain, Tally::default()]);
        Problems::of(excused_list, [Tally::default(), excused])
    }

    /// Prefixes each message with `subject`, the name of the object that was being read.
    #[must_use]
    pub fn about(mut self, subject: &str) -> Self {
        let lists = self.problems.0.iter_mut().chain(&mut self.doubts.0);
        for problem in lists.flat_map(|it| &mut it.listed) {
            problem.message = format!("{subject}: {}", problem.message);
        }
        self
    }
}

/// The reason why a scan could not return its next row or index entry.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ReadError {
    /// A block cannot be read, or its contents are invalid at this point of the scan.
    #[error("{0}")]
    Damaged(Problem),
    /// Like `Damaged`, but a server was writing while the files were copied, so WAL replay may
    /// repair it.
    #[error("{0}")]
    Doubtful(Problem),
    /// The read stream could not start, failed as a whole, or ran out of file descriptors.
    #[error(transparent)]
    Stream(#[from] readstream::Error),
}

impl ReadError {
    /// Adds the problem or doubt to `findings`.
    ///
    /// # Errors
    /// Returns the stream's error if this is [`ReadError::Stream`].
    pub fn record(self, findings: &mut Findings) -> Result<(), readstream::Error> {
        match self {
            Self::Damaged(problem) => findings.problems.push(problem),
            Self::Doubtful(problem) => findings.doubts.push(problem),
            Self::Stream(error) => return Err(error),
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kinds_of_problems_that_are_not_kept_are_remembered() {
        let mut later = Problems::default();
        (0..Problems::MAX_LISTED).for_each(|number| later.push(Problem::of_file("file", number)));
        later.push(Problem::of_file("file", "last").with_kind(ProblemKind::PageChecksum));
        let mut all = Problems::default();
        all.append(later);
        assert!(all.listed().iter().all(|it| it.kind == ProblemKind::Unreadable));
        assert!(all.has_kind(ProblemKind::PageChecksum) && !all.has_kind(ProblemKind::Wal));
    }

    #[test]
    fn certain_damage_remains_when_many_earlier_problems_are_excused() {
        let (mut later, mut all) = (Findings::default(), Findings::default());
        (0..150).for_each(|number| later.push(Problem::of_file("file", number), Trust::Exact));
        later.problems.push(Problem::of_file("file", "certain").with_kind(ProblemKind::Tuple));
        all.append(later);
        assert_eq!(all.excuse().count(), 150);
        assert_eq!(all.problems.to_string(), "file: certain");
        assert!(!all.problems.has_kind(ProblemKind::Unreadable));
    }
}
