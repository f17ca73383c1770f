//! Applies one record to one page.
//!
//! No function here reads a second page or does I/O, so pages can be replayed in any order and on any
//! thread. A record's CRC proves only that a server wrote it, not that it fits the page at hand, so
//! every offset and length is checked.

mod btree;
mod hash;
mod heap;
mod page;
mod posting;
mod prune;

use pagefile::{BlockNumber, Lsn};

pub(crate) use self::page::PageMut;
use crate::fields::{Cursor, Fault, Fields, Result, u32s};
use crate::format::{Format, rmgr};

const UNKNOWN_CHANGE: Fault = Fault("its type or block ID is unknown");

const GIN_UPDATE_META_PAGE: u8 = 0x60;
const GIN_DELETE_LIST_PAGES: u8 = 0x80;

/// What redo needs to know about the cluster.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rules {
    pub format: &'static Format,
    /// Whether checksums or `wal_log_hints` are on: `XLogHintBitIsNeeded`.
    pub logs_hints: bool,
}

/// The part of a record that concerns one block.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Change<'a> {
    /// The end of the record.
    pub lsn: Lsn,
    pub xid: u32,
    pub rmgr: u8,
    pub info: u8,
    /// The block's ID in the record, which tells its role.
    pub id: u8,
    pub block: BlockNumber,
    /// The numbers of the record's blocks by ID, as 32-bit values. Empty if it has only one.
    pub blocks: &'a [u8],
    pub main: &'a [u8],
    pub data: &'a [u8],
}

/// Whether a change sets the page's LSN. A few leave it, as the server's own redo does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stamp {
    Set,
    Keep,
}

impl Stamp {
    fn set_if(condition: bool) -> Self {
        if condition { Self::Set } else { Self::Keep }
    }
}

impl Change<'_> {
    /// The number of the block that has this ID in the record, if there is one.
    fn other_block(&self, id: usize) -> Option<BlockNumber> {
        u32s(self.blocks).nth(id).filter(|&block| block != BlockNumber::MAX)
    }

    fn required_block(&self, id: usize) -> Result<BlockNumber> {
        self.other_block(id).ok_or(Fault("it lacks one of its blocks"))
    }

    /// Changes `bytes`, which the caller has zeroed if the record initializes the page.
    pub fn apply(&self, bytes: &mut [u8], rules: Rules) -> Result<()> {
        let page = &mut PageMut::new(bytes, rules.format)?;
        let stamp = match self.rmgr {
            rmgr::HEAP => heap::redo(self, page, rules).map(|()| Stamp::Set),
            rmgr::HEAP2 => heap::redo_heap2(self, page, rules),
            rmgr::BTREE => btree::redo(self, page, rules.format).map(|()| Stamp::Set),
            rmgr::HASH => hash::redo(self, page, rules.format),
            rmgr::GIN => gin_metapage(self, page).map(|()| Stamp::Set),
            rmgr::SEQUENCE => sequence(self, page).map(|()| Stamp::Set),
            rmgr::GENERIC => generic(self, page).map(|()| Stamp::Set),
            _ => Err(UNKNOWN_CHANGE),
        }?;
        if stamp == Stamp::Set {
            set_lsn(bytes, self.lsn);
        }
        Ok(())
    }
}

/// Whether [`Change::apply`] handles block `id` of such a record.
pub(crate) fn is_supported(rmgr: u8, info: u8, id: u8) -> bool {
    match rmgr {
        rmgr::HEAP | rmgr::HEAP2 | rmgr::BTREE | rmgr::HASH | rmgr::SEQUENCE | rmgr::GENERIC => {
            true
        }
        rmgr::GIN => id == 0 && matches!(info, GIN_UPDATE_META_PAGE | GIN_DELETE_LIST_PAGES),
        _ => false,
    }
}

/// The LSN of a page, whose high half comes first.
pub(crate) fn lsn_of(page: &[u8]) -> Lsn {
    Lsn(page.u64_at(0).unwrap_or(0).rotate_left(32))
}

pub(crate) fn set_lsn(page: &mut [u8], lsn: Lsn) {
    page[..8].copy_from_slice(&lsn.0.rotate_left(32).to_le_bytes());
}

/// Whether a page was never initialized: `PageIsNew`.
pub(crate) fn is_new(page: &[u8]) -> bool {
    page.u16_at(page::UPPER) == Ok(0)
}

/// Both records hold the whole of `GinMetaPageData`.
fn gin_metapage(change: &Change<'_>, page: &mut PageMut<'_>) -> Result<()> {
    const METADATA_SIZE: usize = 56;
    // No right link, no items, and the flag GIN_META.
    const SPECIAL: [u8; 8] = [0xFF, 0xFF, 0xFF, 0xFF, 0, 0, 8, 0];
    let at = if change.info == GIN_UPDATE_META_PAGE { 16 } else { 0 };
    page.init(&SPECIAL);
    page.reserve_contents(METADATA_SIZE)?.put(0, change.main.bytes_at(at, METADATA_SIZE)?)
}

/// The record holds the sequence's only tuple, after the relation's locator.
fn sequence(change: &Change<'_>, page: &mut PageMut<'_>) -> Result<()> {
    const SEQUENCE_MAGIC: u64 = 0x1717;
    page.init(&SEQUENCE_MAGIC.to_le_bytes());
    page.push(change.main.bytes_from(crate::record::Locator::SIZE)?)
}

/// The data is a list of byte ranges to overwrite. The gap is not logged, and counts as zeros.
fn generic(change: &Change<'_>, page: &mut PageMut<'_>) -> Result<()> {
    let mut ranges = Cursor(change.data);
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
