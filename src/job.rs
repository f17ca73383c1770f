//! The settings that every job has.

use pagefile::ScanOptions;

use crate::{Input, Selection};

/// An input, a selection of its relations, and the I/O options. Methods such as
/// [`index`](Self::index) and [`report`](Self::report) each run one job with these settings.
///
/// Every job fails if a pattern matches nothing, if a single file is given patterns or is of the
/// wrong kind, if the list of databases cannot be read, or if the I/O method does not work.
/// [`prewarm`](Self::prewarm) and the jobs that read only parts of a relation also fail on a
/// compressed archive.
#[derive(Clone, Debug)]
#[must_use]
pub struct Job<'a> {
    pub(crate) input: &'a Input,
    pub(crate) selection: Selection,
    pub(crate) scan: ScanOptions,
}

impl<'a> Job<'a> {
    /// Returns a job for all relations of the input, with the default I/O options.
    pub fn new(input: &'a Input) -> Self {
        Self { input, selection: Selection::new(), scan: ScanOptions::new() }
    }

    /// Sets the relations to read.
    pub fn selection(self, selection: Selection) -> Self {
        Self { selection, ..self }
    }

    /// Sets the I/O options and the number of threads.
    pub fn scan_options(self, scan: ScanOptions) -> Self {
        Self { scan, ..self }
    }
}
