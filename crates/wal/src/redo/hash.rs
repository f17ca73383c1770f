//! Applies hash index records, as `hash_redo` does. The layouts are in `access/hash_xlog.h`.

use pagefile::format::hash::{
    HashMetaData, HashOpaque, HashRole, LH_BUCKET_NEEDS_SPLIT_CLEANUP, LH_PAGE_HAS_DEAD_TUPLES,
    MAGIC, PAGE_ID, VERSION, buckets_at, split_point_for,
};
use pagefile::format::index_page::NO_BLOCK;
use pagefile::format::page::align;
use pagefile::{BlockNumber, PAGE_HEADER_SIZE};
use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, IntoBytes};

use super::page::{PageMut, take_tuple};
use crate::fields::{FieldAccess, FieldReader, Result, TOO_SHORT, u16s};
use crate::record::{BlockChange, UNKNOWN_CHANGE};

const INIT_META: u8 = 0x00;
const INIT_BITMAP: u8 = 0x10;
const INSERT: u8 = 0x20;
const ADD_OVERFLOW: u8 = 0x30;
const SPLIT_ALLOCATE: u8 = 0x40;
const SPLIT_COMPLETE: u8 = 0x60;
const MOVE_CONTENTS: u8 = 0x70;
const SQUEEZE: u8 = 0x80;
const DELETE: u8 = 0x90;
const SPLIT_CLEANUP: u8 = 0xA0;
const UPDATE_META: u8 = 0xB0;
const VACUUM_ONE_PAGE: u8 = 0xC0;

/// `InvalidBucket`.
const NO_BUCKET: u32 = u32::MAX;

