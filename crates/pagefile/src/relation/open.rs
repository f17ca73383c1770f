//! Opening a relation, and settling what its file does not say.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::sniff::sniff;
use super::surroundings::Surroundings;
use crate::{
    FileName, Fork, ForkKind, Layout, MajorVersion, Note, OpenCause, OpenError, PageChecks,
    Relation,
};

/// How to open a [`Relation`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct OpenOptions {
    pg_version: Option<MajorVersion>,
    checksums: Option<bool>,
}

impl OpenOptions {
    /// Leaves everything to the control file.
    pub fn new() -> Self {
        Self::default()
    }

    /// The version of a file that has no usable control file.
    pub fn pg_version(self, version: MajorVersion) -> Self {
        Self { pg_version: Some(version), ..self }
    }

    /// Whether to verify checksums. By default they are if the control file says that pages have them.
    pub fn checksums(self, verify: bool) -> Self {
        Self { checksums: Some(verify), ..self }
    }

    /// Opens the relation whose first segment is `path`. Nothing is ever opened for writing.
    ///
    /// The control file is sought in the data directory above the file, and then beside it. Without
    /// one, the block size comes from the first page, segments are taken to be 1 GB, and the
    /// relation's [`notes`](Relation::notes) say what else was assumed.
    ///
    /// # Errors
    /// If the file is unreadable, or is not the start of a relation's main fork. Damage is no error.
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
        // The other segments lie beside a link's target, unless this one alone was moved.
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
        let sniffed = if metadata.len() == 0 { None } else { sniff(&path, name.is_some())? };

        let Surroundings { cluster, unusable_control, place, version_hint } =
            Surroundings::of(given, self.pg_version);
        let control = cluster.as_ref().map(|cluster| &cluster.control);
        let mut notes = Vec::new();
        notes.extend(
            unusable_control.map(|(path, cause)| Note::UnusableControlFile { path, cause }),
        );
        let version = self.settle_version(control.map(|it| it.version), version_hint, &mut notes);
        let has_checksum = sniffed.map(|sniffed| sniffed.has_checksum);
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
            None => PageChecks::new(sniffed.map(|it| it.layout).unwrap_or_default()),
        };
        let fork = Arc::new(Fork::open(path, checks.checksums(verify))?);
        Ok(Relation { fork, path: given.to_owned(), place, version, cluster, notes })
    }

    fn settle_version(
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
