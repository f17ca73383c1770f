//! Joins the rows of a database's catalogs into entries.

use std::collections::BTreeMap;
use std::mem;
use std::path::PathBuf;
use std::sync::Arc;

use pagefile::{Column, Oid};

use super::by_key::ByKey;
use super::entry::{find_option, parse_bool, parse_int};
use super::parse::{AttributeRow, ClassRow, IndexRow};
use super::paths::RelationPaths;
use super::rows::CatalogReader;
use crate::segments::RelationFiles;
use crate::{Entry, Index, Kind, Quoted};

/// The maximum depth of partitioning. It is far above any real depth, and keeps the recursion
/// within the stack.
const MAX_DEPTH: usize = 200;

/// The name of a schema or an access method.
pub(super) struct DecodedName {
    pub text: Arc<str>,
    /// See [`Encoding::bytes_to_keep`](crate::Encoding::bytes_to_keep).
    pub raw: Option<Box<[u8]>>,
}

/// The rows of each catalog, keyed by the OID of the relation, schema or access method.
pub(super) struct Unlinked {
    pub classes: ByKey<Oid, ClassRow>,
    pub schemas: ByKey<Oid, DecodedName>,
    pub methods: ByKey<Oid, DecodedName>,
    pub indexes: ByKey<Oid, IndexRow>,
    /// The key is the pair of child and parent, because a table can inherit from several others.
    pub parents: ByKey<(Oid, Oid), ()>,
    pub columns: ByKey<(Oid, i16), AttributeRow>,
}

/// The links of one row of `pg_class`, from the other catalogs. Other rows are identified by their
/// position.
#[derive(Default)]
struct ClassLinks {
    index: Option<Box<Index>>,
    /// The table of an index, or the table that a TOAST table belongs to.
    owner: Option<u32>,
    parent: Option<u32>,
    /// The tables that inherit from this table, not counting partitions.
    children: Vec<(Oid, String)>,
}

impl Unlinked {
    /// Builds the entries. `home` is the listing of the database's directory in its default
    /// tablespace.
    pub fn link(
        self,
        reader: &mut CatalogReader<'_>,
        paths: &RelationPaths<'_>,
        home: RelationFiles,
    ) -> Vec<Arc<Entry>> {
        let Self { mut classes, schemas, methods, indexes, parents, columns } = self;
        let (links, mismatches) = find_links(&mut classes, indexes, &parents, &schemas);
        // A catalog page that was overwritten with zeros passes all page checks. A mismatch is the
        // only sign of such damage.
        if mismatches > 0 && reader.findings.problems.is_empty() {
            let message = format!(
                "pg_class disagrees with pg_index or pg_inherits about {mismatches} relations"
            );
            reader.inconsistency(&paths.of_pg_class(), message);
        }
        let (tablespace, count) = (&paths.database.tablespace, classes.len());
        let home = (tablespace.oid, (tablespace.directory_of(paths.database.oid), home));
        let mut linker = Linker {
            columns: group_columns(&mut classes, columns),
            classes,
            links,
            schemas,
            methods,
            entries: vec![None; count],
            folders: [home].into(),
            file_name: String::new(),
            reader,
            paths,
        };
        (0..count).for_each(|position| linker.build(position, 0));
        linker.entries.into_iter().flatten().collect()
    }
}

/// Returns the links of each relation, and the number of relations about which the catalogs
/// disagree.
fn find_links(
    classes: &mut ByKey<Oid, ClassRow>,
    indexes: ByKey<Oid, IndexRow>,
    parents: &ByKey<(Oid, Oid), ()>,
    schemas: &ByKey<Oid, DecodedName>,
) -> (Vec<ClassLinks>, usize) {
    let mut links: Vec<_> = (0..classes.len()).map(|_| ClassLinks::default()).collect();
    let (mut mismatches, mut index_hint, mut table_hint) = (0, 0, 0);
    for (oid, IndexRow { table, index }) in indexes.into_rows() {
        let position = classes.position_near(oid, &mut index_hint);
        let table = classes.position_near(table, &mut table_hint);
        mismatches += usize::from(position.is_none() || table.is_none());
        if let Some(position) = position
            && classes.at(position).as_ref().is_some_and(|class| class.kind.is_index())
        {
            links[position].index = Some(index);
            links[position].owner = table.map(|table| table as u32);
        }
    }
    let mut parent_of = BTreeMap::new();
    for ((child, parent), ()) in parents.iter() {
        parent_of.insert(child, parent);
        if let (Some(class), Some(position)) = (classes.get(child), classes.position(parent))
            && let Some(schema) = schemas.get(class.schema).filter(|_| !class.is_partition)
        {
            let name = format!("{}.{}", Quoted(&schema.text), Quoted(&class.name));
            links[position].children.push((child, name));
        }
    }
    for (position, (oid, class)) in classes.iter().enumerate() {
        let parent = parent_of.get(&oid);
        mismatches += usize::from(class.is_partition && parent.is_none());
        mismatches += usize::from(class.kind.is_index() && links[position].index.is_none());
        links[position].parent = parent.and_then(|&it| Some(classes.position(it)? as u32));
        if class.toast != 0
            && classes.get(class.toast).is_some_and(|toast| toast.kind == Kind::Toast)
            && let Some(toast) = classes.position(class.toast)
        {
            links[toast].owner = Some(position as u32);
        }
    }
    (links, mismatches)
}

/// The columns of one relation, from `pg_attribute`.
#[derive(Clone, Default)]
struct Attributes {
    columns: Vec<Column>,
    missing_values: Vec<(usize, Option<usize>)>,
}

