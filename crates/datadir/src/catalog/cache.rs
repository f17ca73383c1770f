//! The catalogs that describe the keys of indexes. Each is read when it is first needed, and is then
//! kept with its database.

use std::collections::HashMap;
use std::fmt;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use pagefile::readstream::Error;
use pagefile::release::catalogs::{self, SystemCatalog};
use pagefile::{Collation, Findings, Oid, ScanOptions};

use super::by_key::ByKey;
use super::collations::PartitionKey;
use super::orders::{Family, OperatorClass, Type};
use super::paths::RelationPaths;
use super::rows::CatalogReader;
use super::schema::{CatalogRow, Schema};
use crate::{DataDir, Database};

#[derive(Default)]
pub(crate) struct CatalogCache {
    /// The file of each catalog by its OID, or `None` if one cannot be found.
    files: Cached<Option<HashMap<Oid, PathBuf>>>,
    pub(super) classes: Cached<ByKey<Oid, OperatorClass>>,
    pub(super) schemas: Cached<ByKey<Oid, String>>,
    pub(super) collations: Cached<ByKey<Oid, Arc<Collation>>>,
    pub(super) types: Cached<ByKey<Oid, Type>>,
    /// The sort key and the label of each value of an enum, by its type and its OID.
    pub(super) enums: Cached<ByKey<(Oid, Oid), (f32, String)>>,
    pub(super) partition_keys: Cached<ByKey<Oid, PartitionKey>>,
    pub(super) equal_image_functions: Cached<ByKey<Family, Oid>>,
    pub(super) constraint_indexes: Cached<ByKey<Oid, ()>>,
}

/// The rows are left out, because they would flood the debug output of every `Entry`.
impl fmt::Debug for CatalogCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CatalogCache").finish_non_exhaustive()
    }
}

/// The rows of a catalog, with the findings from reading it.
type Cached<T> = OnceLock<(T, Findings)>;

/// Reads catalogs through the cache of a database.
pub(super) struct CachedCatalogs<'a> {
    pub dir: &'a DataDir,
    pub database: &'a Arc<Database>,
    options: &'a ScanOptions,
    pub schema: &'static Schema,
    /// The file of each catalog by its OID. If any cannot be found, this is `None`, and all the
    /// catalogs count as empty.
    files: Option<&'a HashMap<Oid, PathBuf>>,
    /// The findings of each catalog that has been used.
    findings: Vec<&'a Findings>,
}

impl<'a> CachedCatalogs<'a> {
    pub fn open(
        dir: &'a DataDir,
        database: &'a Arc<Database>,
        options: &'a ScanOptions,
    ) -> Result<Self, Error> {
        let schema = Schema::of(dir.release.major);
        let mut catalogs =
            Self { dir, database, options, schema, files: None, findings: Vec::new() };
        let files = catalogs.cached(&database.cache.files, |reader| {
            let Some(paths) = RelationPaths::read(reader, database) else { return Ok(None) };
            let wanted = catalogs::ALL.map(|it| it.oid);
            Ok(Some(paths.of_catalogs(reader, &wanted)?).filter(|it| it.len() == wanted.len()))
        })?;
        Ok(Self { files: files.as_ref(), ..catalogs })
    }

    /// Whether the catalogs that have been used could be read completely.
    pub fn is_complete(&self) -> bool {
        let is_clean = |it: &&Findings| it.problems.is_empty() && it.doubts.is_empty();
        self.files.is_some() && self.findings.iter().all(is_clean)
    }

    /// Returns the findings of all catalogs that have been used.
    pub fn into_findings(self) -> Findings {
        let mut all = Findings::default();
        self.findings.into_iter().for_each(|findings| all.append(findings.clone()));
        all
    }

    /// Like [`CatalogReader::rows`], but the rows are kept in `cell`.
    pub fn rows<K: Ord + Copy + Send, T: Send>(
        &mut self,
        cell: &'a Cached<ByKey<K, T>>,
        catalog: &SystemCatalog,
        parse: impl Fn(CatalogRow<'_>) -> Option<Option<(K, T)>> + Sync,
    ) -> Result<&'a ByKey<K, T>, Error> {
        let Some(files) = self.files else { return self.cached(cell, |_| Ok(ByKey::default())) };
        self.cached(cell, |reader| reader.rows(catalog, &files[&catalog.oid], parse))
    }

    /// Returns the cached value, and reads it first if necessary. Concurrent threads may each read
    /// the catalog, but they all use the same result.
    fn cached<T>(
        &mut self,
        cell: &'a Cached<T>,
        read: impl FnOnce(&mut CatalogReader<'a>) -> Result<T, Error>,
    ) -> Result<&'a T, Error> {
        let (rows, findings) = match cell.get() {
            Some(kept) => kept,
            None => {
                let mut reader = CatalogReader::new(self.dir, self.options);
                let rows = read(&mut reader)?;
                cell.get_or_init(|| (rows, reader.findings))
            }
        };
        if !self.findings.iter().any(|&seen| std::ptr::eq(seen, findings)) {
            self.findings.push(findings);
        }
        Ok(rows)
    }
}
