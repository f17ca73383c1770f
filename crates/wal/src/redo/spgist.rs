//! Applies SP-GiST records, as `spg_redo` does. The layouts are in `access/spgxlog.h`.
//!
//! All tuples of a record are in its main data, and each block takes its own from there. Links go to
//! item numbers, so a removed tuple leaves a small one in its place. The page counts those.

use pagefile::Tid;
use pagefile::format::spgist::{
    DeadTuple, LeafHeader, PAGE_ID, SPGIST_LEAF, SPGIST_NULLS, SpgistOpaque, TupleState,
    for_each_node, inner_size, state,
};
use pagefile::format::xact::INVALID_XID;
use zerocopy::{FromBytes, IntoBytes};

use super::page::{INVALID_TID, PageMut, view, with_flag};
use crate::fields::{FieldAccess, FieldReader, RecordError, Result, TOO_SHORT, ensure, u16s};
use crate::record::{BlockChange, UNKNOWN_CHANGE};

const ADD_LEAF: u8 = 0x10;
const MOVE_LEAVES: u8 = 0x20;
const ADD_NODE: u8 = 0x30;
const SPLIT_TUPLE: u8 = 0x40;
const PICK_SPLIT: u8 = 0x50;
const VACUUM_LEAF: u8 = 0x60;
const VACUUM_ROOT: u8 = 0x70;
const VACUUM_REDIRECT: u8 = 0x80;

pub(super) fn redo(change: &BlockChange<'_>, page: &mut PageMut<'_>) -> Result<()> {
    let main = change.main;
    match (change.info, change.id) {
        (ADD_LEAF, 0) => add_leaf(main, page),
        (ADD_LEAF, 1) => set_link(page, main.array_at(6)?, tid(change, 0, main.u16_at(2)?)?),
        (MOVE_LEAVES, 0..=2) => move_leaves(change, page),
        (ADD_NODE, 0..=2) => add_node(change, page),
        (SPLIT_TUPLE, 0..=1) => split_tuple(change, page),
        (PICK_SPLIT, 0..=3) => pick_split(change, page),
        (VACUUM_LEAF, 0) => vacuum_leaf(main, page),
        (VACUUM_ROOT, 0) => page.remove_all(last_numbers(main)?),
        (VACUUM_REDIRECT, 0) => vacuum_redirects(main, page),
        _ => Err(UNKNOWN_CHANGE),
    }
}

/// Follows `spgRedoAddLeaf`.
fn add_leaf(main: &[u8], page: &mut PageMut<'_>) -> Result<()> {
    let (number, head) = (main.u16_at(2)?, main.u16_at(4)?);
    let tuple = take_leaf(&mut FieldReader(main.bytes_from(10)?))?;
    init_if(main.u8_at(0)?, page, SPGIST_LEAF, main.u8_at(1)?);
    // The head of the chain is dead, and the new tuple takes its place.
    if number == head {
        return exchange(page, number, tuple);
    }
    place(page, number, tuple)?;
    if head != 0 {
        header(page, head)?.set_next(number);
    }
    Ok(())
}

/// Moves a chain of leaf tuples from block 0 to block 1, and adds one. Block 2 is the parent. Follows
/// `spgRedoMoveLeafs`.
fn move_leaves(change: &BlockChange<'_>, page: &mut PageMut<'_>) -> Result<()> {
    let (main, mut data) = (change.main, FieldReader(change.main.bytes_from(20)?));
    let (count, is_dead) = (main.u16_at(0)?, main.u8_at(3)? != 0);
    let old = data.items(count, 2)?;
    let new = data.items(if is_dead { 1 } else { u32::from(count) + 1 }, 2)?;
    let head = tid(change, 1, new.last_bytes(2)?.u16_at(0)?)?;
    match change.id {
        0 => vacate(page, old, forwarder(main.bytes_from(12)?, head)?, placeholder()),
        1 => {
            init_if(main.u8_at(2)?, page, SPGIST_LEAF, main.u8_at(4)?);
            u16s(new).try_for_each(|number| place(page, number, take_leaf(&mut data)?))
        }
        _ => set_link(page, main.array_at(6)?, head),
    }
}

/// Replaces an inner tuple on block 0 with a larger one, which goes to block 1 if there is no room.
/// The parent can be on either, or on block 2. Follows `spgRedoAddNode`.
fn add_node(change: &BlockChange<'_>, page: &mut PageMut<'_>) -> Result<()> {
    let main = change.main;
    let tuple = take_inner(&mut FieldReader(main.bytes_from(20)?))?;
    if change.other_block(1).is_none() {
        return exchange(page, main.u16_at(0)?, tuple);
    }
    let moved = tid(change, 1, main.u16_at(2)?)?;
    if change.id == 0 {
        let forwarder = forwarder(main.bytes_from(12)?, moved)?;
        vacate(page, main.bytes_at(0, 2)?, forwarder, forwarder)?;
    } else if change.id == 1 {
        init_if(main.u8_at(4)?, page, 0, 0);
        place(page, moved.offset, tuple)?;
    }
    if main.u8_at(5)? == change.id { set_link(page, main.array_at(6)?, moved) } else { Ok(()) }
}

