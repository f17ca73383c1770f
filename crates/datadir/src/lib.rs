#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

mod catalog;
mod data_dir;
mod database;
mod encoding;
mod entry;
mod error;
mod find;
#[cfg(fuzzing)]
pub mod fuzzing;
mod listing;
mod locate;
mod open;
mod prefetch;
mod recovery;
mod rows;
mod source;
mod tablespace;

pub use crate::source::{BackupInfo, BackupKind};
pub use heapscan;
pub use pagefile;

pub use crate::catalog::{Catalog, Columns};
pub use crate::data_dir::{DataDir, Note};
pub use crate::database::{Database, Databases};
pub use crate::encoding::Encoding;
pub use crate::entry::{Entry, Index, IndexTrees, Kind, Persistence, Quoted};
pub use crate::error::{OpenCause, OpenError};
pub use crate::find::list_backups;
pub use crate::listing::StoredRelation;
pub use crate::open::{OpenOptions, is_archive};
#[doc(hidden)]
pub use crate::recovery::Recovery;
pub use crate::recovery::WalReplay;
#[doc(hidden)]
pub use crate::source::{CheckedFiles, FileCheck, Manifests};
pub use crate::tablespace::Tablespace;
