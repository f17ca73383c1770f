//! Applies B-tree records, as `btree_redo` does. The layouts are in `access/nbtxlog.h`.

use std::mem::offset_of;

use pagefile::format::btree::{
    BTP_DELETED, BTP_HALF_DEAD, BTP_HAS_FULLXID, BTP_HAS_GARBAGE, BTP_INCOMPLETE_SPLIT, BTP_LEAF,
    BTP_META, BTP_ROOT, BtreeMetaData, BtreeOpaque, INDEX_ALT_TID_MASK, LeafTuple, MAGIC, P_NONE,
    downlink_mut,
};
use pagefile::format::index_tuple::{HEADER_SIZE, IndexTuple, TID_SIZE, encode_header};
use pagefile::format::page::align;
use pagefile::{BlockNumber, Tid};
use zerocopy::{FromZeros, IntoBytes};

use super::page::{PageMut, take_tuple, view};
use crate::fields::{FieldAccess, FieldReader, RecordError, Result, TOO_SHORT, ensure, u16s};
use crate::record::{BlockChange, UNKNOWN_CHANGE};

const INSERT_LEAF: u8 = 0x00;
const INSERT_UPPER: u8 = 0x10;
const INSERT_META: u8 = 0x20;
const SPLIT_LEFT: u8 = 0x30;
const SPLIT_RIGHT: u8 = 0x40;
const INSERT_IN_POSTING: u8 = 0x50;
const DEDUPLICATE: u8 = 0x60;
const DELETE: u8 = 0x70;
const UNLINK: u8 = 0x80;
const UNLINK_META: u8 = 0x90;
const NEW_ROOT: u8 = 0xA0;
const MARK_HALF_DEAD: u8 = 0xB0;
const VACUUM: u8 = 0xC0;
const META_CLEANUP: u8 = 0xE0;

pub(super) fn redo(change: &BlockChange<'_>, page: &mut PageMut<'_>) -> Result<()> {
    let main = change.main;
    match (change.info, change.id) {
        (INSERT_LEAF | INSERT_UPPER | INSERT_META, 0) => page.insert(main.u16_at(0)?, change.data),
        (INSERT_IN_POSTING, 0) => insert_in_posting(change, page),
        // This block is the child page whose split the record completes.
        (INSERT_UPPER | INSERT_META | NEW_ROOT, 1) | (SPLIT_LEFT | SPLIT_RIGHT, 3) => {
            clear_flag(page, BTP_INCOMPLETE_SPLIT)
        }
        (INSERT_META | NEW_ROOT, 2) | (UNLINK_META, 4) | (META_CLEANUP, 0) => {
            metapage(change.data, page)
        }

        (SPLIT_LEFT | SPLIT_RIGHT, 0) => split_left_half(change, page),
        (SPLIT_LEFT | SPLIT_RIGHT, 1) => {
            let siblings = [change.required_block(0)?, change.other_block(2).unwrap_or(P_NONE)];
            let level = main.u32_at(0)?;
            init(page, siblings, level, leaf_flag(level));
            fill(page, change.data)
        }
        (SPLIT_LEFT | SPLIT_RIGHT, 2) => set_left_sibling(page, change.required_block(1)?),
        (NEW_ROOT, 0) => {
            let level = main.u32_at(4)?;
            init(page, [P_NONE; 2], level, BTP_ROOT | leaf_flag(level));
            fill(page, change.data)
        }

        (DEDUPLICATE, 0) => deduplicate(change, page),
        (DELETE | VACUUM, 0) => delete_items(change, page),

        (MARK_HALF_DEAD, 0) => half_dead_leaf(main.bytes_from(8)?, page),
        (MARK_HALF_DEAD, 1) => remove_downlink(main.u16_at(0)?, page),
        (UNLINK | UNLINK_META, 0) => deleted_page(main, page),
        (UNLINK | UNLINK_META, 1) => {
            let next = main.u32_at(4)?;
            opaque(page).map(|it| it.btpo_next.set(next))
        }
        (UNLINK | UNLINK_META, 2) => set_left_sibling(page, main.u32_at(0)?),
        (UNLINK | UNLINK_META, 3) => {
            let links_at = if page.rules.format.btree_full_xids { 24 } else { 8 };
            half_dead_leaf(main.bytes_from(links_at)?, page)
        }
        _ => Err(UNKNOWN_CHANGE),
    }
}

