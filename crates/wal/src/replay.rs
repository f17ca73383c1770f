//! The first phase of replay, which reads the WAL, and its result.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use pagefile::{Cluster, Files, ForkKind, Lsn, ScanOptions};

use crate::error::{ReplayError, WalProblem};
use crate::fields::{FieldAccess, ensure};
use crate::format::rmgr;
use crate::history::FileTree;
use crate::overlay::{Paths, Redo, ReplayedFiles};
use crate::point::RecoveryPoint;
use crate::read::{
    CONTROL_FILE, NoRecord, RecordReader, RecoveryPlan, ReplayInput, WalSegments, WalSource,
};
use crate::record::{BlockRef, Record};
use crate::redo::add_implied_blocks;
use crate::store::{StoreBuilder, StoreLimits};
use crate::transactions::TransactionLog;

const XLOG_CHECKPOINT_SHUTDOWN: u8 = 0x00;
const XLOG_CHECKPOINT_ONLINE: u8 = 0x10;
const XLOG_BACKUP_END: u8 = 0x50;
/// The limit for a record of a transaction or a multixact. Each transaction ID in such a record
/// becomes an entry in the store, and the entries of one record must fit in one batch.
const MAX_TRANSACTION_RECORD_BYTES: usize = 256 << 20;

/// A copy of a cluster after WAL replay.
#[derive(Debug)]
#[non_exhaustive]
pub struct Replayed {
    /// The replayed files. They look like the files of a cluster that was shut down cleanly.
    ///
    /// A page is replayed when it is read. The read fails if a record cannot be applied to the
    /// page. A damaged page stays damaged, unless the WAL replaces the whole page.
    pub files: Arc<dyn Files>,
    /// The end of the last record that was replayed.
    pub lsn: Lsn,
    /// More about that position. [`check_archive`](crate::check_archive) goes on from there.
    pub point: RecoveryPoint,
    /// Whether replay continued to the end of the WAL, as it does for a crash copy or a snapshot.
    /// It is false if replay stopped at the end of a backup.
    ///
    /// If it is true, WAL may be missing at the end. The only sign of that is a page that is newer
    /// than [`lsn`](Self::lsn).
    pub reached_end_of_wal: bool,
    /// The problem at which replay stopped, if the copy was already consistent and more WAL
    /// follows. A server would also stop there and start normally, but transactions are probably
    /// lost.
    pub early_end: Option<WalProblem>,
    /// The relations that have records of an extension's own resource manager, which cannot be
    /// applied. Their lengths are correct and their full-page images are restored, but their pages
    /// may be out of date. Each path is that of the main fork's first segment, relative to the data
    /// directory, and the paths are sorted.
    pub partly_replayed: Vec<PathBuf>,
    /// The first page of `pg_xact` that the WAL created. The WAL has the outcome of every
    /// transaction from that page on, whatever the copy has.
    pub first_new_status_page: Option<u32>,
}

/// Reads the WAL of a copy, and returns the files that a server would have after recovery.
///
/// A backup is replayed to the end of the backup. Any other copy is replayed to the end of its WAL.
/// `cluster` must have been read from `files`. The files and the WAL must not change while the
/// result is in use.
///
/// # Errors
/// Fails if the WAL cannot be read, or if it is missing or damaged before the point at which the
/// copy is consistent.
pub fn replay(
    files: Arc<dyn Files>,
    cluster: &Cluster,
    wal: &dyn WalSource,
    options: &ScanOptions,
) -> Result<Replayed, ReplayError> {
    replay_within(files, cluster, wal, options, StoreLimits::DEFAULT)
}

