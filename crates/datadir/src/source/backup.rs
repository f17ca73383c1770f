//! Opens a copy of a cluster: its directory or archive, its tablespaces, its manifest, and the
//! prior backups that it needs.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use pagefile::release::Release;
use pagefile::{BackupLabel, ControlFile, Files, Problem, ProblemKind, Problems, Warning};
use wal::{RecoveryPoint, WalSource};

use crate::error::OpenCause;
use crate::options::OpenOptions;
use crate::source::incremental::{Chain, Link, chain_order};
use crate::source::manifest::{ManifestState, Manifests, find_manifest};
use crate::source::repository::wal_archive_at;
use crate::source::store::Store;
use crate::source::tablespaces::{CopyLocation, Resolver, unused_mapping};
use crate::source::tar::{
    Archive, archive_beside, compression_of, is_named_as_base, unpack_command,
};
use crate::source::wal::{BackupWal, WalArchive};

const CONTROL: &str = "global/pg_control";
/// The maximum number of backups in a chain, including the full one. Each has its list of files in
/// memory, and each is searched for every file.
const MAX_CHAIN_LENGTH: usize = 1000;

pub(crate) fn check_chain_length(length: usize) -> Result<(), OpenCause> {
    if length <= MAX_CHAIN_LENGTH {
        return Ok(());
    }
    let why = format!("the chain has more than {MAX_CHAIN_LENGTH} backups, which is the limit");
    Err(OpenCause::Unsupported(why))
}

/// One backup of a chain.
#[derive(Debug)]
struct StoredCopy {
    files: Arc<dyn Files>,
    control: ControlFile,
    label: Option<BackupLabel>,
    manifest: ManifestState,
    /// The copy's own archive, if it has one, followed by those of its tablespaces.
    archives: Vec<Arc<Archive>>,
    /// The problems of the copy as a whole, other than those of its archives.
    problems: Problems,
}

impl StoredCopy {
    fn open(
        location: &CopyLocation,
        resolver: &mut Resolver<'_>,
        options: &OpenOptions,
    ) -> Result<Self, OpenCause> {
        let base = resolver.open_base(location)?;
        let files = base.files(&options.store);
        // The first pass copies these files by name, so it misses them if they are behind links.
        let first = [CONTROL, BackupLabel::PATH, "tablespace_map", "backup_manifest"];
        files.prefetch(&first.map(PathBuf::from), &options.scan)?;
        let control = ControlFile::read_in(&*files, Path::new(CONTROL)).map_err(|error| {
            let problems = match location {
                CopyLocation::Parts(_, parts) => Some(&parts.problems),
                _ => resolver.archives.first().map(|archive| &archive.problems),
            };
            match problems.filter(|it| !it.is_empty()) {
                Some(problems) => OpenCause::DamagedArchive(problems.clone()),
                None => OpenCause::Control(error),
            }
        })?;
        let files = resolver.mount(&base, Release::nearest(control.version))?;
        let archives = std::mem::take(&mut resolver.archives);

        let manifest = find_manifest(&files, location, &control, options)?;
        let (files, is_listed): (Arc<dyn Files>, _) = match &manifest {
            ManifestState::Usable(listed) => (listed.clone(), true),
            _ => (files, false),
        };
        let mut problems = Problems::default();
        let label = BackupLabel::read(&*files).unwrap_or_else(|error| {
            if is_listed {
                let message =
                    format!("{error}; a server cannot restore the backup without its label");
                let problem =
                    Problem::of_file(files.full_path(Path::new(BackupLabel::PATH)), message);
                problems.push(problem.with_kind(ProblemKind::of_io(&error)));
            }
            None
        });
        Ok(Self { files, control, label, manifest, archives, problems })
    }
}

/// The files of a cluster as they were copied, before any WAL is replayed.
#[derive(Debug)]
pub(crate) struct Backup {
    /// The files, with the tablespaces under `pg_tblspc`. The files of an incremental backup are
    /// combined with those of its prior backups.
    pub files: Arc<dyn Files>,
    /// The manifests against which the files can be checked.
    pub manifests: Manifests,
    /// The problems that concern a whole archive or backup, rather than one relation.
    pub problems: Vec<Problems>,
    /// The things that the user should be told about the backup.
    pub warnings: Vec<Warning>,
    /// This is set if the files can only be read forwards. It holds the compressed archive or
    /// backup, and the shell command that unpacks it.
    pub unpacking: Option<(PathBuf, String)>,
    /// If the backup is in a repository, its WAL archive or the reason why that cannot be used.
    pub wal_archive: Option<Result<WalArchive, String>>,
    /// Whether the backup tool may have ended the backup before its last WAL was archived.
    pub may_wait_for_wal: bool,
    /// The `pg_wal.tar` beside a base archive.
    wal_beside: Option<PathBuf>,
    /// The backups of the chain. While they are kept, other chains [share](Store::share) them.
    chain: Vec<Arc<StoredCopy>>,
}

