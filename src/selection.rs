//! Selecting relations by name: matches the patterns against the entries of the catalogs.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;

use datadir::{Columns, DataDir, Database, Databases, Entry, Quoted};
use pagefile::{Findings, ScanOptions};

use crate::{Error, Pattern};

/// The relations that a job reads. By default, it reads every relation of every database.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Selection {
    included: Vec<Pattern>,
    excluded: Vec<Pattern>,
    databases: Vec<Pattern>,
}

impl Selection {
    /// Returns a selection of all relations.
    pub fn new() -> Self {
        Self::default()
    }

    /// Selects only the relations that match this pattern or another included one. A table includes
    /// its indexes, partitions and TOAST table.
    pub fn include(mut self, relations: Pattern) -> Self {
        self.included.push(relations);
        self
    }

    /// Leaves out the relations that match this pattern, with their indexes, partitions and TOAST
    /// tables.
    pub fn exclude(mut self, relations: Pattern) -> Self {
        self.excluded.push(relations);
        self
    }

    /// Selects only relations in the databases that match this pattern or another database pattern.
    pub fn database(mut self, databases: Pattern) -> Self {
        self.databases.push(databases);
        self
    }

    pub(crate) fn is_everything(&self) -> bool {
        self.has_whole_databases() && self.databases.is_empty()
    }

    pub(crate) fn has_whole_databases(&self) -> bool {
        self.included.is_empty() && self.excluded.is_empty()
    }

    pub(crate) fn has_patterns(&self) -> bool {
        !self.included.is_empty()
    }
}

const MAX_SUGGESTIONS: usize = 3;
const MIN_SIMILARITY: f64 = 0.6;

/// The result of resolving a selection.
#[derive(Clone, Default)]
pub(crate) struct Selected {
    pub entries: Vec<Arc<Entry>>,
    /// The entries that a pattern matches by their own name.
    pub named: Vec<Arc<Entry>>,
    /// The databases whose catalogs were searched.
    pub databases: Vec<SearchedDatabase>,
    /// The findings in the shared catalogs.
    pub shared: Findings,
    /// Whether the job is limited to some of the databases.
    pub is_narrowed: bool,
    /// The excluded patterns that matched none of the included relations.
    pub unused_exclusions: Vec<Pattern>,
    /// The files of the entries that were not selected. They are collected only on request.
    pub other_paths: Option<HashSet<PathBuf>>,
}

/// A database whose catalogs were searched, with the findings in those catalogs.
#[derive(Clone)]
pub(crate) struct SearchedDatabase {
    pub database: Arc<Database>,
    /// Whether any relation could be read from its catalogs.
    pub is_readable: bool,
    pub findings: Findings,
}

impl Selection {
    /// Reads the catalogs of each database in turn, and keeps only the entries that are selected.
    pub(crate) fn resolve(
        &self,
        dir: &DataDir,
        columns: Columns,
        options: &ScanOptions,
        collects_other_paths: bool,
    ) -> Result<Selected, Error> {
        let mut selected = Selected {
            other_paths: collects_other_paths.then(HashSet::new),
            ..Selected::default()
        };
        let Databases { list, findings, .. } = dir.databases(options)?;
        selected.shared = findings;
        selected.is_narrowed = !self.databases.is_empty() || dir.named_database().is_some();
        let mut included = Matcher::new(&self.included, selected.is_narrowed);
        let mut excluded = Matcher::new(&self.excluded, false);
        let (mut shared_seen, databases) = (HashSet::new(), self.narrow(dir, list)?);
        for database in databases.iter().filter(|it| self.may_select_from(it)) {
            if database.is_half_dropped {
                let (database, findings) = (Arc::clone(database), Findings::default());
                selected.databases.push(SearchedDatabase {
                    database,
                    is_readable: false,
                    findings,
                });
                continue;
            }
            let catalog = dir.catalog(database, columns, options)?;
            for entry in &catalog.entries {
                let how = match &self.included[..] {
                    // A shared catalog is not part of any one database.
                    [] if entry.database.is_some() || !selected.is_narrowed => Match::Indirect,
                    _ => included.select(entry, database),
                };
                let is_wanted =
                    how != Match::None && excluded.select(entry, database) == Match::None;
                if !is_wanted {
                    selected.other_paths.iter_mut().for_each(|it| it.extend(entry.path.clone()));
                } else if entry.database.is_some() || shared_seen.insert(entry.oid) {
                    selected.named.extend((how == Match::ByName).then(|| Arc::clone(entry)));
                    selected.entries.push(Arc::clone(entry));
                }
            }
            let (database, is_readable) = (Arc::clone(database), !catalog.entries.is_empty());
            selected.databases.push(SearchedDatabase {
                database,
                is_readable,
                findings: catalog.findings,
            });
        }
        selected.unused_exclusions = excluded.unmatched().cloned().collect();
        let failed = included.unmatched().find(|pattern| !selected.may_match_unreadable(pattern));
        match failed {
            None => Ok(selected),
            Some(pattern) if databases.iter().any(|it| pattern.can_match_in(&it.name)) => {
                // Comparing names is slow, so it is done only now, for one pattern. Reading the
                // catalogs again costs less than keeping those of every database in memory.
                let mut suggestions = Suggestions::new(pattern);
                for searched in selected.databases.iter().filter(|searched| searched.is_readable) {
                    for entry in &dir.catalog(&searched.database, Columns::None, options)?.entries {
                        suggestions.consider(&entry.name, || entry.to_string());
                    }
                }
                Err(suggestions.into_error("relation"))
            }
            Some(pattern) => {
                let others = databases.iter().filter(|it| !it.name.starts_with("template"));
                let near = others.map(|it| Quoted(&it.name).to_string()).collect();
                Err(Error::NoMatch { what: "database", pattern: pattern.to_string(), near })
            }
        }
    }