pub(super) fn redo(change: &BlockChange<'_>, page: &mut PageMut<'_>) -> Result<()> {
    let (main, data) = (change.main, change.data);
    match (change.info, change.id) {
        // The record refers to the bucket's primary page only so that a standby locks that page.
        (MOVE_CONTENTS | SQUEEZE | DELETE, 0) => page.keeps_lsn = true,

        (INIT_META, 0) => init_metapage(main, page)?,
        (INIT_BITMAP, 0) | (ADD_OVERFLOW, 3) => {
            init(page, NO_BLOCK, NO_BUCKET, HashRole::Bitmap as u16);
            page.reserve_contents(main.u16_at(0)?.into())?.fill(0xFF);
        }
        (INIT_BITMAP, 1) => {
            // The first bitmap follows the metapage and the buckets.
            let block = meta(page)?.hashm_maxbucket.get().wrapping_add(2);
            add_bitmap(page, block)?;
        }

        (INSERT, 0) => page.insert(main.u16_at(0)?, data)?,
        (INSERT, 1) => meta(page)?.hashm_ntuples += 1.0,
        (UPDATE_META, 0) => meta(page)?.hashm_ntuples = main.array_at(0)?.into(),

        (ADD_OVERFLOW, 0) => {
            init(page, change.required_block(1)?, data.u32_at(0)?, HashRole::Overflow as u16);
        }
        (ADD_OVERFLOW, 1) => opaque(page)?.hasho_nextblkno.set(change.required_block(0)?),
        (ADD_OVERFLOW, 2) => set_bit(page.contents(), data.u32_at(0)?, true)?,
        (ADD_OVERFLOW, 4) => count_overflow_page(change, page)?,

        (SPLIT_ALLOCATE, 0) => {
            // In a bucket's primary page, `hasho_prevblkno` holds the highest bucket number.
            opaque(page)?.hasho_prevblkno.set(main.u32_at(0)?);
            opaque(page)?.hasho_flag.set(main.u16_at(4)?);
        }
        (SPLIT_ALLOCATE, 1) => init(page, main.u32_at(0)?, main.u32_at(0)?, main.u16_at(6)?),
        (SPLIT_ALLOCATE, 2) => count_new_bucket(change, meta(page)?)?,
        (SPLIT_COMPLETE, id @ 0..=1) => {
            opaque(page)?.hasho_flag.set(main.u16_at(2 * usize::from(id))?);
        }
        (SPLIT_CLEANUP, 0) => opaque(page)?.hasho_flag &= !LH_BUCKET_NEEDS_SPLIT_CLEANUP,

        (MOVE_CONTENTS, 1) => insert_moved(page, main.u16_at(0)?, data)?,
        (MOVE_CONTENTS, 2) => page.remove_all(data)?,

        (SQUEEZE, 1) => {
            let (count, precedes_freed_page) = (main.u16_at(8)?, main.u8_at(11)? != 0);
            insert_moved(page, count, data)?;
            if precedes_freed_page {
                opaque(page)?.hasho_nextblkno.set(main.u32_at(4)?);
            }
            let is_changed = count > 0 || precedes_freed_page;
            page.keeps_lsn = !is_changed && !page.rules.format.hash_squeeze_always_sets_lsn;
        }
        (SQUEEZE, 2) => init(page, NO_BLOCK, NO_BUCKET, HashRole::Unused as u16),
        (SQUEEZE, 3) => opaque(page)?.hasho_nextblkno.set(main.u32_at(4)?),
        (SQUEEZE, 4) => opaque(page)?.hasho_prevblkno.set(main.u32_at(0)?),
        (SQUEEZE, 5) => set_bit(page.contents(), data.u32_at(0)?, false)?,
        (SQUEEZE, 6) => meta(page)?.hashm_firstfree.set(data.u32_at(0)?),

        (DELETE, 1) => {
            page.remove_all(data)?;
            if main.u8_at(0)? != 0 {
                opaque(page)?.hasho_flag &= !LH_PAGE_HAS_DEAD_TUPLES;
            }
        }
        // The count had 32 bits before PostgreSQL 16. Its low 16 bits have the same offset in all
        // versions.
        (VACUUM_ONE_PAGE, 0) => {
            page.remove_all(FieldReader(main.bytes_from(8)?).items(main.u16_at(4)?, 2)?)?;
            opaque(page)?.hasho_flag &= !LH_PAGE_HAS_DEAD_TUPLES;
        }
        (VACUUM_ONE_PAGE, 1) => meta(page)?.hashm_ntuples -= f64::from(main.u16_at(4)?),
        _ => return Err(UNKNOWN_CHANGE),
    }
    Ok(())
}

fn init(page: &mut PageMut<'_>, previous: BlockNumber, bucket: u32, flags: u16) {
    let opaque = HashOpaque {
        hasho_prevblkno: previous.into(),
        hasho_nextblkno: NO_BLOCK.into(),
        hasho_bucket: bucket.into(),
        hasho_flag: flags.into(),
        hasho_page_id: PAGE_ID.into(),
    };
    page.init(opaque.as_bytes());
}

fn opaque<'p>(page: &'p mut PageMut<'_>) -> Result<&'p mut HashOpaque> {
    Ok(HashOpaque::mut_from_prefix(page.special()).or(Err(TOO_SHORT))?.0)
}

fn meta<'p>(page: &'p mut PageMut<'_>) -> Result<&'p mut HashMetaData> {
    Ok(HashMetaData::mut_from_prefix(page.contents()).or(Err(TOO_SHORT))?.0)
}

/// Inserts tuples that were moved from another page. `data` holds their new item numbers, followed
/// by the tuples.
fn insert_moved(page: &mut PageMut<'_>, count: u16, data: &[u8]) -> Result<()> {
    let mut data = FieldReader(data);
    u16s(data.items(count, 2)?).try_for_each(|number| page.insert(number, take_tuple(&mut data)?))
}

fn set_bit(bitmap: &mut [u8], bit: u32, on: bool) -> Result<()> {
    let (at, mask) = (bit as usize / 8, 1 << (bit % 8));
    let byte = bitmap.u8_at(at)?;
    bitmap.put(at, &[if on { byte | mask } else { byte & !mask }])
}

