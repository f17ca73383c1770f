//! One statement of the advice.

use std::fmt;

/// SQL that a report advises. It displays as its text.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Statement {
    /// What it does, and what it needs.
    pub kind: StatementKind,
    /// One line, to be run in the relation's database. It is commented out if a person must decide
    /// on it, or if a name in it has bytes that are not text.
    pub sql: String,
}

/// The kind of a [`Statement`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum StatementKind {
    /// Vacuums the index's table.
    Vacuum,
    /// Rebuilds the index without blocking writers.
    Reindex,
    /// The same for a TOAST index. It needs access to the schema `pg_toast`, as a superuser has.
    ReindexToast,
    /// Rebuilds the index and blocks writers. The indexes of catalogs and of exclusion constraints
    /// cannot be rebuilt concurrently.
    ReindexBlocking,
    /// Drops an invalid index. It is always commented out.
    DropInvalid,
}

impl fmt::Display for Statement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.sql)
    }
}
