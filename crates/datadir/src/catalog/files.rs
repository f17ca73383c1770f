//! Finds the files of the catalogs, so that they can be extracted from a compressed archive in
//! advance.
//!
//! Damage is ignored here. It is reported later, when the catalogs are read.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use pagefile::readstream::Error;
use pagefile::release::catalogs::{self, PG_CLASS};
use pagefile::{Oid, ScanOptions};

use super::RelationPaths;
use super::parse::Parser;
use crate::rows::Reader;
use crate::{DataDir, Database};

/// Every catalog that this crate reads. A catalog that is missing from this list would cost an
/// extra pass over the archive for each database.
pub(crate) const CATALOGS: &[Oid] = &{
    let (mut oids, mut next) = ([0; catalogs::ALL.len()], 0);
    while next < oids.len() {
        oids[next] = catalogs::ALL[next].oid;
        next += 1;
    }
    oids
};

impl DataDir {
    /// Returns the files of the shared catalogs. This reads only the shared relation map.
    pub(crate) fn shared_catalog_files(&self, options: &ScanOptions) -> Vec<PathBuf> {
        let global = Path::new("global");
        let map = Reader::new(self, options).map(global).unwrap_or_default();
        CATALOGS.iter().filter_map(|oid| Some(global.join(map.get(oid)?.to_string()))).collect()
    }

    /// Returns the file of `pg_class`. This reads only the database's relation map.
    pub(crate) fn pg_class_file(
        &self,
        database: &Arc<Database>,
        options: &ScanOptions,
    ) -> Option<PathBuf> {
        Some(self.paths(database, options)?.of_pg_class())
    }

    /// Returns the files of the database's catalogs. This reads the relation map and `pg_class`.
    pub(crate) fn catalog_files(
        &self,
        database: &Arc<Database>,
        options: &ScanOptions,
    ) -> Result<Vec<PathBuf>, Error> {
        let Some(paths) = self.paths(database, options) else { return Ok(Vec::new()) };
        let parser = Parser::new(self.release, database.encoding);
        let classes = Reader::new(self, options)
            .rows(&PG_CLASS, &paths.of_pg_class(), |row| parser.class_among(row, CATALOGS))?;
        Ok(CATALOGS.iter().filter_map(|&oid| paths.of_catalog(oid, &classes)).collect())
    }

    fn paths<'a>(
        &'a self,
        database: &'a Arc<Database>,
        options: &ScanOptions,
    ) -> Option<RelationPaths<'a>> {
        let map =
            Reader::new(self, options).map(&database.tablespace.directory_of(database.oid))?;
        Some(RelationPaths { dir: self, database, map })
    }
}
