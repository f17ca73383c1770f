//! A fork's segment files as one run of blocks.

use std::path::{Path, PathBuf};
use std::{fmt, io};

use readstream::{BlockError, BlockId, BoxError, Caching, Cause, Extent, FileId, Storage};

use crate::name::{FileName, segment_number};
use crate::packed::Member;
use crate::{
    BlockNumber, Directory, FileSpan, Files, Findings, Layout, PageChecks, PageError, Problem,
    SideFork,
};

/// The blocks of `16418`, `16418.1`, `16418.2` and so on.
///
/// As a [`Storage`] it has one file, and refuses a page that fails its [`PageChecks`]; the cause is
/// a [`PageError`]. Its length is fixed when it is opened.
#[derive(Clone, Debug)]
pub struct Fork {
    /// The first segment, as messages name it.
    path: PathBuf,
    side: Option<SideFork>,
    checks: PageChecks,
    segments: Vec<FileSpan>,
    block_count: BlockNumber,
    findings: Findings,
}

impl Fork {
    /// Measures the fork whose first segment is `path`.
    ///
    /// As for the server, it ends with the first segment that is not full. Whatever lies beyond
    /// that, and part of a block at its end, are among its [`findings`](Self::findings).
    ///
    /// # Errors
    /// If the first segment cannot be measured.
    pub fn open(path: impl AsRef<Path>, checks: PageChecks) -> io::Result<Self> {
        let (files, path) = (Directory::new(""), path.as_ref());
        let name = path.file_name().unwrap_or_default().as_encoded_bytes();
        let beside = files.list(path.parent().unwrap_or(path)).unwrap_or_default();
        let listed = beside.iter().filter_map(|entry| {
            let suffix = entry.as_encoded_bytes().strip_prefix(name)?.strip_prefix(b".")?;
            segment_number(str::from_utf8(suffix).ok()?)
        });
        // The first two are probed as well, in case the directory cannot be listed.
        Self::open_in(&files, path, &listed.chain([1, 2]).collect::<Vec<_>>(), checks)
    }

    /// Like [`open`](Self::open), for a caller who has listed the directory: `listed` has the numbers
    /// of the segments seen there, so that a gap is noticed.
    ///
    /// # Errors
    /// If the first segment cannot be measured.
    pub fn open_in(
        files: &dyn Files,
        first: &Path,
        listed: &[u32],
        checks: PageChecks,
    ) -> io::Result<Self> {
        let side = first.file_name().and_then(|name| FileName::parse(name.to_str()?)?.fork);
        let mut fork = Self {
            path: files.full_path(first),
            side,
            checks: if side.is_some() { checks.unlogged() } else { checks },
            segments: Vec::with_capacity(1),
            block_count: 0,
            findings: Findings::default(),
        };
        let mut segment = files.find(first)?;
        while fork.add_segment(segment) {
            let next = fork.segments.len() as u32;
            segment = match files.find(&segment_path(first, next)) {
                Ok(segment) => segment,
                Err(error) if error.kind() == io::ErrorKind::NotFound => break,
                Err(error) => {
                    fork.findings.problems.push(fork.file_problem(next, error));
                    return Ok(fork);
                }
            };
        }
        // Truncation leaves empty segments behind.
        let beyond = fork.segments.len() as u32..=fork.layout().last_segment();
        let has_data = |&segment: &u32| {
            files.find(&segment_path(first, segment)).is_ok_and(|it| it.size() > 0)
        };
        if let Some(stray) =
            listed.iter().copied().filter(|it| beyond.contains(it)).filter(has_data).min()
        {
            fork.note_gap_before(stray);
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
            let message = "the relation has more blocks than can be numbered";
            self.findings.problems.push(self.file_problem(number, message));
            return false;
        };
        self.block_count = block_count;
        if bytes > full {
            let message = format!("{bytes} bytes are more than a segment's {full}");
            self.findings.problems.push(self.file_problem(number, message));
        } else if let partial @ 1.. = bytes % block_size {
            let message =
                format!("the file is cut after {partial} of this block's {block_size} bytes");
            // A file grows by whole pages of memory.
            let growing = self.may_have_changed() && partial % 4096 == 0;
            self.findings.push(self.problem(block_count, message), growing);
        }
        bytes == full
    }

    fn note_gap_before(&mut self, stray: u32) {
        let last = self.segments.len() - 1;
        let (bytes, full) = (self.segments[last].size(), self.layout().segment_bytes());
        let stray = segment_path(&self.path, stray);
        let stray = stray.file_name().unwrap_or_default().display();
        if bytes == full {
            let message = format!("this segment is missing, though {stray} exists");
            self.findings.problems.push(self.file_problem(last as u32 + 1, message));
        } else if bytes < full {
            let message =
                format!("this segment has {bytes} of {full} bytes, though {stray} follows");
            // The relation may have grown or been truncated between the copying of the two.
            self.findings.push(self.file_problem(last as u32, message), self.may_have_changed());
        }
    }

    fn file_problem(&self, segment: u32, message: impl fmt::Display) -> Problem {
        Problem { path: segment_path(&self.path, segment), ..self.problem(None, message) }
    }

