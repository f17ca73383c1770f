//! Whether each transaction committed.

mod cache;
mod horizon;
mod multixact;
mod prepared;
mod slru;

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use pagefile::release::Release;
use pagefile::{
    BackupLabel, Cluster, ClusterState, Directory, Files, MajorVersion, Problem, Relation,
};

use self::horizon::{Horizon, Timing};
use self::multixact::Multixacts;
use self::slru::{Manifest, Slru};
use crate::StatusError;

/// A transaction's id. Ids wrap around.
pub type Xid = u32;

const INVALID: Xid = 0;
const BOOTSTRAP: Xid = 1;
const FROZEN: Xid = 2;

/// `pg_xact` has two bits for each transaction.
const STATUSES_PER_BYTE: usize = 4;
const COMMITTED: u8 = 1;
const ABORTED: u8 = 2;
const SUB_COMMITTED: u8 = 3;
/// Subtransactions may nest deeper, but are sub-committed only for an instant.
const MAX_PARENTS: usize = 1000;
/// The pages of `pg_xact` that one thread keeps at hand. The inserter and the deleter of a tuple are
/// often on different pages.
const HELD_PAGES: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Outcome {
    Committed,
    /// It was rolled back, or lost in a crash.
    Aborted,
    Prepared,
    /// The copy is of a running server, and does not record the transaction's end.
    Unknown,
}

/// A cluster's record of its transactions, which any number of threads can share.
///
/// Its pages are read as they are needed, and at most 1,024 of each directory are kept.
#[derive(Debug)]
pub struct Transactions {
    version: MajorVersion,
    log: Option<Log>,
    has_assumed: AtomicBool,
    problems: Vec<Problem>,
}

#[derive(Debug)]
struct Log {
    statuses: Slru,
    parents: Slru,
    multixacts: Multixacts,
    prepared: HashSet<Xid>,
    horizon: Horizon,
}

impl Transactions {
    /// Those of the data directory that `relation` lies in. If there is none, or it has no `pg_xact`
    /// or no usable control file, they are [`unknown`](Self::unknown).
    pub fn of(relation: &Relation) -> Self {
        let root = relation.data_directory().filter(|root| root.join("pg_xact").is_dir());
        match root.zip(relation.cluster()) {
            Some((root, cluster)) => Self::open(Arc::new(Directory::new(root)), cluster),
            None => Self::unknown(relation.version()),
        }
    }

    /// Reads `pg_twophase`, and leaves the rest for later.
    pub fn open(files: Arc<dyn Files>, cluster: &Cluster) -> Self {
        let (version, page_size) = (cluster.control.version, cluster.control.layout.block_size());
        let (prepared, problems) = prepared::read(&*files, Release::nearest(version));
        let (control, timing) = (&cluster.control, timing(&*files, cluster));
        let last_page = |per_page: usize| u64::from(Xid::MAX) / per_page as u64;
        let log = Log {
            statuses: Slru::new(
                &files,
                "pg_xact",
                page_size,
                last_page(page_size * STATUSES_PER_BYTE),
            ),
            parents: Slru::new(
                &files,
                "pg_subtrans",
                page_size,
                last_page(page_size / size_of::<Xid>()),
            ),
            multixacts: Multixacts::new(&files, control, timing),
            prepared,
            horizon: Horizon {
                oldest: control.recovery.oldest_xid,
                next: control.next_xid,
                timing,
            },
        };
        Self { log: Some(log), problems, ..Self::unknown(version) }
    }

    /// Uses a backup's manifest to tell a lost file from one that the server had removed or not yet
    /// written. `lists` is given a path such as `pg_xact/0000`.
    #[doc(hidden)]
    #[must_use]
    pub fn with_manifest(mut self, lists: impl Fn(&Path) -> bool + Send + Sync + 'static) -> Self {
        if let Some(log) = &mut self.log {
            let manifest = Manifest(Arc::new(lists));
            log.multixacts.set_manifest(&manifest);
            log.statuses.manifest = Some(manifest);
        }
        self
    }

    /// For a table without its cluster: where hint bits do not tell, a transaction is taken to have
    /// committed.
    pub fn unknown(version: MajorVersion) -> Self {
        Self { version, log: None, has_assumed: AtomicBool::new(false), problems: Vec::new() }
    }

    /// Whether that assumption has been needed.
    pub fn has_assumed(&self) -> bool {
        self.has_assumed.load(Ordering::Relaxed)
    }

