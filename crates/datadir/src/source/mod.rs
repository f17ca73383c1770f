//! Every source of a cluster's files: directories, archives, incremental backups and repositories.

mod backup;
mod codec;
mod decoders;
#[cfg(feature = "encryption")]
mod encryption;
pub(crate) mod incremental;
pub(crate) mod manifest;
mod packing;
mod paths;
pub(crate) mod repository;
pub(crate) mod store;
pub(crate) mod tablespaces;
mod tar;
mod wal;

pub(crate) use self::backup::Backup;
pub use self::manifest::{CheckedFiles, FileCheck, Manifests};
pub(crate) use self::paths::{STATUS_FOLDERS, first_files, is_same_place};
pub(crate) use self::repository::Repositories;
pub use self::repository::{BackupInfo, BackupKind};
pub(crate) use self::store::{Address, Store, is_url};
pub(crate) use self::tablespaces::CopyLocation;
pub(crate) use self::tar::{locate_archive, looks_like_archive};
pub(crate) use self::wal::BackupWal;
