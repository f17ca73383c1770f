//! Tar archives.
//!
//! A first pass finds every member (`archive`, over `walk`). An archive that is not compressed is
//! then read in place. Of a compressed one, that pass also copies what is needed out of order to a
//! temporary file (`wanted`), and each scan decompresses it once more.

mod archive;
mod format;
mod header;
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

pub(crate) use self::archive::{Archive, Known};
pub(crate) use self::format::Format;
pub(crate) use self::names::{
    archive_beside, is_named_as_base, quote, tablespaces_beside, unpack_command,
};
pub use self::names::{is_archive, locate_archive};
pub(crate) use self::parts::Parts;
pub(crate) use self::subtree::Subtree;
pub use self::wanted::STATUS_FOLDERS;
pub(crate) use self::wanted::is_wal;
