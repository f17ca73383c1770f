//! Applies the records of tables, as `heap_redo` and `heap2_redo` do. The layouts are in
//! `access/heapam_xlog.h`.

use pagefile::format::heap::{
    HEADER_SIZE, HEAP_COMBOCID, HEAP_HOT_UPDATED, HEAP_KEYS_UPDATED, HEAP_MOVED,
    HEAP_XMAX_COMMITTED, HEAP_XMAX_EXCL_LOCK, HEAP_XMAX_INVALID, HEAP_XMAX_IS_MULTI,
    HEAP_XMAX_KEYSHR_LOCK, HEAP_XMAX_LOCK_ONLY, HEAP_XMIN_FROZEN, HeapTupleHeaderData,
    MOVED_PARTITIONS, is_locked_only,
};
use pagefile::format::visibility_map::{
    VISIBILITYMAP_ALL_FROZEN, VISIBILITYMAP_ALL_VISIBLE, VISIBILITYMAP_VALID_BITS,
};
use pagefile::format::xact::{FROZEN_XID, INVALID_XID};
use pagefile::{BlockNumber, ItemState, LinePointer, Tid};
use zerocopy::FromBytes;

use super::page::{PageMut, with_flag};
use super::visibility_map::BitChange;
use crate::fields::{FieldAccess, FieldReader, Result, TOO_SHORT, ensure, u16s};
use crate::format::{Cleanup, rmgr};
use crate::record::{BlockChange, UNKNOWN_CHANGE};

const TYPE_MASK: u8 = 0x70;
const INIT_PAGE: u8 = 0x80;

const INSERT: u8 = 0x00;
const DELETE: u8 = 0x10;
const UPDATE: u8 = 0x20;
const HOT_UPDATE: u8 = 0x40;
const CONFIRM: u8 = 0x50;
const LOCK: u8 = 0x60;
const IN_PLACE: u8 = 0x70;

const VISIBLE: u8 = 0x40;
const MULTI_INSERT: u8 = 0x50;
const LOCK_UPDATED: u8 = 0x60;

/// Every record that can clear `PD_ALL_VISIBLE` uses this bit of its flags to say so. In an update
/// record, the bit refers to the old page.
const ALL_VISIBLE_CLEARED: u8 = 0x01;
const INSERT_ALL_FROZEN: u8 = 0x20;
const DELETE_SPECULATIVE: u8 = 0x08;
const DELETE_PARTITION_MOVE: u8 = 0x10;
const LOCK_ALL_FROZEN_CLEARED: u8 = 0x01;
const UPDATE_NEW_ALL_VISIBLE_CLEARED: u8 = 0x02;
const UPDATE_PREFIX_FROM_OLD: u8 = 0x20;
const UPDATE_SUFFIX_FROM_OLD: u8 = 0x40;

const CLEANUP_LOCK: u16 = 0x004;
const HAS_FREEZE_PLANS: u16 = 0x010;
const HAS_REDIRECTIONS: u16 = 0x020;
const HAS_DEAD_ITEMS: u16 = 0x040;
const HAS_UNUSED_ITEMS: u16 = 0x080;
const SETS_ALL_VISIBLE: u16 = 0x100;
const SETS_ALL_FROZEN: u16 = 0x200;

/// The size of a freeze plan. The entry that older versions log for a single tuple has the same
/// size.
const FREEZE_SIZE: usize = 12;
const FREEZE_XVAC: u8 = 0x02;
const INVALID_XVAC: u8 = 0x04;

/// `xl_heap_header`: `t_infomask2`, `t_infomask` and `t_hoff`, in the same order as in a tuple.
type LoggedHeader = [u8; 5];

#[inline]
fn tid(block: BlockNumber, offset: u16) -> [u8; 6] {
    Tid { block, offset }.to_bytes()
}

