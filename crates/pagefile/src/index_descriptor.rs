//! What the catalogs say of an index that its pages do not.

use crate::{Column, Oid};

/// The definition of an index. Start from the default and set its fields.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct IndexDescriptor {
    /// The columns as the index stores them: its keys, and then those of `INCLUDE`.
    pub columns: Vec<Column>,
    /// How each key is ordered.
    pub keys: Vec<IndexKey>,
    /// Whether it is unique.
    pub unique: bool,
    /// Whether it has a `WHERE` clause.
    pub partial: bool,
    /// The option `fillfactor`, if it is set.
    pub fillfactor: Option<u8>,
    /// The option `deduplicate_items`, if it is set.
    pub deduplicate_items: Option<bool>,
}

/// The order of one key column.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct IndexKey {
    /// Its row in `pg_opclass`.
    pub operator_class: Oid,
    /// Its row in `pg_collation`; 0 if its type has none.
    pub collation: Oid,
    /// `DESC`.
    pub descending: bool,
    /// `NULLS FIRST`.
    pub nulls_first: bool,
}
