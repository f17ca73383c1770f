//! Presents the segment files of a fork as one sequence of blocks.

mod file_name;
mod kind;
mod open;
mod problems;

use std::path::{Path, PathBuf};
use std::{fmt, io};

use readstream::{BlockId, BoxError, Caching, Cause, Extent, FileId, Storage};

pub use self::file_name::FileName;
pub(crate) use self::file_name::{is_number, segment_number};
pub use self::kind::ForkKind;
use crate::page::is_zero_page;
use crate::span::{UnconfirmedZeros, stops_the_scan};
use crate::{BlockNumber, FileSpan, Files, Findings, Layout, PageChecks, ProblemKind, ReadError};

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

    /// The sizes of the fork's blocks and segments.
    pub fn layout(&self) -> Layout {
        self.checks.layout
    }

    /// Whether reading verifies checksums.
    pub fn verifies_checksums(&self) -> bool {
        self.checks.checksums
    }

    /// Whether a server could write to the fork while it was copied.
    pub fn may_have_changed(&self) -> bool {
        self.checks.may_have_changed()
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

    /// Rejects all-zero pages if a backup's manifest shows that their file has changed. Such a page
    /// has no checksum, so an unused one looks the same as one that the storage has lost.
    fn confirm_zero_pages(
        &self,
        first: BlockNumber,
        pages: &[u8],
        reject: &mut dyn FnMut(BlockNumber, BoxError),
    ) {
        for (page, block) in pages.chunks_exact(self.block_size()).zip(first..self.block_count) {
            if is_zero_page(page) {
                let (span, offset) = self.place_of(block);
                if let Err(error) = span.confirm(offset) {
                    reject(block, UnconfirmedZeros(error).into());
                }
            }
        }
    }
}

#[doc(hidden)]
impl Fork {
    /// Like [`Fork::open`], for a caller that has already listed the directory. `listed` has the
    /// segment numbers from that listing, so that a missing segment is detected.
    pub fn open_in(
        files: &dyn Files,
        first: &Path,
        listed: &[u32],
        checks: PageChecks,
    ) -> io::Result<Self> {
        Self::measure(files, first, listed, checks)
    }

    /// Returns the same fork, limited to at most this many blocks.
    pub fn first_blocks(&self, blocks: BlockNumber) -> Self {
        Self { block_count: self.block_count.min(blocks), ..self.clone() }
    }

    /// Adds a doubt about the fork's length to its findings.
    pub fn with_doubt(self, message: impl fmt::Display) -> Self {
        self.with_doubt_of(ProblemKind::FileLength, message)
    }

    /// Adds a doubt about the whole fork to its findings.
    pub fn with_doubt_of(mut self, kind: ProblemKind, message: impl fmt::Display) -> Self {
        self.findings.doubts.push(self.problem(None, message).with_kind(kind));
        self
    }

    /// Returns the same fork, with checksum verification turned off.
    pub fn without_checksums(&self) -> Self {
        Self { checks: self.checks.checksums(false), ..self.clone() }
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

    /// Returns the error for pages that contradict each other. This is only a doubt if the pages
    /// may have been copied at different times.
    #[cold]
    pub fn link_fault(&self, block: BlockNumber, why: impl fmt::Display) -> ReadError {
        let kind = if self.may_have_changed() { ReadError::Doubtful } else { ReadError::Damaged };
        kind(self.problem(block, why).with_kind(ProblemKind::Structure))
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
        let block_count = if block.file == FileId::default() { self.block_count } else { 0 };
        if block.number >= block_count {
            return Err(Cause::PastEnd { block_count });
        }
        let segment_blocks = self.layout().segment_blocks();
        let segment = block.number / segment_blocks;
        let first = segment * segment_blocks;
        let end = first.saturating_add(segment_blocks).min(block_count);
        let span = &self.segments[segment as usize];
        Ok(span.extent(first..end, block.number, self.block_size(), caching)?)
    }

    fn path(&self, block: BlockId) -> PathBuf {
        segment_path(&self.path, block.number / self.layout().segment_blocks())
    }

    fn check(&self, first: BlockId, pages: &[u8], reject: &mut dyn FnMut(BlockNumber, BoxError)) {
        self.checks.check(first.number, pages, reject);
        if first.number < self.block_count {
            let (span, offset) = self.place_of(first.number);
            span.observe(offset, pages);
            self.confirm_zero_pages(first.number, pages, reject);
        }
    }
}
