//! What became of each transaction.

mod multixact;
mod prepared;
mod slru;

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use pagefile::release::Release;
use pagefile::{Cluster, Directory, Files, MajorVersion, Problem, Relation};

use self::multixact::Multixacts;
use self::slru::Slru;
use crate::StatusError;

/// A transaction's id. Ids wrap round.
pub type Xid = u32;

const INVALID: Xid = 0;
const BOOTSTRAP: Xid = 1;
const FROZEN: Xid = 2;

const STATUSES_PER_BYTE: usize = 4;
const COMMITTED: u8 = 1;
const ABORTED: u8 = 2;
const SUB_COMMITTED: u8 = 3;
/// Subtransactions may nest deeper, but are in this state only for an instant.
const MOST_PARENTS: usize = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fate {
    Committed,
    /// Or lost in a crash, or not yet ended when the copy was taken.
    Aborted,
    Prepared,
}

fn precedes(a: u32, b: u32) -> bool {
    (a.wrapping_sub(b) as i32) < 0
}

/// A cluster's record of its transactions, for any number of threads.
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
    statuses_per_page: usize,
    parents: Slru,
    multixacts: Multixacts,
    prepared: HashSet<Xid>,
    next_xid: Xid,
    consistent: bool,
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
        let log = Log {
            statuses: Slru::new(&files, "pg_xact", page_size),
            statuses_per_page: page_size * STATUSES_PER_BYTE,
            parents: Slru::new(&files, "pg_subtrans", page_size),
            multixacts: Multixacts::new(&files, cluster),
            prepared,
            next_xid: cluster.control.next_xid,
            consistent: cluster.consistent,
        };
        Self { log: Some(log), problems, ..Self::unknown(version) }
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

/// With the first transaction that it holds.
type HeldPage = Option<(Xid, Arc<[u8]>)>;

/// One thread's way into [`Transactions`]. Neighbouring tuples tend to have the same transaction, or
/// one on the same page, and then no lock is taken.
#[derive(Clone, Debug)]
pub(crate) struct LogReader {
    shared: Arc<Transactions>,
    last: (Xid, Fate),
    page: HeldPage,
}

impl LogReader {
    pub fn new(shared: &Arc<Transactions>) -> Self {
        Self { shared: Arc::clone(shared), last: (INVALID, Fate::Aborted), page: None }
    }

    #[inline]
    pub fn fate(&mut self, xid: Xid) -> Result<Fate, StatusError> {
        if self.last.0 != xid {
            self.last = (xid, self.look_up(xid)?);
        }
        Ok(self.last.1)
    }

    pub fn updater(&self, multi: u32) -> Result<Option<Xid>, StatusError> {
        self.shared.log().map_or(Ok(Some(FROZEN)), |log| log.multixacts.updater(multi))
    }

    fn look_up(&mut self, mut xid: Xid) -> Result<Fate, StatusError> {
        for _ in 0..MOST_PARENTS {
            let log = match xid {
                INVALID => break,
                BOOTSTRAP | FROZEN => None,
                _ => self.shared.log(),
            };
            let Some(log) = log else { return Ok(Fate::Committed) };
            match log.status(xid, &mut self.page)? {
                COMMITTED => return Ok(Fate::Committed),
                ABORTED => break,
                _ if log.prepared.contains(&xid) => return Ok(Fate::Prepared),
                // Backups leave out pg_subtrans, and no server needs it to recover.
                SUB_COMMITTED => xid = log.parents.word(xid).unwrap_or(INVALID),
                _ => break,
            }
        }
        Ok(Fate::Aborted)
    }
}

impl Log {
    fn status(&self, xid: Xid, held: &mut HeldPage) -> Result<u8, StatusError> {
        let is_new = !precedes(xid, self.next_xid);
        if is_new && self.consistent {
            return Err(StatusError::Future(xid));
        }
        // A power of two.
        let place = xid as usize & (self.statuses_per_page - 1);
        let first = xid - place as Xid;
        let page = match held {
            Some((start, page)) if *start == first => page,
            held => match self.statuses.page_of(xid, self.statuses_per_page).0 {
                Ok(page) => &held.insert((first, page)).1,
                // Only a checkpoint is sure to write it, and a backup copies pg_control last.
                Err(lack) if is_new || (lack.may_be_unwritten && !self.consistent) => {
                    return Ok(ABORTED);
                }
                Err(lack) => return Err(StatusError::Transaction { xid, why: (*lack.why).into() }),
            },
        };
        Ok(page[place / STATUSES_PER_BYTE] >> (place % STATUSES_PER_BYTE * 2) & 3)
    }
}
