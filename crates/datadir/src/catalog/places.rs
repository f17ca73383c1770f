//! From a row of `pg_class` to its relation's file.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use pagefile::Oid;

use super::PG_CLASS;
use super::by_oid::ByOid;
use super::parse::ClassRow;
use crate::listing::{self, Listing};
use crate::relation_map::RelationMap;
use crate::{DataDir, Database, Persistence, Tablespace};

/// Where a database's relations lie.
pub(super) struct Places<'a> {
    pub dir: &'a DataDir,
    pub database: &'a Arc<Database>,
    pub map: RelationMap,
}

impl Places<'_> {
    pub fn tablespace(&self, class: &ClassRow) -> Arc<Tablespace> {
        match class.tablespace {
            0 => Arc::clone(&self.database.tablespace),
            oid => self.database.shared.tablespace(self.dir, oid),
        }
    }

    pub fn file_name(&self, oid: Oid, class: &ClassRow, schema: &str) -> Option<String> {
        let filenode = match class.filenode {
            _ if class.kind.is_partitioned() => return None,
            0 if class.is_shared => *self.database.shared.map.get(&oid)?,
            0 => *self.map.get(&oid)?,
            filenode => filenode,
        };
        Some(match (class.persistence, schema.rsplit_once('_')) {
            // The schema is `pg_temp_3` or `pg_toast_temp_3`.
            (Persistence::Temporary, Some((_, backend))) => {
                format!("t{}_{filenode}", backend.parse::<u32>().ok()?)
            }
            _ => filenode.to_string(),
        })
    }

    /// A failure gives nothing: opening each file will tell what is wrong.
    pub fn list(&self, folder: &Path) -> Listing {
        listing::list(&*self.dir.files, folder, false).unwrap_or_default()
    }

    pub fn of_pg_class(&self) -> PathBuf {
        let filenode = self.map.get(&PG_CLASS).unwrap_or(&PG_CLASS);
        self.database.tablespace.directory_of(self.database.oid).join(filenode.to_string())
    }

    pub fn of_catalog(&self, oid: Oid, classes: &ByOid<ClassRow>) -> Option<PathBuf> {
        let class = classes.get(oid)?;
        let directory = self.tablespace(class).directory_of(self.database.oid);
        Some(directory.join(self.file_name(oid, class, "")?))
    }
}
