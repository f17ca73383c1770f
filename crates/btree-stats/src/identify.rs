//! Identifies the kind of a relation from its first page.

use std::fmt;

use pagefile::Page;

use crate::{gin, hash, nbtree};

/// A kind of index. It is displayed as its name in `pg_am`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum AccessMethod {
    /// B-tree.
    Btree,
    /// Hash.
    Hash,
    /// GIN.
    Gin,
    /// GiST.
    Gist,
    /// SP-GiST.
    Spgist,
    /// BRIN.
    Brin,
    /// An access method from an extension.
    Other,
}

impl AccessMethod {
    /// Returns the access method that has this name in `pg_am`, or [`Other`](Self::Other).
    pub fn from_name(name: &str) -> Self {
        NAMES.iter().find(|(_, known)| *known == name).map_or(Self::Other, |(method, _)| *method)
    }
}

const NAMES: [(AccessMethod, &str); 7] = [
    (AccessMethod::Btree, "btree"),
    (AccessMethod::Hash, "hash"),
    (AccessMethod::Gin, "gin"),
    (AccessMethod::Gist, "gist"),
    (AccessMethod::Spgist, "spgist"),
    (AccessMethod::Brin, "brin"),
    (AccessMethod::Other, "other"),
];

impl fmt::Display for AccessMethod {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(NAMES[*self as usize].1)
    }
}

/// The kind of relation that a first page belongs to. It is displayed as `btree index` or `table`,
/// for example.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PageOwner {
    /// An index.
    Index(AccessMethod),
    /// A table, a materialized view or a TOAST table.
    Table,
    /// A sequence.
    Sequence,
}

impl fmt::Display for PageOwner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Index(method) => write!(f, "{method} index"),
            Self::Table => f.write_str("table"),
            Self::Sequence => f.write_str("sequence"),
        }
    }
}

const SEQUENCE_MAGIC: [u8; 4] = 0x1717_u32.to_le_bytes();
pub(crate) const GIST_PAGE_ID: u16 = 0xFF81;
pub(crate) const SPGIST_PAGE_ID: u16 = 0xFF82;
pub(crate) const BRIN_METAPAGE: u16 = 0xF091;

impl PageOwner {
    /// Identifies the relation from its block 0, which must not be all zeros.
    // Access methods end their special space with a page ID so that tools can identify them. The
    // magic number is accepted too. A metapage that has lost only one of the two is therefore still
    // identified, and is then reported as damaged.
    pub fn of(first: Page<'_>) -> Self {
        let special = first.special();
        let mark = special.last_chunk().map(|mark| u16::from_le_bytes(*mark));
        let magic = first.contents().first_chunk().map(|magic| u32::from_le_bytes(*magic));
        Self::Index(match (special.len(), mark, magic) {
            (_, _, Some(nbtree::MAGIC)) => AccessMethod::Btree,
            (_, _, Some(hash::MAGIC)) | (16, Some(hash::PAGE_ID), _) => AccessMethod::Hash,
            (0, ..) => return Self::Table,
            (16, Some(GIST_PAGE_ID), _) => AccessMethod::Gist,
            (16, Some(..=nbtree::MAX_CYCLE_ID), _) => AccessMethod::Btree,
            (8, ..) if special.starts_with(&SEQUENCE_MAGIC) => return Self::Sequence,
            (8, Some(SPGIST_PAGE_ID), _) => AccessMethod::Spgist,
            (8, Some(BRIN_METAPAGE), _) => AccessMethod::Brin,
            (8, Some(gin::GIN_META), _) => AccessMethod::Gin,
            _ => AccessMethod::Other,
        })
    }
}
