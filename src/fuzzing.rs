//! Entry points to private parsers, for the targets in `fuzz/`. Only `cargo fuzz` builds this
//! module.

use datadir::Encoding;
use pagefile::IndexDescriptor;

use crate::keys::KeyParser;
pub use crate::verify::index::{EntryCheck, MemoryBudget, StructureCheck, StructureOutcome};
use crate::{KeyFormat, KeyList, Pattern};

/// Parses `bytes` as a list of keys, and as a bound.
pub fn keys(index: &IndexDescriptor, encoding: Encoding, format: KeyFormat, bytes: &[u8]) {
    let mut parser = KeyParser::new(index, encoding);
    let _ = parser.list(&KeyList::new("keys", bytes).format(format));
    let _ = parser.bound("bound", &String::from_utf8_lossy(bytes));
}

/// Matches `pattern` against a name.
pub fn pattern(pattern: &Pattern, name: &str) {
    let _ = (pattern.matches_database(name), pattern.can_match_in(name), pattern.similarity(name));
}