pub(super) fn redo(change: &BlockChange<'_>, page: &mut PageMut<'_>) -> Result<()> {
    if change.info & INIT_PAGE != 0 && change.id == 0 {
        page.init(&[]);
    }
    match (change.info & TYPE_MASK, change.id) {
        (INSERT, 0) => insert(change, page),
        (DELETE, 0) => delete(change, page),
        (UPDATE | HOT_UPDATE, 0) => {
            if change.other_block(1).is_none() {
                update_old_tuple(change, page, change.block)?;
            }
            update_new_tuple(change, page)
        }
        (UPDATE | HOT_UPDATE, 1) => update_old_tuple(change, page, change.required_block(0)?),
        (CONFIRM, 0) => {
            let number = change.main.u16_at(0)?;
            page.tuple_mut(number)?.t_ctid = tid(change.block, number);
            Ok(())
        }
        (LOCK, 0) => lock(change, page),
        (IN_PLACE, 0) => {
            let number = change.main.u16_at(0)?;
            let start = usize::from(page.tuple_mut(number)?.t_hoff);
            let tuple = page.item_mut(number)?;
            ensure(start + change.data.len() == tuple.len(), "its tuple has another length")?;
            tuple.put(start, change.data)
        }
        _ => Err(UNKNOWN_CHANGE),
    }
}

pub(super) fn redo_heap2(change: &BlockChange<'_>, page: &mut PageMut<'_>) -> Result<()> {
    match (change.info & TYPE_MASK, change.id) {
        (kind @ 0x10..=0x30, 0) => {
            clean_up(page.rules.format.cleanups[usize::from(kind >> 4) - 1], change, page)
        }
        (VISIBLE, 1) => {
            page.set_all_visible(true);
            page.keeps_lsn = !(page.rules.logs_hints && page.rules.format.all_visible_sets_lsn);
            Ok(())
        }
        (MULTI_INSERT, 0) => multi_insert(change, page),
        (LOCK_UPDATED, 0) => set_xmax(change, page).map(drop),
        _ => Err(UNKNOWN_CHANGE),
    }
}

/// Returns the bits of the visibility map that a record clears, for the table's blocks with the IDs 0
/// and 1. `has_two_pages` says whether the record has both.
#[inline]
pub(super) fn cleared_bits(rmgr: u8, info: u8, main: &[u8], has_two_pages: bool) -> [u8; 2] {
    let bits_if =
        |at, flag, bits| if main.u8_at(at).is_ok_and(|it| it & flag != 0) { bits } else { 0 };
    let both_if = |at, flag| bits_if(at, flag, VISIBILITYMAP_VALID_BITS);
    match (rmgr, info & TYPE_MASK) {
        (rmgr::HEAP, INSERT) => [both_if(2, ALL_VISIBLE_CLEARED), 0],
        (rmgr::HEAP2, MULTI_INSERT) => [both_if(0, ALL_VISIBLE_CLEARED), 0],
        (rmgr::HEAP, DELETE) => [both_if(7, ALL_VISIBLE_CLEARED), 0],
        (rmgr::HEAP, UPDATE | HOT_UPDATE) => {
            let (new, old) =
                (both_if(7, UPDATE_NEW_ALL_VISIBLE_CLEARED), both_if(7, ALL_VISIBLE_CLEARED));
            if has_two_pages { [new, old] } else { [new | old, 0] }
        }
        (rmgr::HEAP, LOCK) | (rmgr::HEAP2, LOCK_UPDATED) => {
            [bits_if(7, LOCK_ALL_FROZEN_CLEARED, VISIBILITYMAP_ALL_FROZEN), 0]
        }
        _ => [0, 0],
    }
}

