//! Compares the files that a job reads with the backup's manifest, and assigns the problems to the
//! relations that they concern.

use std::cell::LazyCell;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use datadir::Entry;
use pagefile::{FileName, FileSpan, ForkKind, Problem, Problems};

use super::read::Plan;
use super::target::Target;
use crate::Error;

fn file_name(path: &Path) -> Option<FileName<'_>> {
    FileName::parse(path.file_name()?.to_str()?)
}

/// Returns the first file of the main fork of the relation that `path` belongs to.
pub(crate) fn main_file(path: &Path) -> Option<PathBuf> {
    Some(path.with_file_name(file_name(path)?.main))
}

/// Finds the position of the target that a file belongs to.
pub(crate) struct Owners<'a>(HashMap<&'a Path, usize>);

impl<'a> Owners<'a> {
    pub fn new(targets: &'a [Target]) -> Self {
        let paths =
            targets.iter().enumerate().filter_map(|(at, it)| Some((it.subject.path()?, at)));
        Self(paths.collect())
    }

    pub fn of(&self, path: &Path) -> Option<usize> {
        self.0.get(&*main_file(path)?).copied()
    }
}

/// Returns the files in compressed archives that the job is about to read whole. WAL replay or an
/// incremental backup can replace parts of them, and those parts must still be hashed in that pass.
pub(super) fn files_to_watch(plan: &Plan<'_>, targets: &[Target]) -> Vec<FileSpan> {
    let Some(check) = plan.file_check.as_ref().filter(|_| plan.check_random_access().is_err())
    else {
        return Vec::new();
    };
    let owners = LazyCell::new(|| Owners::new(targets));
    check.packed_files(Some(&|path| {
        owners.of(path).is_some_and(|at| targets[at].is_read_whole)
            && file_name(path).is_some_and(|name| name.fork == ForkKind::Main)
    }))
}

/// Adds a problem for each file that the job has read and that differs from the manifest. That
/// includes the catalogs. `selected` has the indexes that the job may have searched.
pub(super) fn compare_read_files(
    plan: &Plan<'_>,
    targets: &mut Vec<Target>,
    selected: &[Arc<Entry>],
) -> Result<(), Error> {
    let Some(check) = &plan.file_check else { return Ok(()) };
    let owners = LazyCell::new(|| Owners::new(targets));
    let indexes = LazyCell::new(|| {
        let indexes = selected.iter().filter(|it| it.kind.is_index());
        indexes.filter_map(|it| it.path.as_deref()).collect::<HashSet<_>>()
    });
    let can_skip = |path: &Path| match owners.of(path).map(|at| &targets[at]) {
        Some(target) => !target.is_read_whole || target.is_damaged(),
        None => main_file(path).is_some_and(|main| indexes.contains(&*main)),
    };
    let mut problems = check.compare_read(&can_skip, &plan.scan)?;
    // The relation's own problems say more, because they name the blocks.
    problems.retain(|(path, _)| {
        !path.as_ref().and_then(|it| owners.of(it)).is_some_and(|at| targets[at].is_damaged())
    });
    drop(owners);
    assign(targets, problems);
    Ok(())
}

/// Gives each problem to the target that owns its file, or to a new one. Each comes with the path of
/// its file within the data directory, unless it is about the manifest itself.
pub(crate) fn assign(targets: &mut Vec<Target>, problems: Vec<(Option<PathBuf>, Problem)>) {
    if problems.is_empty() {
        return;
    }
    let owners = Owners::new(targets);
    let (mut owned, mut by_directory) = (Vec::new(), BTreeMap::<_, (PathBuf, Problems)>::new());
    for (path, mut problem) in problems {
        let path = path.unwrap_or_else(|| problem.path.clone());
        problem.fork = file_name(&path).map_or(problem.fork, |name| name.fork);
        match owners.of(&path) {
            Some(owner) => owned.push((owner, problem)),
            // Other files are grouped by directory, so that a lost directory gives only one row.
            None => {
                let directory = path.parent().filter(|it| it != &Path::new("")).unwrap_or(&path);
                let (shown, problems) = by_directory.entry(directory.to_owned()).or_default();
                *shown = if problems.is_empty() { &path } else { directory }.to_owned();
                problems.push(problem);
            }
        }
    }
    for (owner, problem) in owned {
        if !has_problem(&targets[owner], &problem) {
            targets[owner].findings.problems.push(problem);
        }
    }
    let rows = by_directory.into_values();
    targets.extend(rows.map(|(path, problems)| Target::damaged_file(path, problems)));
}

/// Whether the target already has this problem. A file that is missing or too short is also
/// reported when its fork is opened.
fn has_problem(target: &Target, problem: &Problem) -> bool {
    let mut known = target.problems().flat_map(Problems::listed);
    known.any(|it| it.block.is_none() && it.path == problem.path && it.kind == problem.kind)
}
