//! Describes the keys of an index and how they sort, which is in the catalogs and not in the pages.

use std::fmt;
use std::sync::Arc;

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
    /// The values can be compared without a server or a collation library.
    Known(KeyType),
    /// Text of this type is compared by a collation library.
    Collated(KeyType, Arc<Collation>),
    /// `citext`: the values are converted to lower case by the database's default collation, and
    /// are then compared in this order.
    LowerCase(Arc<Collation>, Box<KeyOrder>),
    /// An enum. Each item is the OID of a value and its label, and the items are in sort order.
    Enum(Arc<[(Oid, String)]>),
    /// An array, with the layout and the order of its elements.
    Array(Column, Box<KeyOrder>),
    /// Only a server can compare the values. The text names the reason, such as `type jsonb`.
    Foreign(String),
}

impl KeyOrder {
    /// Returns the collations through which the order depends on the C library or on ICU.
    pub fn collations(&self) -> Vec<&Arc<Collation>> {
        match self {
            Self::Collated(_, collation) => vec![collation],
            Self::LowerCase(default, order) => order
                .collations()
                .into_iter()
                .chain(default.uses_library().then_some(default))
                .collect(),
            Self::Array(_, order) => order.collations(),
            _ => Vec::new(),
        }
    }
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
    /// `"char"`.
    Char,
    /// `numeric`.
    Numeric,
    /// `money`.
    Money,
    /// `time without time zone`.
    Time,
    /// `time with time zone`.
    TimeTz,
    /// `interval`.
    Interval,
    /// `inet` or `cidr`.
    Inet,
    /// `macaddr`.
    MacAddr,
    /// `macaddr8`.
    MacAddr8,
    /// `oidvector`.
    OidVector,
}

/// A row of `pg_collation`, or the default collation of a database. Start from the default and set
/// its fields.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Collation {
    /// The name of the schema, or `None` for the default collation of a database.
    pub schema: Option<String>,
    /// The name, which is `default` for the default collation of a database.
    pub name: String,
    /// The code that compares the text.
    pub provider: Provider,
    /// The provider's locale. For the C library, this is `LC_COLLATE`.
    pub locale: String,
    /// The C library's `LC_CTYPE`. A database has one under every provider. Otherwise it is empty
    /// unless the provider is the C library.
    pub ctype: String,
    /// The additional rules for ICU, which are usually empty. `None` if they cannot be read.
    pub rules: Option<String>,
    /// Whether the rules can set the strength of the comparison, as they can since PostgreSQL 19.
    pub rules_set_strength: bool,
    /// Whether only identical text is equal.
    pub deterministic: bool,
    /// The provider's version that the catalogs record, if they record one.
    pub version: Option<String>,
    /// PostgreSQL's name for the encoding of the database, such as `UTF8`.
    pub encoding: &'static str,
}

impl Collation {
    /// Whether the order comes from the C library or from ICU. Any other order is that of the bytes.
    ///
    /// The C library's `C.UTF-8` has the order of the bytes only in some versions of the library.
    pub fn sorts_by_library(&self) -> bool {
        match self.provider {
            Provider::Libc => !is_c_locale(&self.locale),
            Provider::Icu => true,
            Provider::Builtin => false,
        }
    }

    /// Whether `LC_CTYPE` names a locale of the C library. Text search and extensions can use that of
    /// a database, whatever its provider.
    pub fn classifies_by_libc(&self) -> bool {
        !self.ctype.is_empty() && !is_c_locale(&self.ctype)
    }

    /// Whether a library decides the order of the text, or the result of functions such as `lower`.
    pub fn uses_library(&self) -> bool {
        self.sorts_by_library() || self.provider == Provider::Libc && self.classifies_by_libc()
    }
}

fn is_c_locale(name: &str) -> bool {
    matches!(name, "C" | "POSIX")
}

/// It is displayed as `collation "de-x-icu"`, or as `the database's collation "en_US.UTF-8"`.
impl fmt::Display for Collation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.schema {
            Some(_) => write!(f, "collation \"{}\"", self.name),
            None => write!(f, "the database's collation \"{}\"", self.locale),
        }
    }
}

/// The provider of a collation: `collprovider`. It displays as in SQL.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Provider {
    /// The C library.
    #[default]
    Libc,
    /// ICU.
    Icu,
    /// PostgreSQL itself. All its locales sort by code point.
    Builtin,
}

impl fmt::Display for Provider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Libc => "libc",
            Self::Icu => "icu",
            Self::Builtin => "builtin",
        })
    }
}