/// Returns what a record that refers to the visibility map does to the bits of the table's blocks
/// with the IDs 0 and 1.
pub(super) fn bit_changes(change: &BlockChange<'_>) -> Result<[BitChange; 2]> {
    use BitChange::{Clear, Set};
    let BlockChange { rmgr, info, main, .. } = *change;
    Ok(match (rmgr, info & TYPE_MASK) {
        (rmgr::HEAP2, VISIBLE) => [Clear(0), Set(main.u8_at(4)? & VISIBILITYMAP_VALID_BITS)],
        // From PostgreSQL 19 on, these two take the place of `VISIBLE`.
        (rmgr::HEAP2, MULTI_INSERT) if main.u8_at(0)? & INSERT_ALL_FROZEN != 0 => {
            [Set(VISIBILITYMAP_VALID_BITS), Clear(0)]
        }
        (rmgr::HEAP2, 0x10..=0x30) => match main.u16_at(0)? & SETS_ALL_FROZEN {
            0 => [Set(VISIBILITYMAP_ALL_VISIBLE), Clear(0)],
            _ => [Set(VISIBILITYMAP_VALID_BITS), Clear(0)],
        },
        _ => cleared_bits(rmgr, info, main, change.other_block(1).is_some()).map(Clear),
    })
}

/// Adds a tuple that the record's transaction inserted. `parts` are the pieces that follow the
/// tuple's fixed header.
#[inline]
fn add_tuple<'p>(
    change: &BlockChange<'_>,
    page: &'p mut PageMut<'_>,
    number: u16,
    [a, b, c, d, t_hoff]: LoggedHeader,
    parts: &[&[u8]],
) -> Result<&'p mut HeapTupleHeaderData> {
    let len = HEADER_SIZE + parts.iter().map(|part| part.len()).sum::<usize>();
    let (tuple, rest) =
        HeapTupleHeaderData::mut_from_prefix(page.place_tuple(number, len)?).or(Err(TOO_SHORT))?;
    *tuple = HeapTupleHeaderData {
        t_xmin: change.xid.into(),
        t_xmax: INVALID_XID.into(),
        t_field3: 0.into(),
        t_ctid: tid(change.block, number),
        t_infomask2: [a, b].into(),
        t_infomask: [c, d].into(),
        t_hoff,
    };
    reset_command_id(tuple);
    let mut at = 0;
    for part in parts {
        rest.put(at, part)?;
        at += part.len();
    }
    Ok(tuple)
}

/// Command IDs are not logged, because they have no meaning outside their transaction.
#[inline]
fn reset_command_id(tuple: &mut HeapTupleHeaderData) {
    tuple.t_field3.set(0);
    tuple.t_infomask &= !HEAP_COMBOCID;
}

fn insert(change: &BlockChange<'_>, page: &mut PageMut<'_>) -> Result<()> {
    let (number, flags) = (change.main.u16_at(0)?, change.main.u8_at(2)?);
    let mut data = FieldReader(change.data);
    let tuple = add_tuple(change, page, number, data.array()?, &[data.0])?;
    let is_frozen = tuple.t_infomask.get() & HEAP_XMIN_FROZEN == HEAP_XMIN_FROZEN;
    if page.rules.format.inserts_set_prune_xid && !is_frozen {
        page.set_prunable(change.xid);
    }
    if flags & ALL_VISIBLE_CLEARED != 0 {
        page.set_all_visible(false);
    }
    Ok(())
}

fn multi_insert(change: &BlockChange<'_>, page: &mut PageMut<'_>) -> Result<()> {
    let (flags, count) = (change.main.u8_at(0)?, change.main.u16_at(2)?);
    let is_new_page = change.info & INIT_PAGE != 0;
    if is_new_page {
        page.init(&[]);
    }
    let mut data = FieldReader(change.data);
    for index in 0..count {
        // For a new page, the item numbers are not logged: they count up from 1.
        let logged_number = || change.main.u16_at(4 + 2 * usize::from(index));
        let number = if is_new_page { index + 1 } else { logged_number()? };
        // Each tuple begins at an even offset.
        data.take((change.data.len() - data.0.len()) % 2)?;
        let (len, header) = (data.u16()?, data.array()?);
        add_tuple(change, page, number, header, &[data.take(len.into())?])?;
    }
    if flags & ALL_VISIBLE_CLEARED != 0 {
        page.set_all_visible(false);
    }
    if flags & INSERT_ALL_FROZEN != 0 {
        mark_all_visible(page);
    } else if page.rules.format.inserts_set_prune_xid {
        page.set_prunable(change.xid);
    }
    Ok(())
}

