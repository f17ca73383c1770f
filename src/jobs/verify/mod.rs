//! `verify`.

mod fold;

use std::collections::{HashMap, HashSet};
use std::io;
use std::sync::Arc;

use datadir::{Columns, DataDir, Entry, Persistence, StoredRelation};
use pagefile::{Findings, Fork, ForkKind, MajorVersion, Problem, ProblemKind};

use self::fold::VerifyFold;
use crate::input::Source;
use crate::selection::Selected;
use crate::survey::{Survey, Target, Task, Wanted};
use crate::{Error, Job, Report, Status, Subject, WarningKind};

/// What [`Job::verify`] read of one relation, damaged or not.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Verified {
    /// Its forks.
    pub forks: u32,
    /// The blocks in all of them.
    pub blocks: u64,
    /// How many of those are all zeros. No checksum tells whether they should be.
    pub zero_pages: u64,
    /// The faults that can have a harmless cause, such as pages that may be torn. They are warnings.
    pub doubts: u64,
}

impl Job<'_> {
    /// Checks the headers and checksums of every fork.
    ///
    /// Unless patterns are included, it checks the files that no catalog names as well, so a damaged
    /// catalog hides nothing. Of those, only the damaged ones have a row.
    ///
    /// # Errors
    /// As for [any job](Job), but it does without a list of databases.
    pub fn verify(&self) -> Result<Report<Verified>, Error> {
        let mut survey = Survey::empty(self);
        match &self.input.source {
            Source::File(file) => {
                survey.add_file(self, file, Wanted::All)?;
                survey.targets[0].side_forks.extend(file.side_forks().map(Arc::new));
            }
            Source::Cluster(dir) => self.add_cluster(dir, &mut survey)?,
        }
        let first = survey.targets.iter().flat_map(Target::forks).next();
        if first.is_some_and(|fork| !fork.verifies_checksums()) {
            let warning = "checksums are off, so some corruption cannot be detected";
            survey.report.warn(WarningKind::ChecksumsOff, warning);
        }
        let mut zero_pages = vec![0; survey.targets.len()];
        for (position, pages) in survey.scan(self, &VerifyTask(self.input.version()), |_| true)? {
            zero_pages[position] += pages;
        }
        Ok(survey.finish_with(|position, target| {
            target.fork.is_ok().then(|| Verified {
                forks: target.forks().count() as u32,
                blocks: target.forks().map(|fork| u64::from(fork.block_count())).sum(),
                zero_pages: zero_pages[position],
                doubts: target.findings.doubts.count(),
            })
        }))
    }

    /// Adds the selected relations and the files that no catalog names, with all their forks.
    fn add_cluster(&self, dir: &DataDir, survey: &mut Survey<Verified>) -> Result<(), Error> {
        let other_paths = (!self.selection.has_patterns()).then(HashSet::new);
        let selected = Selected { other_paths, ..Selected::default() };
        let mut selected = self.selection.resolve(dir, Columns::None, &self.scan, selected)?;
        let unnamed = unnamed(dir, &mut selected, survey);
        survey.add_selected(dir, selected, Wanted::All);

        for target in &mut survey.targets {
            // A backup has the initialization fork of an unlogged relation, and no other.
            let has_files = |it: &&Arc<Entry>| it.persistence != Persistence::Temporary;
            if let Some(reason) = target.subject.why_opaque() {
                target.skip(reason);
            } else if let Some(entry) = target.subject.entry().filter(has_files).cloned() {
                for kind in entry.side_forks() {
                    add_fork(dir, target, kind, dir.fork(&entry, kind));
                }
            }
        }
        for (subject, stored) in unnamed {
            let mut target = Target::new(subject, Err(Status::skipped("it has no files".into())));
            for kind in [ForkKind::Main].into_iter().chain(stored.side_forks()) {
                match dir.stored_fork(&stored, kind) {
                    Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                    fork => add_fork(dir, &mut target, kind, fork),
                }
            }
            // Without a main fork, the first one that exists takes its place.
            if !target.side_forks.is_empty() {
                let first = target.side_forks.remove(0);
                (target.size, target.fork) = (first.size(), Ok(first));
            }
            survey.targets.push(Target { is_hidden_if_sound: true, ..target });
        }
        Ok(())
    }
}

struct VerifyTask(MajorVersion);

impl Task for VerifyTask {
    type Fold = VerifyFold;
    /// The number of pages that are all zeros.
    type Figures = u64;

    fn plan(&self, _: &Subject, fork: &Arc<Fork>) -> Result<Arc<Fork>, String> {
        Ok(Arc::clone(fork))
    }

    fn fold(&self, subject: &Subject, fork: &Fork) -> VerifyFold {
        VerifyFold::new(subject, fork, self.0)
    }

    fn finish(
        &self,
        _: &Subject,
        fork: &Fork,
        fold: VerifyFold,
        findings: &mut Findings,
    ) -> Option<u64> {
        Some(fold.finish(fork, findings))
    }
}

/// The files of the selected databases that no catalog names.
fn unnamed(
    dir: &DataDir,
    selected: &mut Selected,
    survey: &mut Survey<Verified>,
) -> Vec<(Subject, StoredRelation)> {
    let Some(other_paths) = selected.other_paths.take() else { return Vec::new() };
    let paths = selected.entries.iter().filter_map(|entry| entry.path.as_ref());
    let named: HashSet<_> = paths.chain(&other_paths).map(|path| path.as_os_str()).collect();
    let databases: HashMap<_, _> =
        selected.databases.iter().map(|visit| (visit.database.oid, &visit.database)).collect();
    let (stored, unlisted) = dir.stored_relations();
    for problem in unlisted.listed() {
        survey.report.warn(WarningKind::Damage(problem.kind), format!("cannot list {problem}"));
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

/// Adds a fork to the target, or the reason why it cannot be opened to the target's findings.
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
