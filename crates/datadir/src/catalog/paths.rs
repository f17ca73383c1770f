//! Finds the file of a relation from its row in `pg_class`.

use std::fmt::Write;
use std::path::PathBuf;
use std::sync::Arc;

use pagefile::Oid;
use pagefile::release::catalogs::PG_CLASS;

use super::by_key::ByKey;
use super::parse::ClassRow;
use crate::relation_map::RelationMap;
use crate::{DataDir, Database, Persistence, Tablespace};

/// Computes the paths of one database's relations. Compare `RelationInitPhysicalAddr`.
pub(super) struct RelationPaths<'a> {
    pub dir: &'a DataDir,
    pub database: &'a Arc<Database>,
    pub map: RelationMap,
}

impl RelationPaths<'_> {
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
