//! Lists the relations and files that `verify` reads in a cluster.

use std::collections::{HashMap, HashSet};
use std::io;
use std::sync::Arc;

use datadir::{Columns, DataDir, Entry, Persistence, StoredRelation};
use pagefile::{Fork, ForkKind, Problem, ProblemKind};

use super::Verified;
use super::manifest::Scope;
use crate::selection::Selected;
use crate::survey::{Survey, Target, Wanted};
use crate::{Error, Job, Status, Subject};

impl Job<'_> {
    /// Adds the selected relations to `survey` with all their forks, and also the files that the
    /// catalogs do not mention. Returns which files of the manifest must be checked.
    pub(super) fn add_cluster(
        &self,
        dir: &DataDir,
        columns: Columns,
        survey: &mut Survey<Verified>,
    ) -> Result<Scope, Error> {
        let other_paths = (!self.selection.has_patterns()).then(HashSet::new);
        let selected = Selected { other_paths, ..Selected::default() };
        let mut selected = self.selection.resolve(dir, columns, &self.scan, selected)?;
        let uncataloged_files = uncataloged_files(dir, &selected, survey);
        let scope = match selected.other_paths.take() {
            Some(_) if selected.is_narrowed => Scope::Targets,
            Some(excluded) if excluded.is_empty() => Scope::All,
            Some(excluded) => Scope::AllBut(excluded),
            None => Scope::Targets,
        };
        survey.add_selected(dir, selected, Wanted::All);

        for target in &mut survey.targets {
            // Unlogged relations are included, because a backup contains their init forks.
            let has_files = |it: &&Arc<Entry>| it.persistence != Persistence::Temporary;
            if let Some(reason) = target.subject.why_opaque() {
                target.skip(reason);
            } else if let Some(entry) = target.subject.entry().filter(has_files).cloned() {
                for kind in entry.side_forks() {
                    add_fork(dir, target, kind, dir.fork(&entry, kind));
                }
            }
        }
        for (subject, stored) in uncataloged_files {
            let mut target = Target::new(subject, Err(Status::skipped("it has no files".into())));
            for kind in [ForkKind::Main].into_iter().chain(stored.side_forks()) {
                match dir.stored_fork(&stored, kind) {
                    Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                    fork => add_fork(dir, &mut target, kind, fork),
                }
            }
            // The first fork that exists is stored as the target's main fork, whatever its kind.
            if !target.side_forks.is_empty() {
                let first = target.side_forks.remove(0);
                (target.size, target.fork) = (first.size(), Ok(first));
            }
            survey.targets.push(Target { is_hidden_if_sound: true, ..target });
        }
        Ok(scope)
    }
}

/// Lists the relation files of the selected databases that the catalogs do not mention.
fn uncataloged_files(
    dir: &DataDir,
    selected: &Selected,
    survey: &mut Survey<Verified>,
) -> Vec<(Subject, StoredRelation)> {
    let Some(other_paths) = &selected.other_paths else { return Vec::new() };
    let paths = selected.entries.iter().filter_map(|entry| entry.path.as_ref());
    let named: HashSet<_> = paths.chain(other_paths).map(|path| path.as_os_str()).collect();
    let databases: HashMap<_, _> =
        selected.databases.iter().map(|visit| (visit.database.oid, &visit.database)).collect();
    let (stored, unlisted) = dir.stored_relations();
    for problem in unlisted.listed() {
        // The files in such a directory cannot be checked, so the result must not be "no damage".
        let message = format!("the directory cannot be listed: {}", problem.message);
        let mut problem = problem.clone();
        problem.message = message;
        survey.targets.push(Target::damaged_file(problem.path.clone(), problem.into()));
    }
    let describe = |stored: StoredRelation| {
        let database = stored.database.and_then(|oid| databases.get(&oid)).map(|it| Arc::clone(it));
        let is_wanted = database.as_ref().map_or(!selected.is_narrowed, |it| !it.is_half_dropped);
        let path = stored.path.clone();
        let subject = Subject::File { path, database, kind: None, access_method: None };
        is_wanted.then_some((subject, stored))
    };
    stored
        .into_iter()
        .filter(|it| !named.contains(it.path.as_os_str()))
        .filter_map(describe)
        .collect()
}

/// Adds a fork to the target. If the fork could not be opened, this records the error instead.
fn add_fork(dir: &DataDir, target: &mut Target, kind: ForkKind, fork: io::Result<Fork>) {
    match fork {
        Ok(fork) => target.side_forks.push(Arc::new(fork)),
        Err(error) => {
            let main = dir.files().full_path(target.subject.path().unwrap_or("".as_ref()));
            let mut problem = Problem::of_file(kind.path(&main), &error);
            (problem.fork, problem.kind) = (kind, ProblemKind::of_io(&error));
            let is_gone = problem.kind == ProblemKind::Missing;
            target.findings.push(problem, is_gone && !dir.cluster().consistent);
        }
    }
}
