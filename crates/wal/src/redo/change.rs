//! The input and the result of the function that applies one kind of record.

use pagefile::{BlockNumber, Lsn};

use crate::fields::{RecordError, Result, u32s};
use crate::format::WalFormat;

pub(super) const UNKNOWN_CHANGE: RecordError = RecordError("its type or block ID is unknown");

/// The properties of the cluster that affect redo.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rules {
    pub format: &'static WalFormat,
    /// Whether checksums or `wal_log_hints` are on: `XLogHintBitIsNeeded`.
    pub logs_hints: bool,
}

/// The part of a record that concerns one block.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BlockChange<'a> {
    /// The end of the record.
    pub lsn: Lsn,
    pub xid: u32,
    pub rmgr: u8,
    pub info: u8,
    /// The block's ID within the record. It tells the block's role, such as the left page of a
    /// split.
    pub id: u8,
    pub block: BlockNumber,
    /// The numbers of the record's blocks as 32-bit values, indexed by block ID. It is empty if the
    /// record has only one block.
    pub blocks: &'a [u8],
    pub main: &'a [u8],
    pub data: &'a [u8],
}

/// Whether a change sets the page's LSN. A few changes keep the old LSN, as they do on a server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum PageLsn {
    Set,
    Keep,
}

impl PageLsn {
    pub(super) fn set_if(condition: bool) -> Self {
        if condition { Self::Set } else { Self::Keep }
    }
}

impl BlockChange<'_> {
    /// Returns the number of the block with this ID, if the record has such a block.
    pub(super) fn other_block(&self, id: usize) -> Option<BlockNumber> {
        u32s(self.blocks).nth(id).filter(|&block| block != BlockNumber::MAX)
    }

    pub(super) fn required_block(&self, id: usize) -> Result<BlockNumber> {
        self.other_block(id).ok_or(RecordError("one of its block references is missing"))
    }
}
