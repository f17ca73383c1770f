//! Applies one record to one page.
//!
//! No function here reads a second page or does I/O, so pages can be replayed in any order and on
//! any thread. A valid CRC shows that a record is intact, but not that it matches the page.
//! Therefore every offset and length is checked.

mod brin;
mod btree;
mod gin;
mod gist;
mod hash;
mod heap;
mod page;
mod spgist;
mod visibility_map;

use pagefile::Lsn;
use pagefile::format::heap::SEQ_MAGIC;

use self::page::PageMut;
pub(crate) use self::visibility_map::{add_implied_blocks, truncate_map};
use crate::fields::{FieldAccess, FieldReader, Result};
use crate::format::{Rules, rmgr};
use crate::record::{BlockChange, IMPLIED_BLOCK_ID, Locator, UNKNOWN_CHANGE};

impl BlockChange<'_> {
    /// Whether a page with this LSN lacks the change. Follows `XLogReadBufferForRedo`.
    #[inline]
    pub fn is_needed_by(&self, page_lsn: Lsn) -> bool {
        // A change that does not name its block leaves no trace in the page's LSN.
        page_lsn < self.lsn
            || self.id == IMPLIED_BLOCK_ID
            || page_lsn == self.lsn && changes_its_image(self.rmgr, self.info, self.id)
    }

    /// Applies the change to the page in `bytes`. If the record initializes the page, the caller
    /// must zero it first.
    pub fn apply(&self, bytes: &mut [u8], rules: Rules) -> Result<()> {
        let page = &mut PageMut::new(bytes, rules)?;
        match self.rmgr {
            rmgr::HEAP => heap::redo(self, page),
            rmgr::HEAP2 => heap::redo_heap2(self, page),
            rmgr::BTREE => btree::redo(self, page),
            rmgr::HASH => hash::redo(self, page),
            rmgr::GIN => gin::redo(self, page),
            rmgr::GIST => gist::redo(self, page),
            rmgr::SPGIST => spgist::redo(self, page),
            rmgr::BRIN => brin::redo(self, page),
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

/// Whether the image of block `id` in a record of this type lacks the record's own change.
#[inline]
pub(crate) fn changes_its_image(rmgr: u8, info: u8, id: u8) -> bool {
    rmgr == rmgr::GIST && gist::completes_split(info, id)
}

/// Follows `seq_redo`. The record holds the relation's locator and then the sequence's only tuple.
fn sequence(change: &BlockChange<'_>, page: &mut PageMut<'_>) -> Result<()> {
    page.init(&u64::from(SEQ_MAGIC).to_le_bytes());
    page.push(change.main.bytes_from(Locator::SIZE)?)
}
