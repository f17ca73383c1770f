//! Looks up whether a transaction committed, in `pg_xact`, `pg_subtrans`, `pg_multixact` and
//! `pg_twophase`.

mod id_range;
mod multixact;
mod prepared;
mod slru;

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use pagefile::format::xact::{
    self, ABORTED, COMMITTED, FIRST_NORMAL_XID, FROZEN_XID, INVALID_XID, SUB_COMMITTED, SlruLayout,
    Xid,
};
use pagefile::release::Release;
use pagefile::{
    BackupLabel, Cluster, ClusterState, Directory, Files, MajorVersion, Problem, Relation,
};

use self::id_range::{CopyTime, IdRange};
use self::multixact::Multixacts;
use self::slru::{IsListed, Slru};
use crate::StatusError;

/// The maximum number of parents to follow in `pg_subtrans`, so that a loop in a damaged file ends.
/// Subtransactions can nest deeper, but they are sub-committed only for a moment.
const MAX_PARENTS: usize = 1000;
/// The number of `pg_xact` pages that each thread caches for itself. One is not enough, because the
/// xmin and the xmax of a tuple are often on different pages.
const LOCAL_PAGES: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Outcome {
    Committed,
    /// The transaction was rolled back, or a crash aborted it.
    Aborted,
    Prepared,
    /// The files were copied from a running server, and do not record the end of the transaction.
    Unknown,
}

/// The status of a cluster's transactions. Any number of threads can share it.
///
/// Pages are read when they are first needed. At most 1,024 pages of each directory, such as
/// `pg_xact`, are cached.
#[derive(Debug)]
pub struct Transactions {
    version: MajorVersion,
    /// This is `None` for a table without its data directory.
    log: Option<StatusFiles>,
    has_assumed: AtomicBool,
    problems: Vec<Problem>,
}

#[derive(Debug)]
struct StatusFiles {
    /// `pg_xact`.
    statuses: Slru,
    /// `pg_subtrans`.
    parents: Slru,
    multixacts: Multixacts,
    prepared: HashSet<Xid>,
    ids: IdRange,
}

impl Transactions {
    /// Opens the transaction status of the data directory that contains `relation`. Returns
    /// [`unknown`](Self::unknown) if there is no such directory, or if it has no `pg_xact` or no
    /// usable control file.
    pub fn of(relation: &Relation) -> Self {
        let root = relation.data_directory().filter(|root| root.join("pg_xact").is_dir());
        match root.zip(relation.cluster()) {
            Some((root, cluster)) => Self::open(Arc::new(Directory::new(root)), cluster),
            None => Self::unknown(relation.version()),
        }
    }

    /// Opens the transaction status of `cluster`. This reads `pg_twophase` now, and the other
    /// directories when they are needed.
    pub fn open(files: Arc<dyn Files>, cluster: &Cluster) -> Self {
        let (version, page_size) = (cluster.control.version, cluster.control.layout.block_size());
        let (prepared, problems) = prepared::read(&*files, Release::nearest(version));
        let (control, copy_time) = (&cluster.control, copy_time(&*files, cluster));
        let log = StatusFiles {
            statuses: Slru::new(&files, SlruLayout::statuses(page_size)),
            parents: Slru::new(&files, SlruLayout::parents(page_size)),
            multixacts: Multixacts::new(&files, control, copy_time),
            prepared,
            ids: IdRange { oldest: control.recovery.oldest_xid, next: control.next_xid, copy_time },
        };
        Self { log: Some(log), problems, ..Self::unknown(version) }
    }

    /// Uses a backup's manifest to distinguish a lost file from one that the server had already
    /// removed or not yet written. `lists` receives a path such as `pg_xact/0000`, and returns
    /// whether the manifest lists it.
    #[must_use]
    pub fn with_manifest(mut self, lists: impl Fn(&Path) -> bool + Send + Sync + 'static) -> Self {
        if let Some(log) = &mut self.log {
            let manifest = IsListed(Arc::new(lists));
            log.multixacts.set_manifest(&manifest);
            log.statuses.manifest = Some(manifest);
        }
        self
    }

    /// Creates a stand-in for a table without its data directory. It assumes that a transaction
    /// committed, unless the tuple's hint bits say otherwise.
    pub fn unknown(version: MajorVersion) -> Self {
        Self { version, log: None, has_assumed: AtomicBool::new(false), problems: Vec::new() }
    }

    /// Whether [`unknown`](Self::unknown) has had to assume that a transaction committed.
    pub fn has_assumed(&self) -> bool {
        self.has_assumed.load(Ordering::Relaxed)
    }

    /// Returns a problem for each file in `pg_twophase` that could not be read. Tuples that were
    /// inserted by the subtransactions of such a transaction count as dead.
    pub fn problems(&self) -> &[Problem] {
        &self.problems
    }

    pub(crate) fn version(&self) -> MajorVersion {
        self.version
    }