/// Returns the columns of each relation, by its position. The list is empty if no columns were
/// read.
fn group_columns(
    classes: &mut ByKey<Oid, ClassRow>,
    columns: ByKey<(Oid, i16), AttributeRow>,
) -> Vec<Attributes> {
    let mut grouped =
        vec![Attributes::default(); if columns.is_empty() { 0 } else { classes.len() }];
    let mut hint = 0;
    for ((relation, _), AttributeRow { column, missing_size }) in columns.into_rows() {
        if let Some(position) = classes.position_near(relation, &mut hint)
            && let Some(class) = classes.at(position)
        {
            let Attributes { columns, missing_values } = &mut grouped[position];
            if columns.is_empty() {
                // The count comes from the file and may be damaged, so limit the allocation.
                columns.reserve_exact(class.column_count.min(32).into());
            }
            missing_values.extend(missing_size.map(|size| (columns.len(), size)));
            columns.push(column);
        }
    }
    grouped
}

/// Builds entries. Each of its vectors has one item for each position in `classes`.
struct Linker<'a, 'r> {
    classes: ByKey<Oid, ClassRow>,
    links: Vec<ClassLinks>,
    columns: Vec<Attributes>,
    entries: Vec<Option<Arc<Entry>>>,
    schemas: ByKey<Oid, DecodedName>,
    methods: ByKey<Oid, DecodedName>,
    /// The database's directory in each tablespace, and its listing.
    folders: BTreeMap<Oid, (PathBuf, RelationFiles)>,
    /// A buffer that is reused for each relation.
    file_name: String,
    reader: &'a mut CatalogReader<'r>,
    paths: &'a RelationPaths<'a>,
}

impl Linker<'_, '_> {
    fn follow(&mut self, link: Option<u32>, depth: usize) -> Option<Arc<Entry>> {
        let position = link.filter(|_| depth < MAX_DEPTH)? as usize;
        if self.entries[position].is_none() {
            self.build(position, depth + 1);
        }
        self.entries[position].clone()
    }

    /// Builds the entry at `position`. Its row is taken out before its links are followed, so a
    /// cycle in damaged catalogs cannot cause endless recursion.
    fn build(&mut self, position: usize, depth: usize) {
        let Some(class) = self.classes.at(position).take() else { return };
        let oid = self.classes.key_at(position);
        let ClassLinks { mut index, owner, parent, children } =
            mem::take(&mut self.links[position]);
        let (owner, parent) = (self.follow(owner, depth), self.follow(parent, depth));
        // If one column is missing, the offsets of the later ones would be wrong, so use none.
        let columns = self.columns.get_mut(position).map(mem::take);
        let Attributes { mut columns, missing_values } = columns
            .filter(|it| it.columns.len() == usize::from(class.column_count))
            .unwrap_or_default();
        if let Some(Index { descriptor, .. }) = index.as_deref_mut() {
            let option = |name| find_option(&class.options, name);
            descriptor.columns = mem::take(&mut columns);
            descriptor.fillfactor =
                option("fillfactor").and_then(|it| parse_int(it)?.try_into().ok());
            descriptor.deduplicate_items = option("deduplicate_items").and_then(parse_bool);
        }

        // DROP SCHEMA can miss a relation that was being created at the same time. Such a relation
        // has no schema.
        let schema = self.schemas.get(class.schema);
        let raw_schema = schema.and_then(|it| it.raw.clone());
        let schema = schema.map_or_else(|| class.schema.to_string().into(), |it| it.text.clone());
        let (database, tablespace) = (self.paths.database, self.paths.tablespace(&class));
        let (folder, listing) = self.folders.entry(tablespace.oid).or_insert_with(|| {
            let folder = tablespace.directory_of(database.oid);
            // An unreachable tablespace is reported with each of its relations.
            let is_reachable = tablespace.unreachable.is_none();
            let listing = is_reachable.then(|| self.reader.list(&folder));
            (folder, listing.unwrap_or_default())
        });
        let file_name = self.paths.file_name(oid, &class, &schema, &mut self.file_name);
        let path = file_name.map(|name| {
            let mut path = PathBuf::with_capacity(folder.as_os_str().len() + 1 + name.len());
            path.extend([folder.as_path(), name.as_ref()]);
            path
        });
        self.entries[position] = Some(Arc::new(Entry {
            oid,
            database: (!class.is_shared).then(|| Arc::clone(database)),
            schema,
            access_method: self.methods.get(class.access_method).map(|it| it.text.clone()),
            segments: file_name.and_then(|name| listing.remove(name)).unwrap_or_default(),
            path,
            tablespace,
            name: class.name,
            raw_name: class.raw_name,
            raw_schema,
            missing_values: missing_values.into(),
            children: children.into(),
            kind: class.kind,
            persistence: class.persistence,
            estimated_pages: class.pages,
            estimated_rows: class.tuples,
            frozen_xid: class.frozen_xid,
            min_multixact: class.min_multixact,
            toast_oid: Some(class.toast).filter(|&oid| oid != 0),
            options: class.options,
            columns,
            index,
            // Only partitions have a parent here. An inheritance parent is a table with rows of its
            // own.
            parent: parent
                .filter(|it| it.kind.is_partitioned() && it.ancestors().count() < MAX_DEPTH),
            owner: owner.filter(|it| {
                it.kind.is_table() && (class.kind, it.kind) != (Kind::Toast, Kind::Toast)
            }),
        }));
    }
}
