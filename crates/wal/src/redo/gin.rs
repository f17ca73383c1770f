//! Applies GIN records, as `gin_redo` does. The layouts are in `access/ginxlog.h`.
//!
//! The pages of a split, and a vacuumed leaf of the entry tree, are always logged as images.

use pagefile::Tid;
use pagefile::format::gin::{
    GIN_COMPRESSED, GIN_DATA, GIN_DELETED, GIN_INCOMPLETE_SPLIT, GIN_LEAF, GIN_LIST,
    GIN_LIST_FULLROW, GIN_META, GinMetaData, GinOpaque, POSTING_ITEM_SIZE, PostingList,
    RIGHT_BOUND_SIZE, encode_segment, split_segment, tid_number,
};
use pagefile::format::index_page::NO_BLOCK;
use pagefile::format::index_tuple::TID_SIZE;
use zerocopy::IntoBytes;

use super::page::{NO_SUCH_ITEM, PageMut, take_tuple, view};
use crate::fields::{FieldAccess, FieldReader, RecordError, Result, ensure};
use crate::record::{BlockChange, UNKNOWN_CHANGE};

const CREATE_POSTING_TREE: u8 = 0x10;
const INSERT: u8 = 0x20;
const SPLIT: u8 = 0x30;
const DELETE_PAGE: u8 = 0x50;
const UPDATE_META_PAGE: u8 = 0x60;
const INSERT_LIST_PAGE: u8 = 0x70;
const DELETE_LIST_PAGES: u8 = 0x80;
const VACUUM_TREE_LEAF: u8 = 0x90;

const INSERT_IS_DATA: u16 = 0x01;
const INSERT_IS_LEAF: u16 = 0x02;

const SEGMENT_DELETE: u8 = 1;
const SEGMENT_INSERT: u8 = 2;
const SEGMENT_REPLACE: u8 = 3;
const SEGMENT_ADD_ITEMS: u8 = 4;

const BAD_LIST: RecordError = RecordError("a posting list is malformed, or lacks a segment");

pub(super) fn redo(change: &BlockChange<'_>, page: &mut PageMut<'_>) -> Result<()> {
    let (main, data) = (change.main, FieldReader(change.data));
    match (change.info, change.id) {
        (CREATE_POSTING_TREE, 0) => {
            init(page, GIN_DATA | GIN_LEAF | GIN_COMPRESSED, NO_BLOCK, 0);
            set_tree_contents(page, main.bytes_at(4, main.u32_at(0)? as usize)?)?;
        }
        (INSERT, 0) => insert(main, data, page)?,
        // This block is the child page whose split the record completes.
        (INSERT, 1) | (SPLIT, 3) => opaque(page)?.flags &= !GIN_INCOMPLETE_SPLIT,
        (VACUUM_TREE_LEAF, 0) => change_segments(data, page)?,

        (DELETE_PAGE, 0) => {
            opaque(page)?.flags |= GIN_DELETED;
            page.header().pd_prune_xid.set(main.u32_at(8)?);
        }
        (DELETE_PAGE, 1) => change_downlinks(page, main.u16_at(0)?, |all, at| _ = all.remove(at))?,
        (DELETE_PAGE, 2) => opaque(page)?.rightlink.set(main.u32_at(4)?),

        (UPDATE_META_PAGE, 0) => metapage(main.bytes_from(16)?, page)?,
        // The last page of the pending list either gets one more row, or a successor.
        (UPDATE_META_PAGE, 1) if main.u32_at(80)? > 0 => {
            page.push_all(data)?;
            let rows = &mut opaque(page)?.maxoff;
            rows.set(rows.get().wrapping_add(1));
        }
        (UPDATE_META_PAGE, 1) => opaque(page)?.rightlink.set(main.u32_at(76)?),
        (INSERT_LIST_PAGE, 0) => {
            // A row that needs several pages is counted on the last of them.
            match main.u32_at(0)? {
                NO_BLOCK => init(page, GIN_LIST | GIN_LIST_FULLROW, NO_BLOCK, 1),
                next => init(page, GIN_LIST, next, 0),
            }
            page.push_all(data)?;
        }
        (DELETE_LIST_PAGES, 0) => metapage(main, page)?,
        (DELETE_LIST_PAGES, _) => init(page, GIN_DELETED, NO_BLOCK, 0),
        _ => return Err(UNKNOWN_CHANGE),
    }
    Ok(())
}

fn init(page: &mut PageMut<'_>, flags: u16, rightlink: u32, maxoff: u16) {
    let (rightlink, maxoff, flags) = (rightlink.into(), maxoff.into(), flags.into());
    page.init(GinOpaque { rightlink, maxoff, flags }.as_bytes());
}

fn opaque<'p>(page: &'p mut PageMut<'_>) -> Result<&'p mut GinOpaque> {
    view(page.special())
}

/// `logged` begins with the complete `GinMetaPageData`.
fn metapage(logged: &[u8], page: &mut PageMut<'_>) -> Result<()> {
    const SIZE: usize = size_of::<GinMetaData>();
    init(page, GIN_META, NO_BLOCK, 0);
    page.reserve_contents(SIZE)?.put(0, logged.bytes_at(0, SIZE)?)
}

