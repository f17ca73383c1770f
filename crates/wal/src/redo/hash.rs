//! Applies hash index records, as `hash_redo` does. The layouts are in `access/hash_xlog.h` and
//! `access/hash.h`.

use pagefile::{BlockNumber, PAGE_HEADER_SIZE};

use super::posting::take_tuple;
use super::{Change, PageLsn, PageMut, UNKNOWN_CHANGE};
use crate::fields::{Cursor, Fields, Result, align, u16s};
use crate::format::Format;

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

// The offsets and flags of HashPageOpaqueData.
const PREVIOUS: usize = 0;
const NEXT: usize = 4;
const BUCKET: usize = 8;
const FLAGS: usize = 12;
const PAGE_ID: usize = 14;
const SPECIAL_SIZE: usize = 16;

const UNUSED_PAGE: u16 = 0x00;
const OVERFLOW_PAGE: u16 = 0x01;
const BITMAP_PAGE: u16 = 0x04;
const META_PAGE: u16 = 0x08;
const NEEDS_SPLIT_CLEANUP: u16 = 0x40;
const HAS_DEAD_TUPLES: u16 = 0x80;

/// An invalid block or bucket number.
const NONE: u32 = u32::MAX;

/// The offsets of `HashMetaPageData`.
mod meta {
    pub const MAGIC: usize = 0;
    pub const VERSION: usize = 4;
    pub const TUPLES: usize = 8;
    pub const FILL_FACTOR: usize = 16;
    pub const BUCKET_SIZE: usize = 18;
    pub const BITMAP_SIZE: usize = 20;
    pub const BITMAP_SHIFT: usize = 22;
    pub const MAX_BUCKET: usize = 24;
    pub const HIGH_MASK: usize = 28;
    pub const LOW_MASK: usize = 32;
    pub const SPLIT_POINT: usize = 36;
    pub const FIRST_FREE: usize = 40;
    pub const BITMAP_COUNT: usize = 44;
    pub const FUNCTION: usize = 48;
    pub const SPARES: usize = 52;
    pub const BITMAPS: usize = 444;
}

