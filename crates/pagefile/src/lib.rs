#![doc = include_str!("../README.md")]

mod checks;
mod checksum;
mod cluster;
mod column;
mod control;
mod file_name;
mod files;
mod fork;
pub mod format;

mod keys;
mod layout;
mod options;
mod page_source;
pub mod parallel;
mod position;
mod problem;
mod relation;
pub mod release;
mod scan;
pub mod span;
mod trust;
mod warning;
mod zero_pages;

pub use readstream::{self, BlockNumber};

pub use crate::checks::PageChecks;
pub use crate::checksum::checksum;
pub use crate::cluster::{BackupLabel, Cluster, WalRange};
pub use crate::column::{Column, FIRST_USER_OID, Oid, Value, ValueError, Values};
pub use crate::control::{ClusterState, ControlError, ControlFile, RecoveryFields};
pub use crate::file_name::{FileName, ForkKind};
pub use crate::files::{Directory, Files};
pub use crate::fork::Fork;
pub use crate::format::page::{ItemState, LinePointer, Page, PageError, PageHeader};
pub use crate::format::page::{LINE_POINTER_SIZE, PAGE_HEADER_SIZE, two_decimals};
pub use crate::keys::{Collation, IndexDescriptor, IndexKey, KeyOrder, KeyType, Provider};
pub use crate::layout::Layout;
pub use crate::options::{IoReport, ScanOptions};
pub use crate::page_source::{PageReader, PageSource};
pub use crate::position::{Direction, Lsn, Tid};
pub use crate::problem::{Findings, Problem, ProblemKind, Problems, ReadError};
pub use crate::relation::{OpenCause, OpenError, Relation};
pub use crate::release::{MajorVersion, ParseVersionError};
pub use crate::scan::{Fold, Folded, Scan};
pub use crate::span::FileSpan;
pub use crate::trust::{Trust, Unverified};
pub use crate::warning::{Warning, WarningKind};
