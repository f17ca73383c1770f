//! Reads tar archives without unpacking them.
//!
//! A first pass (`archive` and `walk`) finds every member. An uncompressed archive is then read in
//! place. A compressed archive is decompressed again for each scan, so the first pass copies the
//! members that are needed out of order to temporary space (`wanted`).

mod archive;
mod format;
mod member;
mod names;
mod parts;
mod pax;
mod source;
mod sparse;
mod subtree;
mod tree;
mod walk;
mod wanted;

pub(crate) use self::archive::{Archive, ArchiveHints};
pub(crate) use self::format::Format;
pub(crate) use self::names::{
    archive_beside, is_named_as_base, quote, tablespaces_beside, unpack_command,
};
pub use self::names::{is_archive, locate_archive};
pub(crate) use self::parts::Parts;
pub(crate) use self::subtree::Subtree;
pub use self::wanted::STATUS_FOLDERS;
pub(crate) use self::wanted::{MAX_STATUS_FILE_BYTES, is_wal};
