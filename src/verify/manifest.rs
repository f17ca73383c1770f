//! The check of all files against the backup's manifest, including those that no scan reads.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use datadir::FileCheck;
use pagefile::{ProblemKind, ScanOptions};

use super::verdict::{CheckStatus, Coverage, OmittedCheck};
use crate::plan::manifest::{Owners, assign, main_file};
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
                let owners = Owners::new(targets);
                work(Some(&|it| owners.of(it).is_some()))
            }
            Self::AllBut(excluded) => {
                work(Some(&|it| main_file(it).is_none_or(|it| !excluded.contains(&it))))
            }
        }
    }
}

/// Completes `check`, which has already seen the bytes that the scans read.
pub(super) fn finish_manifest(
    survey: &mut Survey,
    check: &FileCheck<'_>,
    scope: &Scope,
    coverage: &Coverage,
    options: &ScanOptions,
) -> Result<CheckStatus, Error> {
    let checked = scope.with_filter(&survey.targets, |only| check.finish(only, options))?;
    let status = CheckStatus::of(!checked.problems.is_empty(), checked.not_checked);
    assign(&mut survey.targets, checked.problems);
    if !checked.unlisted.is_empty() {
        report_unlisted(survey, coverage, checked.unlisted);
    }
    Ok(status)
}

/// A relation's unlisted file is an omission. Barman's rsync method lists no file of a tablespace.
fn report_unlisted(survey: &mut Survey, coverage: &Coverage, mut unlisted: Vec<PathBuf>) {
    let owners = Owners::new(&survey.targets);
    for owner in unlisted.iter().filter_map(|path| owners.of(path)) {
        let subject = &survey.targets[owner].subject;
        if subject.entry().is_some() {
            coverage.omit(subject, OmittedCheck::Manifest, "the manifest does not list them");
        }
    }
    unlisted.retain(|path| !path.starts_with("pg_tblspc"));
    let name = |path: &PathBuf| path.display().to_string();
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