/// Sets a tuple's xmax and infomask bits, and returns the tuple. Delete, update and lock records
/// all begin with the new xmax, the item number, and these bits. Follows
/// `fix_infomask_from_infobits`.
fn set_xmax<'p>(
    change: &BlockChange<'_>,
    page: &'p mut PageMut<'_>,
) -> Result<&'p mut HeapTupleHeaderData> {
    const INFOMASK_BITS: [u16; 4] =
        [HEAP_XMAX_IS_MULTI, HEAP_XMAX_LOCK_ONLY, HEAP_XMAX_EXCL_LOCK, HEAP_XMAX_KEYSHR_LOCK];
    const KEYS_UPDATED: u8 = 0x10;

    let (tuple, logged) = (page.tuple_mut(change.main.u16_at(4)?)?, change.main.u8_at(6)?);
    let mut infomask =
        tuple.t_infomask.get() & !(HEAP_XMAX_COMMITTED | HEAP_XMAX_INVALID | HEAP_MOVED);
    for (index, bit) in INFOMASK_BITS.into_iter().enumerate() {
        infomask = with_flag(infomask, bit, logged >> index & 1 != 0);
    }
    tuple.t_infomask.set(infomask);
    let keys_updated = logged & KEYS_UPDATED != 0;
    tuple.t_infomask2.set(with_flag(tuple.t_infomask2.get(), HEAP_KEYS_UPDATED, keys_updated));
    tuple.t_xmax.set(change.main.u32_at(0)?);
    Ok(tuple)
}

/// Marks a tuple as deleted or updated, and sets its `t_ctid` to `successor`.
fn expire(
    change: &BlockChange<'_>,
    page: &mut PageMut<'_>,
    successor: [u8; 6],
    is_hot: bool,
) -> Result<()> {
    let tuple = set_xmax(change, page)?;
    tuple.t_infomask2.set(with_flag(tuple.t_infomask2.get(), HEAP_HOT_UPDATED, is_hot));
    tuple.t_ctid = successor;
    reset_command_id(tuple);
    if change.main.u8_at(7)? & ALL_VISIBLE_CLEARED != 0 {
        page.set_all_visible(false);
    }
    page.set_prunable(change.xid);
    Ok(())
}

fn delete(change: &BlockChange<'_>, page: &mut PageMut<'_>) -> Result<()> {
    let (number, flags) = (change.main.u16_at(4)?, change.main.u8_at(7)?);
    let old_xmax = page.tuple_mut(number)?.t_xmax;
    let successor = match flags & DELETE_PARTITION_MOVE {
        0 => tid(change.block, number),
        _ => MOVED_PARTITIONS.to_bytes(),
    };
    expire(change, page, successor, false)?;
    if flags & DELETE_SPECULATIVE != 0 {
        // INSERT ... ON CONFLICT cancels a speculative insertion by making xmin invalid, and leaves
        // xmax unchanged.
        let tuple = page.tuple_mut(number)?;
        (tuple.t_xmin, tuple.t_xmax) = (INVALID_XID.into(), old_xmax);
    }
    Ok(())
}

fn update_old_tuple(
    change: &BlockChange<'_>,
    page: &mut PageMut<'_>,
    new_block: BlockNumber,
) -> Result<()> {
    let successor = tid(new_block, change.main.u16_at(12)?);
    expire(change, page, successor, change.info & TYPE_MASK == HOT_UPDATE)
}

