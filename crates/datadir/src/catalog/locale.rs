//! The locales in `pg_database` and `pg_collation`.

use super::schema::{PgCollation, PgDatabase, Row, Variable};

/// The values of `collprovider` for the C library and for the built-in provider.
const LIBC: u8 = b'c';
const BUILTIN: u8 = b'b';

/// The locale by which a database or a collation sorts.
#[derive(Clone, Debug)]
pub(crate) struct Locale {
    pub name: String,
    pub is_bytewise: bool,
}

impl Locale {
    pub fn of_database(row: Row<'_>, columns: &PgDatabase) -> Option<Self> {
        let provider = columns.datlocprovider.map_or(Some(LIBC), |column| row.get(column))?;
        let other = columns.datlocale.as_ref().or(columns.daticulocale.as_ref());
        Self::read(row, provider, &columns.datcollate, other)
    }

    pub fn of_collation(row: Row<'_>, columns: &PgCollation) -> Option<Self> {
        let other = columns.colllocale.as_ref().or(columns.colliculocale.as_ref());
        Self::read(row, row.get(columns.collprovider)?, &columns.collcollate, other)
    }

    /// Since PostgreSQL 15, providers other than the C library store their locale in a separate
    /// column.
    fn read(row: Row<'_>, provider: u8, libc: &Variable, other: Option<&Variable>) -> Option<Self> {
        let name = row.text(other.filter(|_| provider != LIBC).unwrap_or(libc))?;
        // All locales of the built-in provider sort by code point. The C library's C.UTF-8 does
        // that only in some versions of the library.
        let is_bytewise = matches!((provider, name), (BUILTIN, _) | (LIBC, b"C" | b"POSIX"));
        Some(Self { name: String::from_utf8_lossy(name).into(), is_bytewise })
    }
}
