//! Presents the segment files of a fork as one sequence of blocks.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::{fmt, io};

use readstream::{BlockId, BoxError, Caching, Cause, Extent, FileId, Storage};

use crate::checks::TornIfWalIsShort;
use crate::file_name::segment_number;
use crate::format::page::is_zero_page;
use crate::span::{Fault, OpenFiles, io_error_of, stops_the_scan, stream_failure};
use crate::zero_pages::ZeroPages;
use crate::{
    BlockNumber, Directory, FileName, FileSpan, Files, Findings, ForkKind, Layout, PageChecks,
    PageError, Problem, ProblemKind, ReadError, Trust,
};

/// One fork of a relation: the blocks of the segments `16418`, `16418.1`, `16418.2` and so on.
///
/// As a [`Storage`], a fork has a single file. It rejects a page that fails its [`PageChecks`],
/// with a [`PageError`](crate::PageError) as the cause. Its length is fixed when it is opened.
#[derive(Clone, Debug)]
pub struct Fork {
    /// The path of the first segment, for messages.
    path: PathBuf,
    kind: ForkKind,
    checks: PageChecks,
    segments: Vec<FileSpan>,
    block_count: BlockNumber,
    findings: Findings,
    zero_pages: ZeroPages,
}

impl Fork {
    /// The kind of fork, according to its file name.
    pub fn kind(&self) -> ForkKind {
        self.kind
    }

    /// The number of whole blocks.
    pub fn block_count(&self) -> BlockNumber {
        self.block_count
    }

    /// The total size of the whole blocks, in bytes.
    pub fn size(&self) -> u64 {
        u64::from(self.block_count) * self.layout().block_size() as u64
    }

    /// Combines the [fingerprints](FileSpan::fingerprint) of all segments, if each has one.
    pub fn fingerprint(&self) -> Option<u64> {
        let all: Option<Vec<_>> = self.segments.iter().map(FileSpan::fingerprint).collect();
        Some(BuildHasherDefault::<DefaultHasher>::new().hash_one(all?))
    }

    /// The sizes of the fork's blocks and segments.
    pub fn layout(&self) -> Layout {
        self.checks.layout
    }

    /// Whether reading verifies checksums.
    pub fn verifies_checksums(&self) -> bool {
        self.checks.checksums
    }

    /// Whether nothing says if the cluster has checksums. Reading then verifies those that it finds,
    /// and a wrong one is a doubt.
    pub fn are_checksums_unknown(&self) -> bool {
        self.checks.are_checksums_unknown
    }

    /// Whether any segment is compressed or encrypted, so that it can only be read forwards.
    pub fn is_packed(&self) -> bool {
        self.segments.iter().any(FileSpan::is_packed)
    }

    /// The pages that have been read so far and were all zeros, in ascending order. Such a page is
    /// valid, so only another file can show whether it is unused or lost.
    pub fn zero_pages(&self) -> Vec<Range<BlockNumber>> {
        self.zero_pages.runs()
    }

    /// Whether the fork's pages are those that a server would see.
    pub fn trust(&self) -> Trust {
        self.checks.trust
    }

    /// Whether the segments are compressed or encrypted one by one or in an archive, and there are
    /// several. A scan may then read other forks between them.
    pub fn is_read_in_pieces(&self) -> bool {
        self.segments.len() > 1 && self.is_packed()
    }

    /// The path of the first segment, as messages show it.
    pub fn first_segment(&self) -> &Path {
        &self.path
    }

    pub(crate) fn checks(&self) -> &PageChecks {
        &self.checks
    }

    /// The problems that were found when the fork was opened, such as wrong file sizes and missing
    /// segments.
    pub fn findings(&self) -> &Findings {
        &self.findings
    }

    /// The segment that holds `block`, and the block's offset in it.
    #[inline]
    pub(crate) fn place_of(&self, block: BlockNumber) -> (&FileSpan, u64) {
        let segment_blocks = self.layout().segment_blocks();
        let offset = u64::from(block % segment_blocks) * self.block_size() as u64;
        (&self.segments[(block / segment_blocks) as usize], offset)
    }

    /// Returns the extent of `block`, and keeps the files of a splice in `open`.
    pub(crate) fn extent(
        &self,
        block: BlockNumber,
        caching: Caching,
        open: &OpenFiles,
    ) -> Result<Extent, Cause> {
        if block >= self.block_count {
            return Err(Cause::PastEnd { block_count: self.block_count });
        }
        let segment_blocks = self.layout().segment_blocks();
        let first = block - block % segment_blocks;
        let end = first.saturating_add(segment_blocks).min(self.block_count);
        Ok(self.place_of(block).0.extent(first..end, block, self.block_size(), caching, open)?)
    }

