//! Opening a copy of a cluster, with the prior backups that it needs.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use pagefile::{Files, Problems};

use crate::error::{Error, Note};
use crate::incremental::{Chain, Link, chain_order};
use crate::manifest::{Found, Manifests};
use crate::options::Options;
use crate::repository::WalArchive;
use crate::storage::Storage;
use crate::stored::{Location, Stored};
use crate::tablespaces::Resolver;
use crate::tar::{Format, archive_beside, is_named_as_base, unpack_command};
use crate::wal::{WalFiles, WalFolders, WalPlace};

/// The files of a cluster as they were copied, before any WAL is replayed.
#[derive(Debug)]
pub struct Backup {
    /// With the tablespaces under `pg_tblspc`, and whole even if the backup is incremental.
    pub files: Arc<dyn Files>,
    /// What its files can be checked against.
    pub manifests: Manifests,
    /// For each archive or backup that is damaged as a whole, what is wrong with it.
    pub problems: Vec<Problems>,
    /// What was noticed in opening it.
    pub notes: Vec<Note>,
    /// If it allows no random access: the archive at fault, and the line for the shell that unpacks it.
    pub unpacking: Option<(PathBuf, String)>,
    /// If it is in a repository, which must hold its WAL: the folder of that.
    pub wal_archive: Option<PathBuf>,
    wal_places: Vec<WalPlace>,
}

impl Backup {
    /// Takes files as they are.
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

    pub(crate) fn with_manifest(self, manifest: Found) -> Self {
        Self { manifests: Manifests::new(vec![manifest]), ..self }
    }

    /// Adds a repository's archive of WAL. A damaged one does not keep the files from being read.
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

    /// Finds its WAL: in `elsewhere`, which is a folder or an archive, and then with the copy.
    ///
    /// # Errors
    /// If `elsewhere` cannot be read, or there is no temporary space for a compressed archive's WAL.
    pub fn wal(
        &self,
        elsewhere: Option<&Path>,
        options: &Options,
    ) -> Result<Box<dyn WalFiles>, Error> {
        let elsewhere = elsewhere.map(|path| WalPlace::Path(path.to_owned()));
        let places: Vec<_> = elsewhere.into_iter().chain(self.wal_places.iter().cloned()).collect();
        Ok(Box::new(WalFolders::open(&places, options)?))
    }

    /// Opens a copy. `priors` are the backups that an incremental one needs, in any order.
    ///
    /// # Errors
    /// If one of them cannot be read, or they make no chain. Other damage is no error.
    pub fn open(
        newest: Location,
        priors: Vec<Location>,
        options: &Options,
    ) -> Result<Self, (Option<PathBuf>, Error)> {
        let locations: Vec<_> = [newest].into_iter().chain(priors).collect();
        let storage = &options.storage;
        // An error that concerns a prior backup comes with its path.
        let in_backup = |at: usize| (at > 0).then(|| locations[at].name().to_owned());
        // The first pass can take hours.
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
                Stored::open(location, &mut resolver, options)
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

    fn assemble(storage: &Storage, chain: &[(&Location, &Stored)], notes: Vec<Note>) -> Self {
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
                Found::Stale(path) => Some(Note::StaleManifest(path.clone())),
                Found::Damaged(problem) => Some(Note::DamagedManifest(problem.clone())),
                Found::None | Found::NoChecksums(_) | Found::Usable(_) => None,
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