fn leaf_flag(level: u32) -> u16 {
    if level == 0 { BTP_LEAF } else { 0 }
}

fn init(page: &mut PageMut<'_>, siblings: [BlockNumber; 2], level: u32, flags: u16) {
    let ([btpo_prev, btpo_next], btpo_cycleid) = (siblings.map(Into::into), 0.into());
    let (btpo_level, btpo_flags) = (level.into(), flags.into());
    page.init(
        BtreeOpaque { btpo_prev, btpo_next, btpo_level, btpo_flags, btpo_cycleid }.as_bytes(),
    );
}

fn opaque<'p>(page: &'p mut PageMut<'_>) -> Result<&'p mut BtreeOpaque> {
    view(page.special())
}

fn clear_flag(page: &mut PageMut<'_>, flag: u16) -> Result<()> {
    opaque(page).map(|it| it.btpo_flags &= !flag)
}

fn set_left_sibling(page: &mut PageMut<'_>, block: BlockNumber) -> Result<()> {
    opaque(page).map(|it| it.btpo_prev.set(block))
}

/// Adds tuples that were logged in their physical order, in which the last item comes first.
/// Follows `_bt_restore_page`.
fn fill(page: &mut PageMut<'_>, data: &[u8]) -> Result<()> {
    let (mut data, mut tuples) = (FieldReader(data), Vec::with_capacity(data.len() / 16));
    while !data.0.is_empty() {
        tuples.push(take_tuple(&mut data)?);
    }
    tuples.into_iter().rev().try_for_each(|tuple| page.push(tuple))
}

fn insert_in_posting(change: &BlockChange<'_>, page: &mut PageMut<'_>) -> Result<()> {
    let number = change.main.u16_at(0)?;
    let mut tuple = change.data.bytes_from(2)?.to_vec();
    swap_tid(page.item_mut(number.wrapping_sub(1))?, change.data.u16_at(0)?, &mut tuple)?;
    page.insert(number, &tuple)
}

/// Rebuilds the left page of a split, as `btree_xlog_split` does. The page keeps the items before
/// the split point. The record has only the new high key, and the new item if that item goes to the
/// left page or splits a posting list.
fn split_left_half(change: &BlockChange<'_>, page: &mut PageMut<'_>) -> Result<()> {
    let (main, mut data) = (change.main, FieldReader(change.data));
    let (level, first_right, new_number) = (main.u32_at(0)?, main.u16_at(4)?, main.u16_at(6)?);
    let has_posting_lists = page.rules.format.btree_posting_lists;
    let posting_position = if has_posting_lists { main.u16_at(8)? } else { 0 };
    let goes_left = change.info == SPLIT_LEFT;

    let mut new_tuple = Vec::new();
    if goes_left || posting_position != 0 {
        new_tuple.extend(take_tuple(&mut data)?);
    }
    if posting_position != 0 {
        let posting = page.item_mut(new_number.wrapping_sub(1))?;
        swap_tid(posting, posting_position, &mut new_tuple)?;
    }
    let (high_key, first) = (take_tuple(&mut data)?, opaque(page)?.first_data_item());
    page.rebuild(|old, left| {
        left.push(high_key)?;
        for number in first..=first_right {
            if goes_left && number == new_number {
                left.push(&new_tuple)?;
            }
            if number < first_right {
                left.push(old.item(number)?)?;
            }
        }
        Ok(())
    })?;
    let opaque = opaque(page)?;
    opaque.btpo_next.set(change.required_block(1)?);
    opaque.btpo_flags.set(BTP_INCOMPLETE_SPLIT | leaf_flag(level));
    opaque.btpo_cycleid.set(0);
    Ok(())
}