    /// Returns the same fork, limited to at most this many blocks.
    #[must_use]
    pub fn first_blocks(&self, blocks: BlockNumber) -> Self {
        Self { block_count: self.block_count.min(blocks), ..self.clone() }
    }

    /// Returns the same fork, which now accepts any page with a valid header.
    #[must_use]
    pub fn lenient(&self) -> Self {
        Self { checks: self.checks.checksums(false).without_end(), ..self.clone() }
    }

    /// Converts a stream's error. The result distinguishes a bad block from a failure of the whole
    /// stream.
    #[cold]
    pub fn read_error(&self, error: readstream::Error) -> ReadError {
        let error = match error {
            readstream::Error::Block(error) if !stops_the_scan(error.cause()) => error,
            error => return error.into(),
        };
        let mut findings = Findings::default();
        self.record_cause(error.block(), error.cause(), &mut findings);
        match (findings.problems.listed(), findings.doubts.listed()) {
            ([problem], _) => ReadError::Damaged(problem.clone()),
            (_, [doubt]) => ReadError::Doubtful(doubt.clone()),
            _ => unreachable!("a failed block is one finding"),
        }
    }

    /// Returns the error for damage within one page.
    #[cold]
    pub fn page_fault(&self, block: BlockNumber, why: impl fmt::Display) -> ReadError {
        ReadError::Damaged(self.problem(block, why))
    }

    /// Returns the error for pages of this fork that contradict each other.
    #[cold]
    pub fn link_fault(&self, block: BlockNumber, why: impl fmt::Display) -> ReadError {
        self.contradiction(self.problem(block, why).with_kind(ProblemKind::Structure))
    }

    /// Returns the error for pages that contradict each other. This is only a doubt if they may have
    /// been copied at different times.
    pub fn contradiction(&self, problem: Problem) -> ReadError {
        match self.trust() {
            Trust::Exact => ReadError::Damaged(problem.if_exact()),
            Trust::NotVerified(_) => ReadError::Doubtful(problem),
        }
    }
}

fn segment_path(first: &Path, segment: u32) -> PathBuf {
    let mut path = first.as_os_str().to_owned();
    if segment > 0 {
        path.push(format!(".{segment}"));
    }
    path.into()
}

impl Storage for Fork {
    fn block_size(&self) -> usize {
        self.layout().block_size()
    }

    fn refresh(&self, _: FileId) -> io::Result<BlockNumber> {
        Ok(self.block_count)
    }

    fn locate(&self, block: BlockId, caching: Caching) -> Result<Extent, Cause> {
        if block.file != FileId::default() {
            return Err(Cause::PastEnd { block_count: 0 });
        }
        self.extent(block.number, caching, &OpenFiles::default())
    }

    fn path(&self, block: BlockId) -> PathBuf {
        segment_path(&self.path, block.number / self.layout().segment_blocks())
    }

    fn check(&self, first: BlockId, pages: &[u8], reject: &mut dyn FnMut(BlockNumber, BoxError)) {
        self.checks.check(first.number, pages, reject);
        // An all-zero page has no checksum, so only a backup's manifest can tell an unused one from
        // one that the storage has lost.
        let blocks = pages.chunks_exact(self.block_size()).zip(first.number..self.block_count);
        for (_, block) in blocks.filter(|(page, _)| is_zero_page(page)) {
            self.zero_pages.insert(block);
            let (span, offset) = self.place_of(block);
            match span.confirm(offset).map_err(stream_failure) {
                Ok(()) => {}
                Err(Ok(failure)) => reject(block, io::Error::other(failure).into()),
                Err(Err(error)) => {
                    let message = format!("the page is all zeros and may have been lost: {error}");
                    reject(block, Fault::error(ProblemKind::of_io(&error), message).into());
                }
            }
        }
    }

    fn prepare(
        &self,
        first: BlockId,
        pages: &mut [u8],
        reject: &mut dyn FnMut(BlockNumber, BoxError),
    ) {
        let mut unpatched = Vec::new();
        if first.number < self.block_count {
            let (span, offset) = self.place_of(first.number);
            span.finish_read(offset, pages, &mut |at, error| {
                let block = first.number + (at / self.block_size()) as BlockNumber;
                unpatched.push(block);
                reject(block, error.into());
            });
        }
        self.check(first, pages, &mut |block, error| {
            if !unpatched.contains(&block) {
                reject(block, error);
            }
        });
    }
}

const MEMORY_PAGE_BYTES: u64 = 4096;

