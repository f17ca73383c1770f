//! Exposes private parsers to the targets in `fuzz/`. Only `cargo fuzz` builds this module.

use crate::catalog::options;
pub use crate::source::fuzzing::*;
use crate::{Encoding, rows};

/// The encoding that has this number in `pg_database`.
pub fn encoding(id: u32) -> Encoding {
    Encoding::from_id(id)
}

/// Parses `bytes` as a `pg_filenode.map` with this many slots.
pub fn relation_map(bytes: &[u8], slots: usize) {
    let _ = rows::parse_map(bytes, slots);
}

/// Parses `array` as `reloptions`, and then parses each value as an integer and as a boolean.
pub fn storage_parameters(array: &[u8]) {
    for (_, value) in options::parse(array).unwrap_or_default() {
        let _ = (options::integer(&value), options::boolean(&value));
    }
}
