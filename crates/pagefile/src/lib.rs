#![doc = include_str!("../README.md")]

mod checks;
mod checksum;
mod cluster;
mod column;
mod control;
mod directory;
mod files;
mod fork;
pub mod format;
mod index_descriptor;
mod io_report;
mod label;
mod layout;
mod line_pointer;
mod page;
#[doc(hidden)]
pub mod parallel;
mod position;
mod problem;
mod relation;
#[doc(hidden)]
pub mod release;
mod scan;
mod scan_options;
mod source;
#[doc(hidden)]
pub mod span;
mod version;

pub use readstream::{self, BlockNumber};

pub use crate::checks::PageChecks;
pub use crate::checksum::checksum;
pub use crate::cluster::Cluster;
pub use crate::column::{Column, Oid, Value, ValueError, Values};
pub use crate::control::{ClusterState, ControlError, ControlFile};
pub use crate::directory::Directory;
pub use crate::files::Files;
pub use crate::fork::{Fork, ForkKind};
pub use crate::index_descriptor::{IndexDescriptor, IndexKey, KeyOrder, KeyType};
pub use crate::io_report::IoReport;
pub use crate::layout::Layout;
pub use crate::line_pointer::{ItemState, LinePointer};
pub use crate::page::{Page, PageError, PageHeader};
pub use crate::position::{Direction, Lsn, Tid};
pub use crate::problem::{Findings, Problem, ProblemKind, Problems, ReadError};
pub use crate::relation::{Note, OpenCause, OpenError, OpenOptions, Relation};
pub use crate::scan::{Fold, Folded, scan_forks};
pub use crate::scan_options::ScanOptions;
pub use crate::source::PageSource;
pub use crate::span::FileSpan;
pub use crate::version::{MajorVersion, ParseVersionError};

// The hidden items are for the other crates of pgscan. They may change in any release, which is why
// those crates depend on each other by exact version.
#[doc(hidden)]
pub use crate::{
    column::FIRST_USER_OID,
    files::Sealed,
    fork::FileName,
    label::BackupLabel,
    page::{HEADER_SIZE as PAGE_HEADER_SIZE, LINE_POINTER_SIZE, two_decimals},
    source::PageReader,
};
