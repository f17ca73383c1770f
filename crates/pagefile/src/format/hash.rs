//! The pages of a hash index of version 4 (PostgreSQL 10 and later), as in `access/hash.h`.

use zerocopy::little_endian::{F64, U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::index_page::{AccessMethod, IndexPageError, metadata, special};
use super::index_tuple::{INDEX_AM_RESERVED_BIT, IndexTuple};
use crate::{BlockNumber, Page};

/// The first word of the metapage's data.
pub const MAGIC: u32 = 0x644_0640;
/// The only version that is supported.
pub const VERSION: u32 = 4;
/// The last two bytes of every page.
pub const PAGE_ID: u16 = 0xFF80;

/// The bucket is the new half of a split that has not yet copied all its entries.
pub const LH_BUCKET_BEING_POPULATED: u16 = 0x10;
/// The bucket is the old half of such a split.
pub const LH_BUCKET_BEING_SPLIT: u16 = 0x20;
/// The bucket still has entries that a split has copied to another bucket.
pub const LH_BUCKET_NEEDS_SPLIT_CLEANUP: u16 = 0x40;
/// The page may have items that are marked dead.
pub const LH_PAGE_HAS_DEAD_TUPLES: u16 = 0x80;
const LH_PAGE_TYPE: u16 = 0x0F;

/// A bit of `t_info`, which marks the copy that a split made of an entry.
pub const INDEX_MOVED_BY_SPLIT_MASK: u16 = INDEX_AM_RESERVED_BIT;

/// The kind of a page. The numbers are the low bits of `hasho_flag`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HashRole {
    /// A freed overflow page.
    Unused = 0,
    /// A later page of a bucket's chain.
    Overflow = 1,
    /// The primary page of a bucket.
    Bucket = 2,
    /// A page that records which overflow pages are in use.
    Bitmap = 4,
    /// The metapage.
    Meta = 8,
}

impl HashRole {
    /// Whether such a page has entries.
    #[inline]
    pub fn has_entries(self) -> bool {
        matches!(self, Self::Bucket | Self::Overflow)
    }
}

/// `HashPageOpaqueData`. In a bucket's primary page, `hasho_prevblkno` is the number of the highest
/// bucket at the time when this bucket was last split.
#[derive(
    Clone, Copy, Debug, PartialEq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned,
)]
#[repr(C)]
#[expect(missing_docs, reason = "the fields have PostgreSQL's names")]
pub struct HashOpaque {
    pub hasho_prevblkno: U32,
    pub hasho_nextblkno: U32,
    pub hasho_bucket: U32,
    pub hasho_flag: U16,
    pub hasho_page_id: U16,
}

/// `HashMetaPageData`, without the list of bitmap pages that follows it. For each split point,
/// `hashm_spares` has the number of overflow and bitmap pages that were allocated before the next.
#[derive(
    Clone, Copy, Debug, PartialEq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned,
)]
#[repr(C)]
#[expect(missing_docs, reason = "the fields have PostgreSQL's names")]
pub struct HashMetaData {
    pub hashm_magic: U32,
    pub hashm_version: U32,
    pub hashm_ntuples: F64,
    pub hashm_ffactor: U16,
    pub hashm_bsize: U16,
    pub hashm_bmsize: U16,
    pub hashm_bmshift: U16,
    pub hashm_maxbucket: U32,
    pub hashm_highmask: U32,
    pub hashm_lowmask: U32,
    pub hashm_ovflpoint: U32,
    pub hashm_firstfree: U32,
    pub hashm_nmaps: U32,
    pub hashm_procid: U32,
    pub hashm_spares: [U32; 98],
}

const _: () = assert!(size_of::<HashOpaque>() == 16 && size_of::<HashMetaData>() == 444);