/// Follows `btree_xlog_dedup`. The record lists the runs of items to merge, so no keys need to be
/// compared.
fn deduplicate(change: &BlockChange<'_>, page: &mut PageMut<'_>) -> Result<()> {
    let runs = FieldReader(change.data).items(change.main.u16_at(0)?, 4)?;
    page.rebuild(|old, new| {
        let (mut next, mut tids) = (1, Vec::new());
        for run in runs.chunks(4) {
            let (first, count) = (run.u16_at(0)?, run.u16_at(2)?);
            ensure(first >= next && count > 0, "its runs of items overlap")?;
            (next..first).try_for_each(|number| new.push(old.item(number)?))?;
            next = first.saturating_add(count);
            tids.clear();
            for number in first..next {
                tids.extend_from_slice(leaf_tuple(old.item(number)?)?.raw_tids());
            }
            new.push(&posting_tuple(leaf_tuple(old.item(first)?)?, &tids)?)?;
        }
        (next..=old.count()).try_for_each(|number| new.push(old.item(number)?))
    })?;
    clear_flag(page, BTP_HAS_GARBAGE)
}

/// Removes whole items, and single TIDs from posting lists. Follows `btree_xlog_vacuum` and
/// `btree_xlog_delete`.
fn delete_items(change: &BlockChange<'_>, page: &mut PageMut<'_>) -> Result<()> {
    let (main, mut data) = (change.main, FieldReader(change.data));
    let mut two_lists = |counts_at: usize| -> Result<_> {
        let deleted = data.items(main.u16_at(counts_at)?, 2)?;
        Ok((deleted, data.items(main.u16_at(counts_at + 2)?, 2)?))
    };
    let (deleted, shortened) = match change.info {
        VACUUM if page.rules.format.btree_posting_lists => two_lists(0)?,
        DELETE if page.rules.format.btree_full_xids => two_lists(4)?,
        // Before PostgreSQL 13, a delete record has its list in the main data.
        DELETE if !page.rules.format.btree_posting_lists => (main.bytes_from(8)?, &[][..]),
        _ => (change.data, &[][..]),
    };
    for number in u16s(shortened) {
        let count = data.u16()?;
        let tuple = without_tids(page.item(number)?, data.items(count, 2)?)?;
        page.replace(number, &tuple)?;
    }
    page.remove_all(deleted)?;
    if change.info == VACUUM && page.rules.format.btree_vacuum_clears_cycle_id {
        opaque(page)?.btpo_cycleid.set(0);
    }
    clear_flag(page, BTP_HAS_GARBAGE)
}

/// The right sibling takes over the key range of the deleted child. Item `number` gets the downlink
/// of the next item, and the next item is removed. Follows `btree_xlog_mark_page_halfdead`.
fn remove_downlink(number: u16, page: &mut PageMut<'_>) -> Result<()> {
    let next = number.wrapping_add(1);
    let downlink = *downlink_mut(page.item_mut(next)?).ok_or(TOO_SHORT)?;
    *downlink_mut(page.item_mut(number)?).ok_or(TOO_SHORT)? = downlink;
    page.remove(next)
}

/// `links` holds three block numbers: the leaf's left sibling, its right sibling, and the top of
/// the subtree that is being deleted.
fn half_dead_leaf(links: &[u8], page: &mut PageMut<'_>) -> Result<()> {
    init(page, [links.u32_at(0)?, links.u32_at(4)?], 0, BTP_HALF_DEAD | BTP_LEAF);
    // The high key has no columns, and links to the top of the subtree.
    let top = Tid { block: links.u32_at(8)?, offset: 0 };
    page.push(&encode_header(top, HEADER_SIZE as u16 | INDEX_ALT_TID_MASK))
}

