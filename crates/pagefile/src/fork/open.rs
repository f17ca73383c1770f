//! Finds the segments of a fork and checks their sizes.

use std::io;
use std::path::Path;

use super::segment_path;
use crate::fork::segment_number;
use crate::{
    BlockNumber, Directory, FileName, FileSpan, Files, Findings, Fork, ForkKind, PageChecks,
    ProblemKind,
};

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
        Self::measure(&files, path, &listed.chain([1, 2]).collect::<Vec<_>>(), checks)
    }

    /// `listed` has the numbers of the segments that the directory listing showed.
    pub(super) fn measure(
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
            checks: if kind == ForkKind::Main { checks } else { checks.unlogged() },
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
            let growing = self.may_have_changed() && partial % MEMORY_PAGE_BYTES == 0;
            self.findings.push(
                self.problem(block_count, message).with_kind(ProblemKind::FileLength),
                growing,
            );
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
            self.findings.push(problem, self.may_have_changed());
        } else if bytes < full {
            let message =
                format!("this segment has {bytes} of {full} bytes, though {stray} follows");
            // The relation may have grown or been truncated between the copying of the two
            // segments.
            self.findings.push(
                self.segment_problem(last as u32, ProblemKind::FileLength, message),
                self.may_have_changed(),
            );
        }
    }

    /// Opens another fork of the same relation.
    pub(crate) fn beside(&self, kind: ForkKind) -> io::Result<Self> {
        Self::open(kind.path(&self.path), self.checks)
    }
}
