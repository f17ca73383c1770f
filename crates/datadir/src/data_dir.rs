//! A data directory, and the files of its relations.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use heapscan::Transactions;
use pagefile::release::{DEFAULT_TABLESPACE, Release};
use pagefile::{
    Cluster, Files, Fork, ForkKind, Oid, PageChecks, Problem, ProblemKind, Problems, Unverified,
    Warning,
};

use crate::error::io_problem;
use crate::recovery::{ReplayOutcome, WalFailure};
use crate::segments::{RelationFiles, StoredRelation};
use crate::source::{Backup, BackupInfo, Manifests};
use crate::{Entry, OpenCause, OpenError, OpenOptions, Persistence, segments};

/// An opened copy of a cluster: a data directory, an archive, or a backup in a repository.
#[derive(Debug)]
pub struct DataDir {
    pub(crate) files: Arc<dyn Files>,
    pub(crate) release: &'static Release,
    pub(crate) checks: PageChecks,
    cluster: Cluster,
    transactions: Arc<Transactions>,
    pub(crate) named_database: Option<Oid>,
    pub(crate) backup: Option<BackupInfo>,
    /// The copy as it was found, with its manifests, problems and warnings.
    pub(crate) source: Backup,
    pub(crate) replay: ReplayOutcome,
    /// The options with the storage that holds the copy, and the path that the caller gave.
    pub(crate) opened_as: (OpenOptions, PathBuf),
}

impl DataDir {
    pub(crate) fn new(
        source: Backup,
        cluster: Cluster,
        checks: PageChecks,
        replay: ReplayOutcome,
    ) -> Self {
        let files = Arc::clone(replay.files.as_ref().unwrap_or(&source.files));
        let transactions = Transactions::open(Arc::clone(&files), &cluster)
            .replayed_from(&source.files, replay.first_new_status_page);
        // The manifest does not apply after replay, which may have removed files that it lists.
        let transactions = match source.manifests.lister().filter(|_| !cluster.trust.is_exact()) {
            Some(lists) => transactions.with_manifest(lists),
            None => transactions,
        };
        Self {
            release: Release::nearest(cluster.control.version),
            transactions: Arc::new(transactions),
            files,
            checks,
            cluster,
            backup: None,
            named_database: None,
            source,
            replay,
            opened_as: Default::default(),
        }
    }

    /// The cluster's control file and its state when it was copied.
    pub fn cluster(&self) -> &Cluster {
        &self.cluster
    }

    /// The commit status of the cluster's transactions.
    pub fn transactions(&self) -> &Arc<Transactions> {
        &self.transactions
    }

    /// The cluster's files, after WAL replay if there was one.
    pub fn files(&self) -> &Arc<dyn Files> {
        &self.files
    }

    /// The cluster's files as they were copied, before any WAL replay.
    pub fn copied_files(&self) -> &Arc<dyn Files> {
        &self.source.files
    }

    /// Reads the last checkpoint record of a cluster that was shut down, which no server starts
    /// without. For any other copy, replay has read that record, and the result is `None`.
    ///
    /// # Errors
    /// The same as for the WAL in [`OpenOptions::open`].
    pub fn check_checkpoint(&self) -> Result<Option<WalFailure>, OpenError> {
        let (options, path) = &self.opened_as;
        if !self.cluster.trust.is_exact() || self.cluster.replayed_to.is_some() {
            return Ok(None);
        }
        options.check_checkpoint(&self.source, &self.cluster).map_err(|it| OpenError::new(path, it))
    }

    /// If the given path was the directory of one database, the OID of that database.
    pub fn named_database(&self) -> Option<Oid> {
        self.named_database
    }

    /// If the given path was a repository, the backup that was opened.
    pub fn backup(&self) -> Option<&BackupInfo> {
        self.backup.as_ref()
    }

    /// The facts that the user should be told about how the data directory was opened.
    pub fn warnings(&self) -> &[Warning] {
        &self.source.warnings
    }

    /// If the copy needed WAL replay and did not get it, the reason, unless that is
    /// [damage](Self::wal_damage).
    pub fn why_not_replayed(&self) -> Option<&str> {
        self.replay.why_not.as_deref()
    }

    /// The damage that stopped WAL replay. A backup is then read without replay, and the problem is
    /// also in [`archive_problems`](Self::archive_problems). A copy of a crashed server is replayed
    /// up to the damage.
    pub fn wal_damage(&self) -> Option<&Problem> {
        self.replay.damage.as_ref()
    }

    /// The backup manifests against which the files can be checked.
    pub fn manifests(&self) -> &Manifests {
        &self.source.manifests
    }

    /// The problems that do not belong to a single relation. There is one list for each archive
    /// that is truncated or damaged, one if a backup has lost its label, one if the WAL is damaged
    /// or incomplete, and one for each newer backup that is broken.
    pub fn archive_problems(&self) -> &[Problems] {
        &self.source.problems
    }

