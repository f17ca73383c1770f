//! What the other crates of pgscan need of this one, and nobody else should.
//!
//! **Nothing here is covered by the compatibility promise.** It may change or go in any release,
//! which is why those crates depend on each other by exact version.

mod extensions;
mod file_name;
pub mod packed;
pub mod parallel;
mod reader;
mod release;
mod rounding;

pub use self::extensions::{FindingsExt, ForkExt, ScanOptionsExt};
pub use self::file_name::FileName;
pub(crate) use self::file_name::{is_number, segment_number};
pub use self::reader::PageReader;
pub(crate) use self::release::RELEASES;
pub use self::release::Release;
pub use self::rounding::two_decimals;
use crate::Oid;
pub use crate::page::{HEADER_SIZE as PAGE_HEADER_SIZE, LINE_POINTER_SIZE};

/// Objects from `initdb` have lower numbers: `FirstNormalObjectId`.
pub const FIRST_USER_OID: Oid = 16384;

/// Keeps [`Files`](crate::Files) from being implemented elsewhere, so that it can gain methods.
pub trait Sealed {}
