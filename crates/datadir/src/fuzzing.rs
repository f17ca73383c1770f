//! Private parsers, for the targets in `fuzz/`. Only `cargo fuzz` builds this.

pub use backups::fuzzing::tablespace_map;

use crate::catalog::options;
use crate::{Encoding, relation_map};

/// The encoding that has this number in `pg_database`.
pub fn encoding(id: u32) -> Encoding {
    Encoding::from_id(id)
}

/// Reads `bytes` as a `pg_filenode.map` of this many slots.
pub fn relation_map(bytes: &[u8], slots: usize) {
    let _ = relation_map::parse(bytes, slots);
}

/// Reads `array` as `reloptions`, and each value as every type.
pub fn storage_parameters(array: &[u8]) {
    for (_, value) in options::parse(array).unwrap_or_default() {
        let _ = (options::integer(&value), options::boolean(&value));
    }
}
