#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

mod archive;
mod catalog;
mod data_dir;
mod encoding;
mod error;
#[cfg(fuzzing)]
pub mod fuzzing;
mod open;
mod options;
mod recovery;
mod segments;
mod shared;
mod source;

pub use heapscan;
pub use pagefile;

pub use crate::archive::{CheckedArchive, Recoverable};
pub use crate::catalog::collations::CollationUse;
pub use crate::catalog::database::{Database, Databases, Tablespace};
pub use crate::catalog::entry::{Entry, Index, IndexTrees, Kind, Persistence, Quoted};
pub use crate::catalog::{Catalog, Columns};
pub use crate::data_dir::DataDir;
pub use crate::encoding::Encoding;
pub use crate::error::{OpenCause, OpenError};
pub use crate::open::{is_archive, list_backups};
pub use crate::options::{OpenOptions, WalReplay};
pub use crate::recovery::WalFailure;
pub use crate::segments::StoredRelation;
pub use crate::shared::SharedChecks;
pub use crate::source::{BackupInfo, BackupKind, CheckedFiles, FileCheck, Manifests};
