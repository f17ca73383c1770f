//! Applies one record to one page.
//!
//! No function here reads a second page or does I/O, so pages can be replayed in any order and on
//! any thread. A valid CRC shows that a record is intact, but not that it matches the page.
//! Therefore every offset and length is checked.

mod btree;
mod hash;
mod heap;
mod page;

use pagefile::format::gin::{GIN_META, GinMetaData, GinOpaque};
use pagefile::format::heap::SEQ_MAGIC;
use zerocopy::IntoBytes;

use self::page::PageMut;
use crate::fields::{FieldAccess, FieldReader, Result};
use crate::format::{Rules, rmgr};
use crate::record::{BlockChange, Locator, UNKNOWN_CHANGE};

const GIN_UPDATE_META_PAGE: u8 = 0x60;
const GIN_DELETE_LIST_PAGES: u8 = 0x80;

impl BlockChange<'_> {
    /// Applies the change to the page in `bytes`. If the record initializes the page, the caller
    /// must zero it first.
    pub fn apply(&self, bytes: &mut [u8], rules: Rules) -> Result<()> {
        let page = &mut PageMut::new(bytes, rules)?;
        match self.rmgr {
            rmgr::HEAP => heap::redo(self, page),
            rmgr::HEAP2 => heap::redo_heap2(self, page),
            rmgr::BTREE => btree::redo(self, page),
            rmgr::HASH => hash::redo(self, page),
            rmgr::GIN => gin_metapage(self, page),
            rmgr::SEQUENCE => sequence(self, page),
            rmgr::GENERIC => page.overwrite(FieldReader(self.data)),
            _ => Err(UNKNOWN_CHANGE),
        }?;
        if !page.keeps_lsn {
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
    page.push(change.main.bytes_from(Locator::SIZE)?)
}