pub(crate) fn replay_within(
    files: Arc<dyn Files>,
    cluster: &Cluster,
    wal: &dyn WalSource,
    options: &ScanOptions,
    limits: StoreLimits,
) -> Result<Replayed, ReplayError> {
    let (control, plan) = (&cluster.control, RecoveryPlan::new(&*files, cluster, wal)?);
    let (mut tree, mut store) =
        (FileTree::default(), StoreBuilder::new(limits, options.max_threads()));
    let mut transactions = TransactionLog::new(&*files, control, plan.rules.format);
    let walked = walk(&plan, wal, options, |record, blocks, main| {
        let store = &mut store;
        transactions.saw_xid(record.xid);
        tree.add_blocks(record, blocks, main, store);
        match record.rmgr {
            rmgr::TRANSACTION => transactions.transaction_record(record, main, &mut tree, store)?,
            rmgr::CLOG => transactions.clog_record(record.info, main, store)?,
            rmgr::MULTIXACT => transactions.multixact_record(record.info, main, store)?,
            rmgr::STORAGE => tree.file_record(record.info, main, plan.block_size, store)?,
            rmgr::DATABASE => tree.database_record(record.info, main, plan.rules.format)?,
            rmgr::TABLESPACE => tree.tablespace_record(record.info, main)?,
            rmgr::RELATION_MAP => tree.relation_map_record(main)?,
            _ => {}
        }
        if !record.is_kept {
            store.enable_compaction();
        }
        store.make_room().map_err(|error| NoRecord::Failed(ReplayError::temporary_file(error)))
    })?;

    let store = store.finish().map_err(ReplayError::temporary_file)?;
    let partly_replayed = partly_replayed_relations(&tree, &Paths::new(control.version));
    let path = files.full_path(Path::new(CONTROL_FILE));
    let (segments, rules) = (walked.segments, plan.rules);
    let redo = Redo { copy: files, store, segments, rules, control: control.clone() };
    let first_new_status_page = transactions.first_new_status_page;
    let files = ReplayedFiles::new(redo, tree, transactions)
        .map_err(|error| ReplayError::InvalidStart { path, cause: error.to_string() })?;
    Ok(Replayed {
        files: Arc::new(files),
        lsn: walked.point.end,
        point: walked.point,
        reached_end_of_wal: !plan.stops_when_consistent,
        early_end: walked.early_end,
        partly_replayed,
        first_new_status_page,
    })
}

/// Reads the last checkpoint record of a cluster that was shut down. Such a cluster needs no replay,
/// but a server does not start without that record (`ReadCheckpointRecord`).
///
/// # Errors
/// The same as for [`replay`].
pub fn check_checkpoint(
    files: &dyn Files,
    cluster: &Cluster,
    wal: &dyn WalSource,
    options: &ScanOptions,
) -> Result<(), ReplayError> {
    let mut plan = RecoveryPlan::new(files, cluster, wal)?;
    plan.stops_when_consistent = true;
    let checkpoint = cluster.control.recovery.checkpoint;
    let visit = |record: &Record<'_>, _: &[BlockRef], _: &[u8]| {
        let is_checkpoint = (record.rmgr, record.info) == (rmgr::XLOG, XLOG_CHECKPOINT_SHUTDOWN);
        let why = "the record is not the checkpoint that pg_control refers to";
        Ok(ensure(is_checkpoint || record.start != checkpoint, why)?)
    };
    walk(&plan, wal, options, visit).map(drop)
}

pub(crate) struct WalkResult {
    segments: WalSegments,
    point: RecoveryPoint,
    early_end: Option<WalProblem>,
}