impl Fork {
    /// Opens the fork whose first segment is `path`.
    ///
    /// The fork ends with the first segment that is not full, as in the server's `mdnblocks`. Later
    /// segments that hold data, and a partial block at the end, are reported in
    /// [`findings`](Self::findings).
    ///
    /// # Errors
    /// Fails if the size of the first segment cannot be read.
    pub fn open(path: impl AsRef<Path>, checks: PageChecks) -> io::Result<Self> {
        let (files, path) = (Directory::new(""), path.as_ref());
        let name = path.file_name().unwrap_or_default().as_encoded_bytes();
        let beside = files.list(path.parent().unwrap_or(path)).unwrap_or_default();
        let listed = beside.iter().filter_map(|entry| {
            let suffix = entry.as_encoded_bytes().strip_prefix(name)?.strip_prefix(b".")?;
            segment_number(str::from_utf8(suffix).ok()?)
        });
        // Segments 1 and 2 are always tried, in case the directory cannot be listed.
        Self::open_in(&files, path, &listed.chain([1, 2]).collect::<Vec<_>>(), checks)
    }

    /// Like [`Fork::open`], for a fork among `files`. `listed` has the numbers of the segments that
    /// a listing of the directory showed, so that a missing segment is detected.
    ///
    /// # Errors
    /// Fails if the size of the first segment cannot be read.
    pub fn open_in(
        files: &dyn Files,
        first: &Path,
        listed: &[u32],
        checks: PageChecks,
    ) -> io::Result<Self> {
        let name = first.file_name().and_then(|name| FileName::parse(name.to_str()?));
        let kind = name.map_or(ForkKind::Main, |name| name.fork);
        let mut fork = Self {
            path: files.full_path(first),
            kind,
            checks: if kind == ForkKind::Main { checks } else { checks.without_end() },
            segments: Vec::with_capacity(1),
            block_count: 0,
            findings: Findings::default(),
            zero_pages: ZeroPages::default(),
        };
        let mut segment = files.find(first)?;
        while fork.add_segment(segment) {
            let next = fork.segments.len() as u32;
            segment = match files.find(&segment_path(first, next)) {
                Ok(segment) => segment,
                Err(error) if error.kind() == io::ErrorKind::NotFound => break,
                Err(error) => {
                    let problem = fork.segment_problem(next, ProblemKind::of_io(&error), error);
                    fork.findings.problems.push(problem);
                    return Ok(fork);
                }
            };
        }
        // Empty segments beyond the end are normal, because truncation leaves them behind.
        let beyond = fork.segments.len() as u32..=fork.layout().last_segment();
        let has_data = |&segment: &u32| {
            files.find(&segment_path(first, segment)).is_ok_and(|it| it.size() > 0)
        };
        if let Some(stray) =
            listed.iter().copied().filter(|it| beyond.contains(it)).filter(has_data).min()
        {
            fork.report_gap_before(stray);
        }
        Ok(fork)
    }

    /// Returns whether another segment may follow.
    fn add_segment(&mut self, segment: FileSpan) -> bool {
        let (number, bytes) = (self.segments.len() as u32, segment.size());
        let (block_size, full) = (self.layout().block_size() as u64, self.layout().segment_bytes());
        self.segments.push(segment);
        let blocks = (bytes.min(full) / block_size) as BlockNumber;
        let Some(block_count) = self.block_count.checked_add(blocks) else {
            let message = "the relation has more than the maximum number of blocks";
            self.findings.problems.push(self.segment_problem(
                number,
                ProblemKind::FileLength,
                message,
            ));
            return false;
        };
        self.block_count = block_count;
        if bytes > full {
            let message = format!("the file has {bytes} bytes, but a segment has at most {full}");
            self.findings.problems.push(self.segment_problem(
                number,
                ProblemKind::FileLength,
                message,
            ));
        } else if let partial @ 1.. = bytes % block_size {
            let message =
                format!("the file is cut after {partial} of this block's {block_size} bytes");
            // The kernel extends a file by whole memory pages, so a copy can catch half of a new
            // block.
            let problem = self.problem(block_count, message).with_kind(ProblemKind::FileLength);
            match partial % MEMORY_PAGE_BYTES {
                0 => self.add_unless_changing(problem),
                _ => self.findings.problems.push(problem),
            }
        }
        bytes == full
    }

