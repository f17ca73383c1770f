//! Manifests: the lists of files, sizes and checksums that backup tools write.
//!
//! | Module | Job |
//! |---|---|
//! | `list` | holds such a list, for any tool |
//! | `postgres` | parses PostgreSQL's `backup_manifest` |
//! | `find` | finds that file, and decides whether it still applies |
//! | `files` | reports a listed file that is missing or has the wrong size to every reader |
//! | `digests`, `check` | verify the checksums, mostly from bytes that a scan reads anyway |

mod algorithm;
mod check;
mod digests;
mod files;
mod find;
mod list;
mod postgres;

pub(crate) use self::algorithm::Algorithm;
pub use self::check::{CheckedFiles, FileCheck, Manifests};
pub(crate) use self::files::ManifestFiles;
pub(crate) use self::find::{ManifestState, find_manifest};
pub(crate) use self::list::{FileList, ListedFile};
#[cfg(fuzzing)]
pub(crate) use self::postgres::read;