fn deleted_page(main: &[u8], page: &mut PageMut<'_>) -> Result<()> {
    let siblings = [main.u32_at(0)?, main.u32_at(4)?];
    if !page.rules.format.btree_full_xids {
        // Before PostgreSQL 14, the transaction ID is stored in the field for the level.
        init(page, siblings, main.u32_at(20)?, BTP_DELETED);
        return Ok(());
    }
    let level = main.u32_at(8)?;
    init(page, siblings, level, BTP_DELETED | BTP_HAS_FULLXID | leaf_flag(level));
    page.reserve_contents(8)?.put(0, main.bytes_at(16, 8)?)
}

/// Builds `BTMetaPageData` from `xl_btree_metadata`, which has the same first six fields. Follows
/// `_bt_restore_meta`.
fn metapage(logged: &[u8], page: &mut PageMut<'_>) -> Result<()> {
    let (mut meta, mut logged) = (BtreeMetaData::new_zeroed(), FieldReader(logged));
    meta.btm_magic.set(MAGIC);
    meta.as_mut_bytes().put(offset_of!(BtreeMetaData, btm_version), logged.take(24)?)?;
    let format = page.rules.format;
    let heap_tuples = if format.btree_full_xids { -1.0 } else { f64::from_bits(logged.u64()?) };
    meta.btm_last_cleanup_num_heap_tuples.set(heap_tuples);
    let mut size = offset_of!(BtreeMetaData, btm_allequalimage);
    if format.btree_posting_lists {
        (meta.btm_allequalimage, size) = (logged.u8()?, size_of::<BtreeMetaData>());
    }
    init(page, [P_NONE; 2], 0, BTP_META);
    page.reserve_contents(align(size))?.put(0, &meta.as_bytes()[..size])
}

fn leaf_tuple(item: &[u8]) -> Result<LeafTuple<'_>> {
    let tuple = IndexTuple::parse(item).and_then(LeafTuple::parse);
    tuple.ok_or(RecordError("it refers to an item that is not a valid leaf tuple"))
}

fn posting_tuple(key: LeafTuple<'_>, tids: &[[u8; TID_SIZE]]) -> Result<Vec<u8>> {
    ensure(!tids.is_empty(), "it leaves a posting list without TIDs")?;
    key.encode_with(tids).ok_or(RecordError("its posting list is too long"))
}

/// Returns `tuple` without the TIDs at these positions, which must be in ascending order.
fn without_tids(tuple: &[u8], positions: &[u8]) -> Result<Vec<u8>> {
    let old = leaf_tuple(tuple)?;
    let (mut removed, mut all) = (u16s(positions).peekable(), 0..);
    let mut tids = old.raw_tids().to_vec();
    tids.retain(|_| all.next().is_some_and(|it| removed.next_if_eq(&it).is_none()));
    ensure(removed.next().is_none(), "it refers to a TID that the posting list does not have")?;
    posting_tuple(old, &tids)
}

/// Inserts the TID of `new_tuple` at `position` in a posting list, and moves the last TID of the
/// list to `new_tuple`. Neither tuple changes its size. Follows `_bt_swap_posting`.
fn swap_tid(posting: &mut [u8], position: u16, new_tuple: &mut [u8]) -> Result<()> {
    let old = leaf_tuple(posting)?;
    let (key, tids) = (old.base().bytes(), old.raw_tids().as_flattened());
    let (start, end) = (key.len() + usize::from(position) * TID_SIZE, key.len() + tids.len());
    let outside = RecordError("it refers to a position outside the posting list");
    let tail = posting.get_mut(start..end).filter(|tail| !tail.is_empty()).ok_or(outside)?;
    tail.rotate_right(TID_SIZE);
    let last: [u8; TID_SIZE] = tail.array_at(0)?;
    tail.put(0, new_tuple.bytes_at(0, TID_SIZE)?)?;
    new_tuple.put(0, &last)
}
