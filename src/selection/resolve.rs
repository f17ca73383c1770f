//! From patterns to the catalogs' entries.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;

use datadir::{Columns, DataDir, Database, Databases, Entry, Quoted};
use pagefile::{Findings, ScanOptions};

use crate::{Error, Pattern, Selection};

const MOST_SUGGESTIONS: usize = 3;
const LEAST_LIKENESS: f64 = 0.6;

/// What a selection comes to.
#[derive(Default)]
pub(crate) struct Selected {
    pub entries: Vec<Arc<Entry>>,
    /// The entries that a pattern matches by their own name.
    pub named: Vec<Arc<Entry>>,
    /// The databases that were looked in, with what is wrong with their catalogs.
    pub databases: Vec<Visit>,
    /// What is wrong with the shared catalogs.
    pub shared: Findings,
    /// Whether some databases were left out, whatever their relations are called.
    pub is_narrowed: bool,
    /// The patterns of exclusion that matched nothing that was included.
    pub unused_exclusions: Vec<Pattern>,
    /// The files of the entries that were not selected, if they were asked for.
    pub other_paths: Option<HashSet<PathBuf>>,
}

pub(crate) struct Visit {
    pub database: Arc<Database>,
    /// Whether any of its relations could be named.
    pub is_readable: bool,
    pub findings: Findings,
}

/// What has become of one included pattern.
struct Search<'a> {
    pattern: &'a Pattern,
    has_matched: bool,
    /// With their likeness, the best first.
    near: Vec<(f64, String)>,
}

impl Search<'_> {
    fn consider(&mut self, name: &str, shown: impl FnOnce() -> String) {
        let likeness = self.pattern.likeness(name);
        let place = self.near.partition_point(|(better, _)| *better >= likeness);
        if likeness >= LEAST_LIKENESS && place < MOST_SUGGESTIONS {
            let shown = shown();
            if self.near.iter().all(|(_, known)| *known != shown) {
                self.near.insert(place, (likeness, shown));
                self.near.truncate(MOST_SUGGESTIONS);
            }
        }
    }

    fn failure(self, what: &'static str) -> Error {
        let near = self.near.into_iter().map(|(_, name)| name).collect();
        Error::NoMatch { what, pattern: self.pattern.to_string(), near }
    }
}

impl<'a> From<&'a Pattern> for Search<'a> {
    fn from(pattern: &'a Pattern) -> Self {
        Self { pattern, has_matched: false, near: Vec::new() }
    }
}

impl Selection {
    /// Reads the catalogs of each database in turn, and keeps only the entries that are selected.
    pub(crate) fn resolve(
        &self,
        dir: &DataDir,
        columns: Columns,
        options: &ScanOptions,
        mut selected: Selected,
    ) -> Result<Selected, Error> {
        let Databases { list, findings, .. } = dir.databases(options)?;
        selected.shared = findings;
        selected.is_narrowed = !self.databases.is_empty() || dir.named_database().is_some();
        let mut searches: Vec<_> = self.included.iter().map(Search::from).collect();
        let mut exclusions: Vec<_> = self.excluded.iter().map(Search::from).collect();
        let (mut shared_seen, databases) = (HashSet::new(), self.narrow(dir, list)?);
        for database in databases.iter().filter(|it| self.reaches(it)) {
            if database.is_half_dropped {
                let (database, findings) = (Arc::clone(database), Findings::default());
                selected.databases.push(Visit { database, is_readable: false, findings });
                continue;
            }
            let catalog = dir.catalog(database, columns, options)?;
            for entry in &catalog.entries {
                let is_wanted = is_included(entry, database, &mut searches, selected.is_narrowed)
                    && !is_brought(entry, database, &mut exclusions, false);
                if !is_wanted {
                    selected.other_paths.iter_mut().for_each(|it| it.extend(entry.path.clone()));
                } else if entry.database.is_some() || shared_seen.insert(entry.oid) {
                    let names = |it: &Pattern| it.reaches(&database.name) && it.matches(entry);
                    selected
                        .named
                        .extend(self.included.iter().any(names).then(|| Arc::clone(entry)));
                    selected.entries.push(Arc::clone(entry));
                }
            }
            for search in searches.iter_mut().filter(|search| !search.has_matched) {
                catalog.entries.iter().for_each(|it| search.consider(&it.name, || it.to_string()));
            }
            let (database, is_readable) = (Arc::clone(database), !catalog.entries.is_empty());
            selected.databases.push(Visit { database, is_readable, findings: catalog.findings });
        }
        let unused = exclusions.iter().filter(|it| !it.has_matched);
        selected.unused_exclusions = unused.map(|it| it.pattern.clone()).collect();
        match searches.into_iter().find(|it| !it.has_matched && !selected.may_hide(it.pattern)) {
            Some(search) => Err(explain(search, &databases)),
            None => Ok(selected),
        }
    }

