//! Facts about an index that only the bloat report needs: whether a rebuild could deduplicate it,
//! and whether a constraint depends on it.

use std::sync::Arc;

use pagefile::readstream::Error;
use pagefile::release::catalogs::{PG_AMPROC, PG_COLLATION, PG_CONSTRAINT, PG_OPCLASS};
use pagefile::{IndexDescriptor, IndexKey, Oid, ScanOptions};

use super::by_key::ByKey;
use super::orders::{C_COLLATION, Cached, CatalogFiles, DEFAULT_COLLATION, Resolver};
use crate::{DataDir, Database};

const BTEQUALIMAGE_PROC: i16 = 4;
/// The two built-in `equalimage` support functions.
const BTVARSTREQUALIMAGE: Oid = 5050;
const BTEQUALIMAGE: Oid = 5051;
const INTERVAL: Oid = 1186;

/// An operator family and the type that it is used for.
type Family = (Oid, Oid);

#[derive(Default)]
pub(super) struct FactCache {
    /// The family of each operator class.
    families: Cached<ByKey<Oid, Family>>,
    equal_image_functions: Cached<ByKey<Family, Oid>>,
    nondeterministic_collations: Cached<ByKey<Oid, ()>>,
    constraint_indexes: Cached<ByKey<Oid, ()>>,
}

impl DataDir {
    /// Whether equal keys of a B-tree always have identical bytes, which deduplication requires.
    /// Follows `_bt_allequalimage`. Returns `None` if the answer depends on an extension's code, or
    /// if a catalog is damaged.
    ///
    /// # Errors
    /// Fails if a read stream cannot be opened with these options.
    #[doc(hidden)]
    pub fn has_equal_images(
        &self,
        database: &Arc<Database>,
        index: &IndexDescriptor,
        options: &ScanOptions,
    ) -> Result<Option<bool>, Error> {
        if index.columns.len() != index.keys.len() {
            // The index has INCLUDE columns, or its columns were not read.
            return Ok((!index.columns.is_empty()).then_some(false));
        }
        let mut resolver = Resolver::new(self, database, options);
        let Some(files) = resolver.files()? else { return Ok(None) };
        let mut answer = Some(true);
        for key in &index.keys {
            match resolver.has_equal_images(&database.orders.facts, files, key)? {
                Some(true) => {}
                Some(false) => answer = Some(false),
                None => answer = answer.filter(|&is_equal| !is_equal),
            }
        }
        Ok(answer.filter(|_| resolver.is_complete()))
    }

    /// Whether it is certain that no constraint uses the index. This includes the constraints of
    /// other tables.
    ///
    /// # Errors
    /// Fails if a read stream cannot be opened with these options.
    #[doc(hidden)]
    pub fn is_free_of_constraints(
        &self,
        database: &Arc<Database>,
        index: Oid,
        options: &ScanOptions,
    ) -> Result<bool, Error> {
        let mut resolver = Resolver::new(self, database, options);
        let Some(files) = resolver.files()? else { return Ok(false) };
        let conindid = resolver.schema().pg_constraint.conindid;
        let used = resolver.cached(&database.orders.facts.constraint_indexes, |reader| {
            reader.rows(&PG_CONSTRAINT, &files.pg_constraint, |row| {
                Some(Some((row.get(conindid)?, ())).filter(|&(index, ())| index != 0))
            })
        })?;
        Ok(used.get(index).is_none() && resolver.is_complete())
    }
}

impl<'a> Resolver<'a> {
    fn has_equal_images(
        &mut self,
        cache: &'a FactCache,
        files: &CatalogFiles,
        key: &IndexKey,
    ) -> Result<Option<bool>, Error> {
        let schema = self.schema();
        let (pg_opclass, pg_amproc) = (&schema.pg_opclass, &schema.pg_amproc);
        let families = self.cached(&cache.families, |reader| {
            reader.rows(&PG_OPCLASS, &files.pg_opclass, |row| {
                let family = (row.get(pg_opclass.opcfamily)?, row.get(pg_opclass.opcintype)?);
                Some(Some((row.get(pg_opclass.oid)?, family)))
            })
        })?;
        let functions = self.cached(&cache.equal_image_functions, |reader| {
            reader.rows(&PG_AMPROC, &files.pg_amproc, |row| {
                let family = (row.get(pg_amproc.amprocfamily)?, row.get(pg_amproc.amproclefttype)?);
                let is_wanted = row.get(pg_amproc.amprocnum)? == BTEQUALIMAGE_PROC
                    && row.get(pg_amproc.amprocrighttype)? == family.1;
                Some(Some((family, row.get(pg_amproc.amproc)?)).filter(|_| is_wanted))
            })
        })?;
        let Some(&family) = families.get(key.operator_class) else { return Ok(None) };
        Ok(match functions.get(family).copied() {
            None => Some(false),
            // Older catalogs list this function for interval, but the minor releases since November
            // 2023 do not deduplicate that type.
            Some(BTEQUALIMAGE) => Some(family.1 != INTERVAL),
            Some(BTVARSTREQUALIMAGE) => Some(self.is_deterministic(cache, files, key.collation)?),
            Some(_) => None,
        })
    }

    fn is_deterministic(
        &mut self,
        cache: &'a FactCache,
        files: &CatalogFiles,
        collation: Oid,
    ) -> Result<bool, Error> {
        if [DEFAULT_COLLATION, C_COLLATION].contains(&collation) {
            return Ok(true);
        }
        let pg_collation = &self.schema().pg_collation;
        let others = self.cached(&cache.nondeterministic_collations, |reader| {
            reader.rows(&PG_COLLATION, &files.pg_collation, |row| {
                let is_wanted = !row.get(pg_collation.collisdeterministic)?;
                Some(is_wanted.then_some((row.get(pg_collation.oid)?, ())))
            })
        })?;
        Ok(others.get(collation).is_none())
    }
}
