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
    /// Whether a backward scan gives the TIDs of one posting list in descending order, as the
    /// server does from PostgreSQL 19 on.
    #[doc(hidden)]
    pub reverses_posting_lists: bool,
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
    /// What the operator class and the collation amount to.
    pub order: KeyOrder,
}

/// How the values of a key column compare.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum KeyOrder {
    /// Nobody has looked it up.
    #[default]
    Unresolved,
    /// In a way that needs no server.
    Known(KeyType),
    /// By code of the server's, named as in `type numeric` or `collation "en_US"`.
    Foreign(String),
}

/// The types whose default order is known.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum KeyType {
    /// `boolean`.
    Bool,
    /// `smallint`.
    Int2,
    /// `integer`.
    Int4,
    /// `bigint`.
    Int8,
    /// `oid`.
    Oid,
    /// `real`.
    Float4,
    /// `double precision`.
    Float8,
    /// `date`.
    Date,
    /// `timestamp without time zone`.
    Timestamp,
    /// `timestamp with time zone`.
    TimestampTz,
    /// `uuid`.
    Uuid,
    /// `bytea`.
    Bytea,
    /// `text`, `varchar` or `name`, byte by byte.
    Text,
    /// `char(n)`, byte by byte and without its trailing spaces.
    PaddedText,
}
