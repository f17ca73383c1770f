//! Opens a copy of a cluster, together with the prior backups that it needs.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use pagefile::{BackupLabel, Files, Problems};

use crate::source::error::{Error, Note};
use crate::source::incremental::{Chain, Link, chain_order};
use crate::source::manifest::{ManifestState, Manifests};
use crate::source::options::Options;
use crate::source::repository::WalArchive;
use crate::source::storage::Storage;
use crate::source::stored::{Location, StoredCopy};
use crate::source::tablespaces::Resolver;
use crate::source::tar::{Format, archive_beside, is_named_as_base, unpack_command};
use crate::source::wal::{WalFiles, WalFolders, WalPlace};

/// The maximum number of backups in a chain, including the full one. Each has its list of files in
/// memory, and each is searched for every file.
pub(crate) const MAX_CHAIN_LENGTH: usize = 1000;

/// The files of a cluster as they were copied, before any WAL is replayed.
#[derive(Debug)]
pub struct Backup {
    /// The files, with the tablespaces under `pg_tblspc`. The files of an incremental backup are
    /// combined with those of its prior backups.
    pub files: Arc<dyn Files>,
    /// The manifests against which the files can be checked.
    pub manifests: Manifests,
    /// The problems that concern a whole archive or backup, rather than one relation.
    pub problems: Vec<Problems>,
    /// The things that the user should be told about the backup.
    pub notes: Vec<Note>,
    /// This is set if the files can only be read forwards. It holds the compressed archive or
    /// backup, and the shell command that unpacks it.
    pub unpacking: Option<(PathBuf, String)>,
    /// The folder of the WAL archive, if the backup is in a repository.
    pub wal_archive: Option<PathBuf>,
    wal_places: Vec<WalPlace>,
}

impl Backup {
    /// Wraps files that need no further preparation. Their WAL is expected in `pg_wal`.
    pub fn of_files(files: Arc<dyn Files>) -> Self {
        Self {
            wal_places: vec![WalPlace::Folder(Arc::clone(&files), "pg_wal".into())],
            files,
            manifests: Manifests::default(),
            problems: Vec::new(),
            notes: Vec::new(),
            unpacking: None,
            wal_archive: None,
        }
    }

    pub(crate) fn with_manifest(self, manifest: ManifestState) -> Self {
        Self { manifests: Manifests::new(vec![manifest]), ..self }
    }

    /// Refuses a backup that has lost its label, if no manifest would show that. It would look like
    /// a crash copy, so its WAL would be replayed from the wrong place and past the backup's end.
    pub(crate) fn require_label(self) -> Result<Self, Error> {
        if matches!(BackupLabel::read(&*self.files), Ok(None)) {
            return Err(Error::Damaged(format!(
                "{} is missing, and the backup cannot be recovered without it",
                self.files.full_path(Path::new(BackupLabel::PATH)).display()
            )));
        }
        Ok(self)
    }

    /// Adds the WAL archive of a repository. If that is damaged, the files can still be read.
    pub(crate) fn with_wal_archive(
        mut self,
        archive: Result<WalArchive, Error>,
    ) -> Result<Self, Error> {
        self.wal_archive = Some(match &archive {
            Ok(archive) => archive.folder.clone(),
            Err(_) => self.files.full_path(Path::new("pg_wal")),
        });
        self.wal_places.push(match archive {
            Ok(archive) => WalPlace::Archive(archive),
            Err(Error::Damaged(why) | Error::Key(why)) => WalPlace::Lost(why),
            Err(error) => return Err(error),
        });
        Ok(self)
    }

    /// Finds the backup's WAL. It looks first in `elsewhere`, which is a folder or a tar archive,
    /// and then in the places that belong to the backup.
    ///
    /// # Errors
    /// If `elsewhere` cannot be read, or there is no temporary space for compressed WAL.
    pub fn wal(
        &self,
        elsewhere: Option<&Path>,
        options: &Options,
    ) -> Result<Box<dyn WalFiles>, Error> {
        let elsewhere = elsewhere.map(|path| WalPlace::Path(path.to_owned()));
        let places: Vec<_> = elsewhere.into_iter().chain(self.wal_places.iter().cloned()).collect();
        Ok(Box::new(WalFolders::open(&places, options)?))
    }

