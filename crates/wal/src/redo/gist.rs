//! Applies GiST records, as `gist_redo` does. The layouts are in `access/gistxlog.h`.

use pagefile::format::gist::{
    F_DELETED, F_FOLLOW_RIGHT, F_HAS_GARBAGE, F_LEAF, F_TUPLES_DELETED, GistOpaque, PAGE_ID,
};
use pagefile::format::index_page::NO_BLOCK;
use zerocopy::IntoBytes;
use zerocopy::little_endian::U32;

use super::page::{PageMut, take_tuple, view, with_flag};
use crate::fields::{FieldAccess, FieldReader, Result};
use crate::record::{BlockChange, UNKNOWN_CHANGE};

const UPDATE: u8 = 0x00;
const DELETE: u8 = 0x10;
const SPLIT: u8 = 0x30;
const DELETE_PAGE: u8 = 0x60;

const ROOT: u32 = 0;

/// Whether this block is the left half of an earlier split, whose parent now gets the downlink to
/// the right half. The page stores the record's own LSN, so even its image lacks that change
/// (`gistRedoClearFollowRight`).
#[inline]
pub(super) fn completes_split(info: u8, id: u8) -> bool {
    matches!((info, id), (UPDATE, 1) | (SPLIT, 0))
}

pub(super) fn redo(change: &BlockChange<'_>, page: &mut PageMut<'_>) -> Result<()> {
    let main = change.main;
    match (change.info, change.id) {
        (info, id) if completes_split(info, id) => {
            opaque(page)?.nsn = stored_lsn(change.lsn.0);
            opaque(page)?.flags &= !F_FOLLOW_RIGHT;
        }
        (UPDATE, 0) => update(change, page)?,
        (DELETE, 0) => {
            // The fields before the list depend on the version.
            remove_tuples(page, main.last_bytes(2 * usize::from(main.u16_at(4)?))?)?;
            opaque(page)?.flags &= !F_HAS_GARBAGE;
        }
        (SPLIT, _) => part_of_split(change, page)?,
        (DELETE_PAGE, 0) => {
            opaque(page)?.flags |= F_DELETED;
            // The page keeps the last transaction that could still reach it.
            page.reserve_contents(8)?.put(0, main.bytes_at(0, 8)?)?;
        }
        (DELETE_PAGE, 1) => page.remove(main.u16_at(8)?)?,
        _ => return Err(UNKNOWN_CHANGE),
    }
    Ok(())
}

fn opaque<'p>(page: &'p mut PageMut<'_>) -> Result<&'p mut GistOpaque> {
    view(page.special())
}

/// A page stores the high half of an LSN first.
fn stored_lsn(lsn: u64) -> [U32; 2] {
    [(lsn >> 32) as u32, lsn as u32].map(U32::new)
}

/// Removes some tuples and adds others. Follows `gistRedoPageUpdateRecord`.
fn update(change: &BlockChange<'_>, page: &mut PageMut<'_>) -> Result<()> {
    let (deleted_count, added_count) = (change.main.u16_at(0)?, change.main.u16_at(2)?);
    let mut data = FieldReader(change.data);
    let deleted = data.items(deleted_count, 2)?;
    if (deleted_count, added_count) == (1, 1) {
        return page.replace(deleted.u16_at(0)?, take_tuple(&mut data)?);
    }
    remove_tuples(page, deleted)?;
    page.push_all(data)
}

fn remove_tuples(page: &mut PageMut<'_>, numbers: &[u8]) -> Result<()> {
    let is_leaf = opaque(page)?.flags.get() & F_LEAF != 0;
    if is_leaf && !numbers.is_empty() && page.rules.format.gist_marks_deletions {
        opaque(page)?.flags |= F_TUPLES_DELETED;
    }
    page.remove_all(numbers)
}

/// Builds one of the pages that a split produces. They have the block IDs from 1 on, from left to
/// right. If the root was split, the new root comes first. Follows `gistRedoPageSplitRecord`.
fn part_of_split(change: &BlockChange<'_>, page: &mut PageMut<'_>) -> Result<()> {
    let main = change.main;
    let (was_leaf, is_incomplete) = (main.u8_at(16)? != 0, main.u8_at(20)? != 0);
    let (rightlink, follows_right) = match change.other_block(usize::from(change.id) + 1) {
        _ if change.block == ROOT => (NO_BLOCK, false),
        Some(next) => (next, is_incomplete && change.required_block(1)? != ROOT),
        None => (main.u32_at(0)?, false),
    };
    let leaf_flag = with_flag(0, F_LEAF, was_leaf && change.block != ROOT);
    let opaque = GistOpaque {
        nsn: stored_lsn(main.u64_at(8)?),
        rightlink: rightlink.into(),
        flags: with_flag(leaf_flag, F_FOLLOW_RIGHT, follows_right).into(),
        gist_page_id: PAGE_ID.into(),
    };
    page.init(opaque.as_bytes());
    // The tuples follow their count.
    page.push_all(FieldReader(change.data.bytes_from(4)?))
}
