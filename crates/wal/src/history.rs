//! Tracks the WAL's changes to files, and the creation, truncation and removal of relations,
//! databases and tablespaces.
//!
//! The layouts are in `catalog/storage_xlog.h`, `commands/dbcommands_xlog.h`,
//! `commands/tablespace.h` and `utils/relmapper.h`.

use std::ops::Range;

use foldhash::HashMap;
use pagefile::format::visibility_map::BitPlace;
use pagefile::{BlockNumber, ForkKind, Oid};

use crate::edit::{BlockNumbers, PageEdit};
use crate::fields::{FieldAccess, FieldReader, RecordError, Result, u32s};
use crate::format::{DatabaseAction, WalFormat, rmgr};
use crate::record::{BlockChange, BlockRef, DatabaseDir, Locator, Record, UNKNOWN_TYPE};
use crate::store::{BlockKey, StoreBuilder};

/// The changes to a file between two events that affect the whole file.
///
/// A truncation shortens the existing layers and starts a new one, so that a block which is added
/// again starts empty. When a database is copied, the source and the target share the existing
/// layers, and each then starts a new layer of its own.
#[derive(Clone, Debug)]
pub(crate) struct Layer {
    pub id: u32,
    /// The range of blocks that have changes. Changes beyond it were discarded by a truncation.
    pub blocks: Range<BlockNumber>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct History {
    pub layers: Vec<Layer>,
    /// Whether further changes go to the last layer.
    is_open: bool,
    /// The smallest length that the file was truncated to. The copy's blocks from there on are
    /// ignored.
    pub truncated_to: Option<BlockNumber>,
    /// The minimum length of the file, regardless of its length in the copy.
    pub min_blocks: BlockNumber,
    /// The number of block references to this file in the WAL.
    pub references: u64,
    pub was_created: bool,
    /// Whether a record of an extension's own resource manager changed a page.
    pub has_extension_records: bool,
}

impl History {
    /// Extends the file, if necessary, so that it includes this block.
    #[inline]
    fn extend_to(&mut self, block: BlockNumber) {
        self.min_blocks = self.min_blocks.max(block + 1);
        self.references += 1;
    }

    #[inline]
    pub fn add(&mut self, block: BlockNumber, edit: &PageEdit<'_>, store: &mut StoreBuilder) {
        self.extend_to(block);
        self.add_if_present(block, edit, store);
    }

    /// Like [`Self::add`], but the edit has no effect if the file does not have the block.
    #[inline]
    fn add_if_present(
        &mut self,
        block: BlockNumber,
        edit: &PageEdit<'_>,
        store: &mut StoreBuilder,
    ) {
        if !self.is_open {
            self.layers.push(Layer { id: store.new_layer(), blocks: block..block });
            self.is_open = true;
        }
        let layer = self.layers.last_mut().expect("an open history has a layer");
        layer.blocks = layer.blocks.start.min(block)..layer.blocks.end.max(block + 1);
        let key = BlockKey::new(layer.id, block);
        store.push(key, edit.replaces_page(), |bytes| edit.encode(bytes));
    }

    fn truncate(&mut self, blocks: BlockNumber) {
        self.is_open = false;
        self.truncated_to = Some(self.truncated_to.map_or(blocks, |it| it.min(blocks)));
        self.min_blocks = self.min_blocks.min(blocks);
        self.layers.retain_mut(|layer| {
            layer.blocks.end = layer.blocks.end.min(blocks);
            !layer.blocks.is_empty()
        });
    }
}

/// The files of one relation that the WAL mentions.
#[derive(Clone, Debug, Default)]
pub(crate) struct RelationHistory {
    /// Whether the relation was dropped at some point. The copy's files are then ignored.
    pub was_dropped: bool,
    /// The history of each fork, indexed by fork number.
    pub forks: [Option<Box<History>>; 4],
}

/// The directory of a database in a tablespace, if the WAL mentions it.
#[derive(Clone, Debug, Default)]
pub(crate) struct DatabaseHistory {
    /// The directory of the copy that holds the database's files before replay. It is the
    /// template's directory if `CREATE DATABASE` copied that, and `None` after the database was
    /// dropped.
    pub source: Option<DatabaseDir>,
    /// Whether the directory exists even if the copy does not have it.
    pub was_created: bool,
    /// Whether the database was created empty. The record for that also creates `PG_VERSION`.
    pub has_version_file: bool,
    pub relations: HashMap<Oid, RelationHistory>,
    /// The contents of `pg_filenode.map`, if they were logged.
    pub relation_map: Option<Vec<u8>>,
}

/// The databases and tablespaces that the WAL mentions.
#[derive(Debug, Default)]
pub(crate) struct FileTree {
    pub databases: HashMap<DatabaseDir, DatabaseHistory>,
    /// For each tablespace that was created or dropped, whether it exists after replay.
    pub tablespaces: HashMap<Oid, bool>,
}

impl FileTree {
    #[inline]
    fn database(&mut self, dir: DatabaseDir) -> &mut DatabaseHistory {
        let as_copied = || DatabaseHistory { source: Some(dir), ..DatabaseHistory::default() };
        self.databases.entry(dir).or_insert_with(as_copied)
    }

    #[inline]
    fn relation(&mut self, locator: Locator) -> &mut RelationHistory {
        self.database(locator.dir).relations.entry(locator.filenode).or_default()
    }

