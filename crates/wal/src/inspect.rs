//! The single steps of replay: visiting each record, restoring its images, and applying it to a
//! page. Use them to study a WAL, or to compare redo with a server's.

use std::path::PathBuf;
use std::sync::Arc;

use pagefile::{BlockNumber, Cluster, Files, ForkKind, Layout, Lsn, MajorVersion, ScanOptions};

use crate::edit::BlockNumbers;
use crate::format::{Rules, WalFormat};
use crate::overlay::{Paths, RelationFile};
use crate::read::RecoveryPlan;
use crate::record::{BlockChange, BlockRef, Record};
use crate::redo::add_implied_blocks;
use crate::replay::{replay_within, walk};
use crate::store::StoreLimits;
use crate::{ReplayError, Replayed, WalSource};

/// Like [`replay`](crate::replay()), but sorts in batches of `batch_bytes` and keeps only one batch
/// in memory. This lets a small WAL exercise the code for a large one.
///
/// # Errors
/// The same as for [`replay`](crate::replay()).
pub fn replay_in_batches(
    files: Arc<dyn Files>,
    cluster: &Cluster,
    wal: &dyn WalSource,
    batch_bytes: usize,
) -> Result<Replayed, ReplayError> {
    let limits = StoreLimits { batch_bytes, memory_bytes: batch_bytes };
    replay_within(files, cluster, wal, &ScanOptions::new(), limits)
}

/// One record of the WAL.
#[derive(Debug)]
pub struct RecordView<'a> {
    /// The LSN at which the record starts.
    pub start: Lsn,
    /// The ID of the resource manager.
    pub rmgr: u8,
    /// The record type.
    pub info: u8,
    /// The whole record, including its header.
    pub bytes: &'a [u8],
    record: &'a Record<'a>,
    blocks: &'a [BlockRef],
    main: &'a [u8],
    paths: &'a Paths,
    rules: Rules,
}

/// One block reference of a record.
#[derive(Debug)]
pub struct BlockView<'a> {
    /// The ID of the reference within the record. It is 33 for a page of the visibility map that
    /// the record changes without naming it.
    pub id: u8,
    /// The fork that has the block.
    pub fork: ForkKind,
    /// The block number within the fork.
    pub block: BlockNumber,
    /// Whether redo starts from the logged image.
    pub applies_image: bool,
    /// Whether redo starts from a zeroed page.
    pub will_init: bool,
    view: &'a RecordView<'a>,
    reference: &'a BlockRef,
}

/// Calls `visit` with each record that [`replay`](crate::replay()) would use.
///
/// # Errors
/// The same as for [`replay`](crate::replay()).
pub fn for_each_record(
    files: &dyn Files,
    cluster: &Cluster,
    wal: &dyn WalSource,
    mut visit: impl FnMut(&RecordView<'_>),
) -> Result<(), ReplayError> {
    let plan = RecoveryPlan::new(files, cluster, wal)?;
    let (paths, rules) = (&Paths::new(cluster.control.version), plan.rules);
    walk(&plan, wal, &ScanOptions::new(), |record, blocks, main| {
        let &Record { start, rmgr, info, bytes, .. } = record;
        visit(&RecordView { start, rmgr, info, bytes, record, blocks, main, paths, rules });
        Ok(())
    })
    .map(drop)
}

/// Decodes `bytes` as a record of this version, and calls `visit` if that succeeds. The record's
/// length, its link to the previous record and its CRC are not checked.
pub fn with_record(version: MajorVersion, bytes: &[u8], visit: impl FnOnce(&RecordView<'_>)) {
    let Some(format) = WalFormat::of(version) else { return };
    let Ok((record, _)) = &Record::parse(bytes, Lsn(0), Lsn(bytes.len() as u64)) else { return };
    let (&Record { start, rmgr, info, .. }, blocks) = (record, &mut Vec::new());
    if let Ok(main) = record.decode(format, blocks) {
        let (paths, rules) = (&Paths::new(version), Rules { format, logs_hints: true });
        add_implied_blocks(record, main, Layout::default().block_size(), blocks);
        visit(&RecordView { start, rmgr, info, bytes, record, blocks, main, paths, rules });
    }
}

impl RecordView<'_> {
    /// The blocks that the record refers to.
    pub fn blocks(&self) -> impl Iterator<Item = BlockView<'_>> {
        self.blocks.iter().map(|reference| {
            let &BlockRef { id, fork, block, applies_image, will_init, .. } = reference;
            BlockView { id, fork, block, applies_image, will_init, view: self, reference }
        })
    }
}

impl BlockView<'_> {
    /// The path of the first segment of the block's fork, relative to the data directory.
    pub fn path(&self) -> PathBuf {
        let &BlockRef { locator, fork, .. } = self.reference;
        let file = RelationFile { filenode: locator.filenode, fork, segment: 0 };
        self.view.paths.of_database(locator.dir).join(file.name())
    }

    /// Overwrites `page` with the logged image. Returns `None` if there is no image.
    pub fn restore_image(&self, page: &mut [u8]) -> Option<Result<(), &'static str>> {
        let stored = self.view.record.image_of(self.reference);
        Some(self.reference.image?.restore(stored, page).map_err(|why| why.0))
    }

    /// Applies the record to `page`, regardless of the page's LSN. Returns `None` if replay would
    /// restore an image instead, or would not change the block.
    pub fn redo(&self, page: &mut [u8]) -> Option<Result<(), &'static str>> {
        let RecordView { record, blocks, main, rules, .. } = *self.view;
        let numbers = BlockNumbers::of(blocks);
        let change = BlockChange::of(record, self.reference, &numbers, main);
        let change = change.filter(|_| !self.applies_image)?;
        if self.will_init {
            page.fill(0);
        }
        let result = match self.fork {
            ForkKind::VisibilityMap => change.apply_to_map(page, rules),
            _ => change.apply(page, rules),
        };
        Some(result.map_err(|why| why.0))
    }
}
