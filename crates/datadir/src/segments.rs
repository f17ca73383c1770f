//! Lists the relation files in a directory. Other files are ignored.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::path::{Path, PathBuf};

use pagefile::{FileName, Files, Fork, ForkKind, Oid, PageChecks};

/// The fork and segment number of each file of a relation, except the first segment of the main
/// fork. For most relations the list is empty.
#[derive(Clone, Debug, Default)]
pub(crate) struct Segments(Vec<(ForkKind, u32)>);

impl Segments {
    pub fn side_forks(&self) -> impl Iterator<Item = ForkKind> + use<> {
        let kinds = self.0.iter().map(|(kind, _)| *kind).filter(|&kind| kind != ForkKind::Main);
        kinds.collect::<BTreeSet<_>>().into_iter()
    }

    pub fn open(
        &self,
        files: &dyn Files,
        main: &Path,
        kind: ForkKind,
        checks: PageChecks,
    ) -> io::Result<Fork> {
        let listed: Vec<_> = self.0.iter().filter(|it| it.0 == kind).map(|it| it.1).collect();
        Fork::open_in(files, &kind.path(main), &listed, checks)
    }
}

/// The relations in a directory, keyed by the file name of the main fork's first segment.
pub(crate) type RelationFiles = HashMap<String, Segments>;

/// Lists a directory. Unless `all` is true, relations that have only the first segment of the main
/// fork are left out.
pub(crate) fn list(files: &dyn Files, directory: &Path, all: bool) -> io::Result<RelationFiles> {
    let mut listing = RelationFiles::new();
    for name in files.list(directory)? {
        let Some(name) = name.to_str().and_then(FileName::parse) else { continue };
        let further = Some((name.fork, name.segment)).filter(|&file| file != (ForkKind::Main, 0));
        if all || further.is_some() {
            listing.entry(name.main.to_owned()).or_default().0.extend(further);
        }
    }
    Ok(listing)
}

/// A set of files that are named like the files of a relation, whether or not a catalog refers to
/// them.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StoredRelation {
    /// The first segment of the main fork, relative to the data directory. This file may be
    /// missing.
    pub path: PathBuf,
    /// The OID of the database whose directory holds the files, or `None` for `global`.
    pub database: Option<Oid>,
    pub(crate) segments: Segments,
}

impl StoredRelation {
    /// Returns the relation's forks other than the main fork.
    pub fn side_forks(&self) -> impl Iterator<Item = ForkKind> + use<> {
        self.segments.side_forks()
    }
}
