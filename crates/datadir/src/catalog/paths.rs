//! Finds the file of a relation from its row in `pg_class`.

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use pagefile::readstream::Error;
use pagefile::release::catalogs::{self, PG_CLASS};
use pagefile::{Oid, ScanOptions};

use super::by_key::ByKey;
use super::parse::{ClassRow, RowParser};
use crate::database::{RelationMap, SharedCatalogs};
use crate::rows::CatalogReader;
use crate::{DataDir, Database, Persistence, Tablespace};

/// Computes the paths of one database's relations. Compare `RelationInitPhysicalAddr`.
pub(super) struct RelationPaths<'a> {
    pub dir: &'a DataDir,
    pub database: &'a Arc<Database>,
    map: RelationMap,
}

impl<'a> RelationPaths<'a> {
    /// Returns `None` if the database's relation map cannot be read.
    pub fn read(reader: &mut CatalogReader<'a>, database: &'a Arc<Database>) -> Option<Self> {
        let map = reader.map(&database.tablespace.directory_of(database.oid))?;
        Some(Self { dir: reader.dir, database, map })
    }

    /// Reads the rows of `pg_class` for the relations in `wanted`.
    pub fn classes_among(
        &self,
        reader: &mut CatalogReader<'_>,
        wanted: &[Oid],
    ) -> Result<ByKey<Oid, ClassRow>, Error> {
        let parser = RowParser::new(self.dir.release, self.database.encoding);
        reader.rows(&PG_CLASS, &self.of_pg_class(), |row| parser.class_among(row, wanted))
    }

    pub fn tablespace(&self, class: &ClassRow) -> Arc<Tablespace> {
        match class.tablespace {
            0 => Arc::clone(&self.database.tablespace),
            oid => self.database.shared.tablespace(self.dir, oid),
        }
    }

    /// Writes the name of the relation's first segment into `buffer`. Returns `None` if the
    /// relation has no file.
    pub fn file_name<'b>(
        &self,
        oid: Oid,
        class: &ClassRow,
        schema: &str,
        buffer: &'b mut String,
    ) -> Option<&'b str> {
        let filenode = match class.filenode {
            _ if class.kind.is_partitioned() => return None,
            0 if class.is_shared => *self.database.shared.map.get(&oid)?,
            0 => *self.map.get(&oid)?,
            filenode => filenode,
        };
        buffer.clear();
        // The file name of a temporary relation includes the backend number, which is also in the
        // name of its schema: `pg_temp_3` or `pg_toast_temp_3`.
        if class.persistence == Persistence::Temporary
            && let Some((_, backend)) = schema.rsplit_once('_')
        {
            write!(buffer, "t{}_", backend.parse::<u32>().ok()?).ok()?;
        }
        write!(buffer, "{filenode}").ok()?;
        Some(buffer)
    }

    pub fn of_pg_class(&self) -> PathBuf {
        let filenode = self.map.get(&PG_CLASS.oid).unwrap_or(&PG_CLASS.oid);
        self.database.tablespace.directory_of(self.database.oid).join(filenode.to_string())
    }

    pub fn of_catalog(&self, oid: Oid, classes: &ByKey<Oid, ClassRow>) -> Option<PathBuf> {
        let class = classes.get(oid)?;
        let directory = self.tablespace(class).directory_of(self.database.oid);
        Some(directory.join(self.file_name(oid, class, "", &mut String::new())?))
    }
}

impl SharedCatalogs {
    /// Returns the tablespace with this OID. If it has no row in `pg_tablespace`, its OID serves as
    /// its name.
    pub fn tablespace(&self, dir: &DataDir, oid: Oid) -> Arc<Tablespace> {
        self.tablespaces
            .get(&oid)
            .cloned()
            .unwrap_or_else(|| Tablespace::new(oid, oid.to_string(), &*dir.files, dir.release))
    }
}

/// Every catalog that this crate reads. A catalog that is missing from this list would cost an
/// extra pass over the archive for each database.
const CATALOGS: &[Oid] = &{
    let (mut oids, mut next) = ([0; catalogs::ALL.len()], 0);
    while next < oids.len() {
        oids[next] = catalogs::ALL[next].oid;
        next += 1;
    }
    oids
};

/// These functions find the catalogs, so that they can be extracted from a compressed archive in
/// advance. They ignore damage, which is reported later, when the catalogs are read.
impl DataDir {
    /// Returns the files of the shared catalogs. This reads only the shared relation map.
    pub(crate) fn shared_catalog_files(&self, options: &ScanOptions) -> Vec<PathBuf> {
        let global = Path::new("global");
        let map = CatalogReader::new(self, options).map(global).unwrap_or_default();
        CATALOGS.iter().filter_map(|oid| Some(global.join(map.get(oid)?.to_string()))).collect()
    }

    /// Returns the file of `pg_class`. This reads only the database's relation map.
    pub(crate) fn pg_class_file(
        &self,
        database: &Arc<Database>,
        options: &ScanOptions,
    ) -> Option<PathBuf> {
        Some(RelationPaths::read(&mut CatalogReader::new(self, options), database)?.of_pg_class())
    }

    /// Returns the files of the database's catalogs. This reads the relation map and `pg_class`.
    pub(crate) fn catalog_files(
        &self,
        database: &Arc<Database>,
        options: &ScanOptions,
    ) -> Result<Vec<PathBuf>, Error> {
        let reader = &mut CatalogReader::new(self, options);
        let Some(paths) = RelationPaths::read(reader, database) else { return Ok(Vec::new()) };
        let classes = paths.classes_among(reader, CATALOGS)?;
        Ok(CATALOGS.iter().filter_map(|&oid| paths.of_catalog(oid, &classes)).collect())
    }
}