    /// The same fork, ending after at most this many blocks.
    #[must_use]
    pub fn first_blocks(&self, blocks: BlockNumber) -> Self {
        Self { block_count: self.block_count.min(blocks), ..self.clone() }
    }

    /// Adds a doubt about the whole to its [`findings`](Self::findings).
    #[must_use]
    pub fn with_doubt(mut self, message: impl fmt::Display) -> Self {
        self.findings.doubts.push(self.problem(None, message));
        self
    }

    /// The same fork, whose pages are delivered whatever their checksums.
    #[must_use]
    pub fn without_checksums(&self) -> Self {
        Self { checks: self.checks.checksums(false), ..self.clone() }
    }

    /// Measures another fork of the same relation.
    pub(crate) fn beside(&self, side: SideFork) -> io::Result<Self> {
        Self::open(side.path_beside(&self.path), self.checks)
    }

    /// Which fork it is, by its name; `None` for the main one.
    pub fn side(&self) -> Option<SideFork> {
        self.side
    }

    /// The number of whole blocks.
    pub fn block_count(&self) -> BlockNumber {
        self.block_count
    }

    /// The bytes in those blocks.
    pub fn size(&self) -> u64 {
        u64::from(self.block_count) * self.layout().block_size() as u64
    }

    /// The sizes of its blocks and segments.
    pub fn layout(&self) -> Layout {
        self.checks.layout
    }

    /// Whether reading verifies checksums.
    pub fn verifies_checksums(&self) -> bool {
        self.checks.checksums
    }

    /// Whether it was copied while a server could write to it.
    pub fn may_have_changed(&self) -> bool {
        self.checks.may_have_changed()
    }

    pub(crate) fn checks(&self) -> &PageChecks {
        &self.checks
    }

    /// What is wrong with the files' lengths.
    pub fn findings(&self) -> &Findings {
        &self.findings
    }

    /// Describes a fault in one of its blocks or, with `None`, in the whole.
    pub fn problem(
        &self,
        block: impl Into<Option<BlockNumber>>,
        message: impl fmt::Display,
    ) -> Problem {
        let (block, message) = (block.into(), message.to_string());
        Problem { path: self.path(block.unwrap_or(0).into()), fork: self.side, block, message }
    }

    /// Files a block that a stream could not deliver: as a doubt if it may be torn, and only once
    /// for a segment that cannot be opened.
    pub fn record(&self, error: &BlockError, findings: &mut Findings) {
        self.record_cause(error.block().number, error.cause(), findings);
    }

    pub(crate) fn record_cause(&self, block: BlockNumber, cause: &Cause, findings: &mut Findings) {
        match cause {
            Cause::Io(cause) if is_about_the_file(cause) => {
                self.record_file(block, cause, findings)
            }
            Cause::Rejected(cause) => {
                let is_torn = cause.downcast_ref() == Some(&PageError::MayBeTorn);
                findings.push(self.problem(block, cause), is_torn);
            }
            // A running server has truncated it since it was measured.
            cause @ Cause::Truncated => {
                findings.push(self.problem(block, cause), self.may_have_changed());
            }
            cause => findings.problems.push(self.problem(block, cause)),
        }
    }

    /// Files a fault of the segment that holds `block`, unless that was the last to be filed.
    pub(crate) fn record_file(&self, block: BlockNumber, why: &io::Error, findings: &mut Findings) {
        let problem = self.file_problem(block / self.layout().segment_blocks(), why);
        // A running server has dropped it since it was measured.
        let is_gone = why.kind() == io::ErrorKind::NotFound && self.may_have_changed();
        let list = if is_gone { &mut findings.doubts } else { &mut findings.problems };
        if list.listed().last() != Some(&problem) {
            list.push(problem);
        }
    }

    /// If `block` lies in a compressed archive: its member, and its offset in that.
    pub(crate) fn in_compressed(&self, block: BlockNumber) -> Option<(&Member, u64)> {
        let segment_blocks = self.layout().segment_blocks();
        let member = self.segments[(block / segment_blocks) as usize].member()?;
        member.compressed()?;
        Some((member, u64::from(block % segment_blocks) * self.block_size() as u64))
    }
}

fn is_about_the_file(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::PermissionDenied | io::ErrorKind::NotFound)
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
        let block_count = if block.file == FileId::default() { self.block_count } else { 0 };
        if block.number >= block_count {
            return Err(Cause::PastEnd { block_count });
        }
        let segment_blocks = self.layout().segment_blocks();
        let segment = block.number / segment_blocks;
        let first = segment * segment_blocks;
        let end = first.saturating_add(segment_blocks).min(block_count);
        Ok(self.segments[segment as usize].extent(
            first..end,
            block.number,
            self.block_size(),
            caching,
        )?)
    }

    fn path(&self, block: BlockId) -> PathBuf {
        segment_path(&self.path, block.number / self.layout().segment_blocks())
    }

    fn check(&self, first: BlockId, pages: &[u8], reject: &mut dyn FnMut(BlockNumber, BoxError)) {
        self.checks.check(first.number, pages, reject);
    }
}
