//! Private parsers, for the targets in `fuzz/`. Only `cargo fuzz` builds this.

use datadir::Encoding;
use pagefile::IndexDescriptor;

use crate::keys::KeyParser;
use crate::{KeyFormat, KeyList, Pattern};

/// Reads `bytes` as a list of keys, and as a bound.
pub fn keys(index: &IndexDescriptor, encoding: Encoding, format: KeyFormat, bytes: &[u8]) {
    let mut parser = KeyParser::new(index, encoding);
    let _ = parser.list(&KeyList::new("keys", bytes).format(format));
    let _ = parser.bound("bound", &String::from_utf8_lossy(bytes));
}

/// Tries `pattern` on a name.
pub fn pattern(pattern: &Pattern, name: &str) {
    let _ = (pattern.is_database(name), pattern.reaches(name), pattern.likeness(name));
}
