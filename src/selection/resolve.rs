//! From patterns to the catalogs' entries.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;

use datadir::{Columns, DataDir, Database, Databases, Entry, Quoted};
use pagefile::{Findings, ScanOptions};

use super::builder::Selection;
use super::matcher::{Match, Matcher};
use super::suggestions::Suggestions;
use crate::{Error, Pattern};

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
        let mut included = Matcher::new(&self.included, selected.is_narrowed);
        let mut excluded = Matcher::new(&self.excluded, false);
        let (mut shared_seen, databases) = (HashSet::new(), self.narrow(dir, list)?);
        for database in databases.iter().filter(|it| self.reaches(it)) {
            if database.is_half_dropped {
                let (database, findings) = (Arc::clone(database), Findings::default());
                selected.databases.push(Visit { database, is_readable: false, findings });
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
            selected.databases.push(Visit { database, is_readable, findings: catalog.findings });
        }
        selected.unused_exclusions = excluded.unmatched().cloned().collect();
        let failed = included.unmatched().find(|pattern| !selected.may_hide(pattern));
        match failed {
            None => Ok(selected),
            Some(pattern) if databases.iter().any(|it| pattern.reaches(&it.name)) => {
                // Comparing names is slow, so it is done only now, for one pattern. Reading the
                // catalogs again costs less than keeping those of every database in memory.
                let mut suggestions = Suggestions::new(pattern);
                for visit in selected.databases.iter().filter(|visit| visit.is_readable) {
                    for entry in &dir.catalog(&visit.database, Columns::None, options)?.entries {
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

    fn narrow(&self, dir: &DataDir, all: Vec<Arc<Database>>) -> Result<Vec<Arc<Database>>, Error> {
        let is_unmatched =
            |it: &&Pattern| !all.iter().any(|database| it.is_database(&database.name));
        if let Some(mut suggestions) =
            self.databases.iter().find(is_unmatched).map(Suggestions::new)
        {
            all.iter()
                .for_each(|it| suggestions.consider(&it.name, || Quoted(&it.name).to_string()));
            return Err(suggestions.into_error("database"));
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
