//! Finds live rows that have the same key in a unique index.
//!
//! Each candidate's key is hashed, and the hashes are sorted. If the index is in order, the only
//! candidates are entries that equal a neighbour or begin a page. Otherwise equal keys can be
//! anywhere, and every entry is a candidate.

use std::sync::Arc;

use itertools::Itertools;
use pagefile::Tid;
use twox_hash::XxHash3_128;

use super::btree_order::KeyRules;
use super::evidence::IndexEntry;
use crate::plan::scratch::Scratch;
use crate::plan::sorter::Sorter;

const MAX_LISTED: usize = 20;

pub(crate) struct UniqueCheck {
    rules: Arc<KeyRules>,
    nulls_are_equal: bool,
    /// Each record has 80 bits of a key's hash and then a row. Among a billion keys, two share a hash
    /// by chance in one of two million indexes.
    keys: Sorter,
    buffer: Vec<u8>,
}

/// The live rows whose key an earlier live row has too.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Duplicates {
    /// The number of such rows.
    pub count: u64,
    /// Up to 20 of them. Each pair has the first row with a key, and a later one.
    pub examples: Vec<[Tid; 2]>,
}

impl Duplicates {
    /// Returns a sentence for each example, and one for the rest.
    pub(crate) fn messages(&self) -> impl Iterator<Item = String> {
        let describe = |[first, later]: &[Tid; 2]| {
            format!(
                "the live rows at {first} and {later} have the same key, so a rebuild of this unique \
                 index fails until one of them is deleted or changed"
            )
        };
        let more = Some(self.count - self.examples.len() as u64).filter(|&it| it > 0);
        let more = more.map(|it| format!("{it} more rows have the key of another row"));
        self.examples.iter().map(describe).chain(more)
    }
}

impl UniqueCheck {
    pub fn new(rules: &Arc<KeyRules>, nulls_are_equal: bool, scratch: &Arc<Scratch>) -> Self {
        let (rules, keys) = (Arc::clone(rules), Sorter::new(scratch));
        Self { rules, nulls_are_equal, keys, buffer: Vec::new() }
    }

    /// Adds a live row of `entry`.
    #[inline]
    pub fn add(&mut self, entry: &IndexEntry<'_>, row: Tid) {
        if entry.may_repeat {
            self.add_candidate(entry, row);
        }
    }

    fn add_candidate(&mut self, entry: &IndexEntry<'_>, row: Tid) {
        let key = &entry.values[..self.rules.key_count()];
        if !key.is_empty() && (self.nulls_are_equal || key.iter().all(Option::is_some)) {
            self.buffer.clear();
            self.rules.normalize(key, &mut self.buffer);
            let hash = XxHash3_128::oneshot(&self.buffer);
            self.keys.push(hash << Tid::BITS | u128::from(row.to_number()));
        }
    }

    pub fn merge(&mut self, next: Self) {
        self.keys.merge(next.keys);
    }

    /// Only the rows for which `counts` returns `true` can be duplicates. That must leave out the rows
    /// of prepared transactions, because an update by one leaves two live versions.
    pub fn duplicates(&mut self, counts: impl Fn(Tid) -> bool) -> Duplicates {
        let mut found = Duplicates::default();
        for (_, same_key) in &self.keys.sorted().chunk_by(|record| record >> Tid::BITS) {
            let mut rows =
                same_key.map(|record| Tid::from_number(record as u64)).filter(|&it| counts(it));
            let Some(first) = rows.next() else { continue };
            for later in rows {
                found.count += 1;
                found
                    .examples
                    .extend((found.examples.len() < MAX_LISTED).then_some([first, later]));
            }
        }
        found.examples.sort_unstable();
        found
    }
}
