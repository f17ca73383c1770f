//! Manifests: the lists of files, sizes and checksums that backup tools write.
//!
//! | Module | Job |
//! |---|---|
//! | `list` | holds such a list, for any tool |
//! | `postgres` | finds and parses `backup_manifest`, and decides whether it still applies |
//! | `files` | reports a missing or resized file to every reader |
//! | `digests` | hashes the bytes that readers read, and compares the checksums |
//! | `check` | decides which files a job compares, and reads the rest of them |

mod check;
mod digests;
mod files;
mod list;
pub(crate) mod postgres;

pub use self::check::{CheckedFiles, FileCheck, Manifests};
pub(crate) use self::files::{ManifestFiles, ManifestState};
pub(crate) use self::list::{Algorithm, FileList, ListedFile};
pub(crate) use self::postgres::find_manifest;