pub(super) fn redo(
    change: &Change<'_>,
    page: &mut PageMut<'_>,
    format: &Format,
) -> Result<PageLsn> {
    let (main, data) = (change.main, change.data);
    match (change.info, change.id) {
        // The record refers to the bucket's primary page only so that a standby locks that page.
        (MOVE_CONTENTS | SQUEEZE | DELETE, 0) => return Ok(PageLsn::Keep),

        (INIT_META, 0) => init_metapage(main, page),
        (INIT_BITMAP, 0) | (ADD_OVERFLOW, 3) => {
            init(page, NONE, NONE, BITMAP_PAGE)?;
            page.reserve_contents(main.u16_at(0)?.into()).map(|bitmap| bitmap.fill(0xFF))
        }
        (INIT_BITMAP, 1) => {
            // The first bitmap follows the metapage and the buckets.
            let block = page.contents().u32_at(meta::MAX_BUCKET)?.wrapping_add(2);
            add_bitmap(page.contents(), block)
        }

        (INSERT, 0) => page.insert(main.u16_at(0)?, data),
        (INSERT, 1) => add_tuples(page.contents(), 1.0),
        (UPDATE_META, 0) => page.contents().put(meta::TUPLES, main.bytes_at(0, 8)?),

        (ADD_OVERFLOW, 0) => init(page, change.required_block(1)?, data.u32_at(0)?, OVERFLOW_PAGE),
        (ADD_OVERFLOW, 1) => page.special().put_u32(NEXT, change.required_block(0)?),
        (ADD_OVERFLOW, 2) => set_bit(page.contents(), data.u32_at(0)?, true),
        (ADD_OVERFLOW, 4) => count_overflow_page(change, page.contents()),

        (SPLIT_ALLOCATE, 0) => {
            // In a bucket's primary page, `hasho_prevblkno` holds the highest bucket number.
            page.special().put_u32(PREVIOUS, main.u32_at(0)?)?;
            page.special().put_u16(FLAGS, main.u16_at(4)?)
        }
        (SPLIT_ALLOCATE, 1) => init(page, main.u32_at(0)?, main.u32_at(0)?, main.u16_at(6)?),
        (SPLIT_ALLOCATE, 2) => count_new_bucket(change, page.contents()),
        (SPLIT_COMPLETE, id @ 0..=1) => {
            page.special().put_u16(FLAGS, main.u16_at(2 * usize::from(id))?)
        }
        (SPLIT_CLEANUP, 0) => page.special().change_bits(FLAGS, NEEDS_SPLIT_CLEANUP, 0),

        (MOVE_CONTENTS, 1) => insert_moved(page, main.u16_at(0)?, data),
        (MOVE_CONTENTS, 2) => page.remove_all(data),

        (SQUEEZE, 1) => {
            let (count, precedes_freed_page) = (main.u16_at(8)?, main.u8_at(11)? != 0);
            insert_moved(page, count, data)?;
            if precedes_freed_page {
                page.special().put_u32(NEXT, main.u32_at(4)?)?;
            }
            let is_changed = count > 0 || precedes_freed_page;
            return Ok(PageLsn::set_if(is_changed || format.hash_squeeze_always_sets_lsn));
        }
        (SQUEEZE, 2) => init(page, NONE, NONE, UNUSED_PAGE),
        (SQUEEZE, 3) => page.special().put_u32(NEXT, main.u32_at(4)?),
        (SQUEEZE, 4) => page.special().put_u32(PREVIOUS, main.u32_at(0)?),
        (SQUEEZE, 5) => set_bit(page.contents(), data.u32_at(0)?, false),
        (SQUEEZE, 6) => page.contents().put_u32(meta::FIRST_FREE, data.u32_at(0)?),

        (DELETE, 1) => {
            page.remove_all(data)?;
            let cleared = if main.u8_at(0)? != 0 { HAS_DEAD_TUPLES } else { 0 };
            page.special().change_bits(FLAGS, cleared, 0)
        }
        // The count had 32 bits before PostgreSQL 16. Its low 16 bits have the same offset in all
        // versions.
        (VACUUM_ONE_PAGE, 0) => {
            page.remove_all(Cursor(main.bytes_from(8)?).items(main.u16_at(4)?, 2)?)?;
            page.special().change_bits(FLAGS, HAS_DEAD_TUPLES, 0)
        }
        (VACUUM_ONE_PAGE, 1) => add_tuples(page.contents(), -f64::from(main.u16_at(4)?)),
        _ => Err(UNKNOWN_CHANGE),
    }?;
    Ok(PageLsn::Set)
}

fn init(page: &mut PageMut<'_>, previous: BlockNumber, bucket: u32, flags: u16) -> Result<()> {
    const HASH_PAGE_ID: u16 = 0xFF80;
    let mut special = [0; SPECIAL_SIZE];
    special.put_u32(PREVIOUS, previous)?;
    special.put_u32(NEXT, NONE)?;
    special.put_u32(BUCKET, bucket)?;
    special.put_u16(FLAGS, flags)?;
    special.put_u16(PAGE_ID, HASH_PAGE_ID)?;
    page.init(&special);
    Ok(())
}

/// Inserts tuples that were moved from another page. `data` holds their new item numbers, followed
/// by the tuples.
fn insert_moved(page: &mut PageMut<'_>, count: u16, data: &[u8]) -> Result<()> {
    let mut data = Cursor(data);
    u16s(data.items(count, 2)?).try_for_each(|number| page.insert(number, take_tuple(&mut data)?))
}

fn set_bit(bitmap: &mut [u8], bit: u32, on: bool) -> Result<()> {
    let (at, mask) = (bit as usize / 8, 1 << (bit % 8));
    let byte = bitmap.u8_at(at)?;
    bitmap.put(at, &[if on { byte | mask } else { byte & !mask }])
}

/// Adds 1 to a field, and returns its old value.
fn increment(metadata: &mut [u8], at: usize) -> Result<u32> {
    let old = metadata.u32_at(at)?;
    metadata.put_u32(at, old.wrapping_add(1)).map(|()| old)
}

/// The offset of an element of one of the metapage's arrays.
fn element(array: usize, index: u32) -> usize {
    (index as usize).saturating_mul(4).saturating_add(array)
}

fn add_tuples(metadata: &mut [u8], count: f64) -> Result<()> {
    let total = f64::from_bits(metadata.u64_at(meta::TUPLES)?) + count;
    metadata.put(meta::TUPLES, &total.to_le_bytes())
}

