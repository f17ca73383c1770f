//! Presents a data directory and its tablespaces as one [`Files`], wherever they are stored.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use pagefile::span::Fault;
use pagefile::{FileSpan, Files, Oid, ProblemKind, ScanOptions, Sealed};

pub(super) const TABLESPACES: &str = "pg_tblspc";

/// A tablespace's files, or the reason why they cannot be reached.
pub(super) type Mount = Result<Arc<dyn Files>, String>;

#[derive(Debug)]
pub(super) struct Mounted {
    pub base: Arc<dyn Files>,
    /// The tablespaces that are stored outside `base`.
    pub tablespaces: BTreeMap<Oid, Mount>,
}

impl Mounted {
    /// Returns the mounted tablespace that holds `path`, and the path within it.
    fn tablespace_of<'a>(&self, path: &'a Path) -> Option<(Oid, &'a Path)> {
        let mut names = path.strip_prefix(TABLESPACES).ok()?.iter();
        let oid = names.next()?.to_str()?.parse().ok()?;
        self.tablespaces.contains_key(&oid).then_some((oid, names.as_path()))
    }

    fn holder<'a>(&self, path: &'a Path) -> io::Result<(&dyn Files, &'a Path)> {
        let Some((oid, rest)) = self.tablespace_of(path) else { return Ok((&*self.base, path)) };
        match &self.tablespaces[&oid] {
            Ok(files) => Ok((&**files, rest)),
            Err(why) => Err(Fault::error(ProblemKind::Tablespace, why)),
        }
    }
}

impl Sealed for Mounted {}

impl Files for Mounted {
    fn find(&self, path: &Path) -> io::Result<FileSpan> {
        self.holder(path).and_then(|(files, path)| files.find(path))
    }

    fn list(&self, directory: &Path) -> io::Result<Vec<OsString>> {
        let listed = self.holder(directory).and_then(|(files, path)| files.list(path));
        if directory != Path::new(TABLESPACES) {
            return listed;
        }
        // A base backup in tar format has no links in `pg_tblspc`, so add the mounted tablespaces.
        let mut names = listed.unwrap_or_default();
        names.extend(self.tablespaces.keys().map(|oid| oid.to_string().into()));
        names.sort();
        names.dedup();
        Ok(names)
    }

    fn full_path(&self, path: &Path) -> PathBuf {
        let (files, path) = self.holder(path).unwrap_or((&*self.base, path));
        files.full_path(path)
    }

    fn prefetch(&self, paths: &[PathBuf], options: &ScanOptions) -> io::Result<()> {
        let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for path in paths {
            let (oid, rest) = self.tablespace_of(path).unzip();
            groups.entry(oid).or_default().push(rest.unwrap_or(path).to_owned());
        }
        groups.into_iter().try_for_each(|(oid, paths)| match oid.map(|it| &self.tablespaces[&it]) {
            None => self.base.prefetch(&paths, options),
            Some(Ok(files)) => files.prefetch(&paths, options),
            Some(Err(_)) => Ok(()),
        })
    }
}
