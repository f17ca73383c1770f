//! One file for each job.

mod index;
mod list;
mod lookup;
mod page;
mod prewarm;
mod query;
mod report;
mod sample;
mod scan;
mod searchable;
mod table;
mod verify;

use datadir::{Columns, DataDir};
use pagefile::ScanOptions;

pub use self::lookup::{Lookups, Replay};
pub use self::page::{DecodedPage, HeapItem, PageBody};
pub use self::prewarm::Prewarmed;
pub use self::query::Query;
pub use self::report::{Action, Advice, IndexGain, ReportOptions, TableSpace, WasteCause};
pub use self::sample::Estimates;
pub use self::scan::Scanned;
pub use self::verify::Verified;
use crate::selection::Selected;
use crate::{Error, Input, Selection, Subject};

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
        let selected = self.selection.resolve(dir, columns, &self.scan, Selected::default())?;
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

/// Why a table's pages cannot be read for rows, if they cannot.
pub(crate) fn why_not_heap(subject: &Subject) -> Option<String> {
    let method = subject.access_method().filter(|method| method != "heap")?;
    Some(format!("its access method is {method}, not heap"))
}

/// Why a relation's files are not to be taken for pages, if they are not.
pub(crate) fn why_opaque(subject: &Subject) -> Option<String> {
    let mut methods = subject.entry()?.lineage().filter_map(|it| it.access_method.as_deref());
    let is_opaque = |name: &&str| name.starts_with("tde_heap") || *name == "orioledb";
    let method = methods.find(is_opaque)?;
    Some(format!("its table's access method, {method}, encrypts or replaces PostgreSQL's pages"))
}