fn add_bitmap(metadata: &mut [u8], block: BlockNumber) -> Result<()> {
    let index = increment(metadata, meta::BITMAP_COUNT)?;
    metadata.put_u32(element(meta::BITMAPS, index), block)
}

/// Updates the metapage for a new overflow page. Unless the page was reused, it counts as a spare
/// page of the current split point, and so does a new bitmap page.
fn count_overflow_page(change: &Change<'_>, metadata: &mut [u8]) -> Result<()> {
    metadata.put_u32(meta::FIRST_FREE, change.data.u32_at(0)?)?;
    let was_reused = change.main.u8_at(2)? != 0;
    if !was_reused {
        let spares = element(meta::SPARES, metadata.u32_at(meta::SPLIT_POINT)?);
        increment(metadata, spares)?;
        if let Some(bitmap) = change.other_block(3) {
            add_bitmap(metadata, bitmap)?;
            increment(metadata, spares)?;
        }
    }
    Ok(())
}

fn count_new_bucket(change: &Change<'_>, metadata: &mut [u8]) -> Result<()> {
    const HAS_MASKS: u8 = 1;
    const HAS_SPLIT_POINT: u8 = 2;
    let (flags, mut data) = (change.main.u8_at(8)?, Cursor(change.data));
    metadata.put_u32(meta::MAX_BUCKET, change.main.u32_at(0)?)?;
    if flags & HAS_MASKS != 0 {
        metadata.put_u32(meta::LOW_MASK, data.u32()?)?;
        metadata.put_u32(meta::HIGH_MASK, data.u32()?)?;
    }
    if flags & HAS_SPLIT_POINT != 0 {
        let split_point = data.u32()?;
        metadata.put_u32(meta::SPLIT_POINT, split_point)?;
        metadata.put_u32(element(meta::SPARES, split_point), data.u32()?)?;
    }
    Ok(())
}

/// Returns the first split point that has at least `wanted` buckets, and its number of buckets.
///
/// Up to 512 buckets, each split point doubles the number. After that, each doubling is divided
/// into four equal steps. Compare `_hash_spareindex` and `_hash_get_totalbuckets`.
fn split_point_for(wanted: u32) -> (u32, u32) {
    let (mut split_point, mut buckets) = (1, 2_u32);
    while buckets < wanted.min(1 << 30) {
        buckets += if buckets < 512 { buckets } else { (1 << buckets.ilog2()) / 4 };
        split_point += 1;
    }
    (split_point, buckets)
}

/// The record has only the expected number of tuples, the hash function and the fill factor. The
/// other fields are computed from these, as in `_hash_init_metabuffer`.
fn init_metapage(main: &[u8], page: &mut PageMut<'_>) -> Result<()> {
    const HASH_MAGIC: u32 = 0x644_0640;
    const HASH_VERSION: u32 = 4;
    let (tuples, fill_factor) = (f64::from_bits(main.u64_at(0)?), main.u16_at(12)?);
    let (split_point, buckets) = split_point_for((tuples / f64::from(fill_factor)) as u32);
    let high_mask = (buckets + 1).next_power_of_two() - 1;
    let bucket_size = (page.size() - PAGE_HEADER_SIZE - SPECIAL_SIZE) as u16;
    let max_bitmaps = (page.size() / 8).min(1024);

    init(page, NONE, NONE, META_PAGE)?;
    let metadata = page.reserve_contents(align(meta::BITMAPS + 4 * max_bitmaps))?;
    for (at, value) in [
        (meta::FILL_FACTOR, fill_factor),
        (meta::BUCKET_SIZE, bucket_size),
        (meta::BITMAP_SIZE, 1 << bucket_size.ilog2()),
        (meta::BITMAP_SHIFT, bucket_size.ilog2() as u16 + 3),
    ] {
        metadata.put_u16(at, value)?;
    }
    for (at, value) in [
        (meta::MAGIC, HASH_MAGIC),
        (meta::VERSION, HASH_VERSION),
        (meta::MAX_BUCKET, buckets - 1),
        (meta::HIGH_MASK, high_mask),
        (meta::LOW_MASK, high_mask >> 1),
        (meta::SPLIT_POINT, split_point),
        (meta::FUNCTION, main.u32_at(8)?),
        // The only spare page is the first bitmap page.
        (element(meta::SPARES, split_point), 1),
    ] {
        metadata.put_u32(at, value)?;
    }
    Ok(())
}
