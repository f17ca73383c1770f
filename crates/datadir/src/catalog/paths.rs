//! Finds the file of a relation from its row in `pg_class`, and the files of the catalogs.

use std::collections::HashMap;
use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use pagefile::readstream::Error;
use pagefile::release::catalogs::{self, PG_CLASS};
use pagefile::{Oid, ScanOptions};

use super::by_key::ByKey;
use super::database::RelationMap;
use super::parse::{ClassRow, RowParser};
use super::rows::CatalogReader;
use super::schema::Schema;
use crate::{DataDir, Database, OpenCause, Persistence, Tablespace};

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

    pub fn parser(&self) -> RowParser {
        let (release, encoding) = (self.dir.release, self.database.encoding);
        RowParser { release, schema: Schema::of(release.major), encoding }
    }

    /// Reads `pg_class`, and returns the file of each of the `wanted` catalogs that it names.
    pub fn of_catalogs(
        &self,
        reader: &mut CatalogReader<'_>,
        wanted: &[Oid],
    ) -> Result<HashMap<Oid, PathBuf>, Error> {
        let parser = self.parser();
        let classes = reader.rows(&PG_CLASS, &self.of_pg_class(), |row| {
            let is_wanted = wanted.contains(&row.get(parser.schema.pg_class.oid)?);
            if is_wanted { parser.class(row) } else { Some(None) }
        })?;
        Ok(wanted.iter().filter_map(|&oid| Some((oid, self.of_catalog(oid, &classes)?))).collect())
    }

    pub fn tablespace(&self, class: &ClassRow) -> Arc<Tablespace> {
        match class.tablespace {
            0 => Arc::clone(&self.database.tablespace),
            oid => self.database.shared.tablespace(oid, &*self.dir.files, self.dir.release),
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

impl DataDir {
    /// Extracts the catalogs that the first pass over a compressed archive did not recognize.
    /// Damage is ignored here, and is reported when the catalogs are read.
    ///
    /// Each step reads only files that the earlier steps have extracted. If a step needs more
    /// files, it takes one more pass for all databases together. Usually only the last step needs a
    /// pass, and only after a `VACUUM FULL` of the catalogs.
    pub(crate) fn prefetch_catalogs(&self, options: &ScanOptions) -> Result<(), OpenCause> {
        let fetch = |first_segments: Vec<PathBuf>| {
            let mut paths = Vec::new();
            for first in first_segments {
                let later = (1..).map(|segment: u32| first.with_extension(segment.to_string()));
                paths.extend(later.take_while(|path| self.files.find(path).is_ok()));
                paths.push(first);
            }
            self.files.prefetch(&paths, options)
        };
        // A catalog that is missing from this list would cost an extra pass for each database.
        let all: Vec<_> = catalogs::ALL.iter().map(|catalog| catalog.oid).collect();
        let (reader, global) = (&mut CatalogReader::new(self, options), Path::new("global"));
        let map = reader.map(global).unwrap_or_default();
        fetch(all.iter().filter_map(|oid| Some(global.join(map.get(oid)?.to_string()))).collect())?;

        let databases = self.databases(options)?.list;
        let homes = databases.iter().map(|it| it.tablespace.directory_of(it.oid));
        fetch(homes.map(|home| home.join("pg_filenode.map")).collect())?;
        let mapped: Vec<_> =
            databases.iter().filter_map(|it| RelationPaths::read(reader, it)).collect();
        fetch(mapped.iter().map(RelationPaths::of_pg_class).collect())?;
        let mut files = Vec::new();
        for paths in &mapped {
            files.extend(paths.of_catalogs(reader, &all)?.into_values());
        }
        Ok(fetch(files)?)
    }
}