    fn narrow(&self, dir: &DataDir, all: Vec<Arc<Database>>) -> Result<Vec<Arc<Database>>, Error> {
        let is_unmatched =
            |it: &&Pattern| !all.iter().any(|database| it.is_database(&database.name));
        if let Some(mut search) = self.databases.iter().find(is_unmatched).map(Search::from) {
            all.iter().for_each(|it| search.consider(&it.name, || Quoted(&it.name).to_string()));
            return Err(search.failure("database"));
        }
        let named = dir.named_database();
        if let Some(oid) = named.filter(|&oid| all.iter().all(|it| it.oid != oid)) {
            let pattern = format!("the folder {oid}");
            return Err(Error::NoMatch { what: "database", pattern, near: Vec::new() });
        }
        let is_kept = |database: &Arc<Database>| {
            let matches = |pattern: &Pattern| pattern.is_database(&database.name);
            named.is_none_or(|oid| oid == database.oid)
                && (self.databases.is_empty() || self.databases.iter().any(matches))
        };
        Ok(all.into_iter().filter(is_kept).collect())
    }

    fn reaches(&self, database: &Database) -> bool {
        let reaches = |pattern: &Pattern| {
            pattern.reaches(&database.name)
                && (pattern.names_a_database() || !database.is_half_dropped)
        };
        self.included.is_empty() || self.included.iter().any(reaches)
    }
}

/// A shared catalog belongs to no database, so whoever asks for one database must name it.
fn is_included(
    entry: &Entry,
    database: &Database,
    searches: &mut [Search<'_>],
    is_narrowed: bool,
) -> bool {
    match searches {
        [] => entry.database.is_some() || !is_narrowed,
        _ => is_brought(entry, database, searches, is_narrowed),
    }
}

/// Whether any of the patterns matches the entry or what brings it along. Those that do are marked.
fn is_brought(
    entry: &Entry,
    database: &Database,
    searches: &mut [Search<'_>],
    is_narrowed: bool,
) -> bool {
    let mut is_brought = false;
    for Search { pattern, has_matched, .. } in searches {
        let is_for_one_database = is_narrowed || pattern.names_a_database();
        if pattern.reaches(&database.name)
            && (entry.database.is_some() || pattern.has_exact_name() || !is_for_one_database)
            && entry.lineage().any(|it| pattern.matches(it))
        {
            (*has_matched, is_brought) = (true, true);
        }
    }
    is_brought
}

impl Selected {
    /// Whether the pattern could match something in a part of the catalogs that cannot be read.
    fn may_hide(&self, pattern: &Pattern) -> bool {
        let hides = |visit: &Visit| {
            let is_whole = visit.is_readable && visit.findings.problems.is_empty();
            !is_whole && pattern.reaches(&visit.database.name)
        };
        !self.shared.problems.is_empty() || self.databases.iter().any(hides)
    }
}

fn explain(mut search: Search<'_>, databases: &[Arc<Database>]) -> Error {
    if databases.iter().any(|database| search.pattern.reaches(&database.name)) {
        return search.failure("relation");
    }
    let names = databases.iter().filter(|it| !it.name.starts_with("template"));
    search.near = names.map(|it| (0.0, Quoted(&it.name).to_string())).collect();
    search.failure("database")
}
