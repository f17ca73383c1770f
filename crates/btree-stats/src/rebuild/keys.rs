//! Compares neighbouring keys, and computes the size of a key after suffix truncation.
//!
//! Keys are compared as bytes. Deduplication does the same (`_bt_keep_natts_fast`). Suffix
//! truncation uses the operator class (`_bt_keep_natts`), but its result differs only for the rare
//! values that are equal without being identical, such as 1.0 and 1.00.

use std::hash::{DefaultHasher, Hash, Hasher};

use pagefile::{Column, FIRST_USER_OID, IndexDescriptor, Oid, ValueError};

use super::ALIGNMENT;
use crate::tuple::{HEADER_SIZE, HEADER_SIZE_WITH_NULLS, IndexTuple};

/// How suffix truncation turns an entry into a pivot.
#[derive(Clone, Debug)]
pub(super) enum Truncation {
    /// The index has one column, so nothing can be truncated.
    Nothing,
    /// A pivot keeps these key columns, up to and including the first that differs from the
    /// previous entry.
    Columns { keys: Vec<Column>, has_include: bool },
    /// The columns are not known, so the sizes of the existing high keys are used as an estimate.
    Unknown,
}

impl Truncation {
    pub fn of(index: Option<&IndexDescriptor>) -> Self {
        let Some(IndexDescriptor { columns, keys, .. }) = index else { return Self::Unknown };
        match columns.get(..keys.len()) {
            None | Some([]) => Self::Unknown,
            Some(_) if columns.len() == 1 => Self::Nothing,
            Some(keys) => {
                Self::Columns { keys: keys.to_vec(), has_include: keys.len() < columns.len() }
            }
        }
    }
}

/// Returns the size of the pivot that separates `right` from the previous entry, `left`. Follows
/// `_bt_truncate`.
pub(super) fn pivot_size(
    keys: &[Column],
    left: IndexTuple<'_>,
    right: IndexTuple<'_>,
) -> Result<usize, ValueError> {
    // Both tuples have the same layout up to the first byte or NULL flag that differs, so it is
    // enough to walk the columns of one of them.
    let same_bytes = common_prefix(left.data(), right.data());
    let same_nulls = (left.null_bitmap() ^ right.null_bitmap()).trailing_zeros() as usize;
    let (mut values, mut header, mut heap_tid) = (right.values(keys), HEADER_SIZE, ALIGNMENT);
    for column in 0..keys.len() {
        if values.next().transpose()?.flatten().is_none() {
            header = HEADER_SIZE_WITH_NULLS;
        }
        if column == same_nulls || values.position() > same_bytes {
            heap_tid = 0;
            break;
        }
    }
    Ok(header + values.position().next_multiple_of(ALIGNMENT) + heap_tid)
}

/// Whether two tuples have identical columns. Padding is always zeros, so the bytes can be
/// compared.
#[inline]
pub(super) fn are_equal(left: IndexTuple<'_>, right: IndexTuple<'_>) -> bool {
    let (ours, theirs) = (&left.bytes()[HEADER_SIZE..], &right.bytes()[HEADER_SIZE..]);
    // Most neighbours differ in their first eight bytes, and then no call to memcmp is needed.
    ours.first_chunk::<8>() == theirs.first_chunk::<8>()
        && left.has_nulls() == right.has_nulls()
        && ours == theirs
}

/// Returns a hash that represents a key after its page has been released. Tuples that [`are_equal`]
/// have the same fingerprint.
pub(super) fn fingerprint(tuple: IndexTuple<'_>) -> u64 {
    let mut hasher = DefaultHasher::new();
    (tuple.has_nulls(), &tuple.bytes()[HEADER_SIZE..]).hash(&mut hasher);
    hasher.finish()
}

fn common_prefix(left: &[u8], right: &[u8]) -> usize {
    let words = left.as_chunks::<8>().0.iter().zip(right.as_chunks::<8>().0);
    let mut same = 0;
    for (ours, theirs) in words {
        let difference = u64::from_le_bytes(*ours) ^ u64::from_le_bytes(*theirs);
        same += difference.trailing_zeros() as usize / 8;
        if difference != 0 {
            break;
        }
    }
    same
}

/// Whether equal keys are certain to be identical, which deduplication requires. This is a cautious
/// version of `_bt_allequalimage` that knows only common types.
///
/// The metapage stores the same fact, but not if PostgreSQL 12 or earlier wrote it. Those are the
/// indexes that shrink the most when they are rebuilt.
pub(super) fn are_images_equal(index: &IndexDescriptor) -> bool {
    /// No collation, the database's default, `C` and `POSIX`. Others may be nondeterministic.
    const COLLATIONS: [Oid; 4] = [0, 100, 950, 951];
    /// The OIDs of bool, bytea, "char", int8, int2, int4, text, oid, inet, bpchar, varchar, date,
    /// time, timestamp, timestamptz and uuid.
    const TYPES: [Oid; 16] =
        [16, 17, 18, 20, 21, 23, 25, 26, 869, 1042, 1043, 1082, 1083, 1114, 1184, 2950];
    !index.keys.is_empty()
        && index.keys.len() == index.columns.len()
        && index.keys.iter().zip(&index.columns).all(|(key, column)| {
            key.operator_class < FIRST_USER_OID
                && COLLATIONS.contains(&key.collation)
                && TYPES.contains(&column.type_oid)
        })
}
