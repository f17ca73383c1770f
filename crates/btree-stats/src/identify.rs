//! Telling a relation's kind from its first page.

use std::fmt;

use pagefile::Page;

use crate::{hash, nbtree};

/// A kind of index. It displays as its name in `pg_am`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
    /// One that an extension brings.
    Other,
}

impl fmt::Display for AccessMethod {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Btree => "btree",
            Self::Hash => "hash",
            Self::Gin => "gin",
            Self::Gist => "gist",
            Self::Spgist => "spgist",
            Self::Brin => "brin",
            Self::Other => "other",
        })
    }
}

pub(crate) enum Kind {
    Index(AccessMethod),
    Table,
    Sequence,
}

const SEQUENCE_MAGIC: [u8; 4] = 0x1717_u32.to_le_bytes();
const GIST_PAGE_ID: u16 = 0xFF81;
const SPGIST_PAGE_ID: u16 = 0xFF82;
const BRIN_METAPAGE: u16 = 0xF091;
const GIN_META_FLAG: u16 = 0x0008;

/// Access methods end their special space with a mark, so that tools can do this. A magic number
/// counts as well, so that a metapage that has lost only one of the two is found to be damaged.
pub(crate) fn identify(first: Page<'_>) -> Kind {
    let special = first.special();
    let mark = special.last_chunk().map(|mark| u16::from_le_bytes(*mark));
    let magic = first.contents().first_chunk().map(|magic| u32::from_le_bytes(*magic));
    Kind::Index(match (special.len(), mark, magic) {
        (_, _, Some(nbtree::MAGIC)) => AccessMethod::Btree,

        (_, _, Some(hash::MAGIC)) | (16, Some(hash::PAGE_ID), _) => AccessMethod::Hash,
        (0, ..) => return Kind::Table,
        (16, Some(GIST_PAGE_ID), _) => AccessMethod::Gist,
        (16, Some(..=nbtree::MAX_CYCLE_ID), _) => AccessMethod::Btree,
        (8, ..) if special.starts_with(&SEQUENCE_MAGIC) => return Kind::Sequence,
        (8, Some(SPGIST_PAGE_ID), _) => AccessMethod::Spgist,
        (8, Some(BRIN_METAPAGE), _) => AccessMethod::Brin,
        (8, Some(GIN_META_FLAG), _) => AccessMethod::Gin,
        _ => AccessMethod::Other,
    })
}
