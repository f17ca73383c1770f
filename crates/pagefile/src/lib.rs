#![doc = include_str!("../README.md")]

mod checks;
mod checksum;
mod cluster;
mod column;
mod control;
mod files;
mod fork;
mod index_descriptor;
#[doc(hidden)]
pub mod internal;
mod io_report;
mod layout;
mod line_pointer;
mod page;
mod position;
mod problem;
mod read_error;
mod relation;
mod scan;
mod source;
mod version;

pub use readstream::{self, BlockNumber};

pub use crate::checks::PageChecks;
pub use crate::checksum::checksum;
pub use crate::cluster::Cluster;
pub use crate::column::{Column, Oid, Value, ValueError, Values};
pub use crate::control::{ClusterState, ControlError, ControlFile};
pub use crate::files::{Directory, FileSpan, Files};
pub use crate::fork::{Fork, ForkKind};
pub use crate::index_descriptor::{IndexDescriptor, IndexKey, KeyOrder, KeyType};
pub use crate::io_report::IoReport;
pub use crate::layout::Layout;
pub use crate::line_pointer::{ItemState, LinePointer};
pub use crate::page::{Page, PageError, PageHeader};
pub use crate::position::{Direction, Lsn, Tid};
pub use crate::problem::{Findings, Problem, Problems};
pub use crate::read_error::ReadError;
pub use crate::relation::{Note, OpenCause, OpenError, OpenOptions, Relation};
pub use crate::scan::{Fold, Folded, ScanOptions, scan_forks};
pub use crate::source::PageSource;
pub use crate::version::{MajorVersion, ParseVersionError};
