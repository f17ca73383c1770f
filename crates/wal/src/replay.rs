//! The pass over the WAL, and its result.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use pagefile::release::Release;
use pagefile::{Cluster, Files, Lsn, ScanOptions};

use crate::error::{Break, ReplayError};
use crate::fields::{Fault, Fields};
use crate::format::rmgr;
use crate::overlay::{Paths, Redo, ReplayedFiles};
use crate::read::{Plan, Reader, Segments, Stop, WalSource};
use crate::record::{BlockRef, Record, fork};
use crate::redo::Rules;
use crate::state::{State, Storage};
use crate::store::{Limits, StoreBuilder};

const XLOG_BACKUP_END: u8 = 0x50;

/// A copy after recovery.
#[derive(Debug)]
#[non_exhaustive]
pub struct Replayed {
    /// Its files. They look like those of a cluster that was shut down.
    ///
    /// A page is replayed when it is read. If a record cannot be applied to it, that read fails. A
    /// damaged page stays damaged, unless the WAL replaces the whole of it.
    pub files: Arc<dyn Files>,
    /// The end of the last record that was replayed.
    pub lsn: Lsn,
    /// Whether replay went on to the end of the WAL, as for a crash copy or a snapshot, and not to
    /// the end of a backup. Lost WAL then goes unnoticed, except by pages that are newer than
    /// [`lsn`](Self::lsn).
    pub is_open_ended: bool,
    /// The place where an open-ended replay stopped, if there is more WAL behind it. A server would
    /// stop there too and open normally, but transactions are probably lost.
    pub early_end: Option<Break>,
    /// The relations whose pages are not exact, ordered by path.
    pub unapplied: Vec<Unapplied>,
}

/// A relation with records that this crate cannot apply.
///
/// It has its full-page images and its length, but its pages may be out of date.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Unapplied {
    /// The first segment of its main fork, within the data directory.
    pub path: PathBuf,
    /// Whether it is a GIN index. The metapage of such an index is exact all the same.
    pub has_exact_metapage: bool,
}

/// Reads the WAL of a copy, and returns the copy as a server would have it after recovery.
///
/// A backup is replayed to its own end, and any other copy to the end of its WAL. `cluster` must have
/// been read from `files`. Neither they nor the WAL may change while the result is in use.
///
/// # Errors
/// If the WAL is absent, is broken before the copy is consistent, or cannot be read.
pub fn replay(
    files: Arc<dyn Files>,
    cluster: &Cluster,
    wal: &dyn WalSource,
    options: &ScanOptions,
) -> Result<Replayed, ReplayError> {
    replay_within(files, cluster, wal, options, Limits::DEFAULT)
}

pub(crate) fn replay_within(
    files: Arc<dyn Files>,
    cluster: &Cluster,
    wal: &dyn WalSource,
    options: &ScanOptions,
    limits: Limits,
) -> Result<Replayed, ReplayError> {
    let (control, plan) = (&cluster.control, Plan::new(&*files, cluster, wal)?);
    let mut state = State::new(
        &*files,
        control,
        plan.format,
        StoreBuilder::new(limits, options.most_threads()),
    );
    let walked = walk(&plan, wal, options, |record, blocks, main| {
        state.add(record, blocks, main)?;
        let made_room = state.changes.store.make_room();
        made_room.map_err(|error| Stop::Failed(ReplayError::temporary_file(error)))
    })?;

    let State { storage, transactions, changes, .. } = state;
    let redo = Redo {
        store: changes.store.finish().map_err(ReplayError::temporary_file)?,
        segments: walked.segments,
        rules: rules(cluster, &plan),
        layout: control.layout,
        checksums: control.checksums,
    };
    let paths = Paths::new(Release::nearest(control.version));
    let unapplied = unapplied_relations(&storage, &paths);
    let path = files.full_path(Path::new("global/pg_control"));
    let files = ReplayedFiles::new(files, paths, redo, storage, transactions)
        .map_err(|error| ReplayError::Start { path, cause: error.to_string() })?;
    Ok(Replayed {
        files: Arc::new(files),
        lsn: walked.end,
        is_open_ended: !plan.stops_when_consistent,
        early_end: walked.early_end,
        unapplied,
    })
}

pub(crate) fn rules(cluster: &Cluster, plan: &Plan) -> Rules {
    let control = &cluster.control;
    Rules { format: plan.format, logs_hints: control.checksums || control.recovery.wal_log_hints }
}

pub(crate) struct Walked {
    segments: Segments,
    end: Lsn,
    early_end: Option<Break>,
}

/// Calls `visit` with each record that the plan covers, its blocks, and its main data.
pub(crate) fn walk(
    plan: &Plan,
    wal: &dyn WalSource,
    options: &ScanOptions,
    mut visit: impl FnMut(&Record<'_>, &[BlockRef], &[u8]) -> Result<(), Stop>,
) -> Result<Walked, ReplayError> {
    let mut reader = Reader::new(plan, wal, options);
    let (mut blocks, mut end, mut open_backup) = (Vec::new(), plan.start, plan.backup_start);
    let early_end = loop {
        let is_consistent = end >= plan.min_end && open_backup.is_none();
        if is_consistent && plan.stops_when_consistent {
            break None;
        }
        let record = match reader.next_record() {
            Ok(record) => record,
            Err(Stop::End(fault)) if is_consistent => {
                break reader.is_followed_by_wal().then(|| reader.break_at(fault));
            }
            Err(Stop::End(fault)) => return Err(ReplayError::Broken(reader.break_at(fault))),
            Err(Stop::Failed(error)) => return Err(error),
        };

        // The CRC is right, so a fault from here on cannot be the normal end of the WAL.
        let broken = |fault: Fault| {
            let (file, lsn) = (plan.segment_name(record.start.0), record.start);
            ReplayError::Broken(Break { file, lsn, cause: fault.to_string() })
        };
        let main = record.decode(plan.format, &mut blocks).map_err(broken)?;
        check_features(&blocks)?;
        visit(&record, &blocks, main).map_err(|stop| match stop {
            Stop::End(fault) => broken(fault),
            Stop::Failed(error) => error,
        })?;
        if (record.rmgr, record.info) == (rmgr::XLOG, XLOG_BACKUP_END) {
            // Other backups may have been running at the same time.
            open_backup.take_if(|start| main.u64_at(0) == Ok(start.0));
        }
        end = record.end;
    };
    Ok(Walked { segments: reader.into_segments(), end, early_end })
}

#[inline]
fn check_features(blocks: &[BlockRef]) -> Result<(), ReplayError> {
    match blocks.iter().find_map(|block| block.image?.compression.missing_feature()) {
        Some(feature) => Err(ReplayError::Unsupported(format!(
            "the WAL has pages compressed with {feature}, and this build lacks the feature \"{feature}\""
        ))),
        None => Ok(()),
    }
}

fn unapplied_relations(storage: &Storage, paths: &Paths) -> Vec<Unapplied> {
    let mut found = Vec::new();
    for (&dir, database) in &storage.databases {
        for (filenode, relation) in &database.relations {
            // An unlogged relation becomes its init fork.
            let forks = [fork::MAIN, fork::INIT].map(|it| relation.forks[usize::from(it)].as_ref());
            if let Some(rmgr) = forks.into_iter().flatten().find_map(|history| history.unapplied) {
                let path = paths.of_database(dir).join(filenode.to_string());
                found.push(Unapplied { path, has_exact_metapage: rmgr == rmgr::GIN });
            }
        }
    }
    found.sort_by(|a, b| a.path.cmp(&b.path));
    found
}
