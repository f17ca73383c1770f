//! Opens one copy of a cluster: its directory or archive, its tablespaces and its manifest.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use pagefile::release::Release;
use pagefile::{BackupLabel, ControlFile, Files, Oid, Problem, ProblemKind, Problems};

use crate::source::error::Error;
use crate::source::manifest::{ManifestState, find_manifest};
use crate::source::options::Options;
use crate::source::storage::Storage;
use crate::source::tablespaces::{Base, Resolver};
use crate::source::tar::{Archive, Subtree, archive_beside, is_named_as_base, tablespaces_beside};

const CONTROL: &str = "global/pg_control";

/// Where a copy is stored.
#[derive(Clone, Debug)]
pub enum Location {
    /// A data directory.
    Directory(PathBuf),
    /// A data directory and the folder of each tablespace. Its own links are not followed.
    WithTablespaces(PathBuf, BTreeMap<Oid, PathBuf>),
    /// An archive of a data directory.
    Archive(PathBuf),
}

impl Location {
    /// Returns the archives of the copy that can be found by their names alone.
    pub(crate) fn archives(&self, storage: &Storage) -> Vec<PathBuf> {
        let Self::Archive(base) = self else { return Vec::new() };
        let tablespaces = tablespaces_beside(storage, base)
            .into_iter()
            .map(|oid| archive_beside(storage, base, oid));
        [base.clone()].into_iter().chain(tablespaces).collect()
    }

    pub(crate) fn archive(&self) -> Option<&Path> {
        match self {
            Self::Directory(_) | Self::WithTablespaces(..) => None,
            Self::Archive(path) => Some(path),
        }
    }

    /// Returns the path for messages. For a base backup in tar format, that is its folder.
    pub(crate) fn name(&self) -> &Path {
        match self {
            Self::Archive(path) if is_named_as_base(path) => {
                path.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(path)
            }
            Self::Archive(path) | Self::Directory(path) | Self::WithTablespaces(path, _) => path,
        }
    }
}

/// Finds the data directory at an S3 address that is neither an archive nor a repository.
///
/// # Errors
/// If there is no data directory.
pub fn locate_in_s3(storage: &Storage, path: &Path) -> Result<Location, Error> {
    let what = if !cfg!(feature = "s3") {
        return Err(Error::NoS3);
    } else if storage.exists(&path.join(CONTROL)) {
        return Ok(Location::Directory(path.to_owned()));
    } else if storage.exists(path) {
        "it is one object, and not a tar archive; a single relation's file must be downloaded"
    } else {
        storage.list(path)?;
        "there is no global/pg_control under this prefix, and no repository or base backup"
    };
    Err(Error::NotADataDirectory(what.to_owned()))
}

pub(crate) struct StoredCopy {
    pub files: Arc<dyn Files>,
    pub control: ControlFile,
    pub label: Option<BackupLabel>,
    pub manifest: ManifestState,
    /// The copy's own archive, if it has one, followed by those of its tablespaces.
    pub archives: Vec<Arc<Archive>>,
    /// The problems of the copy as a whole, other than those of its archives.
    pub problems: Problems,
}

impl StoredCopy {
    pub fn open(
        location: &Location,
        resolver: &mut Resolver<'_>,
        options: &Options,
    ) -> Result<Self, Error> {
        let (base, mut archives) = match location {
            Location::Directory(root) => (Base::Directory(root.clone()), Vec::new()),
            Location::WithTablespaces(root, tablespaces) => {
                (Base::WithTablespaces(root.clone(), tablespaces.clone()), Vec::new())
            }
            Location::Archive(path) => {
                let subtree = Subtree::data_directory(resolver.take_archive(path)?)?;
                let archive = Arc::clone(&subtree.archive);
                (Base::Archive(subtree), vec![archive])
            }
        };
        let files = base.files(&options.storage);
        // The first pass copies these files by name, so it misses them if they are behind links.
        let first = [CONTROL, BackupLabel::PATH, "tablespace_map", "backup_manifest"];
        files.prefetch(&first.map(PathBuf::from), &options.scan)?;
        let control = ControlFile::read_in(&*files, Path::new(CONTROL)).map_err(|error| {
            match archives.first().filter(|archive| !archive.problems.is_empty()) {
                Some(archive) => Error::DamagedArchive(archive.problems.clone()),
                None => Error::Control(error),
            }
        })?;
        let files = resolver.mount(&base, Release::nearest(control.version))?;
        archives.append(&mut resolver.archives);

        let manifest = find_manifest(&files, location.archive(), &control, options)?;
        let (files, label, problems) = match &manifest {
            ManifestState::Usable(listed) => {
                let (label, path) = (BackupLabel::read(&**listed), Path::new(BackupLabel::PATH));
                let problems = label.as_ref().err().map(|error| {
                    let message =
                        format!("{error}; a server cannot restore the backup without its label");
                    Problem::of_file(listed.full_path(path), message)
                        .with_kind(ProblemKind::of_io(error))
                        .into()
                });
                (Arc::clone(listed) as Arc<dyn Files>, label, problems.unwrap_or_default())
            }
            _ => (Arc::clone(&files), BackupLabel::read(&*files), Problems::default()),
        };
        Ok(Self { files, control, label: label.ok().flatten(), manifest, archives, problems })
    }
}