fn update_new_tuple(change: &BlockChange<'_>, page: &mut PageMut<'_>) -> Result<()> {
    let (flags, number) = (change.main.u8_at(7)?, change.main.u16_at(12)?);
    let mut data = FieldReader(change.data);
    let mut shared_len = |flag| if flags & flag != 0 { data.u16().map(usize::from) } else { Ok(0) };
    let prefix_len = shared_len(UPDATE_PREFIX_FROM_OLD)?;
    let suffix_len = shared_len(UPDATE_SUFFIX_FROM_OLD)?;
    let header: LoggedHeader = data.array()?;

    // If both versions are on one page, the record omits their common prefix and suffix.
    let mut old = Vec::new();
    if prefix_len + suffix_len > 0 {
        let old_number = change.main.u16_at(4)?;
        let start = page.tuple_mut(old_number)?.t_hoff;
        old.extend(page.item(old_number)?.bytes_from(start.into())?);
    }
    let prefix = old.bytes_at(0, prefix_len)?;
    let suffix = old.bytes_at(old.len().saturating_sub(suffix_len), suffix_len)?;
    let null_bitmap = data.take(usize::from(header[4]).saturating_sub(HEADER_SIZE))?;

    let tuple = add_tuple(change, page, number, header, &[null_bitmap, prefix, data.0, suffix])?;
    tuple.t_xmax.set(change.main.u32_at(8)?);
    if flags & UPDATE_NEW_ALL_VISIBLE_CLEARED != 0 {
        page.set_all_visible(false);
    }
    if page.rules.format.inserts_set_prune_xid {
        page.set_prunable(change.xid);
    }
    Ok(())
}

fn lock(change: &BlockChange<'_>, page: &mut PageMut<'_>) -> Result<()> {
    let tuple = set_xmax(change, page)?;
    reset_command_id(tuple);
    // If the tuple is only locked, any link to a newer version is out of date.
    if is_locked_only(tuple.t_infomask.get()) {
        tuple.t_infomask2 &= !HEAP_HOT_UPDATED;
        tuple.t_ctid = tid(change.block, change.main.u16_at(4)?);
    }
    Ok(())
}

/// The changes to one page. The lists are arrays of 16-bit line pointer numbers, as in the record.
#[derive(Default)]
struct PageCleanup<'a> {
    /// Pairs of a line pointer and its redirect target.
    redirected: &'a [u8],
    dead: &'a [u8],
    unused: &'a [u8],
    /// Whether tuples are removed, so that the page must be compacted.
    compacts: bool,
    plans: &'a [u8],
    /// The tuples of the first plan, then those of the second, and so on.
    frozen: &'a [u8],
    sets_all_visible: bool,
}

/// Applies a record that prunes, vacuums or freezes. The layouts differ between versions. Each is
/// decoded into a [`PageCleanup`], which is then applied as in `heap_xlog_prune_freeze`.
fn clean_up(kind: Cleanup, change: &BlockChange<'_>, page: &mut PageMut<'_>) -> Result<()> {
    let (main, mut data) = (change.main, FieldReader(change.data));
    let mut cleanup = PageCleanup::default();
    match kind {
        Cleanup::Prune => {
            cleanup.redirected = data.items(main.u16_at(4)?, 4)?;
            cleanup.dead = data.items(main.u16_at(6)?, 2)?;
            (cleanup.unused, cleanup.compacts) = (data.0, true);
        }
        Cleanup::Vacuum => cleanup.unused = data.items(main.u16_at(0)?, 2)?,
        Cleanup::FreezeTuples => {
            for entry in data.items(main.u16_at(4)?, FREEZE_SIZE)?.chunks(FREEZE_SIZE) {
                freeze(page.tuple_mut(entry.u16_at(4)?)?, entry.u32_at(0)?, entry.bytes_from(6)?)?;
            }
        }
        Cleanup::FreezePlans => {
            cleanup.plans = data.items(main.u16_at(4)?, FREEZE_SIZE)?;
            cleanup.frozen = data.0;
        }
        Cleanup::Combined { flags_at } => {
            let flags = main.u16_at(0)? >> (8 * flags_at);
            cleanup = PageCleanup::decode(flags, data)?;
        }
        Cleanup::Nothing => {}
    }
    cleanup.apply(page)
}