    /// The files of prepared transactions that could not be read. What their subtransactions
    /// inserted counts as dead.
    pub fn problems(&self) -> &[Problem] {
        &self.problems
    }

    pub(crate) fn version(&self) -> MajorVersion {
        self.version
    }

    fn log(&self) -> Option<&Log> {
        if self.log.is_none() && !self.has_assumed() {
            self.has_assumed.store(true, Ordering::Relaxed);
        }
        self.log.as_ref()
    }
}

fn timing(files: &dyn Files, cluster: &Cluster) -> Timing {
    // A backup copies nothing before the checkpoint at its start has ended.
    let began_at_checkpoint = || {
        let label = BackupLabel::read(files).ok().flatten();
        label.and_then(|label| label.start()) == Some(cluster.control.redo)
    };
    let is_stopped_standby =
        !cluster.is_backup && cluster.control.state == ClusterState::ShutDownInRecovery;
    if cluster.open_wal_end().is_some() {
        Timing::AfterEndOfWal
    } else if cluster.consistent {
        Timing::AfterShutdown
    } else if is_stopped_standby || began_at_checkpoint() {
        Timing::AfterCheckpoint
    } else {
        Timing::Unknown
    }
}

/// Pages of `pg_xact` with their numbers. A page can only be in the slot that its number gives.
type HeldPages = [Option<(u32, Arc<[u8]>)>; HELD_PAGES];

/// One thread's access to [`Transactions`]. Neighbouring tuples tend to have the same transaction, or
/// one on the same page, and then no lock is taken.
#[derive(Clone, Debug)]
pub(crate) struct LogReader {
    shared: Arc<Transactions>,
    last: (Xid, Outcome),
    pages: HeldPages,
}

impl LogReader {
    pub fn new(shared: &Arc<Transactions>) -> Self {
        Self {
            shared: Arc::clone(shared),
            last: (INVALID, Outcome::Aborted),
            pages: HeldPages::default(),
        }
    }

    #[inline]
    pub fn outcome(&mut self, xid: Xid) -> Result<Outcome, StatusError> {
        if self.last.0 != xid {
            self.last = (xid, self.look_up(xid)?);
        }
        Ok(self.last.1)
    }

    /// The member of a multixact that updated the row. `None` if the copy does not know it.
    pub fn updater(&self, multi: u32) -> Result<Option<Xid>, StatusError> {
        self.shared.log().map_or(Ok(Some(FROZEN)), |log| log.multixacts.updater(multi))
    }

    /// Follows `TransactionIdDidCommit`.
    fn look_up(&mut self, mut xid: Xid) -> Result<Outcome, StatusError> {
        let log = match xid {
            INVALID => return Ok(Outcome::Aborted),
            BOOTSTRAP | FROZEN => None,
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
        Ok(if log.horizon.is_final(xid) { Outcome::Aborted } else { Outcome::Unknown })
    }
}

impl Log {
    /// `None` if the copy is sound but has no record of the transaction.
    fn status(&self, xid: Xid, held: &mut HeldPages) -> Result<Option<u8>, StatusError> {
        if self.horizon.is_impossible(xid) {
            return Err(StatusError::Future(xid));
        }
        // This is a power of two, so no division is needed.
        let per_page = self.statuses.page_size * STATUSES_PER_BYTE;
        let (number, place) = (xid >> per_page.trailing_zeros(), xid as usize & (per_page - 1));
        let page = match &mut held[number as usize % HELD_PAGES] {
            Some((held_number, page)) if *held_number == number => page,
            slot => match self.statuses.page(number.into()) {
                Ok(page) => &slot.insert((number, page)).1,
                Err(missing) if self.horizon.explains(xid, missing.gap) => return Ok(None),
                Err(missing) => {
                    return Err(StatusError::Transaction { xid, why: (*missing.why).into() });
                }
            },
        };
        Ok(Some(page[place / STATUSES_PER_BYTE] >> (place % STATUSES_PER_BYTE * 2) & 3))
    }

    /// A missing page is no error: backups leave out `pg_subtrans`, and no server needs it to recover.
    fn parent(&self, xid: Xid) -> Option<Xid> {
        let per_page = self.parents.page_size / size_of::<Xid>();
        let page = self.parents.page(u64::from(xid) / per_page as u64).ok()?;
        Some(Xid::from_le_bytes(page.as_chunks().0[xid as usize % per_page]))
            .filter(|&it| it > FROZEN)
    }
}