/// Replaces an inner tuple with an upper and a lower one. The lower one goes to block 1 if there is
/// no room on block 0. Follows `spgRedoSplitTuple`.
fn split_tuple(change: &BlockChange<'_>, page: &mut PageMut<'_>) -> Result<()> {
    let (main, mut data) = (change.main, FieldReader(change.main.bytes_from(6)?));
    let (upper, lower) = (take_inner(&mut data)?, take_inner(&mut data)?);
    match change.id {
        0 => exchange(page, main.u16_at(0)?, upper)?,
        _ => init_if(main.u8_at(4)?, page, 0, 0),
    }
    let has_lower = change.id == 1 || main.u8_at(5)? != 0;
    if has_lower { place(page, main.u16_at(2)?, lower) } else { Ok(()) }
}

/// Replaces a chain of leaf tuples on block 0 with an inner tuple on block 2, and distributes the
/// leaves over the blocks 0 and 1. The parent is on block 2 or 3. Follows `spgRedoPickSplit`.
fn pick_split(change: &BlockChange<'_>, page: &mut PageMut<'_>) -> Result<()> {
    let (main, mut data) = (change.main, FieldReader(change.main.bytes_from(28)?));
    let (old, count) = (data.items(main.u16_at(2)?, 2)?, main.u16_at(4)?);
    let (new, block_ids) = (data.items(count, 2)?, data.items(count, 1)?);
    let (inner, inner_tid) = (take_inner(&mut data)?, tid(change, 2, main.u16_at(8)?)?);
    let (stores_nulls, parent) = (main.u8_at(11)?, main.array_at(14)?);
    match change.id {
        id @ (0 | 1) => {
            let is_new = main.u8_at(6 + usize::from(id))?;
            init_if(is_new, page, SPGIST_LEAF, stores_nulls);
            if id == 0 && is_new == 0 {
                vacate(page, old, forwarder(main.bytes_from(20)?, inner_tid)?, placeholder())?;
            }
            for (number, &block_id) in u16s(new).zip(block_ids) {
                let leaf = take_leaf(&mut data)?;
                if block_id == id {
                    place(page, number, leaf)?;
                }
            }
            Ok(())
        }
        2 => {
            init_if(main.u8_at(10)?, page, 0, stores_nulls);
            place(page, inner_tid.offset, inner)?;
            if main.u8_at(12)? != 0 { set_link(page, parent, inner_tid) } else { Ok(()) }
        }
        _ => set_link(page, parent, inner_tid),
    }
}

/// Follows `spgRedoVacuumLeaf`. The head of a chain must keep its number, so if it is removed,
/// either a later tuple moves there, or it becomes a dead tuple.
fn vacuum_leaf(main: &[u8], page: &mut PageMut<'_>) -> Result<()> {
    let mut data = FieldReader(main.bytes_from(16)?);
    let mut list = |count_at| data.items(main.u16_at(count_at)?, 2);
    let dead = DeadTuple::new(TupleState::Dead, INVALID_TID, INVALID_XID);
    vacate(page, list(0)?, dead, dead)?;
    vacate(page, list(2)?, placeholder(), placeholder())?;
    let (moved, heads) = (list(4)?, list(4)?);
    u16s(moved).zip(u16s(heads)).try_for_each(|(from, to)| page.swap(from, to))?;
    vacate(page, moved, placeholder(), placeholder())?;
    for (number, next) in u16s(list(6)?).zip(u16s(list(6)?)) {
        header(page, number)?.set_next(next);
    }
    Ok(())
}

/// Turns old redirects into placeholders, and removes the placeholders at the end of the page.
/// Follows `spgRedoVacuumRedirect`.
fn vacuum_redirects(main: &[u8], page: &mut PageMut<'_>) -> Result<()> {
    for number in u16s(last_numbers(main)?) {
        let redirect = header(page, number)?;
        redirect.set_state(TupleState::Placeholder);
        redirect.pointer = INVALID_TID.to_bytes();
        count(page, TupleState::Redirect, -1)?;
        count(page, TupleState::Placeholder, 1)?;
    }
    let first @ 1.. = main.u16_at(2)? else { return Ok(()) };
    let trailing = Vec::from_iter((first..=page.count()).map(u16::to_le_bytes));
    count(page, TupleState::Placeholder, -(trailing.len() as i16))?;
    page.remove_all(trailing.as_flattened())
}

