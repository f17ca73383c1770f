//! Every source of a cluster's files: directories, archives, incremental backups and repositories.

mod backup;
mod compression;
mod encryption;
mod error;
#[cfg(fuzzing)]
pub mod fuzzing;
mod incremental;
mod manifest;
mod options;
mod repository;
mod spool;
mod storage;
mod stored;
mod tablespaces;
mod tar;
mod wal;

pub use crate::source::repository::{BackupInfo, BackupKind};
pub use crate::source::{
    backup::Backup,
    error::{Error, Note},
    manifest::{CheckedFiles, FileCheck, Manifests},
    options::{Catalogs, Options},
    repository::Repositories,
    storage::{Storage, is_url},
    stored::{Location, locate_in_s3},
    tablespaces::is_same_place,
    tar::{STATUS_FOLDERS, is_archive, locate_archive},
    wal::WalFiles,
};
