//! Tracks the effect of the records on files, directories and transactions. Changes to pages are
//! only collected here, and are applied later.

mod file_tree;
mod history;
mod transactions;

use pagefile::{BlockNumber, ControlFile, Files, ForkKind};

pub(crate) use self::file_tree::{DatabaseHistory, FileTree, RelationHistory};
pub(crate) use self::history::{Changes, History, SlruHistory};
pub(crate) use self::transactions::TransactionLog;
use crate::edit::{ImagePlace, PageEdit};
use crate::fields::Result;
use crate::format::{WalFormat, rmgr};
use crate::record::{BlockRef, Record};
use crate::redo::{self, BlockChange};
use crate::store::StoreBuilder;

/// Redo functions need the block numbers only for block IDs below this.
const NUMBERED_BLOCKS: usize = 4;
/// The part of a heap record's main data that redo needs. With `wal_level=logical`, the old row
/// follows it.
const HEAP_MAIN_BYTES: usize = 16;

#[derive(Debug)]
pub(crate) struct ReplayState {
    format: &'static WalFormat,
    pub tree: FileTree,
    pub transactions: TransactionLog,
    pub changes: Changes,
}

impl ReplayState {
    pub fn new(
        copy: &dyn Files,
        control: &ControlFile,
        format: &'static WalFormat,
        store: StoreBuilder,
    ) -> Self {
        Self {
            format,
            tree: FileTree::default(),
            transactions: TransactionLog::new(copy, control, format),
            changes: Changes::new(store),
        }
    }

    #[inline]
    pub fn add(&mut self, record: &Record<'_>, blocks: &[BlockRef], main: &[u8]) -> Result<()> {
        let Self { format, tree, transactions, changes } = self;
        transactions.saw_xid(record.xid);
        let numbers = BlockNumbers::of(blocks);
        for block in blocks {
            let history = tree.fork(block.locator, block.fork);
            match Effect::of(record, block, &numbers, main) {
                Effect::Edit(edit) => history.add(block.block, &edit, changes),
                Effect::Unsupported => {
                    history.unsupported_rmgr = Some(record.rmgr);
                    history.extend_to(block.block);
                    if block.will_init {
                        history.add(block.block, &PageEdit::UnsupportedInit, changes);
                    }
                }
                Effect::None => {}
            }
        }
        match record.rmgr {
            rmgr::TRANSACTION => transactions.transaction_record(record, main, tree, changes),
            rmgr::CLOG => transactions.clog_record(record.info, main, changes),
            rmgr::MULTIXACT => transactions.multixact_record(record.info, main, changes),
            rmgr::STORAGE => tree.file_record(record.info, main),
            rmgr::DATABASE => tree.database_record(record.info, main, format),
            rmgr::TABLESPACE => tree.tablespace_record(record.info, main),
            rmgr::RELATION_MAP => tree.relation_map_record(main),
            _ => Ok(()),
        }
    }
}

/// The block numbers of one WAL record, indexed by block ID, for [`BlockChange::blocks`]. It is empty if
/// the record has only one block.
pub(crate) struct BlockNumbers {
    by_id: [[u8; 4]; NUMBERED_BLOCKS],
    count: usize,
}

impl BlockNumbers {
    #[inline]
    pub fn of(blocks: &[BlockRef]) -> Self {
        let mut numbers = Self { by_id: [BlockNumber::MAX.to_le_bytes(); _], count: 0 };
        if blocks.len() > 1 {
            for block in blocks.iter().filter(|block| usize::from(block.id) < NUMBERED_BLOCKS) {
                numbers.by_id[usize::from(block.id)] = block.block.to_le_bytes();
                numbers.count = usize::from(block.id) + 1;
            }
        }
        numbers
    }
}

/// The effect of a record on one of its blocks.
pub(crate) enum Effect<'a> {
    Edit(PageEdit<'a>),
    Unsupported,
    None,
}

impl<'a> Effect<'a> {
    #[inline]
    pub fn of(
        record: &Record<'a>,
        block: &BlockRef,
        numbers: &'a BlockNumbers,
        main: &'a [u8],
    ) -> Self {
        let &Record { start, end, xid, rmgr, info, .. } = record;
        if let Some(layout) = block.image.filter(|_| block.applies_image) {
            let place = match record.is_kept {
                true => ImagePlace::Segment { record: start, offset: block.payload_at as u32 },
                false => ImagePlace::Copied(record.image_of(block)),
            };
            return Self::Edit(PageEdit::Image { end, layout, place });
        }
        // The free space map and the visibility map get only their full-page images. An
        // XLOG_FPI_FOR_HINT record has no image if full_page_writes is off.
        if matches!(block.fork, ForkKind::FreeSpaceMap | ForkKind::VisibilityMap)
            || rmgr == rmgr::XLOG
        {
            return Self::None;
        }
        if !redo::is_supported(rmgr, info, block.id) {
            return Self::Unsupported;
        }
        let change = BlockChange {
            lsn: end,
            xid,
            rmgr,
            info,
            id: block.id,
            block: block.block,
            blocks: numbers.by_id[..numbers.count].as_flattened(),
            main: if rmgr == rmgr::HEAP { &main[..main.len().min(HEAP_MAIN_BYTES)] } else { main },
            data: record.data_of(block),
        };
        Self::Edit(PageEdit::Change { change, initializes: block.will_init })
    }
}
