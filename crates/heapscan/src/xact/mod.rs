//! Looks up whether a transaction committed, in `pg_xact`, `pg_subtrans`, `pg_multixact` and
//! `pg_twophase`.

mod slru;

use std::collections::HashSet;
use std::io;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use pagefile::format::two_phase::{DIRECTORY, check_file, xid_in_name};
use pagefile::format::xact;
use pagefile::format::xact::{
    ABORTED, COMMITTED, FIRST_NORMAL_XID, FROZEN_XID, INVALID_XID, MultixactLayout,
    SLRU_PAGES_PER_SEGMENT, SUB_COMMITTED, SlruLayout, Xid, is_updater, precedes,
};
use pagefile::release::Release;
use pagefile::{
    BackupLabel, Cluster, ClusterState, ControlFile, Directory, FileSpan, Files, MajorVersion,
    Problem, ProblemKind, Relation, parallel,
};

pub use self::slru::StatusError;
use self::slru::{CopyTime, IdRange, IsListed, Missing, Slru};

/// The maximum number of parents to follow in `pg_subtrans`, so that a loop in a damaged file ends.
/// Subtransactions can nest deeper, but they are sub-committed only for a moment.
const MAX_PARENTS: usize = 1000;
/// The number of `pg_xact` pages that each thread caches for itself. One is not enough, because the
/// xmin and the xmax of a tuple are often on different pages.
const LOCAL_PAGES: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum XactStatus {
    Committed,
    /// The transaction was rolled back, or a crash aborted it.
    Aborted,
    Prepared,
    /// The files do not record the end of the transaction, and that does not show a rollback: they
    /// were copied from a running server, or its page of `pg_xact` is all zeros.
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
    /// `pg_xact` before WAL replay, which can set a few statuses on a page that was lost.
    copied_statuses: Slru,
    /// The first transaction whose status does not depend on `copied_statuses`.
    logged_from: Xid,
    /// The first all-zero page that a tuple needed.
    blank_page: OnceLock<u32>,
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
        let (prepared, problems) = read_prepared(&*files, Release::nearest(version));
        let (control, copy_time) = (&cluster.control, copy_time(&*files, cluster));
        let log = StatusFiles {
            statuses: Slru::new(&files, SlruLayout::statuses(page_size)),
            parents: Slru::new(&files, SlruLayout::parents(page_size)),
            multixacts: Multixacts::new(&files, control, copy_time),
            prepared,
            ids: IdRange { oldest: control.recovery.oldest_xid, next: control.next_xid, copy_time },
            copied_statuses: Slru::new(&files, SlruLayout::statuses(page_size)),
            logged_from: control.next_xid,
            blank_page: OnceLock::new(),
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
            let Multixacts { offsets, members, .. } = &mut log.multixacts;
            for slru in [&mut log.statuses, offsets, members] {
                slru.manifest = Some(manifest.clone());
            }
        }
        self
    }

    /// Declares that the files were replayed from `copied`, and that the WAL created the pages of
    /// `pg_xact` from `first_new_page` on.
    #[must_use]
    pub fn replayed_from(mut self, copied: &Arc<dyn Files>, first_new_page: Option<u32>) -> Self {
        if let Some(log) = &mut self.log {
            let layout = log.statuses.layout;
            log.copied_statuses = Slru::new(copied, layout);
            let first_xid = |page| xact::first_xid_of(page, layout.page_size);
            log.logged_from = first_new_page.map_or(log.logged_from, first_xid);
        }
        self
    }

    /// Returns a problem if the outcome of a transaction was needed so far, and is unknown because
    /// its page of `pg_xact` is all zeros.
    pub fn blank_page(&self) -> Option<Problem> {
        let (log, &page) = self.log.as_ref().and_then(|it| Some((it, it.blank_page.get()?)))?;
        let block = Some(page % SLRU_PAGES_PER_SEGMENT as u32);
        let mut problem =
            Problem::of_file(log.statuses.full_path(page.into()), "the page is all zeros");
        (problem.block, problem.kind) = (block, ProblemKind::InvalidPage);
        Some(problem)
    }

    /// Reads `pg_xact`, and returns whether a page is missing or all zeros that a tuple might need.
    /// That is normal after `pg_resetwal`, so only the tuples can show whether it matters.
    pub fn has_gaps(&self, threads: usize) -> bool {
        let Some(log) = &self.log else { return false };
        let (page_size, last) = (log.statuses.layout.page_size, log.logged_from.wrapping_sub(1));
        if precedes(last, log.ids.oldest) {
            return false;
        }
        let [first, last, max] =
            [log.ids.oldest, last, Xid::MAX].map(|xid| xact::status_page(xid, page_size));
        let pages = (0..=last.wrapping_sub(first) & max).map(|at| u64::from((first + at) & max));
        let pages = Vec::from_iter(pages);
        let segments = pages.chunk_by(|_, next| next % SLRU_PAGES_PER_SEGMENT != 0);
        let has_gap = |pages: &&[u64]| log.copied_statuses.has_gap(pages);
        parallel::map_each(&Vec::from_iter(segments), threads, has_gap).contains(&true)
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
    last: (Xid, XactStatus),
    pages: LocalPages,
}

impl StatusReader {
    pub fn new(shared: &Arc<Transactions>) -> Self {
        Self {
            shared: Arc::clone(shared),
            last: (INVALID_XID, XactStatus::Aborted),
            pages: LocalPages::default(),
        }
    }

