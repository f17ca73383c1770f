//! The locales in `pg_database` and `pg_collation`.

use pagefile::Column;
use pagefile::release::Release;

use crate::rows::Row;

/// The locale by which a database or a collation sorts.
#[derive(Clone, Debug)]
pub(crate) struct Locale {
    pub name: String,
    pub is_bytewise: bool,
}

impl Locale {
    pub fn of_database(row: Row<'_>, release: &Release) -> Option<Self> {
        match release.datcollate {
            None => Self::new(b'c', row.name(76)?),
            Some(number) => Self::of_texts(row, row.byte(76)?, number, 96),
        }
    }

    pub fn of_collation(row: Row<'_>, release: &Release) -> Option<Self> {
        match release.datcollate {
            None => Self::new(row.byte(76)?, row.name(84)?),
            Some(_) => Self::of_texts(row, row.byte(76)?, 7, 84),
        }
    }

    /// From three columns: the C library's two locales, and that of any other provider.
    fn of_texts(row: Row<'_>, provider: u8, number: usize, position: usize) -> Option<Self> {
        let columns = vec![Column::new("", 0, -1, b'i')?; 3];
        let mut texts = row.0.values_from(number, position, &columns);
        let text = texts.nth(if provider == b'c' { 0 } else { 2 })?.ok()?;
        Self::new(provider, text.and_then(|text| text.contents()).unwrap_or_default())
    }

    fn new(provider: u8, name: &[u8]) -> Option<Self> {
        // All of the server's own locales sort by code point. The C library's C.UTF-8 does so only
        // in some of its versions.
        let is_bytewise = matches!((provider, name), (b'b', _) | (b'c', b"C" | b"POSIX"));
        Some(Self { name: String::from_utf8_lossy(name).into(), is_bytewise })
    }
}