/// Replaces what follows the right bound on a page of a posting tree.
fn set_tree_contents(page: &mut PageMut<'_>, contents: &[u8]) -> Result<()> {
    page.reserve_contents(RIGHT_BOUND_SIZE + contents.len())?.put(RIGHT_BOUND_SIZE, contents)
}

/// Follows `ginRedoInsert`. An insertion into an internal page completes the split of a child. The
/// old downlink then leads to the right half, and the new one to the left half.
fn insert(main: &[u8], mut data: FieldReader<'_>, page: &mut PageMut<'_>) -> Result<()> {
    let flags = main.u16_at(0)?;
    let right_half = (flags & INSERT_IS_LEAF == 0).then(|| main.array_at::<4>(6)).transpose()?;
    match (flags & INSERT_IS_DATA != 0, right_half) {
        (true, None) => change_segments(data, page),
        (true, Some(right_half)) => {
            let (number, downlink) = (data.u16()?, data.array()?);
            change_downlinks(page, number, |all, at| {
                all[at][..4].copy_from_slice(&right_half);
                all.insert(at, downlink);
            })
        }
        (false, _) => {
            let (number, [replaces, _]) = (data.u16()?, data.array()?);
            if let Some([a, b, c, d]) = right_half {
                page.item_mut(number)?.put(0, &[a, b, c, d, 0, 0])?;
            }
            if replaces != 0 {
                page.remove(number)?;
            }
            page.insert(number, take_tuple(&mut data)?)
        }
    }
}

/// Lets `change` edit the downlinks of an internal page of a posting tree. It also gets the
/// position of the downlink with this number.
fn change_downlinks(
    page: &mut PageMut<'_>,
    number: u16,
    change: impl FnOnce(&mut Vec<[u8; POSTING_ITEM_SIZE]>, usize),
) -> Result<()> {
    let count = opaque(page)?.maxoff.get();
    if !(1..=count).contains(&number) {
        return Err(NO_SUCH_ITEM);
    }
    let mut stored = FieldReader(page.contents().bytes_from(RIGHT_BOUND_SIZE)?);
    let mut downlinks = stored.items(count, POSTING_ITEM_SIZE)?.as_chunks().0.to_vec();
    change(&mut downlinks, usize::from(number) - 1);
    opaque(page)?.maxoff.set(downlinks.len() as u16);
    set_tree_contents(page, downlinks.as_flattened())
}

fn take_segment<'a>(list: &mut FieldReader<'a>) -> Result<&'a [u8]> {
    let segment;
    (segment, list.0) = split_segment(list.0).ok_or(BAD_LIST)?;
    Ok(segment)
}

/// Returns one segment with the TIDs of both lists.
fn merged(lists: [PostingList<'_>; 2]) -> Result<Vec<u8>> {
    let mut tids = Vec::<Tid>::new();
    for list in lists {
        list.decode(|tid, _| tids.push(tid)).ok_or(BAD_LIST)?;
    }
    tids.sort_by_key(|&tid| tid_number(tid));
    encode_segment(&tids).ok_or(BAD_LIST)
}

/// Deletes, adds and replaces segments on a leaf of a posting tree. Each action has the number that
/// its segment had before the record. Follows `ginRedoRecompress`.
fn change_segments(mut actions: FieldReader<'_>, page: &mut PageMut<'_>) -> Result<()> {
    compress_old_leaf(page)?;
    let mut old = FieldReader(page.reserved_contents().bytes_from(RIGHT_BOUND_SIZE)?);
    let (mut new, mut next_number) = (Vec::with_capacity(page.size()), 0);
    for _ in 0..actions.u16()? {
        let [number, action] = actions.array()?;
        ensure(usize::from(number) >= next_number, "its segments are out of order")?;
        for _ in next_number..number.into() {
            new.extend(take_segment(&mut old)?);
        }
        next_number = usize::from(number) + usize::from(action != SEGMENT_INSERT);
        match action {
            SEGMENT_DELETE => _ = take_segment(&mut old)?,
            SEGMENT_INSERT => new.extend(take_segment(&mut actions)?),
            SEGMENT_REPLACE => {
                take_segment(&mut old)?;
                new.extend(take_segment(&mut actions)?);
            }
            SEGMENT_ADD_ITEMS => {
                let count = actions.u16()?;
                let added = PostingList::Plain(actions.items(count, TID_SIZE)?.as_chunks().0);
                new.extend(merged([PostingList::Segment(take_segment(&mut old)?), added])?);
            }
            _ => return Err(UNKNOWN_CHANGE),
        }
    }
    new.extend(old.0);
    set_tree_contents(page, &new)
}

/// A leaf from before PostgreSQL 9.4 becomes one segment when it is first changed.
fn compress_old_leaf(page: &mut PageMut<'_>) -> Result<()> {
    let GinOpaque { maxoff: count, flags, .. } = *opaque(page)?;
    if flags.get() & GIN_COMPRESSED != 0 {
        return Ok(());
    }
    let mut stored = FieldReader(page.contents().bytes_from(RIGHT_BOUND_SIZE)?);
    let segment = match stored.items(count.get(), TID_SIZE)?.as_chunks().0 {
        [] => Vec::new(),
        tids => merged([tids, &[]].map(PostingList::Plain))?,
    };
    opaque(page)?.flags |= GIN_COMPRESSED;
    opaque(page)?.maxoff.set(0);
    set_tree_contents(page, &segment)
}
