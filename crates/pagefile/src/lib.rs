#![doc = include_str!("../README.md")]

mod checks;
mod checksum;
mod cluster;
mod column;
mod control;
mod files;
mod fork;
mod index_descriptor;
mod layout;
mod line_pointer;
mod name;
#[doc(hidden)]
pub mod packed;
mod page;
mod position;
mod problem;
mod relation;
#[doc(hidden)]
pub mod release;
mod rounding;
mod scan;
mod sniff;
mod source;
mod surroundings;
mod version;

pub use readstream::{self, BlockNumber};

pub use crate::checks::PageChecks;
pub use crate::checksum::checksum;
pub use crate::cluster::Cluster;
pub use crate::column::{Column, Oid, Value, ValueError, Values};
pub use crate::control::{ClusterState, ControlError, ControlFile};
pub use crate::files::{Directory, FileSpan, Files};
pub use crate::fork::Fork;
pub use crate::index_descriptor::{IndexDescriptor, IndexKey, KeyOrder, KeyType};
pub use crate::layout::Layout;
pub use crate::line_pointer::{ItemState, LinePointer};
pub use crate::name::{FileName, SideFork};
pub use crate::page::{Page, PageError, PageHeader};
pub use crate::position::{Direction, Lsn, Tid};
pub use crate::problem::{Findings, Problem, Problems};
pub use crate::relation::{Note, OpenCause, OpenError, OpenOptions, Relation};
#[doc(hidden)]
pub use crate::rounding::two_decimals;
pub use crate::scan::{Fold, Folded, IoReport, ScanOptions, scan_forks};
pub use crate::source::{PageReader, PageSource, ReadError};
pub use crate::version::{MajorVersion, ParseVersionError};
