//! The facts about an index that are in the catalogs and not in its pages.

use crate::{Column, Oid};

/// The definition of an index. Start from the default and set its fields.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct IndexDescriptor {
    /// The columns as the index stores them: first the key columns, and then the `INCLUDE` columns.
    pub columns: Vec<Column>,
    /// How each key is ordered.
    pub keys: Vec<IndexKey>,
    /// Whether the index is unique.
    pub unique: bool,
    /// Whether the index has a `WHERE` clause.
    pub partial: bool,
    /// The option `fillfactor`, if it is set.
    pub fillfactor: Option<u8>,
    /// The option `deduplicate_items`, if it is set.
    pub deduplicate_items: Option<bool>,
    /// Whether a backward scan returns the TIDs of one posting list in descending order. The server
    /// does this since PostgreSQL 19.
    pub reverses_posting_lists: bool,
}

/// The order of one key column.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct IndexKey {
    /// The OID of the operator class in `pg_opclass`.
    pub operator_class: Oid,
    /// The OID of the collation in `pg_collation`, or 0 if the type is not collatable.
    pub collation: Oid,
    /// Whether the key is sorted `DESC`.
    pub descending: bool,
    /// Whether the key is sorted `NULLS FIRST`.
    pub nulls_first: bool,
    /// The sort order that results from the operator class and the collation.
    pub order: KeyOrder,
}

/// How the values of a key column compare.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum KeyOrder {
    /// The order has not been looked up in the catalogs.
    #[default]
    Unresolved,
    /// The values can be compared without a server.
    Known(KeyType),
    /// Only a server can compare the values. The text names the reason, such as `type numeric` or
    /// `collation "en_US"`.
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
    /// `text`, `varchar` or `name`, compared byte by byte.
    Text,
    /// `char(n)`, compared byte by byte without trailing spaces.
    PaddedText,
}
