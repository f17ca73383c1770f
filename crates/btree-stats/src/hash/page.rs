//! The pages of a hash index of version 4 (PostgreSQL 10 and later). The layouts are those of
//! `access/hash.h`.

use pagefile::{BlockNumber, Page};
use zerocopy::little_endian::{F64, U16, U32};
use zerocopy::{FromBytes, Immutable, KnownLayout, Unaligned};

use crate::{AccessMethod, HashLinks, HashMeta, IndexPageError};

pub(crate) const MAGIC: u32 = 0x644_0640;
pub(crate) const PAGE_ID: u16 = 0xFF80;
const VERSION: u32 = 4;

const LH_UNUSED_PAGE: u16 = 0x00;
const LH_OVERFLOW_PAGE: u16 = 0x01;
const LH_BUCKET_PAGE: u16 = 0x02;
const LH_BITMAP_PAGE: u16 = 0x04;
const LH_META_PAGE: u16 = 0x08;
const LH_PAGE_TYPE: u16 = 0x0F;

/// `HashPageOpaqueData`.
#[derive(FromBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct RawOpaque {
    hasho_prevblkno: U32,
    hasho_nextblkno: U32,
    hasho_bucket: U32,
    hasho_flag: U16,
    hasho_page_id: U16,
}

const _: () = assert!(size_of::<RawOpaque>() == 16);

/// `HashMetaPageData`, without its list of bitmap pages.
#[derive(FromBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct RawMeta {
    hashm_magic: U32,
    hashm_version: U32,
    hashm_ntuples: F64,
    hashm_ffactor: U16,
    hashm_bsize: U16,
    hashm_bmsize: U16,
    hashm_bmshift: U16,
    hashm_maxbucket: U32,
    hashm_highmask: U32,
    hashm_lowmask: U32,
    hashm_ovflpoint: U32,
    hashm_firstfree: U32,
    hashm_nmaps: U32,
    hashm_procid: U32,
    hashm_spares: [U32; 98],
}

const _: () = assert!(size_of::<RawMeta>() == 444);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Unused,
    Overflow,
    Bucket,
    Bitmap,
    Meta,
}

#[inline]
fn opaque(page: Page<'_>) -> Result<&RawOpaque, IndexPageError> {
    RawOpaque::ref_from_bytes(page.special())
        .ok()
        .filter(|opaque| opaque.hasho_page_id.get() == PAGE_ID)
        .ok_or(IndexPageError::Foreign(AccessMethod::Hash))
}

fn raw_metapage(page: Page<'_>) -> Result<&RawMeta, IndexPageError> {
    if page.is_new() || role(page)?.0 != Role::Meta {
        return Err(IndexPageError::NoMetapage);
    }
    Ok(RawMeta::ref_from_prefix(page.contents()).map_err(|_| IndexPageError::NoMetapage)?.0)
}

