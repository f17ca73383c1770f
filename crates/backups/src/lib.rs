#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

mod backup;
mod compression;
mod error;
#[cfg(fuzzing)]
pub mod fuzzing;
mod incremental;
mod manifest;
mod options;
mod spool;
mod stored;
mod tablespaces;
mod tar;
mod wal;

#[doc(hidden)]
pub use crate::{
    backup::Backup,
    error::{Error, Note},
    manifest::{CheckedFiles, FileCheck, Manifests},
    options::{Catalogs, Options},
    stored::Location,
    tablespaces::is_same_place,
    tar::{STATUS_FOLDERS, is_archive, locate_archive},
    wal::WalFiles,
};
