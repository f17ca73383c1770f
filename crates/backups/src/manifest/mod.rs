//! Manifests: the lists of files, sizes and checksums that backup tools write.
//!
//! `list` is such a list, whichever tool wrote it; `postgres` reads `backup_manifest` into one.
//! `files` makes a listed file that is missing or of another size an error for every reader. `check`
//! verifies the checksums, mostly from the bytes that a scan reads anyway (`digests`).

mod algorithm;
mod check;
mod digests;
mod files;
mod list;
mod postgres;
mod usable;

pub(crate) use self::algorithm::Algorithm;
pub use self::check::{CheckedFiles, FileCheck, Manifests};
pub(crate) use self::files::Listed;
pub(crate) use self::list::{FileList, ListedFile};
#[cfg(fuzzing)]
pub(crate) use self::postgres::read;
pub(crate) use self::usable::{Found, find_manifest};