impl Backup {
    /// Wraps files that need no further preparation. Their WAL is expected in `pg_wal`.
    fn of_files(files: Arc<dyn Files>) -> Self {
        Self {
            files,
            manifests: Manifests::default(),
            problems: Vec::new(),
            warnings: Vec::new(),
            unpacking: None,
            wal_archive: None,
            may_wait_for_wal: false,
            wal_beside: None,
            chain: Vec::new(),
        }
    }

    /// Wraps the files of a backup that holds its own tablespaces, so that no mapping applies.
    pub fn with_own_tablespaces(
        files: Arc<dyn Files>,
        manifest: ManifestState,
        options: &OpenOptions,
    ) -> Self {
        let warnings = options.mappings.iter().map(|(old, _)| unused_mapping(old)).collect();
        Self { manifests: Manifests::new(vec![manifest]), warnings, ..Self::of_files(files) }
    }

    pub fn add_problems(&mut self, problems: &Problems) {
        if !problems.is_empty() {
            self.problems.push(problems.clone());
        }
    }

    /// Refuses a backup that has lost its label, if no manifest would show that. It would look like
    /// a crash copy, so its WAL would be replayed from the wrong place and past the backup's end.
    pub fn require_label(self) -> Result<Self, OpenCause> {
        if matches!(BackupLabel::read(&*self.files), Ok(None)) {
            let path = self.files.full_path(Path::new(BackupLabel::PATH));
            let why = "is missing, and the backup cannot be recovered without it";
            return Err(OpenCause::DamagedRepository(format!("{} {why}", path.display())));
        }
        Ok(self)
    }

    /// Adds the WAL archive of a repository. If that is damaged, the files can still be read.
    pub fn with_wal_archive(
        mut self,
        archive: Result<WalArchive, OpenCause>,
    ) -> Result<Self, OpenCause> {
        self.wal_archive = Some(match archive {
            Err(OpenCause::DamagedRepository(why) | OpenCause::EncryptionKey(why)) => Err(why),
            archive => Ok(archive?),
        });
        Ok(self)
    }

    /// Returns whether the backup was taken from a standby, which cannot make the primary finish its
    /// WAL segment.
    pub fn is_of_standby(&self) -> bool {
        let label = BackupLabel::read(&*self.files).ok().flatten();
        label.is_some_and(|it| it.field("BACKUP FROM") == Some("standby"))
    }

    /// Returns a message if the repository's WAL archive is not where the tool has it by default,
    /// and the user has not supplied it in `wal` either.
    pub fn why_archive_not_found(&self, wal: &BackupWal, options: &OpenOptions) -> Option<String> {
        let archive = self.wal_archive.as_ref()?.as_ref().ok()?;
        let named = options.wal_dir.as_ref().map(|it| format!(" or in {}", it.display()));
        (!wal.has_named_files && archive.is_elsewhere()).then(|| {
            let (folder, named) = (archive.folder.display(), named.unwrap_or_default());
            format!("the WAL archive was not found in {folder}{named}")
        })
    }

    /// Looks at the place that the user has named for the WAL.
    fn named_wal(
        &self,
        control: &ControlFile,
        options: &OpenOptions,
        adjust: impl FnOnce(WalArchive) -> WalArchive,
    ) -> Result<BackupWal, OpenCause> {
        BackupWal::of_wal_dir(options, |path| {
            let label = BackupLabel::read(&*self.files).ok().flatten();
            let start = label.and_then(|it| it.start()).unwrap_or(control.redo);
            Ok(wal_archive_at(&options.store, path, control, start)?.map(adjust))
        })
    }

    /// Finds the backup's WAL, in the place that the user has named and in those that belong to the
    /// backup.
    pub fn wal(
        &self,
        control: &ControlFile,
        options: &OpenOptions,
    ) -> Result<BackupWal, OpenCause> {
        let mut wal = self.named_wal(control, options, |archive| archive)?;
        // Many copies have no `pg_wal`, or only a link to that of the original.
        let _ = wal.add_folder(Arc::clone(&self.files), Path::new("pg_wal"));
        if let Some(beside) = &self.wal_beside {
            wal.add_path(beside, options)?;
        }
        match self.wal_archive.clone() {
            Some(Ok(archive)) => wal.add_archive(archive)?,
            Some(Err(why)) => wal.add_failure(why),
            None => {}
        }
        Ok(wal)
    }

