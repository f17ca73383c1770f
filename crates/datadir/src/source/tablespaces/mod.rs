//! Finds a copy's tablespaces, and presents them under `pg_tblspc`.

mod map;
mod mounted;
mod original;
mod resolve;

#[cfg(fuzzing)]
pub(crate) use self::map::parse as parse_map;
pub use self::original::is_same_place;
pub(crate) use self::resolve::{Base, Resolver};
