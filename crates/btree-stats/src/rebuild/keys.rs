//! Comparing neighbouring keys, and what suffix truncation leaves of one.
//!
//! Keys are compared as bytes. That is what deduplication does, and truncation differs only for the
//! rare values that are equal but look different, such as 1.0 and 1.00.

use std::hash::{DefaultHasher, Hash, Hasher};

use pagefile::{Column, FIRST_USER_OID, IndexDescriptor, Oid, ValueError};

use super::ALIGNMENT;
use crate::tuple::{HEADER_SIZE, HEADER_SIZE_WITH_NULLS, IndexTuple};

/// How a pivot is made of an entry.
#[derive(Clone, Debug)]
pub(super) enum Truncation {
    /// There is one column, and it stays.
    Nothing,
    /// These key columns stay, up to the first that differs from the entry before.
    Columns { keys: Vec<Column>, has_include: bool },
    /// The columns are unknown, so the high keys that are there now serve as samples.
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

/// The size of the pivot that separates `right` from `left`, the entry before it.
pub(super) fn pivot_size(
    keys: &[Column],
    left: IndexTuple<'_>,
    right: IndexTuple<'_>,
) -> Result<usize, ValueError> {
    // Up to the first byte or NULL that differs both have the same layout, so one walk is enough.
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

/// Whether all their columns are the same. Padding is always zeros.
#[inline]
pub(super) fn are_equal(left: IndexTuple<'_>, right: IndexTuple<'_>) -> bool {
    let (ours, theirs) = (&left.bytes()[HEADER_SIZE..], &right.bytes()[HEADER_SIZE..]);
    // Most neighbours differ in their first word, which spares a call to memcmp.
    ours.first_chunk::<8>() == theirs.first_chunk::<8>()
        && left.has_nulls() == right.has_nulls()
        && ours == theirs
}

/// Stands in for a key when its page is gone: the same for tuples that [`are_equal`].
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

/// Whether equal keys are sure to be identical, as deduplication requires.
///
/// A metapage says so too, but not if PostgreSQL 12 or earlier wrote it, and it is such an index
/// that gains most from a rebuild.
pub(super) fn are_images_equal(index: &IndexDescriptor) -> bool {
    /// None, the database's, `C` and `POSIX`. Others may be nondeterministic.
    const COLLATIONS: [Oid; 4] = [0, 100, 950, 951];
    /// bool, bytea, "char", int8, int2, int4, text, oid, inet, bpchar, varchar, date, time,
    /// timestamp, timestamptz and uuid.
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
