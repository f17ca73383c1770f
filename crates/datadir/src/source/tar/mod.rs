//! Reads tar archives without unpacking them.
//!
//! A first pass (`archive` and `walk`) finds every member. An uncompressed archive is then read in
//! place. A compressed archive is decompressed again for each scan, so the first pass copies the
//! members that are needed out of order to temporary space (`wanted`).

mod archive;
mod files;
mod format;
mod label;
mod names;
mod tree;
mod walk;
mod wanted;

pub(crate) use self::archive::Archive;
pub(crate) use self::files::{Parts, Subtree};
pub(crate) use self::format::{BLOCK, is_tar};
pub(crate) use self::label::label_in;
pub(crate) use self::names::{
    archive_beside, compression_of, is_named_as_base, locate_archive, looks_like_archive,
    tablespaces_beside, unpack_command,
};
pub(crate) use self::wanted::ArchiveHints;