    /// Checks that blocks can be read in any order. If they cannot, forks can be read only with
    /// a [`pagefile::Scan`].
    ///
    /// # Errors
    /// Fails with [`OpenCause::Compressed`] for a compressed archive.
    pub fn check_random_access(&self) -> Result<(), OpenError> {
        let Some((path, command)) = self.source.unpacking.clone() else { return Ok(()) };
        Err(OpenError::new(path, OpenCause::Compressed(command)))
    }

    /// Checks that every request to an object store has succeeded so far.
    ///
    /// Call this before you report any damage. After a failed request, files that could not be
    /// fetched may have been reported as unreadable.
    ///
    /// # Errors
    /// Fails with [`OpenCause::Remote`] if a request has failed.
    pub fn check_remote(&self) -> Result<(), OpenError> {
        self.opened_as.0.store.check(&self.opened_as.1)
    }

    /// Like [`check_remote`](Self::check_remote), and also checks that the backup has not expired
    /// since it was opened. This looks at several files, so call it once, after the reading.
    ///
    /// # Errors
    /// Fails with [`OpenCause::Remote`] or [`OpenCause::Removed`].
    pub fn check_still_there(&self) -> Result<(), OpenError> {
        self.opened_as.0.store.check_at_end(&self.opened_as.1)
    }

    /// Opens one fork of a relation.
    ///
    /// # Errors
    /// Fails if the fork does not exist, or if its size cannot be read.
    pub fn fork(&self, entry: &Entry, kind: ForkKind) -> io::Result<Fork> {
        let path = entry.path.as_deref().ok_or(io::ErrorKind::NotFound)?;
        let checks = self.checks_of(path, kind);
        let checks =
            if entry.persistence == Persistence::Permanent { checks } else { checks.without_end() };
        entry.segments.open(&*self.files, path, kind, checks)
    }

    /// Like [`fork`](Self::fork), but for files that were found without the catalogs.
    ///
    /// # Errors
    /// Fails if the fork does not exist, or if its size cannot be read.
    pub fn stored_fork(&self, stored: &StoredRelation, kind: ForkKind) -> io::Result<Fork> {
        let checks = self.checks_of(&stored.path, kind).without_end();
        stored.segments.open(&*self.files, &stored.path, kind, checks)
    }

    fn checks_of(&self, main: &Path, kind: ForkKind) -> PageChecks {
        let partly = &self.replay.partly_replayed;
        if kind == ForkKind::FreeSpaceMap && self.cluster.replayed_to.is_some() {
            self.checks.not_verified(Unverified::MapNotReplayed)
        } else if partly.binary_search_by(|it| it.as_path().cmp(main)).is_ok() {
            self.checks.not_verified(Unverified::ExtensionNotReplayed)
        } else {
            self.checks
        }
    }

    pub(crate) fn has_some_database(&self) -> bool {
        let (base, map) = (Path::new("base"), "pg_filenode.map");
        let names = self.files.list(base).unwrap_or_default();
        names.iter().any(|name| self.files.find(&base.join(name).join(map)).is_ok())
    }

    /// Finds the relation files in all tablespaces, without using the catalogs.
    ///
    /// Returns the relations, ordered by path, and a problem for each directory that could not be
    /// listed. Temporary relations are left out.
    pub fn stored_relations(&self) -> (Vec<StoredRelation>, Problems) {
        let (mut found, mut problems) = (Vec::new(), Problems::default());
        let mut cannot_list = |folder: &Path, error: io::Error| {
            problems.push(io_problem(self.files.full_path(folder), &error));
        };
        let mut numbers = |directory: &Path| {
            let names = self.files.list(directory).unwrap_or_else(|error| {
                // A missing directory is not reported here. Only the catalogs can tell whether it
                // is needed.
                if ProblemKind::of_io(&error) == ProblemKind::Unreadable {
                    cannot_list(directory, error);
                }
                Vec::new()
            });
            names.into_iter().filter_map(|name| name.to_str()?.parse::<Oid>().ok())
        };
        let mut folders = vec![(PathBuf::from("global"), None)];
        for oid in
            numbers(Path::new("pg_tblspc")).chain([DEFAULT_TABLESPACE]).collect::<BTreeSet<_>>()
        {
            let top = self.release.tablespace_directory(oid);
            folders.extend(numbers(&top).map(|it| (top.join(it.to_string()), Some(it))));
        }
        for (folder, database) in folders {
            let listing = segments::list(&*self.files, &folder, true).unwrap_or_else(|error| {
                cannot_list(&folder, error);
                RelationFiles::new()
            });
            let not_temporary = listing.into_iter().filter(|(name, _)| !name.starts_with('t'));
            found.extend(not_temporary.map(|(name, segments)| StoredRelation {
                path: folder.join(name),
                database,
                segments,
            }));
        }
        found.sort_by(|a, b| a.path.as_os_str().cmp(b.path.as_os_str()));
        (found, problems)
    }
}
