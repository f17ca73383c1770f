//! How the report refers to relations.

use btree_stats::AccessMethod;
use datadir::Entry;
use pagefile::Oid;

use crate::Subject;

/// Identifies a relation by the OID of its database and its own OID. A shared catalog has no
/// database, and a single file has the key `(None, 0)`.
pub(super) type RelationId = (Option<Oid>, Oid);

pub(super) fn key(entry: &Entry) -> RelationId {
    (entry.database.as_ref().map(|database| database.oid), entry.oid)
}

pub(super) fn key_of(subject: &Subject) -> RelationId {
    subject.entry().map_or((None, 0), |entry| key(entry))
}

/// Returns whether this is a kind of index whose rebuilt size can be estimated.
pub(super) fn has_model(subject: &Subject) -> bool {
    use AccessMethod::{Btree, Gin, Hash};
    matches!(subject.index_method(), Some(Btree | Hash | Gin))
}

pub(super) fn is_invalid(subject: &Subject) -> bool {
    subject.entry().and_then(|entry| entry.index.as_ref()).is_some_and(|index| !index.valid)
}

/// Returns the table whose rewrite also rebuilds this index or TOAST table. For a TOAST index, that
/// is the table that owns the TOAST table.
pub(super) fn owning_table(entry: &Entry) -> Option<RelationId> {
    entry.toast_of().or(entry.table()).map(|table| key(table))
}
