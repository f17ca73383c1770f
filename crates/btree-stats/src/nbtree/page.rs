//! The pages of a B-tree of versions 2 to 4. The layouts are those of `access/nbtree.h`.

use std::ops::Range;

use pagefile::{BlockNumber, Page};
use zerocopy::little_endian::{F64, U16, U32};
use zerocopy::{FromBytes, Immutable, KnownLayout, Unaligned};

use super::tuple::{Entry, Pivot};
use crate::tuple::IndexTuple;
use crate::{AccessMethod, BtreeLinks, BtreeMeta, IndexPageError};

pub(crate) const MAGIC: u32 = 0x05_3162;
/// `MAX_BT_CYCLE_ID`. Other access methods store their page IDs, which are higher, in the same
/// place.
pub(crate) const MAX_CYCLE_ID: u16 = 0xFF7F;

/// `BTREE_VERSION`. Since this version, the heap TID is part of the key, so no two keys are equal.
pub(crate) const HEAP_KEY_SPACE_VERSION: u32 = 4;

const BTP_LEAF: u16 = 0x01;
const BTP_ROOT: u16 = 0x02;
const BTP_DELETED: u16 = 0x04;
const BTP_META: u16 = 0x08;
const BTP_HALF_DEAD: u16 = 0x10;
const BTP_INCOMPLETE_SPLIT: u16 = 0x80;
const BTP_HAS_FULLXID: u16 = 0x100;
const KNOWN_FLAGS: u16 = 0x1FF;

/// `BTPageOpaqueData`.
#[derive(FromBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct RawOpaque {
    btpo_prev: U32,
    btpo_next: U32,
    /// Before PostgreSQL 14, a deleted page has a transaction ID here.
    btpo_level: U32,
    btpo_flags: U16,
    btpo_cycleid: U16,
}

const _: () = assert!(size_of::<RawOpaque>() == 16);

/// `BTMetaPageData`. In version 2 it ends after `btm_fastlevel`, and the rest of the page is zeros.
#[derive(FromBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct RawMeta {
    btm_magic: U32,
    btm_version: U32,
    btm_root: U32,
    btm_level: U32,
    btm_fastroot: U32,
    btm_fastlevel: U32,
    btm_last_cleanup_num_delpages: U32,
    padding: U32,
    btm_last_cleanup_num_heap_tuples: F64,
    btm_allequalimage: u8,
}

const _: () = assert!(size_of::<RawMeta>() == 41);

#[inline]
fn opaque(page: Page<'_>) -> Result<&RawOpaque, IndexPageError> {
    RawOpaque::ref_from_bytes(page.special())
        .ok()
        .filter(|opaque| opaque.btpo_cycleid.get() <= MAX_CYCLE_ID)
        .ok_or(IndexPageError::Foreign(AccessMethod::Btree))
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Metapage {
    pub version: u32,
    /// The block of the root, or 0 if the index has never had an entry.
    pub root: BlockNumber,
    pub level: u32,
}

impl Metapage {
    pub fn parse(page: Page<'_>) -> Result<Self, IndexPageError> {
        let BtreeMeta { version, root, level, .. } = inspect_metapage(page)?;
        Ok(Self { version, root, level })
    }
}

/// Whether the page has `BTP_META`. The page must not be all zeros.
#[inline]
pub(super) fn is_metapage(page: Page<'_>) -> Result<bool, IndexPageError> {
    Ok(opaque(page)?.btpo_flags.get() & BTP_META != 0)
}

pub(crate) fn inspect_metapage(page: Page<'_>) -> Result<BtreeMeta, IndexPageError> {
    if page.is_new() || !is_metapage(page)? {
        return Err(IndexPageError::NoMetapage);
    }
    let (raw, _) =
        RawMeta::ref_from_prefix(page.contents()).map_err(|_| IndexPageError::NoMetapage)?;
    let version = match (raw.btm_magic.get(), raw.btm_version.get()) {
        (MAGIC, version @ 2..=4) => version,
        (MAGIC, version) => return Err(IndexPageError::Version(version)),
        (magic, _) => return Err(IndexPageError::Magic(magic)),
    };
    let heap_tuples = raw.btm_last_cleanup_num_heap_tuples.get();
    Ok(BtreeMeta {
        magic: MAGIC,
        version,
        root: raw.btm_root.get(),
        level: raw.btm_level.get(),
        fastroot: raw.btm_fastroot.get(),
        fastlevel: raw.btm_fastlevel.get(),
        last_cleanup_num_delpages: raw.btm_last_cleanup_num_delpages.get(),
        last_cleanup_num_tuples: if version > 2 { heap_tuples } else { -1.0 },
        allequalimage: raw.btm_allequalimage != 0,
    })
}

/// Returns the page's special space, and whether the page has items. A deleted page has none, and
/// may store a transaction ID in their place. The letters follow `GetBTPageStatistics`.
pub(crate) fn inspect(page: Page<'_>) -> Result<(BtreeLinks, bool), IndexPageError> {
    let BtreePage { opaque, role, .. } = BtreePage::parse(page)?;
    let flags = opaque.btpo_flags.get();
    let links = BtreeLinks {
        r#type: match role {
            Role::Deleted if flags & (BTP_LEAF | BTP_HAS_FULLXID) == BTP_HAS_FULLXID => 'D',
            Role::Deleted => 'd',
            Role::HalfDead => 'e',
            Role::Leaf => 'l',
            Role::Internal if flags & BTP_ROOT != 0 => 'r',
            Role::Internal => 'i',
        },
        btpo_prev: opaque.btpo_prev.get(),
        btpo_next: opaque.btpo_next.get(),
        btpo_level: opaque.btpo_level.get(),
        btpo_flags: flags,
    };
    Ok((links, role != Role::Deleted))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Deleted,
    /// The page's downlink has been removed, but its siblings still link to it.
    HalfDead,
    Leaf,
    Internal,
}