    /// Returns the databases that the database patterns and the input's path select.
    fn narrow(&self, dir: &DataDir, all: Vec<Arc<Database>>) -> Result<Vec<Arc<Database>>, Error> {
        let is_unmatched =
            |it: &&Pattern| !all.iter().any(|database| it.matches_database(&database.name));
        if let Some(mut suggestions) =
            self.databases.iter().find(is_unmatched).map(Suggestions::new)
        {
            all.iter()
                .for_each(|it| suggestions.consider(&it.name, || Quoted(&it.name).to_string()));
            return Err(suggestions.into_error("database"));
        }
        let named = dir.named_database();
        if let Some(oid) = named.filter(|&oid| all.iter().all(|it| it.oid != oid)) {
            let pattern = format!("the directory {oid}");
            return Err(Error::NoMatch { what: "database", pattern, near: Vec::new() });
        }
        let is_kept = |database: &Arc<Database>| {
            let matches = |pattern: &Pattern| pattern.matches_database(&database.name);
            named.is_none_or(|oid| oid == database.oid)
                && (self.databases.is_empty() || self.databases.iter().any(matches))
        };
        Ok(all.into_iter().filter(is_kept).collect())
    }

    fn may_select_from(&self, database: &Database) -> bool {
        let may_select_from = |pattern: &Pattern| {
            pattern.can_match_in(&database.name)
                && (pattern.names_a_database() || !database.is_half_dropped)
        };
        self.included.is_empty() || self.included.iter().any(may_select_from)
    }
}

impl Selected {
    /// Fails if the shared catalogs are so damaged that no database was found.
    pub fn require_databases(self) -> Result<Self, Error> {
        let Findings { problems, doubts, .. } = &self.shared;
        let cause = [problems, doubts].into_iter().find(|it| !it.is_empty()).cloned();
        match cause {
            Some(cause) if self.databases.is_empty() => Err(Error::NoDatabases(cause)),
            _ => Ok(self),
        }
    }

    /// Returns whether the pattern could match a relation in a part of the catalogs that cannot be
    /// read.
    fn may_match_unreadable(&self, pattern: &Pattern) -> bool {
        let hides = |searched: &SearchedDatabase| {
            let is_whole = searched.is_readable && searched.findings.problems.is_empty();
            !is_whole && pattern.can_match_in(&searched.database.name)
        };
        !self.shared.problems.is_empty() || self.databases.iter().any(hides)
    }
}

/// Collects the names that are most similar to a pattern that matches nothing.
struct Suggestions<'a> {
    pattern: &'a Pattern,
    /// The names with their similarity, the most similar first.
    best: Vec<(f64, String)>,
}

impl<'a> Suggestions<'a> {
    fn new(pattern: &'a Pattern) -> Self {
        Self { pattern, best: Vec::new() }
    }

    /// Compares `name` with the pattern. If it is similar enough, the result of `shown` is
    /// suggested.
    fn consider(&mut self, name: &str, shown: impl FnOnce() -> String) {
        let similarity = self.pattern.similarity(name);
        let place = self.best.partition_point(|(better, _)| *better >= similarity);
        if similarity >= MIN_SIMILARITY && place < MAX_SUGGESTIONS {
            let shown = shown();
            if self.best.iter().all(|(_, known)| *known != shown) {
                self.best.insert(place, (similarity, shown));
                self.best.truncate(MAX_SUGGESTIONS);
            }
        }
    }

    fn into_error(self, what: &'static str) -> Error {
        let near = self.best.into_iter().map(|(_, name)| name).collect();
        Error::NoMatch { what, pattern: self.pattern.to_string(), near }
    }
}

/// A list of patterns that remembers which of them have matched.
///
/// Most patterns start with plain text, and can only match names with the same prefix. The patterns
/// are looked up by that prefix, so that a name is not tried against every pattern.
struct Matcher<'a> {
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
enum Match {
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
