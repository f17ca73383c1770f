//! Finishes the manifest check, and assigns its problems to the relations that they concern.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::{Path, PathBuf};

use datadir::{DataDir, FileCheck};
use pagefile::{FileName, Problem, ProblemKind, Problems, ScanOptions};

use super::verdict::CheckStatus;
use crate::plan::{Survey, Target};
use crate::selection::Selected;
use crate::{Error, WarningKind};

/// The maximum number of files that the warning about unlisted files names.
const MAX_NAMED_FILES: usize = 3;

/// Which of the files in the manifest must be checked.
pub(super) enum Scope {
    All,
    /// Only the files of the job's targets.
    Targets,
    /// All files except those of some relations. Each is given as the first file of its main fork.
    AllBut(HashSet<PathBuf>),
}

/// Returns the first file of the main fork of the relation that `path` belongs to.
fn main_file(path: &Path) -> Option<PathBuf> {
    Some(path.with_file_name(FileName::parse(path.file_name()?.to_str()?)?.main))
}

impl Scope {
    pub fn of(selected: &mut Selected) -> Self {
        match selected.other_paths.take().filter(|_| !selected.is_narrowed) {
            Some(excluded) if excluded.is_empty() => Self::All,
            Some(excluded) => Self::AllBut(excluded),
            None => Self::Targets,
        }
    }

    /// Calls `work` with a test of whether a path is in the scope, or with `None` if all are.
    pub fn with_filter<R>(
        &self,
        targets: &[Target],
        work: impl FnOnce(Option<&dyn Fn(&Path) -> bool>) -> R,
    ) -> R {
        match self {
            Self::All => work(None),
            Self::Targets => {
                let owners = owners(targets);
                work(Some(&|it| main_file(it).is_some_and(|it| owners.contains_key(&*it))))
            }
            Self::AllBut(excluded) => {
                work(Some(&|it| main_file(it).is_none_or(|it| !excluded.contains(&it))))
            }
        }
    }
}

/// Returns the position of each target by its path.
fn owners(targets: &[Target]) -> HashMap<&Path, usize> {
    targets.iter().enumerate().filter_map(|(at, it)| Some((it.subject.path()?, at))).collect()
}

/// Completes `check`, which has already seen the bytes that the scans read.
pub(super) fn finish_manifest(
    survey: &mut Survey,
    dir: &DataDir,
    check: FileCheck<'_>,
    scope: &Scope,
    options: &ScanOptions,
) -> Result<CheckStatus, Error> {
    let checked = scope.with_filter(&survey.targets, |only| check.finish(only, options))?;
    let status = CheckStatus::of(!checked.problems.is_empty(), checked.not_checked);

    let owners = if checked.problems.is_empty() { HashMap::new() } else { owners(&survey.targets) };
    let (mut owned, mut by_directory) = (Vec::new(), BTreeMap::<_, (PathBuf, Problems)>::new());
    for (path, mut problem) in checked.problems {
        let path = path.unwrap_or_else(|| problem.path.clone());
        let name = path.file_name().and_then(|name| FileName::parse(name.to_str()?));
        problem.fork = name.map_or(problem.fork, |name| name.fork);
        match main_file(&path).and_then(|main| owners.get(&*main)) {
            Some(&owner) => owned.push((owner, problem)),
            // Other files are grouped by directory, so that a lost directory gives only one
            // row.
            None => {
                let directory = path.parent().filter(|it| it != &Path::new("")).unwrap_or(&path);
                let (shown, problems) = by_directory.entry(directory.to_owned()).or_default();
                *shown = if problems.is_empty() { &path } else { directory }.to_owned();
                problems.push(problem);
            }
        }
    }
    for (owner, problem) in owned {
        let target = &mut survey.targets[owner];
        if !has_problem(target, &problem) {
            target.findings.problems.push(problem);
        }
    }
    let rows =
        by_directory.into_values().map(|(path, problems)| Target::damaged_file(path, problems));
    survey.targets.extend(rows);
    warn_about_unlisted_files(survey, dir, &checked.unlisted);
    Ok(status)
}

fn warn_about_unlisted_files(survey: &mut Survey, dir: &DataDir, unlisted: &[PathBuf]) {
    let root = dir.files().full_path(Path::new(""));
    let name = |path: &PathBuf| path.strip_prefix(&root).unwrap_or(path).display().to_string();
    let mut names: Vec<_> = unlisted.iter().take(MAX_NAMED_FILES).map(name).collect();
    if unlisted.len() > MAX_NAMED_FILES {
        names.push(format!("and {} more", unlisted.len() - MAX_NAMED_FILES));
    }
    if !names.is_empty() {
        let message = format!(
            "the backup contains files that its manifest does not list: {}",
            names.join(", ")
        );
        survey.report.warn(WarningKind::Doubt(ProblemKind::Manifest), message);
    }
}

/// Whether the target already has this problem. A file that is missing or too short is also
/// reported when its fork is opened.
fn has_problem(target: &Target, problem: &Problem) -> bool {
    let mut known = target.problems().flat_map(Problems::listed);
    known.any(|it| it.block.is_none() && it.path == problem.path && it.kind == problem.kind)
}
