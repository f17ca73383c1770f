//! The input and the settings that every job has.

use btree_stats::CollationLibraries;
use datadir::{DataDir, OpenCause, OpenError, OpenOptions, WalReplay};
use heapscan::Transactions;
use pagefile::{Cluster, Layout, MajorVersion, Relation, ScanOptions, Warning};
use std::path::Path;
use std::sync::{Arc, OnceLock};

use crate::{Error, Selection};

/// An input, a selection of its relations, and the I/O options. Methods such as
/// [`index`](Self::index) and [`report`](Self::report) each run one job with these settings.
///
/// Every job fails if a pattern matches nothing, if a single file is given patterns or is of the
/// wrong kind, if the list of databases cannot be read, or if the I/O method does not work.
/// [`prewarm`](Self::prewarm) and the jobs that read only parts of a relation also fail on a
/// compressed archive.
#[derive(Clone, Debug)]
#[must_use]
pub struct Job<'a> {
    pub(crate) input: &'a Input,
    pub(crate) selection: Selection,
    pub(crate) scan: ScanOptions,
    pub(crate) libraries: CollationLibraries,
}

impl<'a> Job<'a> {
    /// Returns a job for all relations of the input, with the default I/O options.
    pub fn new(input: &'a Input) -> Self {
        Self {
            input,
            selection: Selection::new(),
            scan: ScanOptions::new(),
            libraries: CollationLibraries::new(),
        }
    }

    /// Sets the relations to read.
    pub fn selection(self, selection: Selection) -> Self {
        Self { selection, ..self }
    }

    /// Sets the I/O options and the number of threads.
    pub fn scan_options(self, scan: ScanOptions) -> Self {
        Self { scan, ..self }
    }

    /// Sets the libraries that compare text. The default is this machine's.
    pub fn collation_libraries(self, libraries: CollationLibraries) -> Self {
        Self { libraries, ..self }
    }
}

/// An opened data directory, backup, archive, repository, or file of one relation.
#[derive(Debug)]
pub struct Input {
    pub(crate) opened: Opened,
    /// The label of the backup, if the input is a repository.
    pub(crate) backup: Option<String>,
    warnings: Vec<Warning>,
    transactions: OnceLock<Arc<Transactions>>,
}

#[derive(Debug)]
#[allow(clippy::large_enum_variant, reason = "a run has only one")]
pub(crate) enum Opened {
    File(Relation),
    Cluster(DataDir),
}

impl Input {
    /// Opens a path with the default [`OpenOptions`].
    ///
    /// # Errors
    /// See [`open_with`](Self::open_with).
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        Self::open_with(path, &OpenOptions::new())
    }

    /// Opens a directory, an archive, a repository or an address in the cloud with [`OpenOptions::open`], and
    /// any other file with [`OpenOptions::open_file`].
    ///
    /// # Errors
    /// Returns [`Error::Directory`], [`Error::File`] or [`Error::PriorWithFile`].
    pub fn open_with(path: impl AsRef<Path>, options: &OpenOptions) -> Result<Self, Error> {
        let path = path.as_ref();
        if options.is_cluster(path) {
            return Ok(Self::of_cluster(options.open(path)?));
        } else if options.has_priors() && path.is_file() {
            return Err(Error::PriorWithFile(path.to_owned()));
        }
        let file = options.open_file(path)?;
        if options.wal_replay() == WalReplay::On
            && !file.cluster().is_some_and(|cluster| cluster.trust.is_exact())
        {
            let why = "a single file was named, and not its data directory".to_owned();
            return Err(OpenError::new(path, OpenCause::CannotReplay(why)).into());
        }
        let why = "no WAL is replayed for a single file";
        let state = file.cluster().and_then(|cluster| Warning::of_missing_replay(cluster, why));
        let state = state.map(|warning| options.without_wal(warning));
        let warnings = file.warnings().iter().cloned().chain(state).collect();
        Ok(Self {
            opened: Opened::File(file),
            backup: None,
            warnings,
            transactions: OnceLock::new(),
        })
    }

    pub(crate) fn of_cluster(dir: DataDir) -> Self {
        let warnings = dir.warnings().to_vec();
        let backup = dir.backup().map(|backup| backup.label.clone());
        Self { opened: Opened::Cluster(dir), backup, warnings, transactions: OnceLock::new() }
    }

    /// Returns the state of the cluster, or `None` for a single file without a usable control file.
    pub fn cluster(&self) -> Option<&Cluster> {
        match &self.opened {
            Opened::File(file) => file.cluster(),
            Opened::Cluster(dir) => Some(dir.cluster()),
        }
    }

    /// Returns the warnings from opening the input. The warnings of every report start with these.
    pub fn warnings(&self) -> &[Warning] {
        &self.warnings
    }

    /// Returns the major version of PostgreSQL that the input is read as.
    pub fn version(&self) -> MajorVersion {
        match &self.opened {
            Opened::File(file) => file.version(),
            Opened::Cluster(dir) => dir.cluster().control.version,
        }
    }

    /// Returns the block size and the segment size.
    pub fn layout(&self) -> Layout {
        match &self.opened {
            Opened::File(file) => file.fork().layout(),
            Opened::Cluster(dir) => dir.cluster().control.layout,
        }
    }

    pub(crate) fn transactions(&self) -> Arc<Transactions> {
        Arc::clone(self.transactions.get_or_init(|| match &self.opened {
            Opened::File(file) => Arc::new(Transactions::of(file)),
            Opened::Cluster(dir) => Arc::clone(dir.transactions()),
        }))
    }
}
