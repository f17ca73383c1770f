//! `verify`.

mod fold;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::{io, mem};

use datadir::{Columns, DataDir, Entry, Persistence, StoredRelation};
use pagefile::{Findings, Folded, Fork, ForkKind, Problem, scan_forks};

use self::fold::VerifyFold;
use super::why_opaque;
use crate::input::Source;
use crate::selection::Selected;
use crate::survey::{Survey, Target, Wanted};
use crate::{Error, Job, Report, Status, Subject};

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

/// One relation's forks, the main one first if it is there, and those that could not be opened.
#[derive(Default)]
struct Forks {
    opened: Vec<Arc<Fork>>,
    findings: Findings,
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
        let (mut forks, named_count) = match &self.input.source {
            Source::File(file) => {
                survey.add_file(self, file, Wanted::All)?;
                let opened = [file.storage()].into_iter().chain(file.side_forks().map(Arc::new));
                (vec![Forks { opened: opened.collect(), ..Forks::default() }], 1)
            }
            Source::Cluster(dir) => self.survey_cluster(dir, &mut survey)?,
        };
        let targets = mem::take(&mut survey.targets);
        let (mut all, mut owners) = (Vec::new(), Vec::new());
        for (target, Forks { opened, .. }) in targets.iter().zip(&mut forks) {
            owners.extend(opened.iter().map(|_| &target.subject));
            all.extend(opened.iter().cloned());
        }
        if all.first().is_some_and(|fork| !fork.verifies_checksums()) {
            let warning = "checksums are off, so damage that leaves a page plausible goes unseen";
            survey.report.warnings.push(warning.to_owned());
        }
        let finish = |at: usize, Folded { fold, mut findings, .. }: Folded<VerifyFold>| {
            (fold.finish(&all[at], &mut findings), findings)
        };
        let new_fold = |at: usize| VerifyFold::new(owners[at], &all[at], self.input.version());
        let (results, io) = scan_forks(&all, &self.scan, new_fold, finish)?;
        survey.add_io(Some(io));

        let mut results = results.into_iter();
        for (at, (target, Forks { opened, mut findings })) in
            targets.into_iter().zip(forks).enumerate()
        {
            let mut sum = Verified::default();
            for (fork, (zero_pages, found)) in opened.iter().zip(&mut results) {
                sum.forks += 1;
                sum.blocks += u64::from(fork.block_count());
                sum.zero_pages += zero_pages;
                findings.append(found);
            }
            sum.doubts = findings.doubts.count();
            if at < named_count || !findings.problems.is_empty() {
                let figures = target.fork.is_ok().then_some(sum);
                survey.add_row(target, figures, findings);
            }
        }
        Ok(survey.finish())
    }

    /// Returns the forks of each target, and how many of the targets the catalogs name.
    fn survey_cluster(
        &self,
        dir: &DataDir,
        survey: &mut Survey<Verified>,
    ) -> Result<(Vec<Forks>, usize), Error> {
        let other_paths = (!self.selection.has_patterns()).then(HashSet::new);
        let selected = Selected { other_paths, ..Selected::default() };
        let mut selected = self.selection.resolve(dir, Columns::None, &self.scan, selected)?;
        let unnamed = unnamed(dir, &mut selected, survey);
        survey.add_selected(dir, selected, Wanted::All);

        let mut forks = Vec::new();
        for Target { subject, fork, .. } in &mut survey.targets {
            let opaque = why_opaque(subject);
            let mut own = Forks::default();
            // A backup has the initialization fork of an unlogged relation, and no other.
            let has_files =
                |it: &&Arc<Entry>| opaque.is_none() && it.persistence != Persistence::Temporary;
            if let Some(entry) = subject.entry().filter(has_files) {
                own.opened.extend(fork.as_ref().ok().cloned());
                for kind in entry.side_forks() {
                    own.add(dir, subject, kind, dir.fork(entry, kind));
                }
            }
            if let Some(reason) = opaque.filter(|_| fork.is_ok()) {
                *fork = Err(Status::skipped(reason));
            }
            forks.push(own);
        }
        let named_count = forks.len();
        for (subject, stored) in unnamed {
            let mut own = Forks::default();
            for kind in [ForkKind::Main].into_iter().chain(stored.side_forks()) {
                match dir.stored_fork(&stored, kind) {
                    Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                    fork => own.add(dir, &subject, kind, fork),
                }
            }
            let first = own.opened.first().cloned();
            let fork = first.ok_or_else(|| Status::Damaged(own.findings.problems.clone()));
            survey.targets.push(Target::new(subject, fork));
            forks.push(own);
        }
        Ok((forks, named_count))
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
    survey.report.warnings.extend(unlisted.listed().iter().map(|it| format!("cannot list {it}")));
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

impl Forks {
    fn add(&mut self, dir: &DataDir, of: &Subject, kind: ForkKind, fork: io::Result<Fork>) {
        match fork {
            Ok(fork) => self.opened.push(Arc::new(fork)),
            Err(error) => {
                let main = dir.files().full_path(of.path().unwrap_or("".as_ref()));
                let mut problem = Problem::of_file(kind.path(&main), &error);
                problem.fork = kind;
                let is_gone = error.kind() == io::ErrorKind::NotFound;
                self.findings.push(problem, is_gone && !dir.cluster().consistent);
            }
        }
    }
}
