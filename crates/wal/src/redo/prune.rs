//! Applies the records that prune, vacuum and freeze a table's page. The layouts are in
//! `access/heapam_xlog.h`.
//!
//! The layouts differ between versions. Each is decoded into a [`PageCleanup`], which is then
//! applied as in `heap_xlog_prune_freeze`.

use pagefile::format::heap::HeapTupleHeaderData;
use pagefile::format::xact::{FROZEN_XID, INVALID_XID};
use pagefile::{ItemState, LinePointer};

use super::{BlockChange, PageLsn, PageMut, Rules};
use crate::fields::{FieldAccess, FieldReader, Result, u16s};
use crate::format::Cleanup;

const CLEANUP_LOCK: u16 = 0x004;
const HAS_FREEZE_PLANS: u16 = 0x010;
const HAS_REDIRECTIONS: u16 = 0x020;
const HAS_DEAD_ITEMS: u16 = 0x040;
const HAS_UNUSED_ITEMS: u16 = 0x080;
const SETS_ALL_VISIBLE: u16 = 0x100;

/// The size of a freeze plan. The entry that older versions log for a single tuple has the same
/// size.
const FREEZE_SIZE: usize = 12;
const FREEZE_XVAC: u8 = 0x02;
const INVALID_XVAC: u8 = 0x04;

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

pub(super) fn redo(
    kind: Cleanup,
    change: &BlockChange<'_>,
    page: &mut PageMut<'_>,
    rules: Rules,
) -> Result<PageLsn> {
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
    cleanup.apply(page, rules)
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

    fn apply(&self, page: &mut PageMut<'_>, rules: Rules) -> Result<PageLsn> {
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
            if rules.format.pruning_trims_pointers {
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
            mark_all_visible(page, rules);
        }
        let is_only_a_hint = self.sets_all_visible && !changes_pointers && self.plans.is_empty();
        Ok(PageLsn::set_if(!is_only_a_hint || rules.logs_hints))
    }
}

pub(super) fn mark_all_visible(page: &mut PageMut<'_>, rules: Rules) {
    page.set_all_visible(true);
    if rules.format.inserts_set_prune_xid {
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
