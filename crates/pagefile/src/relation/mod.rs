//! A relation that is opened by the path of its file, without the catalogs.

mod context;
mod identify;

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use self::context::ClusterContext;
use self::identify::identify;
pub use self::identify::{OpenCause, OpenError};
use crate::{
    BlockNumber, Cluster, FileName, Fork, ForkKind, Layout, MajorVersion, PageChecks, Warning,
    WarningKind,
};

/// A relation's main fork, together with the known facts about the server that wrote it.
#[derive(Debug)]
pub struct Relation {
    fork: Arc<Fork>,
    path: PathBuf,
    /// The data directory, and the relation's path within it.
    place: Option<(PathBuf, PathBuf)>,
    version: MajorVersion,
    cluster: Option<Cluster>,
    warnings: Vec<Warning>,
}

impl Relation {
    /// Opens the relation whose first segment is `path`. No file is ever opened for writing.
    ///
    /// The control file is looked for in the data directory that contains the file, and then in the
    /// file's own directory. If there is none, the block size is taken from the first page and the
    /// segment size is assumed to be 1 GB. The relation's [`warnings`](Self::warnings) list any
    /// other assumptions.
    ///
    /// # Errors
    /// Fails if the file is unreadable, or is not the first segment of a relation's main fork.
    /// Damage is not an error.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, OpenError> {
        Self::open_with(path, None, None)
    }

    /// Like [`open`](Self::open), with two settings that otherwise come from the control file.
    ///
    /// `version` is assumed if there is no usable control file. `checksums` says whether to verify
    /// page checksums.
    ///
    /// # Errors
    /// Fails as [`open`](Self::open) does, and if checksums are requested but the pages have none.
    pub fn open_with(
        path: impl AsRef<Path>,
        version: Option<MajorVersion>,
        checksums: Option<bool>,
    ) -> Result<Self, OpenError> {
        let path = path.as_ref();
        Self::try_open(path, version, checksums).map_err(|cause| OpenError::new(path, cause))
    }

    fn try_open(
        given: &Path,
        version: Option<MajorVersion>,
        checksums: Option<bool>,
    ) -> Result<Self, OpenCause> {
        let metadata = fs::metadata(given)?;
        if metadata.is_dir() {
            return Err(OpenCause::Directory);
        } else if !metadata.is_file() {
            return Err(OpenCause::NotARelation("it is not a regular file".to_owned()));
        }
        // For a symbolic link, the other segments are next to its target, unless only this segment
        // was moved.
        let is_linked = given.is_symlink() && !given.with_extension("1").exists();
        let path = if is_linked { fs::canonicalize(given)? } else { given.to_owned() };
        let name = path.file_name().and_then(|name| FileName::parse(name.to_str()?));
        match name {
            Some(FileName { main, fork, .. }) if fork != ForkKind::Main => {
                return Err(OpenCause::SideFork { fork, main: path.with_file_name(main) });
            }
            Some(FileName { main, segment: segment @ 1.., .. })
                if segment <= Layout::default().last_segment() =>
            {
                return Err(OpenCause::LaterSegment { segment, first: path.with_file_name(main) });
            }
            _ => {}
        }
        let first_header =
            if metadata.len() == 0 { None } else { identify(&path, name.is_some())? };

        let mut context = ClusterContext::of(given, version);
        let version = context.choose_version(version);
        let ClusterContext { cluster, place, mut warnings, .. } = context;
        let control = cluster.as_ref().map(|cluster| &cluster.control);
        let has_checksum = first_header.map(|first_header| first_header.has_checksum);
        let verify = match (checksums, control.map(|control| control.checksums)) {
            (Some(true), said) if said.or(has_checksum) == Some(false) => {
                return Err(OpenCause::NoChecksums);
            }
            (Some(verify), _) | (None, Some(verify)) => verify,
            (None, None) => {
                // Checksums may have been turned off after the first page was written.
                if has_checksum == Some(true) {
                    let message = "checksums are not verified, because no control file says \
                                   whether the cluster has them";
                    warnings.push(Warning::new(WarningKind::ChecksumsUnknown, message));
                }
                false
            }
        };
        let checks = match &cluster {
            Some(cluster) => cluster.page_checks(),
            None => PageChecks::new(first_header.map(|it| it.layout).unwrap_or_default()),
        };
        let fork = Arc::new(Fork::open(path, checks.checksums(verify))?);
        Ok(Self { fork, path: given.to_owned(), place, version, cluster, warnings })
    }

    /// The relation's main fork.
    pub fn fork(&self) -> &Arc<Fork> {
        &self.fork
    }

    /// Opens the relation's other forks, if they exist in the same directory.
    pub fn side_forks(&self) -> impl Iterator<Item = Fork> {
        let kinds = [ForkKind::FreeSpaceMap, ForkKind::VisibilityMap, ForkKind::Init];
        kinds.into_iter().filter_map(|kind| self.fork.beside(kind).ok())
    }

    /// The main fork, as storage on which a read stream can be opened.
    pub fn storage(&self) -> Arc<Fork> {
        Arc::clone(&self.fork)
    }

    /// The number of blocks in the main fork.
    pub fn block_count(&self) -> BlockNumber {
        self.fork.block_count()
    }

    /// The path that the caller gave.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The path relative to the data directory, if the file is in one.
    pub fn relative_path(&self) -> Option<&Path> {
        self.place.as_ref().map(|(_, path)| &**path)
    }

    /// The data directory that contains the file, if any.
    pub fn data_directory(&self) -> Option<&Path> {
        self.place.as_ref().map(|(root, _)| &**root)
    }

    /// The major version whose rules apply.
    pub fn version(&self) -> MajorVersion {
        self.version
    }

    /// The relation's cluster, if a usable control file was found.
    pub fn cluster(&self) -> Option<&Cluster> {
        self.cluster.as_ref()
    }

    /// The facts that were assumed or ignored while the relation was opened.
    pub fn warnings(&self) -> &[Warning] {
        &self.warnings
    }
}