/// Calls `visit` for each record that the plan covers, with the record's blocks and main data.
pub(crate) fn walk(
    plan: &RecoveryPlan,
    wal: &dyn WalSource,
    options: &ScanOptions,
    mut visit: impl FnMut(&Record<'_>, &[BlockRef], &[u8]) -> Result<(), NoRecord>,
) -> Result<WalkResult, ReplayError> {
    let mut reader = RecordReader::new(plan, ReplayInput::new(plan, wal, options), plan.start.0);
    let (mut blocks, mut open_backup) = (Vec::new(), plan.backup_start);
    let mut point = RecoveryPoint { end: plan.start, ..RecoveryPoint::default() };
    let mut has_seen_checkpoint = false;
    let early_end = loop {
        let is_consistent = point.end >= plan.min_end && open_backup.is_none();
        if is_consistent && plan.stops_when_consistent {
            break None;
        }
        let record = match reader.next_record() {
            Ok(record) => record,
            Err(NoRecord::End(why)) if is_consistent => {
                break reader
                    .input
                    .has_wal_after(reader.page_lsn())
                    .then(|| reader.problem_at_stop(why));
            }
            Err(NoRecord::End(why)) => {
                return Err(ReplayError::Incomplete(reader.problem_at_stop(why)));
            }
            Err(NoRecord::Failed(error)) => return Err(error),
        };

        // The CRC is valid, so from here on an error means damage and not the normal end of the
        // WAL.
        let damaged = |why| {
            ReplayError::Incomplete(WalProblem::new(
                plan.segment_name(record.start.0),
                record.start,
                why,
            ))
        };
        let main = record.decode(plan.rules.format, &mut blocks).map_err(damaged)?;
        check_features(&blocks)?;
        check_size(&record)?;
        add_implied_blocks(&record, main, plan.block_size, &mut blocks);
        visit(&record, &blocks, main).map_err(|stop| match stop {
            NoRecord::End(why) => damaged(why),
            NoRecord::Failed(error) => error,
        })?;
        match (record.rmgr, record.info) {
            // Other backups may have been running at the same time.
            (rmgr::XLOG, XLOG_BACKUP_END) => {
                if let Some(path) = &plan.absent_label
                    && main.u64_at(0).is_ok_and(|start| start < plan.start.0)
                {
                    let cause = "it is missing, but the WAL shows that the copy is a base backup \
                                 that began before the checkpoint in pg_control; without the \
                                 label, recovery starts too late and corrupts it";
                    let (path, cause) = (path.clone(), cause.to_owned());
                    return Err(ReplayError::InvalidStart { path, cause });
                }
                open_backup.take_if(|start| main.u64_at(0) == Ok(start.0));
            }
            // The first field of a checkpoint record is its redo point.
            (rmgr::XLOG, XLOG_CHECKPOINT_SHUTDOWN | XLOG_CHECKPOINT_ONLINE) => {
                has_seen_checkpoint |= main.u64_at(0) == Ok(plan.start.0)
                    && plan.label.as_ref().is_some_and(|(_, lsn)| *lsn == record.start);
            }
            _ => {}
        }
        point.pass(&record, plan.rules.format);
    };
    point.timeline = plan.timelines.at(point.last_record.0);
    // The label has no checksum. With a wrong LSN in it, replay would start or stop in the wrong
    // place, and the result would look exact.
    if let Some((path, lsn)) = plan.label.as_ref().filter(|_| !has_seen_checkpoint) {
        let cause = format!(
            "it does not match the WAL, which has no checkpoint at {lsn} with the redo point {}",
            plan.start
        );
        return Err(ReplayError::InvalidStart { path: path.clone(), cause });
    }
    Ok(WalkResult { segments: reader.input.segments, point, early_end })
}

#[inline]
fn check_size(record: &Record<'_>) -> Result<(), ReplayError> {
    if record.bytes.len() > MAX_TRANSACTION_RECORD_BYTES
        && matches!(record.rmgr, rmgr::TRANSACTION | rmgr::MULTIXACT)
    {
        let lsn = record.start;
        return Err(ReplayError::Unsupported(format!(
            "the transaction record at LSN {lsn} is larger than the limit of 256 MiB"
        )));
    }
    Ok(())
}

#[inline]
fn check_features(blocks: &[BlockRef]) -> Result<(), ReplayError> {
    match blocks.iter().find_map(|block| block.image?.compression.missing_feature()) {
        Some(feature) => Err(ReplayError::Unsupported(format!(
            "the WAL has pages compressed with {feature}, but this build does not have the feature \"{feature}\""
        ))),
        None => Ok(()),
    }
}

fn partly_replayed_relations(tree: &FileTree, paths: &Paths) -> Vec<PathBuf> {
    let mut found = Vec::new();
    for (&dir, database) in &tree.databases {
        for (filenode, relation) in &database.relations {
            // The init fork matters too, because it replaces the main fork of an unlogged relation.
            let forks =
                [ForkKind::Main, ForkKind::Init].map(|it| relation.forks[it as usize].as_ref());
            if forks.into_iter().flatten().any(|history| history.has_extension_records) {
                found.push(paths.of_database(dir).join(filenode.to_string()));
            }
        }
    }
    found.sort();
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_transaction_records_are_limited_to_256_mib() {
        // The allocation is never written to, so it uses no physical memory.
        let bytes = vec![0; (256 << 20) + 1];
        let check = |rmgr, bytes| {
            let (record, _) = Record::parse(bytes, Lsn(40), Lsn(0)).unwrap();
            check_size(&Record { rmgr, ..record })
        };
        for rmgr in [rmgr::TRANSACTION, rmgr::MULTIXACT] {
            let message = check(rmgr, &bytes).unwrap_err().to_string();
            assert!(message.contains("0/28 is larger than the limit of 256 MiB"), "{message}");
            assert!(check(rmgr, &bytes[1..]).is_ok());
        }
        assert!(check(rmgr::HEAP, &bytes).is_ok());
    }
}