/// Any B-tree page except the metapage and a page that is all zeros.
#[derive(Clone, Copy)]
pub(crate) struct BtreePage<'a> {
    page: Page<'a>,
    opaque: &'a RawOpaque,
    pub role: Role,
}

impl<'a> BtreePage<'a> {
    #[inline]
    pub fn parse(page: Page<'a>) -> Result<Self, IndexPageError> {
        let opaque = opaque(page)?;
        let flags = opaque.btpo_flags.get();
        let role = match (flags & BTP_LEAF != 0, opaque.btpo_level.get()) {
            _ if flags & (BTP_META | !KNOWN_FLAGS) != 0 => {
                return Err(IndexPageError::Flags(flags));
            }
            _ if flags & BTP_DELETED != 0 => Role::Deleted,
            _ if flags & BTP_HALF_DEAD != 0 => Role::HalfDead,
            (true, 0) => Role::Leaf,
            (false, 1..) => Role::Internal,
            _ => return Err(IndexPageError::Flags(flags)),
        };
        Ok(Self { page, opaque, role })
    }

    /// Returns the page's height above the leaves, or `None` if the page is deleted.
    #[inline]
    pub fn level(&self) -> Option<u32> {
        (self.role != Role::Deleted).then(|| self.opaque.btpo_level.get())
    }

    /// Returns the page's level if the page is marked as the root.
    #[inline]
    pub fn root_level(&self) -> Option<u32> {
        let is_root = self.opaque.btpo_flags.get() & BTP_ROOT != 0 && self.role != Role::Deleted;
        is_root.then(|| self.opaque.btpo_level.get())
    }

    #[inline]
    pub fn flags(&self) -> u16 {
        self.opaque.btpo_flags.get()
    }

    /// Whether the page has been split and its right sibling has no downlink yet
    /// (`P_INCOMPLETE_SPLIT`).
    #[inline]
    pub fn has_unfinished_split(&self) -> bool {
        self.flags() & BTP_INCOMPLETE_SPLIT != 0
    }

    #[inline]
    pub fn left_sibling(&self) -> Option<BlockNumber> {
        Some(self.opaque.btpo_prev.get()).filter(|&block| block != 0)
    }

    #[inline]
    pub fn right_sibling(&self) -> Option<BlockNumber> {
        Some(self.opaque.btpo_next.get()).filter(|&block| block != 0)
    }

    /// Returns the upper bound of the page's keys. The rightmost page of a level has none, and
    /// neither has a deleted page.
    #[inline]
    pub fn high_key(&self) -> Result<Option<Pivot<'a>>, IndexPageError> {
        let has_one = self.right_sibling().is_some() && self.role != Role::Deleted;
        has_one.then(|| self.pivot(1)).transpose()
    }

    /// Returns the numbers of the line pointers from `P_FIRSTDATAKEY` on, which leaves out the high
    /// key. They hold a leaf's entries, or an internal page's pivots.
    #[inline]
    pub fn data_items(&self) -> Range<u16> {
        let first = 1 + u16::from(self.right_sibling().is_some());
        let count = if self.role == Role::Deleted { 0 } else { self.page.line_pointers().len() };
        first..first.max(count as u16 + 1)
    }

    /// Returns item `number` of a leaf.
    #[inline]
    pub fn entry(&self, number: u16) -> Result<Entry<'a>, IndexPageError> {
        Entry::parse(IndexTuple::at(self.page, number)?).ok_or(IndexPageError::Tuple(number))
    }

    /// Whether item `number` is marked `LP_DEAD`, which means that no transaction can see any of
    /// its rows.
    #[inline]
    pub fn is_dead(&self, number: u16) -> bool {
        self.page.line_pointer(number).is_some_and(|pointer| pointer.is_dead())
    }

    /// Returns item `number` as a pivot. The first data item of an internal page is minus infinity.
    #[inline]
    pub fn pivot(&self, number: u16) -> Result<Pivot<'a>, IndexPageError> {
        Pivot::parse(IndexTuple::at(self.page, number)?).ok_or(IndexPageError::Tuple(number))
    }
}