    /// Opens a copy. If it is an incremental backup, `priors` are the earlier backups of its chain,
    /// in any order.
    ///
    /// # Errors
    /// If one of the backups cannot be opened, or they do not form a chain. An error about a prior
    /// backup comes with that backup's path. Other damage is recorded in [`Self::problems`].
    pub fn open(
        newest: Location,
        priors: Vec<Location>,
        options: &Options,
    ) -> Result<Self, (Option<PathBuf>, Error)> {
        let locations: Vec<_> = [newest].into_iter().chain(priors).collect();
        if locations.len() > MAX_CHAIN_LENGTH {
            return Err((None, Error::chain_too_long()));
        }
        let storage = &options.storage;
        let in_backup = |at: usize| (at > 0).then(|| locations[at].name().to_owned());
        // Refuse compressed archives now, because the first pass over them can take hours.
        for (at, archive) in
            locations.iter().enumerate().filter_map(|(at, it)| Some((at, it.archive()?)))
        {
            if options.random_access
                && matches!(Format::of_path(storage, archive), Ok(Some(Format::Compressed(_))))
            {
                return Err((in_backup(at), Error::Compressed(unpack_command(storage, archive))));
            }
        }
        let mut resolver =
            Resolver::new(locations.iter().flat_map(|it| it.archives(storage)).collect(), options);
        let mut all = Vec::new();
        for (at, location) in locations.iter().enumerate() {
            all.push(
                StoredCopy::open(location, &mut resolver, options)
                    .map_err(|error| (in_backup(at), error))?,
            );
        }
        let links = locations.iter().zip(&all).map(|(location, stored)| Link {
            path: location.name(),
            control: &stored.control,
            label: stored.label.as_ref(),
        });
        let order = chain_order(&links.collect::<Vec<_>>()).map_err(|error| (None, error))?;
        let chain: Vec<_> = order.into_iter().map(|at| (&locations[at], &all[at])).collect();
        Ok(Self::assemble(storage, &chain, resolver.into_notes()))
    }

    fn assemble(storage: &Storage, chain: &[(&Location, &StoredCopy)], notes: Vec<Note>) -> Self {
        let mut backup = Self::of_files(match chain {
            [(_, only)] => Arc::clone(&only.files),
            _ => {
                let backups = chain.iter().map(|(_, stored)| Arc::clone(&stored.files));
                Arc::new(Chain::new(backups.collect(), chain[0].1.control.layout))
            }
        });
        backup.notes = notes;
        let base = chain[0].0.archive().filter(|path| is_named_as_base(path));
        let beside = base
            .map(|base| archive_beside(storage, base, "pg_wal"))
            .filter(|path| storage.exists(path));
        backup.wal_places.extend(beside.map(WalPlace::Path));
        for (location, stored) in chain {
            let of_archives = stored.archives.iter().map(|archive| &archive.problems);
            let problems = of_archives.chain([&stored.problems]);
            backup.problems.extend(problems.filter(|it| !it.is_empty()).cloned());
            backup.notes.extend(match &stored.manifest {
                ManifestState::Stale(path) => Some(Note::StaleManifest(path.clone())),
                ManifestState::Damaged(problem) => Some(Note::DamagedManifest(problem.clone())),
                ManifestState::None | ManifestState::NoChecksums(_) | ManifestState::Usable(_) => {
                    None
                }
            });
            if let Some(compressed) = stored.archives.iter().find(|it| it.format != Format::Tar) {
                let path = location.archive().unwrap_or(&compressed.path);
                backup
                    .unpacking
                    .get_or_insert_with(|| (path.to_owned(), unpack_command(storage, path)));
            }
        }
        backup.manifests =
            Manifests::new(chain.iter().map(|(_, it)| it.manifest.clone()).collect());
        backup
    }
}