    #[inline]
    pub fn outcome(&mut self, xid: Xid) -> Result<XactStatus, StatusError> {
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
    fn look_up(&mut self, mut xid: Xid) -> Result<XactStatus, StatusError> {
        let log = match xid {
            INVALID_XID => return Ok(XactStatus::Aborted),
            1..FIRST_NORMAL_XID => None,
            _ => self.shared.log(),
        };
        let Some(log) = log else { return Ok(XactStatus::Committed) };
        for _ in 0..MAX_PARENTS {
            match log.status(xid, &mut self.pages)? {
                Some(COMMITTED) => return Ok(XactStatus::Committed),
                Some(ABORTED) => return Ok(XactStatus::Aborted),
                _ if log.prepared.contains(&xid) => return Ok(XactStatus::Prepared),
                Some(SUB_COMMITTED) => match log.parent(xid) {
                    Some(parent) => xid = parent,
                    None => break,
                },
                _ => break,
            }
        }
        let has_ended = log.ids.is_final(xid) && !log.is_on_blank_page(xid);
        Ok(if has_ended { XactStatus::Aborted } else { XactStatus::Unknown })
    }
}

impl StatusFiles {
    /// A server takes a status of zero for a transaction that a crash aborted. A whole page of them
    /// is more likely to be lost, and its rows must not be given up as dead.
    fn is_on_blank_page(&self, xid: Xid) -> bool {
        let page = xact::status_page(xid, self.statuses.layout.page_size);
        let is_blank =
            precedes(xid, self.logged_from) && self.copied_statuses.is_blank(page.into());
        if is_blank {
            self.blank_page.get_or_init(|| page);
        }
        is_blank
    }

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

/// A larger count is treated as damage. It is more than the number of connections that a server
/// allows.
const MAX_MEMBERS: u64 = 1 << 20;

/// `pg_multixact`. A multixact is a set of transactions that have locked the same row. At most one
/// of them has updated or deleted it.
#[derive(Debug)]
struct Multixacts {
    layout: MultixactLayout,
    offsets: Slru,
    members: Slru,
    ids: IdRange,
    /// The offset at which the members of the next multixact, `ids.next`, will begin.
    next_offset: u64,
}

impl Multixacts {
    pub fn new(files: &Arc<dyn Files>, control: &ControlFile, copy_time: CopyTime) -> Self {
        let (layout, page_size) =
            (Release::nearest(control.version).multixacts, control.layout.block_size());
        Self {
            layout,
            offsets: Slru::new(files, layout.offsets(page_size)),
            members: Slru::new(files, layout.members(page_size)),
            ids: IdRange {
                oldest: control.recovery.oldest_multi,
                next: control.next_multi,
                copy_time,
            },
            next_offset: control.next_multi_offset,
        }
    }

    /// Returns the member that updated the row. Returns `None` if the copy has no record of the
    /// multixact and that is not a sign of damage.
    pub fn updater(&self, multi: u32) -> Result<Option<Xid>, StatusError> {
        let why = match self.find_updater(multi) {
            _ if self.ids.is_impossible(multi) => {
                "it is in the future: according to pg_control, it was never assigned".into()
            }
            Ok(xid) => return Ok(Some(xid)),
            Err(missing) if self.ids.can_be_missing(multi, missing.gap) => return Ok(None),
            Err(missing) => missing.why,
        };
        Err(StatusError::Multixact { multi, why: (*why).into() })
    }

    fn offset(&self, multi: u32) -> Result<u64, Missing> {
        let (page, byte) = self.layout.offset_place(multi, self.offsets.layout.page_size);
        Ok(self.layout.read_offset(&self.offsets.page(page)?[byte..]).unwrap_or(0))
    }

    /// Follows `GetMultiXactIdMembers` and `MultiXactIdGetUpdateXid`.
    fn find_updater(&self, multi: u32) -> Result<Xid, Missing> {
        // Multixact IDs and member offsets both skip 0 when they wrap around.
        let following = multi.wrapping_add(1).max(1);
        let (start, mask) = (self.offset(multi)?, self.layout.max_offset());
        let is_last = following == self.ids.next.max(1);
        let end = if is_last { self.next_offset } else { self.offset(following)? };
        let count = end.wrapping_sub(start) & mask;
        if start == 0 || count > MAX_MEMBERS {
            return Err(Missing::blank("its position in pg_multixact/offsets is not valid"));
        }
        for member in (0..count).map(|index| start.wrapping_add(index) & mask) {
            let place = self.layout.member_place(member, self.members.layout.page_size);
            let page = self.members.page(place.page)?;
            if is_updater(page[place.status]) {
                return Ok(u32::from_le_bytes(page[place.xid..].as_chunks().0[0]));
            }
        }
        Err(Missing::blank("the tuple says that one of them updated it, but none did"))
    }
}

/// Reads `pg_twophase`, which has a file for each transaction that was prepared at the last
/// checkpoint. Returns the IDs of these transactions and their subtransactions, and a problem for
/// each file that could not be read.
fn read_prepared(files: &dyn Files, release: &Release) -> (HashSet<Xid>, Vec<Problem>) {
    let (mut xids, mut problems) = (HashSet::new(), Vec::new());
    let directory = Path::new(DIRECTORY);
    let names = files.list(directory).unwrap_or_else(|error| {
        // Many copying tools leave out empty directories.
        if error.kind() != io::ErrorKind::NotFound {
            problems.push(Problem::of_file(files.full_path(directory), error));
        }
        Vec::new()
    });
    for name in names {
        let Some(xid) = name.to_str().and_then(xid_in_name) else { continue };
        xids.insert(xid);
        let path = directory.join(name);
        let check =
            |file: FileSpan| check_file(file.size(), |range| file.read(range), xid, release);
        match files.find(&path).and_then(check) {
            Ok(more) => xids.extend(more),
            Err(error) => {
                let kind = ProblemKind::of_io(&error);
                problems.push(Problem::of_file(files.full_path(&path), error).with_kind(kind));
            }
        }
    }
    (xids, problems)
}
