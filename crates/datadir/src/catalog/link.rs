//! Joining the rows of a database's catalogs into entries.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use pagefile::{Column, Oid};

use super::by_oid::ByOid;
use super::parse::ClassRow;
use super::{Places, options};
use crate::listing::Listing;
use crate::rows::Reader;
use crate::{Entry, Index, Kind};

/// Far more levels of partitions than anyone has, and few enough for any stack.
const DEEPEST: usize = 200;

/// Each by the OID of its relation, schema or access method.
pub(super) struct Unlinked {
    pub classes: ByOid<ClassRow>,
    pub schemas: HashMap<Oid, Arc<str>>,
    pub methods: HashMap<Oid, Arc<str>>,
    /// With the table.
    pub indexes: ByOid<(Oid, Box<Index>)>,
    pub parents: HashMap<Oid, Oid>,
    pub columns: HashMap<Oid, Vec<Column>>,
}

impl Unlinked {
    /// `home` is the database's own folder, with what it holds.
    pub fn link(
        self,
        reader: &mut Reader<'_>,
        places: &Places<'_>,
        home: (PathBuf, Listing),
    ) -> Vec<Arc<Entry>> {
        // Pages that were overwritten with zeros pass every check, and show only in this way.
        if let strays @ 1.. = self.count_strays()
            && reader.findings.problems.is_empty()
        {
            let message =
                format!("pg_class disagrees with pg_index or pg_inherits about {strays} relations");
            reader.lacks(&places.of_pg_class(), message);
        }
        let oids: Vec<_> = self.classes.iter().map(|(oid, _)| oid).collect();
        let toast_owners = self
            .classes
            .iter()
            .filter(|it| it.1.toast != 0)
            .map(|(oid, class)| (class.toast, oid))
            .collect();
        let (entries, folders) =
            (self.classes.places(), [(places.database.tablespace.oid, home)].into());
        let mut linker = Linker { rows: self, places, toast_owners, entries, folders };
        oids.into_iter().filter_map(|oid| linker.entry(oid, 0)).collect()
    }

    fn count_strays(&self) -> usize {
        let is_known = |oid: &Oid| self.classes.get(*oid).is_some();
        let indexes = self.classes.iter().filter(|(_, class)| class.kind.is_index());
        let partitions = self.classes.iter().filter(|(_, class)| class.is_partition);
        partitions.filter(|(oid, _)| !self.parents.contains_key(oid)).count()
            + indexes.filter(|(oid, _)| self.indexes.get(*oid).is_none()).count()
            + self
                .indexes
                .iter()
                .filter(|(oid, (table, _))| !is_known(oid) || !is_known(table))
                .count()
    }
}

struct Linker<'a> {
    rows: Unlinked,
    places: &'a Places<'a>,
    toast_owners: HashMap<Oid, Oid>,
    entries: ByOid<Arc<Entry>>,
    /// The database's folder in each tablespace, and what it holds.
    folders: HashMap<Oid, (PathBuf, Listing)>,
}

impl Linker<'_> {
    /// A row is taken out before its links are followed, so a cycle ends where it began.
    fn entry(&mut self, oid: Oid, depth: usize) -> Option<Arc<Entry>> {
        if depth > DEEPEST {
            return None;
        }
        let Some(class) = self.rows.classes.take(oid) else {
            return self.entries.get(oid).cloned();
        };
        let (table, mut index) =
            self.rows.indexes.take(oid).filter(|_| class.kind.is_index()).unzip();
        let toast_owner = self.toast_owners.get(&oid).filter(|_| class.kind == Kind::Toast);
        let owner = table.or(toast_owner.copied()).and_then(|it| self.entry(it, depth + 1));
        let parent = self.rows.parents.get(&oid).copied().and_then(|it| self.entry(it, depth + 1));
        let mut columns = self.rows.columns.remove(&oid).unwrap_or_default();
        if let Some(Index { descriptor, .. }) = index.as_deref_mut() {
            let option = |name| options::find(&class.options, name);
            descriptor.columns = std::mem::take(&mut columns);
            descriptor.fillfactor = option("fillfactor").and_then(options::integer);
            descriptor.deduplicate_items = option("deduplicate_items").and_then(options::boolean);
        }

        // DROP SCHEMA can leave a relation behind that was being created at the time.
        let schema = self.rows.schemas.get(&class.schema).cloned();
        let schema = schema.unwrap_or_else(|| class.schema.to_string().into());
        let (database, tablespace) = (self.places.database, self.places.tablespace(&class));
        let (folder, listing) = self.folders.entry(tablespace.oid).or_insert_with(|| {
            let folder = tablespace.directory_of(database.oid);
            let listing = self.places.list(&folder);
            (folder, listing)
        });
        let file_name = self.places.file_name(oid, &class, &schema);
        let entry = Arc::new(Entry {
            oid,
            database: (!class.is_shared).then(|| Arc::clone(database)),
            schema,
            access_method: self.rows.methods.get(&class.access_method).cloned(),
            segments: file_name.as_ref().and_then(|it| listing.remove(it)).unwrap_or_default(),
            path: file_name.map(|name| folder.join(name)),
            tablespace,
            name: class.name,
            kind: class.kind,
            persistence: class.persistence,
            estimated_pages: class.pages,
            estimated_rows: class.tuples,
            options: class.options,
            columns,
            index,
            // A table that is merely inherited from has rows of its own.
            parent: parent
                .filter(|it| it.kind.is_partitioned() && it.ancestors().count() < DEEPEST),
            owner: owner.filter(|it| {
                it.kind.is_table() && (class.kind, it.kind) != (Kind::Toast, Kind::Toast)
            }),
        });
        *self.entries.place(oid)? = Some(Arc::clone(&entry));
        Some(entry)
    }
}