    /// Finds the WAL that a restore would read after `point`, which is the end of the backup.
    pub fn wal_after(
        &self,
        point: &RecoveryPoint,
        control: &ControlFile,
        options: &OpenOptions,
    ) -> Result<BackupWal, OpenCause> {
        let mut wal = self
            .named_wal(control, options, |it| it.to_its_end(point.timeline))?
            .without_partial_files();
        match &self.wal_archive {
            Some(Ok(archive)) => wal.add_archive(archive.to_its_end(point.timeline))?,
            Some(Err(why)) => wal.add_failure(why.clone()),
            None => {}
        }
        // A server looks in `pg_wal` for what the archive lacks. Only the backup's last segment
        // matters there, and any later file is one that waits to be used.
        let last = point.segment_name(control);
        if !wal.has(&last) {
            let own = self.wal(control, options)?;
            wal.add_file(&last, own.open(&last));
            wal.is_receiving_the_end = own.partial_in_archive(&last).is_some();
        }
        Ok(wal)
    }

    /// Opens the first of `locations`. If it is an incremental backup, the others are the earlier
    /// backups of its chain, in any order.
    ///
    /// An error about a prior backup comes with that backup's path. Damage that leaves the copy
    /// readable is recorded in [`Self::problems`].
    pub fn open<'a>(
        locations: &'a [CopyLocation],
        options: &OpenOptions,
    ) -> Result<Self, (Option<&'a Path>, OpenCause)> {
        check_chain_length(locations.len()).map_err(|error| (None, error))?;
        let store = &options.store;
        let in_backup = |at: usize| (at > 0).then(|| locations[at].name());
        // Refuse compressed archives now, because the first pass over them can take hours.
        for (at, location) in locations.iter().enumerate() {
            if let Some(archive) = location.archive()
                && options.random_access
                && compression_of(store, archive).is_some()
            {
                return Err((in_backup(at), OpenCause::Compressed(unpack_command(store, archive))));
            }
        }
        let known =
            Vec::from_iter(locations.iter().map(|it| store.shared::<StoredCopy>(it.name())));
        let new = locations.iter().zip(&known).filter(|(_, known)| known.is_none());
        let mut resolver =
            Resolver::new(new.flat_map(|it| it.0.archives(store)).collect(), options);
        let mut all = Vec::new();
        for (at, (location, known)) in locations.iter().zip(known).enumerate() {
            let open = || {
                StoredCopy::open(location, &mut resolver, options)
                    .map(|it| store.share(location.name(), it))
            };
            all.push(known.map_or_else(open, Ok).map_err(|error| (in_backup(at), error))?);
        }
        for (location, _) in locations.iter().zip(&all).filter(|it| it.1.label.is_some()) {
            store.remember(location.name());
        }
        let links = locations.iter().zip(&all).map(|(location, stored)| Link {
            path: location.name(),
            control: &stored.control,
            label: stored.label.as_ref(),
        });
        let order = chain_order(&links.collect::<Vec<_>>()).map_err(|error| (None, error))?;
        let chain: Vec<_> = order.into_iter().map(|at| (&locations[at], &*all[at])).collect();
        let mut backup = Self::assemble(store, &chain);
        backup.warnings.splice(..0, resolver.into_warnings());
        backup.chain = all;
        Ok(backup)
    }

    fn assemble(store: &Store, chain: &[(&CopyLocation, &StoredCopy)]) -> Self {
        let mut backups: Vec<_> = chain.iter().map(|(_, it)| Arc::clone(&it.files)).collect();
        let mut backup = Self::of_files(match backups.len() {
            1 => backups.remove(0),
            _ => Arc::new(Chain { backups, layout: chain[0].1.control.layout }),
        });
        let base = chain[0].0.archive().filter(|path| is_named_as_base(path));
        backup.wal_beside =
            base.map(|it| archive_beside(store, it, "pg_wal")).filter(|it| store.exists(it));
        for (location, stored) in chain {
            stored.archives.iter().for_each(|archive| backup.add_problems(&archive.problems));
            if let CopyLocation::Parts(_, parts) = location {
                backup.add_problems(&parts.problems);
            }
            backup.add_problems(&stored.problems);
            backup.warnings.extend(stored.manifest.warning());
            if let Some(compressed) = stored.archives.iter().find(|it| it.compression.is_some()) {
                let path = location.archive().unwrap_or(&compressed.path);
                let unpacking = || (path.to_owned(), unpack_command(store, path));
                backup.unpacking.get_or_insert_with(unpacking);
            }
        }
        backup.manifests =
            Manifests::new(chain.iter().map(|(_, it)| it.manifest.clone()).collect());
        backup
    }
}