    /// Returns the status files. If there are none, it records that the caller must assume a
    /// commit.
    fn log(&self) -> Option<&StatusFiles> {
        if self.log.is_none() && !self.has_assumed() {
            self.has_assumed.store(true, Ordering::Relaxed);
        }
        self.log.as_ref()
    }
}

fn copy_time(files: &dyn Files, cluster: &Cluster) -> CopyTime {
    // A backup copies nothing until the checkpoint at its start has finished.
    let began_at_checkpoint = || {
        let label = BackupLabel::read(files).ok().flatten();
        label.and_then(|label| label.start()) == Some(cluster.control.redo)
    };
    let is_stopped_standby =
        !cluster.is_backup && cluster.control.state == ClusterState::ShutDownInRecovery;
    if cluster.open_wal_end().is_some() {
        CopyTime::AfterEndOfWal
    } else if cluster.trust.is_exact() {
        CopyTime::AfterShutdown
    } else if is_stopped_standby || began_at_checkpoint() {
        CopyTime::AfterCheckpoint
    } else {
        CopyTime::Unknown
    }
}

/// Pages of `pg_xact` with their page numbers. This is a direct-mapped cache: the page number
/// determines the slot.
type LocalPages = [Option<(u32, Arc<[u8]>)>; LOCAL_PAGES];

/// One thread's access to [`Transactions`]. Neighbouring tuples usually have the same transaction,
/// or one on the same page of `pg_xact`. Such lookups take no lock.
#[derive(Clone, Debug)]
pub(crate) struct StatusReader {
    shared: Arc<Transactions>,
    last: (Xid, Outcome),
    pages: LocalPages,
}

impl StatusReader {
    pub fn new(shared: &Arc<Transactions>) -> Self {
        Self {
            shared: Arc::clone(shared),
            last: (INVALID_XID, Outcome::Aborted),
            pages: LocalPages::default(),
        }
    }

    #[inline]
    pub fn outcome(&mut self, xid: Xid) -> Result<Outcome, StatusError> {
        if self.last.0 != xid {
            self.last = (xid, self.look_up(xid)?);
        }
        Ok(self.last.1)
    }

    /// Returns the member of a multixact that updated the row, or `None` if the copy has no record
    /// of it. Without status files, it returns an ID that counts as committed.
    pub fn updater(&self, multi: u32) -> Result<Option<Xid>, StatusError> {
        self.shared.log().map_or(Ok(Some(FROZEN_XID)), |log| log.multixacts.updater(multi))
    }

    /// Follows `TransactionIdDidCommit`, and also recognises prepared transactions.
    fn look_up(&mut self, mut xid: Xid) -> Result<Outcome, StatusError> {
        let log = match xid {
            INVALID_XID => return Ok(Outcome::Aborted),
            1..FIRST_NORMAL_XID => None,
            _ => self.shared.log(),
        };
        let Some(log) = log else { return Ok(Outcome::Committed) };
        for _ in 0..MAX_PARENTS {
            match log.status(xid, &mut self.pages)? {
                Some(COMMITTED) => return Ok(Outcome::Committed),
                Some(ABORTED) => return Ok(Outcome::Aborted),
                _ if log.prepared.contains(&xid) => return Ok(Outcome::Prepared),
                Some(SUB_COMMITTED) => match log.parent(xid) {
                    Some(parent) => xid = parent,
                    None => break,
                },
                _ => break,
            }
        }
        Ok(if log.ids.is_final(xid) { Outcome::Aborted } else { Outcome::Unknown })
    }
}

impl StatusFiles {
    /// Returns the transaction's two bits, like `TransactionIdGetStatus`. Returns `None` if the
    /// copy has no record of the transaction and that is not a sign of damage.
    fn status(&self, xid: Xid, local: &mut LocalPages) -> Result<Option<u8>, StatusError> {
        if self.ids.is_impossible(xid) {
            return Err(StatusError::Future(xid));
        }
        let number = xact::status_page(xid, self.statuses.layout.page_size);
        let page = match &mut local[number as usize % LOCAL_PAGES] {
            Some((cached_number, page)) if *cached_number == number => page,
            slot => match self.statuses.page(number.into()) {
                Ok(page) => &slot.insert((number, page)).1,
                Err(missing) if self.ids.can_be_missing(xid, missing.gap) => return Ok(None),
                Err(missing) => {
                    return Err(StatusError::Transaction { xid, why: (*missing.why).into() });
                }
            },
        };
        Ok(Some(xact::status(page, xid)))
    }

    /// Returns the parent of a subtransaction, like `SubTransGetParent`. A missing page is not an
    /// error: backups leave out `pg_subtrans`, and the server does not need it for recovery.
    fn parent(&self, xid: Xid) -> Option<Xid> {
        let (page, at) = xact::parent_place(xid, self.parents.layout.page_size);
        let parent = Xid::from_le_bytes(*self.parents.page(page).ok()?[at..].first_chunk()?);
        (parent >= FIRST_NORMAL_XID).then_some(parent)
    }
}