/// Returns the item numbers with which a record ends. Their count is its first field, and the
/// fields in between depend on the version.
fn last_numbers(main: &[u8]) -> Result<&[u8]> {
    main.last_bytes(2 * usize::from(main.u16_at(0)?))
}

fn tid(change: &BlockChange<'_>, block_id: usize, offset: u16) -> Result<Tid> {
    Ok(Tid { block: change.required_block(block_id)?, offset })
}

fn take_leaf<'a>(data: &mut FieldReader<'a>) -> Result<&'a [u8]> {
    data.take(LeafHeader::ref_from_prefix(data.0).or(Err(TOO_SHORT))?.0.size())
}

fn take_inner<'a>(data: &mut FieldReader<'a>) -> Result<&'a [u8]> {
    data.take(inner_size(data.0).ok_or(TOO_SHORT)?)
}

fn header<'p>(page: &'p mut PageMut<'_>, number: u16) -> Result<&'p mut LeafHeader> {
    view(page.item_mut(number)?)
}

/// `is_new` and `stores_nulls` are Boolean fields of the record.
fn init_if(is_new: u8, page: &mut PageMut<'_>, flags: u16, stores_nulls: u8) {
    if is_new != 0 {
        let flags = with_flag(flags, SPGIST_NULLS, stores_nulls != 0).into();
        let (n_redirection, n_placeholder, spgist_page_id) = (0.into(), 0.into(), PAGE_ID.into());
        page.init(SpgistOpaque { flags, n_redirection, n_placeholder, spgist_page_id }.as_bytes());
    }
}

/// Changes the page's count of the tuples in this state, if it has one.
fn count(page: &mut PageMut<'_>, state: TupleState, by: i16) -> Result<()> {
    let opaque: &mut SpgistOpaque = view(page.special())?;
    let count = match state {
        TupleState::Redirect => &mut opaque.n_redirection,
        TupleState::Placeholder => &mut opaque.n_placeholder,
        TupleState::Live | TupleState::Dead => return Ok(()),
    };
    count.set(count.get().wrapping_add_signed(by));
    Ok(())
}

/// Unlike [`PageMut::replace`], this puts the new tuple below all others.
fn exchange(page: &mut PageMut<'_>, number: u16, tuple: &[u8]) -> Result<()> {
    page.remove(number)?;
    page.insert(number, tuple)
}

/// Adds a tuple at the end, or in the place of a placeholder. Follows `addOrReplaceTuple`.
fn place(page: &mut PageMut<'_>, number: u16, tuple: &[u8]) -> Result<()> {
    if number > page.count() {
        return page.insert(number, tuple);
    }
    let is_free = state(page.item(number)?) == Some(TupleState::Placeholder);
    ensure(is_free, "its line pointer is already in use")?;
    count(page, TupleState::Placeholder, -1)?;
    exchange(page, number, tuple)
}

fn placeholder() -> DeadTuple {
    DeadTuple::new(TupleState::Placeholder, INVALID_TID, INVALID_XID)
}

/// Returns what a tuple leaves behind when it moves to `target`. `logged` begins with a
/// `spgxlogState`. While an index is built, no scan can need a redirect.
fn forwarder(logged: &[u8], target: Tid) -> Result<DeadTuple> {
    Ok(match logged.u8_at(4)? {
        0 => DeadTuple::new(TupleState::Redirect, target, logged.u32_at(0)?),
        _ => placeholder(),
    })
}

/// Replaces the first of these tuples with `first`, and the others with `rest`. Follows
/// `spgPageIndexMultiDelete`.
fn vacate(page: &mut PageMut<'_>, numbers: &[u8], first: DeadTuple, rest: DeadTuple) -> Result<()> {
    let mut sorted = numbers.as_chunks::<2>().0.to_vec();
    sorted.sort_unstable_by_key(|&number| u16::from_le_bytes(number));
    page.remove_all(sorted.as_flattened())?;
    for number in sorted {
        let tuple = if numbers.starts_with(&number) { first.as_bytes() } else { rest.as_bytes() };
        page.insert(u16::from_le_bytes(number), tuple)?;
        count(page, state(tuple).ok_or(TOO_SHORT)?, 1)?;
    }
    Ok(())
}

/// Lets a node link to `child`. The array has the number of the inner tuple, and then the position
/// of the node in it. Follows `spgUpdateNodeLink`.
fn set_link(page: &mut PageMut<'_>, [a, b, c, d]: [u8; 4], child: Tid) -> Result<()> {
    let (inner, mut links) = (page.item_mut(u16::from_le_bytes([a, b]))?, Vec::new());
    let node = usize::from(u16::from_le_bytes([c, d]));
    let at = for_each_node(inner, |at, _| links.push(at)).and_then(|()| links.get(node));
    let at = at.ok_or(RecordError("it refers to a node that the inner tuple does not have"))?;
    inner.put(*at, &child.to_bytes())
}