    #[inline]
    fn fork(&mut self, locator: Locator, fork: ForkKind) -> &mut History {
        self.relation(locator).forks[fork as usize].get_or_insert_default()
    }

    /// Adds the record's changes to pages to the histories of their forks.
    #[inline]
    pub fn add_blocks(
        &mut self,
        record: &Record<'_>,
        blocks: &[BlockRef],
        main: &[u8],
        store: &mut StoreBuilder,
    ) {
        let numbers = BlockNumbers::of(blocks);
        for block in blocks {
            let history = self.fork(block.locator, block.fork);
            if let Some(image) = PageEdit::image(record, block) {
                history.add(block.block, &image, store);
            } else if record.rmgr >= rmgr::FIRST_CUSTOM {
                history.has_extension_records = true;
                history.extend_to(block.block);
                if block.will_init {
                    history.add(block.block, &PageEdit::UnsupportedInit, store);
                }
            }
            if let Some(change) = BlockChange::of(record, block, &numbers, main) {
                let edit = PageEdit::Change { change, initializes: block.will_init };
                history.add(block.block, &edit, store);
            }
        }
    }

    pub fn drop_relation(&mut self, locator: Locator) {
        *self.relation(locator) =
            RelationHistory { was_dropped: true, ..RelationHistory::default() };
    }

    pub fn file_record(
        &mut self,
        info: u8,
        main: &[u8],
        page_size: usize,
        store: &mut StoreBuilder,
    ) -> Result<()> {
        const CREATE: u8 = 0x10;
        const TRUNCATE: u8 = 0x20;
        const TRUNCATES_MAIN_FORK: u32 = 1;
        const TRUNCATES_VISIBILITY_MAP: u32 = 2;
        match info {
            // This must not empty an existing file. With wal_level=minimal, its pages may not be in
            // the WAL.
            CREATE => {
                let (locator, number) = (Locator::parse(main)?, main.u32_at(Locator::SIZE)?);
                let fork = ForkKind::ALL.get(number as usize);
                let fork = *fork.ok_or(RecordError("a record refers to an unknown fork"))?;
                self.fork(locator, fork).was_created = true;
                self.database(locator.dir).was_created = true;
            }
            TRUNCATE => {
                let (blocks, flags) = (main.u32_at(0)?, main.u32_at(16)?);
                let locator = Locator::parse(main.bytes_from(4)?)?;
                if flags & TRUNCATES_MAIN_FORK != 0 {
                    self.fork(locator, ForkKind::Main).truncate(blocks);
                }
                // Follows `visibilitymap_prepare_truncate`.
                if flags & TRUNCATES_VISIBILITY_MAP != 0 {
                    let map = self.fork(locator, ForkKind::VisibilityMap);
                    let BitPlace { block, byte, shift } = BitPlace::of(blocks, page_size);
                    map.add_if_present(block, &PageEdit::TruncateMap(blocks), store);
                    map.truncate(block + u32::from((byte, shift) != (0, 0)));
                }
            }
            _ => return Err(UNKNOWN_TYPE),
        }
        Ok(())
    }

    pub fn database_record(&mut self, info: u8, main: &[u8], format: &WalFormat) -> Result<()> {
        let mut fields = FieldReader(main);
        let database = fields.u32()?;
        let dir = |tablespace| DatabaseDir { tablespace, database };
        match format.database_actions.get(usize::from(info >> 4)).ok_or(UNKNOWN_TYPE)? {
            DatabaseAction::CopyFiles => {
                let target = dir(fields.u32()?);
                let source = DatabaseDir { database: fields.u32()?, tablespace: fields.u32()? };
                self.copy_database(source, target);
            }
            DatabaseAction::CreateEmpty => {
                let created = self.database(dir(fields.u32()?));
                (created.was_created, created.has_version_file) = (true, true);
            }
            DatabaseAction::DropOne => self.drop_database(dir(fields.u32()?)),
            DatabaseAction::DropList => {
                let count = fields.u32()?;
                u32s(fields.items(count, 4)?).for_each(|it| self.drop_database(dir(it)));
            }
        }
        Ok(())
    }

    /// Copies a database, as `dbase_redo` does. The record has no pages: the target starts with the
    /// state that the source has at this point of replay.
    fn copy_database(&mut self, source: DatabaseDir, target: DatabaseDir) {
        let source = self.database(source);
        let forks = source.relations.values_mut().flat_map(|relation| &mut relation.forks);
        forks.flatten().for_each(|history| history.is_open = false);
        let copy = DatabaseHistory { was_created: true, ..source.clone() };
        self.databases.insert(target, copy);
    }

    fn drop_database(&mut self, dir: DatabaseDir) {
        self.databases.insert(dir, DatabaseHistory::default());
    }

    pub fn tablespace_record(&mut self, info: u8, main: &[u8]) -> Result<()> {
        const CREATE: u8 = 0x00;
        const DROP: u8 = 0x10;
        if !matches!(info, CREATE | DROP) {
            return Err(UNKNOWN_TYPE);
        }
        self.tablespaces.insert(main.u32_at(0)?, info == CREATE);
        Ok(())
    }

    pub fn relation_map_record(&mut self, main: &[u8]) -> Result<()> {
        let mut fields = FieldReader(main);
        let dir = DatabaseDir { database: fields.u32()?, tablespace: fields.u32()? };
        let len = fields.u32()?;
        self.database(dir).relation_map = Some(fields.items(len, 1)?.to_vec());
        Ok(())
    }
}
