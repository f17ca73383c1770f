//! Opens a relation, and determines the settings that its file does not record.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::context::ClusterContext;
use super::identify::identify;
use crate::{
    FileName, Fork, ForkKind, Layout, MajorVersion, Note, OpenCause, OpenError, PageChecks,
    Relation,
};

/// The options for opening a [`Relation`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct OpenOptions {
    pg_version: Option<MajorVersion>,
    checksums: Option<bool>,
}

impl OpenOptions {
    /// Returns the default options, which take all settings from the control file.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the version to assume if there is no usable control file.
    pub fn pg_version(self, version: MajorVersion) -> Self {
        Self { pg_version: Some(version), ..self }
    }

    /// Sets whether to verify page checksums. By default they are verified if the control file says
    /// that the cluster has them.
    pub fn checksums(self, verify: bool) -> Self {
        Self { checksums: Some(verify), ..self }
    }

    /// Opens the relation whose first segment is `path`. No file is ever opened for writing.
    ///
    /// The control file is looked for in the data directory that contains the file, and then in the
    /// file's own directory. If there is none, the block size is taken from the first page and the
    /// segment size is assumed to be 1 GB. The relation's [`notes`](Relation::notes) list any other
    /// assumptions.
    ///
    /// # Errors
    /// Fails if the file is unreadable, or is not the first segment of a relation's main fork.
    /// Damage is not an error.
    pub fn open(&self, path: impl AsRef<Path>) -> Result<Relation, OpenError> {
        let path = path.as_ref();
        self.try_open(path).map_err(|cause| OpenError::new(path, cause))
    }

    fn try_open(&self, given: &Path) -> Result<Relation, OpenCause> {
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

        let ClusterContext { cluster, unusable_control, place, version_hint } =
            ClusterContext::of(given, self.pg_version);
        let control = cluster.as_ref().map(|cluster| &cluster.control);
        let mut notes = Vec::new();
        notes.extend(
            unusable_control.map(|(path, cause)| Note::UnusableControlFile { path, cause }),
        );
        let version = self.choose_version(control.map(|it| it.version), version_hint, &mut notes);
        let has_checksum = first_header.map(|first_header| first_header.has_checksum);
        let verify = match (self.checksums, control.map(|control| control.checksums)) {
            (Some(true), said) if said.or(has_checksum) == Some(false) => {
                return Err(OpenCause::NoChecksums);
            }
            (Some(verify), _) | (None, Some(verify)) => verify,
            (None, None) => {
                notes.extend(has_checksum.filter(|&has| has).map(|_| Note::ChecksumsUnknown));
                false
            }
        };
        let checks = match &cluster {
            Some(cluster) => cluster.page_checks(),
            None => PageChecks::new(first_header.map(|it| it.layout).unwrap_or_default()),
        };
        let fork = Arc::new(Fork::open(path, checks.checksums(verify))?);
        Ok(Relation { fork, path: given.to_owned(), place, version, cluster, notes })
    }

    fn choose_version(
        &self,
        control: Option<MajorVersion>,
        hint: Option<(MajorVersion, PathBuf)>,
        notes: &mut Vec<Note>,
    ) -> MajorVersion {
        let (version, note) = match (control, self.pg_version, hint) {
            (Some(version), asked, _) => {
                (version, asked.filter(|&asked| asked != version).map(Note::VersionOverruled))
            }
            (None, Some(version), _) => (version, None),
            (None, None, Some((version, path))) => (version, Some(Note::VersionFrom(path))),
            (None, None, None) => (MajorVersion::NEWEST, Some(Note::VersionAssumed)),
        };
        notes.extend(note);
        version
    }
}
