//! Methods of public types that are not themselves public. Each is implemented beside its type.

use std::path::Path;
use std::{fmt, io};

use readstream::StreamOptions;

use crate::{BlockNumber, Files, Findings, Fork, PageChecks, Problem, ReadError};

/// More methods of [`Fork`].
pub trait ForkExt {
    /// Like [`Fork::open`], for a caller who has listed the directory: `listed` has the numbers of
    /// the segments seen there, so that a gap is noticed.
    fn open_in(
        files: &dyn Files,
        first: &Path,
        listed: &[u32],
        checks: PageChecks,
    ) -> io::Result<Fork>;

    /// The same fork, ending after at most this many blocks.
    fn first_blocks(&self, blocks: BlockNumber) -> Fork;

    /// Adds a doubt about the whole to its findings.
    fn with_doubt(self, message: impl fmt::Display) -> Fork;

    /// The same fork, whose pages are delivered whatever their checksums.
    fn without_checksums(&self) -> Fork;

    /// Tells the failure of one of its blocks from that of the stream.
    fn read_error(&self, error: readstream::Error) -> ReadError;

    /// A fault within one page.
    fn page_fault(&self, block: BlockNumber, why: impl fmt::Display) -> ReadError;

    /// A disagreement between pages, which is no proof of damage if they were copied at different
    /// times.
    fn link_fault(&self, block: BlockNumber, why: impl fmt::Display) -> ReadError;
}

/// More methods of [`Findings`].
pub trait FindingsExt {
    /// Adds a problem, or a doubt if it `has_excuse`.
    fn push(&mut self, problem: Problem, has_excuse: bool);

    /// Begins each message with the name of what was being read.
    fn about(self, subject: &str) -> Findings;
}

/// More methods of [`ScanOptions`](crate::ScanOptions).
pub trait ScanOptionsExt {
    /// The settings for one stream, as given.
    fn per_stream(&self) -> &StreamOptions;

    /// The threads that were asked for, or else the CPUs available.
    fn most_threads(&self) -> usize;
}