impl HashOpaque {
    /// Returns the special space and the role of a page.
    ///
    /// # Errors
    /// If the page is not a hash page, or has invalid flags.
    #[inline]
    pub fn of(page: Page<'_>) -> Result<(&Self, HashRole), IndexPageError> {
        use HashRole::{Bitmap, Bucket, Meta, Overflow, Unused};
        let opaque = special(page, AccessMethod::Hash, |it: &Self| it.hasho_page_id == PAGE_ID)?;
        let flags = opaque.hasho_flag.get();
        let mut roles = [Bucket, Overflow, Unused, Bitmap, Meta].into_iter();
        let role = roles.find(|&role| role as u16 == flags & LH_PAGE_TYPE);
        Ok((opaque, role.ok_or(IndexPageError::Flags(flags))?))
    }
}

impl HashMetaData {
    /// Returns the data of block 0. Its fields are not checked.
    ///
    /// # Errors
    /// If the page is not the metapage of a hash index.
    pub fn of(page: Page<'_>) -> Result<&Self, IndexPageError> {
        metadata(page, !page.is_new() && HashOpaque::of(page)?.1 == HashRole::Meta)
    }
}

/// Returns the hash code of an entry, or `None` if the tuple is too short.
#[inline]
pub fn hash_code(tuple: IndexTuple<'_>) -> Option<u32> {
    tuple.data().first_chunk().copied().map(u32::from_le_bytes)
}

/// The positions of the buckets and of the bitmap pages, according to the metapage.
#[derive(Clone, Debug)]
pub struct BucketDirectory {
    /// The number of the highest bucket.
    pub max_bucket: u32,
    /// The blocks of the bitmap pages.
    pub bitmaps: Vec<BlockNumber>,
    spares: Vec<U32>,
}

impl BucketDirectory {
    /// Decodes block 0.
    ///
    /// # Errors
    /// If the page is not a metapage, or its counts are impossible.
    pub fn parse(page: Page<'_>) -> Result<Self, IndexPageError> {
        let raw = HashMetaData::of(page)?;
        let (max_bucket, bitmap_count) = (raw.hashm_maxbucket.get(), raw.hashm_nmaps.get());
        let impossible = |name, value| IndexPageError::MetapageField { name, value };
        let spares = raw.hashm_spares.get(..=raw.hashm_ovflpoint.get() as usize);
        let spares = spares
            .filter(|it| u64::from(max_bucket) < buckets_at(it.len() as u32 - 1))
            .ok_or(impossible("highest bucket", max_bucket))?;
        let (listed, _) = page.contents()[size_of::<HashMetaData>()..].as_chunks();
        let bitmaps = listed.get(..bitmap_count as usize);
        let bitmaps = bitmaps.ok_or(impossible("number of bitmap pages", bitmap_count))?;
        Ok(Self {
            max_bucket,
            bitmaps: bitmaps.iter().copied().map(u32::from_le_bytes).collect(),
            spares: spares.to_vec(),
        })
    }

    /// Returns each bucket with its block. Follows `BUCKET_TO_BLKNO`.
    pub fn buckets(&self) -> impl Iterator<Item = (u32, BlockNumber)> {
        let mut split_point = 0;
        (0..=self.max_bucket).map(move |bucket| {
            split_point += u32::from(u64::from(bucket) == buckets_at(split_point));
            let spares = split_point.checked_sub(1).map_or(0, |it| self.spares[it as usize].get());
            (bucket, bucket.saturating_add(spares).saturating_add(1))
        })
    }
}

/// Returns the number of buckets that have blocks at a split point, which must be below 98. Up to
/// 512 buckets, each split point doubles the number. After that, it takes four equal steps to
/// double. Follows `_hash_get_totalbuckets`.
pub fn buckets_at(split_point: u32) -> u64 {
    match split_point.checked_sub(9) {
        None => 1 << split_point,
        Some(steps) => (128 << (steps / 4)) * u64::from(4 + steps % 4),
    }
}

/// Returns the first split point that has blocks for `buckets` buckets, as `_hash_init_metabuffer`
/// chooses it. A new index has at least 2 and at most 2³⁰ buckets.
pub fn split_point_for(buckets: u64) -> u32 {
    (1..).take_while(|&it| buckets_at(it) < buckets.min(1 << 30)).count() as u32 + 1
}