/// Returns the role and the flags of a page that is not all zeros.
#[inline]
pub(crate) fn role(page: Page<'_>) -> Result<(Role, u16), IndexPageError> {
    let flags = opaque(page)?.hasho_flag.get();
    let role = match flags & LH_PAGE_TYPE {
        LH_UNUSED_PAGE => Role::Unused,
        LH_OVERFLOW_PAGE => Role::Overflow,
        LH_BUCKET_PAGE => Role::Bucket,
        LH_BITMAP_PAGE => Role::Bitmap,
        LH_META_PAGE => Role::Meta,
        _ => return Err(IndexPageError::Flags(flags)),
    };
    Ok((role, flags))
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Metapage {
    pub version: u32,
    /// The number of bytes between a page's header and its special space.
    pub page_capacity: u16,
    /// The last block that has been allocated.
    pub last_block: BlockNumber,
    pub buckets: u64,
}

impl Metapage {
    pub fn parse(page: Page<'_>) -> Result<Self, IndexPageError> {
        let raw = raw_metapage(page)?;
        let (page_capacity, split_point) = (raw.hashm_bsize.get(), raw.hashm_ovflpoint.get());
        match (raw.hashm_magic.get(), raw.hashm_version.get()) {
            (MAGIC, VERSION) => {}
            (MAGIC, version) => return Err(IndexPageError::Version(version)),
            (magic, _) => return Err(IndexPageError::Magic(magic)),
        }
        if usize::from(page_capacity) != page.contents().len() {
            return Err(IndexPageError::MetapageField {
                name: "page size",
                value: page_capacity.into(),
            });
        }
        let spares = raw.hashm_spares.get(split_point as usize);
        let last_block = spares
            .and_then(|spares| (buckets_at(split_point) + u64::from(spares.get())).try_into().ok())
            .ok_or(IndexPageError::MetapageField { name: "split point", value: split_point })?;
        let buckets = u64::from(raw.hashm_maxbucket.get()) + 1;
        Ok(Self { version: VERSION, page_capacity, last_block, buckets })
    }
}

/// The positions of the buckets and of the bitmap pages, according to the metapage.
#[derive(Clone, Debug)]
pub(crate) struct BucketDirectory {
    pub max_bucket: u32,
    pub bitmaps: Vec<BlockNumber>,
    /// `hashm_spares`: for each split point, the number of overflow and bitmap pages that were
    /// allocated before the next split point.
    spares: Vec<u32>,
}

impl BucketDirectory {
    pub fn parse(page: Page<'_>) -> Result<Self, IndexPageError> {
        let raw = raw_metapage(page)?;
        let (max_bucket, bitmap_count) = (raw.hashm_maxbucket.get(), raw.hashm_nmaps.get());
        let impossible = |name, value| IndexPageError::MetapageField { name, value };
        let spares = raw.hashm_spares.get(..=raw.hashm_ovflpoint.get() as usize);
        let spares = spares
            .filter(|it| u64::from(max_bucket) < buckets_at(it.len() as u32 - 1))
            .ok_or(impossible("highest bucket", max_bucket))?;
        let (listed, _) = page.contents()[size_of::<RawMeta>()..].as_chunks();
        let bitmaps = listed.get(..bitmap_count as usize);
        let bitmaps = bitmaps.ok_or(impossible("number of bitmap pages", bitmap_count))?;
        Ok(Self {
            max_bucket,
            bitmaps: bitmaps.iter().copied().map(u32::from_le_bytes).collect(),
            spares: spares.iter().map(|it| it.get()).collect(),
        })
    }

    /// Returns each bucket with its block. Follows `BUCKET_TO_BLKNO`.
    pub fn buckets(&self) -> impl Iterator<Item = (u32, BlockNumber)> {
        let mut split_point = 0;
        (0..=self.max_bucket).map(move |bucket| {
            split_point += u32::from(u64::from(bucket) == buckets_at(split_point));
            let spares = split_point.checked_sub(1).map_or(0, |it| self.spares[it as usize]);
            (bucket, bucket.saturating_add(spares).saturating_add(1))
        })
    }
}

/// Returns the number of buckets that have blocks at a split point, which must be below 98. Up to
/// 512 buckets, each split point doubles the number. After that, it takes four equal steps to
/// double. Follows `_hash_get_totalbuckets`.
pub(crate) fn buckets_at(split_point: u32) -> u64 {
    match split_point.checked_sub(9) {
        None => 1 << split_point,
        Some(steps) => (128 << (steps / 4)) * u64::from(4 + steps % 4),
    }
}

pub(crate) fn inspect_metapage(page: Page<'_>) -> Result<HashMeta, IndexPageError> {
    let raw = raw_metapage(page)?;
    Ok(HashMeta {
        magic: raw.hashm_magic.get(),
        version: raw.hashm_version.get(),
        ntuples: raw.hashm_ntuples.get(),
        ffactor: raw.hashm_ffactor.get(),
        bsize: raw.hashm_bsize.get(),
        maxbucket: raw.hashm_maxbucket.get(),
        ovflpoint: raw.hashm_ovflpoint.get(),
        firstfree: raw.hashm_firstfree.get(),
        nmaps: raw.hashm_nmaps.get(),
    })
}

/// Returns the page's special space, and whether this kind of page has items.
pub(crate) fn inspect(page: Page<'_>) -> Result<(HashLinks, bool), IndexPageError> {
    let raw = opaque(page)?;
    let links = HashLinks {
        hasho_prevblkno: raw.hasho_prevblkno.get(),
        hasho_nextblkno: raw.hasho_nextblkno.get(),
        hasho_bucket: raw.hasho_bucket.get(),
        hasho_flag: raw.hasho_flag.get(),
        hasho_page_id: PAGE_ID,
    };
    Ok((links, matches!(role(page)?.0, Role::Bucket | Role::Overflow)))
}
