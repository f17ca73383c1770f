//! Matching many patterns against many relations.

use std::collections::{BTreeSet, HashMap};

use datadir::{Database, Entry};

use crate::Pattern;

/// A list of patterns that remembers which of them have matched.
///
/// Most patterns start with plain text, and can only match names with the same prefix. The patterns
/// are looked up by that prefix, so that a name is not tried against every pattern.
pub(super) struct Matcher<'a> {
    patterns: &'a [Pattern],
    /// The positions in `patterns` of the patterns with each prefix.
    by_prefix: HashMap<&'a str, Vec<usize>>,
    prefix_lengths: Vec<usize>,
    has_matched: Vec<bool>,
    /// Whether the job is limited to some of the databases.
    is_narrowed: bool,
}

/// How an entry is selected by the patterns.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Match {
    None,
    /// A pattern matches the entry's table, or one of its parents.
    Indirect,
    /// A pattern matches the entry's own name.
    ByName,
}

impl<'a> Matcher<'a> {
    pub fn new(patterns: &'a [Pattern], is_narrowed: bool) -> Self {
        let mut by_prefix = HashMap::<_, Vec<_>>::new();
        for (position, pattern) in patterns.iter().enumerate() {
            by_prefix.entry(pattern.name_prefix()).or_default().push(position);
        }
        let lengths: BTreeSet<_> = by_prefix.keys().map(|prefix| prefix.len()).collect();
        let (prefix_lengths, has_matched) = (Vec::from_iter(lengths), vec![false; patterns.len()]);
        Self { patterns, by_prefix, prefix_lengths, has_matched, is_narrowed }
    }

    /// Tries the patterns on an entry in the catalogs of `database`, and marks those that match.
    pub fn select(&mut self, entry: &Entry, database: &Database) -> Match {
        let mut best = Match::None;
        for relative in entry.lineage() {
            let prefixes = self.prefix_lengths.iter().filter_map(|&end| relative.name.get(..end));
            for &position in prefixes.filter_map(|prefix| self.by_prefix.get(prefix)).flatten() {
                let pattern = &self.patterns[position];
                if !pattern.matches(relative) || !pattern.can_match_in(&database.name) {
                    continue;
                }
                // A shared catalog belongs to no database, so a job that is limited to certain
                // databases only selects it by its exact name.
                let is_for_one_database = self.is_narrowed || pattern.names_a_database();
                if entry.database.is_some() || pattern.has_exact_name() || !is_for_one_database {
                    self.has_matched[position] = true;
                    let is_own = std::ptr::eq(relative, entry);
                    best = best.max(if is_own { Match::ByName } else { Match::Indirect });
                }
            }
        }
        best
    }

    pub fn unmatched(&self) -> impl Iterator<Item = &'a Pattern> {
        let all = self.patterns.iter().zip(&self.has_matched);
        all.filter(|(_, has_matched)| !**has_matched).map(|(pattern, _)| pattern)
    }
}
