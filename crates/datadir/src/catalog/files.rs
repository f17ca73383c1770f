//! Which files hold the catalogs, for a compressed archive to have them at hand.
//!
//! Damage is passed over here, and reported when the catalogs are read.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use pagefile::readstream::Error;
use pagefile::release::catalogs::{self, PG_CLASS};
use pagefile::{Oid, ScanOptions};

use super::Places;
use super::parse::Parser;
use crate::rows::Reader;
use crate::{DataDir, Database};

/// Every catalog that this crate reads. One that was left out would cost a pass over the archive for
/// each database.
pub(crate) const CATALOGS: &[Oid] = &{
    let (mut oids, mut next) = ([0; catalogs::ALL.len()], 0);
    while next < oids.len() {
        oids[next] = catalogs::ALL[next].oid;
        next += 1;
    }
    oids
};

impl DataDir {
    /// Reads only the shared relation map.
    pub(crate) fn shared_catalog_files(&self, options: &ScanOptions) -> Vec<PathBuf> {
        let global = Path::new("global");
        let map = Reader::new(self, options).map(global).unwrap_or_default();
        CATALOGS.iter().filter_map(|oid| Some(global.join(map.get(oid)?.to_string()))).collect()
    }

    /// Reads only the database's relation map.
    pub(crate) fn pg_class_file(
        &self,
        database: &Arc<Database>,
        options: &ScanOptions,
    ) -> Option<PathBuf> {
        Some(self.places(database, options)?.of_pg_class())
    }

    /// Reads `pg_class` as well.
    pub(crate) fn catalog_files(
        &self,
        database: &Arc<Database>,
        options: &ScanOptions,
    ) -> Result<Vec<PathBuf>, Error> {
        let Some(places) = self.places(database, options) else { return Ok(Vec::new()) };
        let parser = Parser::new(self.release, database.encoding);
        let classes = Reader::new(self, options)
            .rows(&PG_CLASS, &places.of_pg_class(), |row| parser.class_among(row, CATALOGS))?;
        Ok(CATALOGS.iter().filter_map(|&oid| places.of_catalog(oid, &classes)).collect())
    }

    fn places<'a>(
        &'a self,
        database: &'a Arc<Database>,
        options: &ScanOptions,
    ) -> Option<Places<'a>> {
        let map =
            Reader::new(self, options).map(&database.tablespace.directory_of(database.oid))?;
        Some(Places { dir: self, database, map })
    }
}