impl<'a> PageCleanup<'a> {
    /// Decodes the layout of PostgreSQL 17 and later, in which flags say which lists are present.
    fn decode(flags: u16, mut data: FieldReader<'a>) -> Result<Self> {
        let mut list = |flag: u16, padding: usize, size: usize| -> Result<&'a [u8]> {
            if flags & flag == 0 {
                return Ok(&[]);
            }
            let count = data.u16()?;
            data.take(padding)?;
            data.items(count, size)
        };
        let plans = list(HAS_FREEZE_PLANS, 2, FREEZE_SIZE)?;
        let redirected = list(HAS_REDIRECTIONS, 0, 4)?;
        let dead = list(HAS_DEAD_ITEMS, 0, 2)?;
        let unused = list(HAS_UNUSED_ITEMS, 0, 2)?;
        let changes_pointers = redirected.len() + dead.len() + unused.len() > 0;
        Ok(Self {
            redirected,
            dead,
            unused,
            compacts: changes_pointers && flags & CLEANUP_LOCK != 0,
            plans,
            frozen: data.0,
            sets_all_visible: flags & SETS_ALL_VISIBLE != 0,
        })
    }

    fn apply(&self, page: &mut PageMut<'_>) -> Result<()> {
        for pair in self.redirected.chunks(4) {
            let redirect = LinePointer::new(ItemState::Redirect, pair.u16_at(2)?.into(), 0);
            page.set_pointer(pair.u16_at(0)?, redirect)?;
        }
        for (numbers, state) in [(self.dead, ItemState::Dead), (self.unused, ItemState::Unused)] {
            let empty = LinePointer::new(state, 0, 0);
            u16s(numbers).try_for_each(|number| page.set_pointer(number, empty))?;
        }
        if self.compacts {
            page.compact()?;
            if page.rules.format.pruning_trims_pointers {
                page.trim_pointers(0);
            }
        } else if !self.unused.is_empty() {
            // PageTruncateLinePointerArray always leaves one pointer.
            page.trim_pointers(1);
        }
        let changes_pointers = self.compacts || !self.unused.is_empty();
        if changes_pointers {
            page.update_free_lines_hint();
        }

        let mut frozen = FieldReader(self.frozen);
        for plan in self.plans.chunks(FREEZE_SIZE) {
            for number in u16s(frozen.items(plan.u16_at(10)?, 2)?) {
                freeze(page.tuple_mut(number)?, plan.u32_at(0)?, plan.bytes_from(4)?)?;
            }
        }

        if self.sets_all_visible {
            mark_all_visible(page);
        }
        let is_only_a_hint = self.sets_all_visible && !changes_pointers && self.plans.is_empty();
        page.keeps_lsn = is_only_a_hint && !page.rules.logs_hints;
        Ok(())
    }
}

fn mark_all_visible(page: &mut PageMut<'_>) {
    page.set_all_visible(true);
    if page.rules.format.inserts_set_prune_xid {
        page.header().pd_prune_xid.set(INVALID_XID);
    }
}

/// Freezes a tuple. `logged` holds the new `t_infomask2` and `t_infomask`, followed by flags for
/// the `xvac` field, which `VACUUM FULL` used before PostgreSQL 9.0.
fn freeze(tuple: &mut HeapTupleHeaderData, xmax: u32, logged: &[u8]) -> Result<()> {
    tuple.t_xmax.set(xmax);
    tuple.t_infomask2.set(logged.u16_at(0)?);
    tuple.t_infomask.set(logged.u16_at(2)?);
    match logged.u8_at(4)? {
        flags if flags & INVALID_XVAC != 0 => tuple.t_field3.set(INVALID_XID),
        flags if flags & FREEZE_XVAC != 0 => tuple.t_field3.set(FROZEN_XID),
        _ => {}
    }
    Ok(())
}
