//! Applies one record to one page.
//!
//! No function here reads a second page or does I/O, so pages can be replayed in any order and on
//! any thread. A valid CRC shows that a record is intact, but not that it matches the page.
//! Therefore every offset and length is checked.

mod btree;
mod change;
mod hash;
mod heap;
mod page;
mod posting;
mod prune;

use pagefile::format::gin::{GIN_META, GinMetaData, GinOpaque};
use pagefile::format::heap::SEQ_MAGIC;
use zerocopy::IntoBytes;

pub(crate) use self::change::{BlockChange, Rules};
use self::change::{PageLsn, UNKNOWN_CHANGE};
pub(crate) use self::page::PageMut;
use crate::fields::{FieldAccess, FieldReader, Result};
use crate::format::rmgr;

const GIN_UPDATE_META_PAGE: u8 = 0x60;
const GIN_DELETE_LIST_PAGES: u8 = 0x80;

impl BlockChange<'_> {
    /// Applies the change to the page in `bytes`. If the record initializes the page, the caller
    /// must zero it first.
    pub fn apply(&self, bytes: &mut [u8], rules: Rules) -> Result<()> {
        let page = &mut PageMut::new(bytes, rules.format)?;
        let page_lsn = match self.rmgr {
            rmgr::HEAP => heap::redo(self, page, rules).map(|()| PageLsn::Set),
            rmgr::HEAP2 => heap::redo_heap2(self, page, rules),
            rmgr::BTREE => btree::redo(self, page, rules.format).map(|()| PageLsn::Set),
            rmgr::HASH => hash::redo(self, page, rules.format),
            rmgr::GIN => gin_metapage(self, page).map(|()| PageLsn::Set),
            rmgr::SEQUENCE => sequence(self, page).map(|()| PageLsn::Set),
            rmgr::GENERIC => generic(self, page).map(|()| PageLsn::Set),
            _ => Err(UNKNOWN_CHANGE),
        }?;
        if page_lsn == PageLsn::Set {
            page.header().set_lsn(self.lsn);
        }
        Ok(())
    }
}

/// Whether [`BlockChange::apply`] can handle block `id` of a record of this type.
pub(crate) fn is_supported(rmgr: u8, info: u8, id: u8) -> bool {
    match rmgr {
        rmgr::HEAP | rmgr::HEAP2 | rmgr::BTREE | rmgr::HASH | rmgr::SEQUENCE | rmgr::GENERIC => {
            true
        }
        rmgr::GIN => id == 0 && matches!(info, GIN_UPDATE_META_PAGE | GIN_DELETE_LIST_PAGES),
        _ => false,
    }
}

/// Both supported GIN records contain the complete `GinMetaPageData`.
fn gin_metapage(change: &BlockChange<'_>, page: &mut PageMut<'_>) -> Result<()> {
    const METADATA_SIZE: usize = size_of::<GinMetaData>();
    let opaque = GinOpaque { rightlink: u32::MAX.into(), maxoff: 0.into(), flags: GIN_META.into() };
    let at = if change.info == GIN_UPDATE_META_PAGE { 16 } else { 0 };
    page.init(opaque.as_bytes());
    page.reserve_contents(METADATA_SIZE)?.put(0, change.main.bytes_at(at, METADATA_SIZE)?)
}

/// Follows `seq_redo`. The record holds the relation's locator and then the sequence's only tuple.
fn sequence(change: &BlockChange<'_>, page: &mut PageMut<'_>) -> Result<()> {
    page.init(&u64::from(SEQ_MAGIC).to_le_bytes());
    page.push(change.main.bytes_from(crate::record::Locator::SIZE)?)
}

/// Follows `generic_redo`. The data is a list of byte ranges to overwrite. The gap between
/// `pd_lower` and `pd_upper` is not logged, and is zeroed.
fn generic(change: &BlockChange<'_>, page: &mut PageMut<'_>) -> Result<()> {
    let mut ranges = FieldReader(change.data);
    page.edit_raw(|bytes| {
        while !ranges.0.is_empty() {
            let (offset, len) = (ranges.u16()?, ranges.u16()?);
            bytes.put(offset.into(), ranges.take(len.into())?)?;
        }
        Ok(())
    })?;
    page.zero_gap();
    Ok(())
}
