//! Finds redundant indexes: those whose work another index of the same table can do.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Arc;

use datadir::{DataDir, Entry, Index};
use pagefile::ScanOptions;

use super::key::{RelationId, key};
use crate::Error;

/// Maps each redundant index among `indexes` to the index that can replace it. A replacement is
/// never redundant itself, so all redundant indexes can be dropped together.
///
/// A partition of an index can only be dropped with its parent, so the map has the root of a
/// partitioned index and not its partitions.
pub(super) fn find<'a>(
    dir: &DataDir,
    indexes: impl Iterator<Item = &'a Arc<Entry>>,
    options: &ScanOptions,
) -> Result<HashMap<RelationId, Arc<Entry>>, Error> {
    let mut by_table = HashMap::<_, Vec<_>>::new();
    for entry in indexes.filter(|it| !it.is_system_catalog()) {
        if let (Some(table), Some(index)) = (entry.table(), entry.index.as_deref())
            && index.valid
        {
            by_table.entry(key(table)).or_default().push((entry, index));
        }
    }
    let mut found = HashMap::new();
    for indexes in by_table.into_values().filter(|indexes| indexes.len() > 1) {
        let mut candidates = Vec::new();
        for &(entry, index) in &indexes {
            let is_covered = indexes.iter().any(|it| it.0.oid != entry.oid && covers(it.0, entry));
            candidates.push((
                entry,
                index,
                is_covered && can_be_dropped(dir, entry, index, options)?,
            ));
        }
        // Sort each index after every index that could replace it. Among identical indexes, the one
        // with the lowest OID is kept.
        candidates.sort_by_key(|&(entry, index, is_droppable)| {
            let descriptor = &index.descriptor;
            let width = (descriptor.keys.len(), index.table_columns.len(), descriptor.unique);
            (is_droppable, Reverse(width), entry.oid)
        });
        let mut kept = Vec::<&Arc<Entry>>::new();
        for (entry, _, is_droppable) in candidates {
            match kept.iter().find(|other| is_droppable && covers(other, entry)) {
                Some(other) => _ = found.insert(key(entry), Arc::clone(other)),
                None => kept.push(entry),
            }
        }
    }
    Ok(found)
}

fn can_be_dropped(
    dir: &DataDir,
    entry: &Entry,
    index: &Index,
    options: &ScanOptions,
) -> Result<bool, Error> {
    let is_required = index.primary || index.exclusion || index.replica_identity || index.clustered;
    Ok(match &entry.database {
        _ if is_required || entry.parent.is_some() => false,
        // A foreign key can depend on a unique index even if the index is not a constraint itself.
        Some(database) if index.descriptor.unique => {
            dir.is_free_of_constraints(database, entry.oid, options)?
        }
        _ => true,
    })
}

/// Returns whether the wide index can serve every query that the narrow index serves, and rejects
/// every row that the narrow index rejects.
fn covers(wide_entry: &Entry, narrow_entry: &Entry) -> bool {
    let (Some(wide), Some(narrow)) = (&wide_entry.index, &narrow_entry.index) else { return false };
    let (Some(wide_trees), Some(narrow_trees)) = (&wide.trees, &narrow.trees) else { return false };
    let (keys, wide_keys) = (&narrow.descriptor.keys, &wide.descriptor.keys);
    let Some((key_columns, included)) = narrow.table_columns.split_at_checked(keys.len()) else {
        return false;
    };
    let is_prefix = wide_entry.access_method == narrow_entry.access_method
        && wide_keys.starts_with(keys)
        && wide.table_columns.starts_with(key_columns)
        && included.iter().all(|column| wide.table_columns.contains(column))
        && wide_trees.predicate == narrow_trees.predicate
        && (narrow_trees.expressions.is_empty()
            || wide_trees.expressions == narrow_trees.expressions);
    let has_same_keys = wide_keys.len() == keys.len();
    let is_as_strict = !narrow.descriptor.unique
        || (has_same_keys
            && wide.descriptor.unique
            && wide.immediate
            && wide.nulls_not_distinct == narrow.nulls_not_distinct);
    // In an index that is not a B-tree, more columns or different options change the cost of a
    // search.
    let is_btree = narrow_entry.access_method.as_deref() == Some("btree");
    is_prefix
        && is_as_strict
        && (is_btree || (has_same_keys && wide_entry.options == narrow_entry.options))
}