    fn report_gap_before(&mut self, stray: u32) {
        let last = self.segments.len() - 1;
        let (bytes, full) = (self.segments[last].size(), self.layout().segment_bytes());
        let stray = segment_path(&self.path, stray);
        let stray = stray.file_name().unwrap_or_default().display();
        if bytes == full {
            let message = format!("this segment is missing, though {stray} exists");
            let problem = self.segment_problem(last as u32 + 1, ProblemKind::Missing, message);
            // The relation may have been dropped while its segments were being copied.
            self.add_unless_changing(problem);
        } else if bytes < full {
            let message =
                format!("this segment has {bytes} of {full} bytes, though {stray} follows");
            // The relation may have grown or been truncated between the copying of the two
            // segments.
            self.add_unless_changing(self.segment_problem(
                last as u32,
                ProblemKind::FileLength,
                message,
            ));
        }
    }

    /// Adds a problem with the fork's files, which is only a doubt if a server was writing them. It
    /// is not excused later: one page from after the end of the WAL must not hide a lost segment.
    fn add_unless_changing(&mut self, problem: Problem) {
        let Findings { problems, doubts, .. } = &mut self.findings;
        if self.checks.trust.is_exact() { problems } else { doubts }.push(problem);
    }

    /// Opens another fork of the same relation.
    pub(crate) fn beside(&self, kind: ForkKind) -> io::Result<Self> {
        Self::open(kind.path(&self.path), self.checks)
    }
}

impl Fork {
    /// Creates a problem for one block of the fork, or for the whole fork if `block` is `None`. Its
    /// kind is [`ProblemKind::InvalidPage`].
    pub fn problem(
        &self,
        block: impl Into<Option<BlockNumber>>,
        message: impl fmt::Display,
    ) -> Problem {
        let block = block.into();
        let problem = Problem::of_file(self.path(block.unwrap_or(0).into()), message);
        Problem { fork: self.kind, block, kind: ProblemKind::InvalidPage, ..problem }
    }

    fn segment_problem(
        &self,
        segment: u32,
        kind: ProblemKind,
        message: impl fmt::Display,
    ) -> Problem {
        Problem { path: segment_path(&self.path, segment), kind, ..self.problem(None, message) }
    }

    /// Records why a stream could not read a block. A page that may be torn is a doubt. A segment
    /// that cannot be opened is recorded only once.
    pub(crate) fn record_cause(&self, block: BlockNumber, cause: &Cause, findings: &mut Findings) {
        let problem = |kind| self.problem(block, cause).with_kind(kind);
        let kind_of = |error: &PageError| match error {
            PageError::Checksum { .. } | PageError::NoChecksum => ProblemKind::PageChecksum,
            PageError::Newer { .. } => ProblemKind::NewerPage,
            PageError::MayBeTorn => ProblemKind::TornPage,
            _ => ProblemKind::InvalidPage,
        };
        let is_doubt = |error: &PageError| match error {
            PageError::Checksum { .. } => self.checks.are_checksums_unknown,
            PageError::Newer { .. } => self.checks.is_end_open,
            other => *other == PageError::MayBeTorn,
        };
        let problem = match (io_error_of(cause), cause) {
            (Some(error), _) if is_about_the_file(error) => {
                return self.record_file(block, error, findings);
            }
            (Some(error), _) => self.problem(block, error).with_kind(ProblemKind::of_io(error)),
            (_, Cause::Rejected(why)) => match (why.downcast_ref(), why.downcast_ref()) {
                (Some(error), _) if is_doubt(error) => {
                    return findings
                        .doubts
                        .push(self.problem(block, why).with_kind(kind_of(error)));
                }
                (Some(error), _) => self.problem(block, why).with_kind(kind_of(error)),
                (_, Some(TornIfWalIsShort(error))) => {
                    self.problem(block, why).with_kind(kind_of(error)).if_exact()
                }
                _ => self.problem(block, why),
            },
            // A running server may have truncated the file since it was opened.
            (_, Cause::Truncated) => {
                return findings.push(problem(ProblemKind::FileLength), self.trust());
            }
            (_, Cause::PastEnd { .. }) => problem(ProblemKind::FileLength),
            _ => problem(ProblemKind::Unreadable),
        };
        findings.problems.push(problem);
    }

    /// Records an error of the segment that holds `block`, unless the same error was just recorded.
    pub(crate) fn record_file(&self, block: BlockNumber, why: &io::Error, findings: &mut Findings) {
        let segment = block / self.layout().segment_blocks();
        let problem = self.segment_problem(segment, ProblemKind::of_io(why), why);
        // A running server may have dropped the relation since it was opened.
        let is_gone = why.kind() == io::ErrorKind::NotFound && !self.trust().is_exact();
        let list = if is_gone { &mut findings.doubts } else { &mut findings.problems };
        if list.listed().last() != Some(&problem) {
            list.push(problem);
        }
    }
}

fn is_about_the_file(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::PermissionDenied | io::ErrorKind::NotFound)
}