/// Adds 1 to a field, and returns its old value.
fn increment(field: &mut U32) -> u32 {
    let old = field.get();
    field.set(old.wrapping_add(1));
    old
}

/// Returns the number of spare pages of the current split point.
fn spares(meta: &mut HashMetaData) -> Result<&mut U32> {
    meta.hashm_spares.get_mut(meta.hashm_ovflpoint.get() as usize).ok_or(TOO_SHORT)
}

fn add_bitmap(page: &mut PageMut<'_>, block: BlockNumber) -> Result<()> {
    let index = increment(&mut meta(page)?.hashm_nmaps) as usize;
    page.contents()[size_of::<HashMetaData>()..].put(index.saturating_mul(4), &block.to_le_bytes())
}

/// Updates the metapage for a new overflow page. Unless the page was reused, it counts as a spare
/// page of the current split point, and so does a new bitmap page.
fn count_overflow_page(change: &BlockChange<'_>, page: &mut PageMut<'_>) -> Result<()> {
    meta(page)?.hashm_firstfree.set(change.data.u32_at(0)?);
    let was_reused = change.main.u8_at(2)? != 0;
    if !was_reused {
        increment(spares(meta(page)?)?);
        if let Some(bitmap) = change.other_block(3) {
            add_bitmap(page, bitmap)?;
            increment(spares(meta(page)?)?);
        }
    }
    Ok(())
}

fn count_new_bucket(change: &BlockChange<'_>, meta: &mut HashMetaData) -> Result<()> {
    const HAS_MASKS: u8 = 1;
    const HAS_SPLIT_POINT: u8 = 2;
    let (flags, mut data) = (change.main.u8_at(8)?, FieldReader(change.data));
    meta.hashm_maxbucket.set(change.main.u32_at(0)?);
    if flags & HAS_MASKS != 0 {
        meta.hashm_lowmask.set(data.u32()?);
        meta.hashm_highmask.set(data.u32()?);
    }
    if flags & HAS_SPLIT_POINT != 0 {
        meta.hashm_ovflpoint.set(data.u32()?);
        spares(meta)?.set(data.u32()?);
    }
    Ok(())
}

/// The record has only the expected number of tuples, the hash function and the fill factor. The
/// other fields are computed from these, as in `_hash_init_metabuffer`.
fn init_metapage(main: &[u8], page: &mut PageMut<'_>) -> Result<()> {
    let (tuples, fill_factor) = (f64::from_bits(main.u64_at(0)?), main.u16_at(12)?);
    let split_point = split_point_for((tuples / f64::from(fill_factor)) as u64);
    let buckets = buckets_at(split_point) as u32;
    let high_mask = (buckets + 1).next_power_of_two() - 1;
    let bucket_size = (page.size() - PAGE_HEADER_SIZE - size_of::<HashOpaque>()) as u16;
    let max_bitmaps = (page.size() / 8).min(1024);

    init(page, NO_BLOCK, NO_BUCKET, HashRole::Meta as u16);
    page.reserve_contents(align(size_of::<HashMetaData>() + 4 * max_bitmaps))?;
    let meta = meta(page)?;
    meta.hashm_magic.set(MAGIC);
    meta.hashm_version.set(VERSION);
    meta.hashm_ffactor.set(fill_factor);
    meta.hashm_bsize.set(bucket_size);
    meta.hashm_bmsize.set(1 << bucket_size.ilog2());
    meta.hashm_bmshift.set(bucket_size.ilog2() as u16 + 3);
    meta.hashm_maxbucket.set(buckets - 1);
    meta.hashm_highmask.set(high_mask);
    meta.hashm_lowmask.set(high_mask >> 1);
    meta.hashm_ovflpoint.set(split_point);
    meta.hashm_procid.set(main.u32_at(8)?);
    // The only spare page is the first bitmap page.
    spares(meta).map(|it| it.set(1))
}
