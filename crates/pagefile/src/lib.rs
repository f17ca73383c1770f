#![doc = include_str!("../README.md")]

mod checksum;
mod cluster;
mod control;
mod fork;
mod layout;
mod name;
mod page;
mod problem;
mod relation;
mod scan;
mod small_file;
mod sniff;
mod version;

pub use readstream::{self, BlockNumber};

pub use crate::checksum::checksum;
pub use crate::cluster::Cluster;
pub use crate::control::{ClusterState, ControlError, ControlFile};
pub use crate::fork::Fork;
pub use crate::layout::Layout;
pub use crate::name::SideFork;
pub use crate::page::{LinePointer, Page, PageError};
pub use crate::problem::{Problem, Problems};
pub use crate::relation::{Note, OpenCause, OpenError, OpenOptions, Relation};
pub use crate::scan::{Fold, IoReport, Scan, ScanOptions};
pub use crate::version::{MajorVersion, ParseVersionError};
