//! The settings that every job has.

use datadir::{Columns, DataDir};
use pagefile::ScanOptions;

use crate::selection::Selected;
use crate::{Error, Input, Selection};

/// An input, the part of it to read, and how. Each of the other methods runs one job.
///
/// Any of them fails if a pattern matches nothing, if a single file is given patterns or is of the
/// wrong kind, if no database can be named, or if the I/O method does not work. Those that do not
/// read whole relations, and [`prewarm`](Self::prewarm), fail on a compressed archive.
#[derive(Clone, Debug)]
#[must_use]
pub struct Job<'a> {
    pub(crate) input: &'a Input,
    pub(crate) selection: Selection,
    pub(crate) scan: ScanOptions,
}

impl<'a> Job<'a> {
    /// For all of the input, with the default options.
    pub fn new(input: &'a Input) -> Self {
        Self { input, selection: Selection::new(), scan: ScanOptions::new() }
    }

    /// The relations to read.
    pub fn selection(self, selection: Selection) -> Self {
        Self { selection, ..self }
    }

    /// How to read them.
    pub fn scan_options(self, scan: ScanOptions) -> Self {
        Self { scan, ..self }
    }

    pub(crate) fn select(&self, dir: &DataDir, columns: Columns) -> Result<Selected, Error> {
        let selected = self.selection.resolve(dir, columns, &self.scan, Selected::default());
        let selected = self.input.check_storage().and(selected)?;
        match selected.shared {
            shared if selected.databases.is_empty() && !shared.problems.is_empty() => {
                Err(Error::NoDatabases(shared.problems))
            }
            shared if selected.databases.is_empty() && !shared.doubts.is_empty() => {
                Err(Error::NoDatabases(shared.doubts))
            }
            _ => Ok(selected),
        }
    }
}
