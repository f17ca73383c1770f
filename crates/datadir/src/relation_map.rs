//! Parses `pg_filenode.map`. It holds the filenodes of the catalogs that must be found before
//! `pg_class` can be read.

use std::collections::HashMap;

use pagefile::Oid;

const MAGIC: u32 = 0x59_2717;

/// Maps the OID of a relation to its filenode.
pub(crate) type RelationMap = HashMap<Oid, Oid>;

pub(crate) fn parse(bytes: &[u8], slots: usize) -> Result<RelationMap, &'static str> {
    let words: Vec<_> = bytes.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect();
    let crc_at = 2 + 2 * slots;
    let Some([magic, count, pairs @ .., crc]) = words.get(..=crc_at) else {
        return Err("the relation map is too short");
    };
    if *magic != MAGIC {
        return Err("not a relation map: it may be damaged or encrypted");
    }
    if *crc != crc32c::crc32c(&bytes[..crc_at * 4]) {
        return Err("the relation map has a wrong CRC");
    }
    let used = pairs.as_chunks().0.get(..*count as usize);
    Ok(used
        .ok_or("the relation map has an impossible count")?
        .iter()
        .map(|&[a, b]| (a, b))
        .collect())
}
