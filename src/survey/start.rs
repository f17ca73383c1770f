//! Finding the targets of a job: all selected relations, one named relation, or a single file.

use std::sync::Arc;

use btree_stats::{PageOwner, scan_index};
use datadir::{Columns, DataDir, Entry, Kind};
use pagefile::{Relation, parallel};

use super::rows::Survey;
use super::target::{Target, target};
use crate::input::Source;
use crate::selection::{SearchedDatabase, Selected};
use crate::{Error, Job, Status, Subject, WarningKind, warnings};

/// The kinds of relation that a job reads.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Wanted {
    Indexes,
    Tables,
    All,
}

impl Wanted {
    fn has(self, kind: Kind) -> bool {
        match self {
            Self::Indexes => kind.is_index(),
            Self::Tables => kind.is_table(),
            Self::All => true,
        }
    }
}

impl<T> Survey<T> {
    pub fn new(job: &Job<'_>, wanted: Wanted, columns: Columns) -> Result<Self, Error> {
        let mut survey = Self::empty(job);
        match &job.input.source {
            Source::File(file) => survey.add_file(job, file, wanted)?,
            Source::Cluster(dir) => {
                let selected = job.select(dir, columns)?;
                if job.selection.has_patterns()
                    && !selected.entries.iter().any(|it| wanted.has(it.kind))
                {
                    let what = match wanted {
                        Wanted::Indexes => "index",
                        Wanted::Tables => "table",
                        Wanted::All => "relation",
                    };
                    let message = format!("the selected relations include no {what}");
                    survey.report.warn(WarningKind::NothingSelected, message);
                }
                survey.add_selected(dir, selected, wanted);
            }
        }
        Ok(survey)
    }

    pub fn add_selected(&mut self, dir: &DataDir, selected: Selected, wanted: Wanted) {
        for problems in dir.archive_problems() {
            let path = problems.listed()[0].path.clone();
            self.targets.push(Target::damaged_file(path, problems.clone()));
        }
        for pattern in &selected.unused_exclusions {
            let message = format!("the pattern {pattern} excludes nothing");
            self.report.warn(WarningKind::UnusedExclusion, message);
        }
        if let status @ Status::Damaged(_) = self.judge("", true, selected.shared) {
            self.targets.push(Target::new(Subject::Database(None), Err(status)));
        }
        for searched in selected.databases {
            let target = self.database_target(searched);
            self.targets.extend(Some(target).filter(|it| !matches!(it.fork, Err(Status::Ok))));
        }
        let entries = selected.entries.into_iter().filter(|entry| wanted.has(entry.kind));
        let (partitioned, mut stored): (_, Vec<_>) =
            entries.partition(|it| it.kind.is_partitioned());
        // Sorting the entries now is cheap. The rows are large, and are then already in order.
        stored.sort_by(|a, b| Subject::order_of(a).cmp(&Subject::order_of(b)));
        self.report.partitioned = partitioned;
        self.targets.extend(parallel::map(&stored, self.threads, |entry| target(dir, entry)));
    }

    /// Returns a target for the database itself. Its status is `Ok` if its catalogs have no
    /// problem.
    fn database_target(
        &mut self,
        SearchedDatabase { database, is_readable, findings }: SearchedDatabase,
    ) -> Target {
        let is_half_dropped = database.is_half_dropped;
        let subject = Subject::Database(Some(database));
        let status = if is_half_dropped {
            Status::skipped("its DROP DATABASE was interrupted; drop it again".to_owned())
        } else {
            self.judge(&format!("{subject}: "), is_readable, findings)
        };
        Target::new(subject, Err(status))
    }

    /// Starts a job for exactly one relation. A pattern must match that relation by its own name.
    pub fn of_one(
        job: &Job<'_>,
        wanted: Wanted,
        columns: Columns,
    ) -> Result<(Self, Target), Error> {
        job.input.check_random_access()?;
        let mut survey = Self::empty(job);
        let target = match &job.input.source {
            Source::File(file) => {
                survey.add_file(job, file, wanted)?;
                survey.targets.remove(0)
            }
            Source::Cluster(dir) => survey.named(job, dir, wanted, columns)?,
        };
        Ok((survey, target))
    }

    fn named(
        &mut self,
        job: &Job<'_>,
        dir: &DataDir,
        wanted: Wanted,
        columns: Columns,
    ) -> Result<Target, Error> {
        if !job.selection.has_patterns() {
            return Err(Error::NotOne { choices: Vec::new() });
        }
        let damage = dir.archive_problems().iter().filter_map(|it| warnings::of_damage("", it));
        self.report.add_warnings(damage);
        let mut selected = job.select(dir, columns)?;
        if let [other] = &selected.named[..]
            && !wanted.has(other.kind)
        {
            let wanted = if wanted == Wanted::Tables { "a table" } else { "an index" };
            return Err(Error::WrongKind { relation: other.to_string(), wanted });
        }
        selected.named.retain(|entry| wanted.has(entry.kind));
        self.selected = selected.entries;
        let choices: Vec<&Arc<Entry>> = match &selected.named[..] {
            [one] if !one.kind.is_partitioned() => return Ok(target(dir, one)),
            [parent] => {
                let is_partition =
                    |it: &&Arc<Entry>| it.ancestors().any(|it| Arc::ptr_eq(it, parent));
                self.selected.iter().filter(is_partition).collect()
            }
            [] => match selected.databases.into_iter().find(|it| !it.is_readable) {
                Some(searched) => return Ok(self.database_target(searched)),
                None => Vec::new(),
            },
            several => several.iter().collect(),
        };
        Err(Error::NotOne { choices: choices.iter().map(|it| it.to_string()).collect() })
    }

    pub fn add_file(
        &mut self,
        job: &Job<'_>,
        file: &Relation,
        wanted: Wanted,
    ) -> Result<(), Error> {
        if !job.selection.is_everything() {
            return Err(Error::NoNames(file.path().to_owned()));
        }
        let (mut kind, mut access_method, mut fork) = (None, None, Ok(file.storage()));
        match (PageOwner::read(file, &job.scan)?, wanted) {
            (Some(PageOwner::Index(_)), Wanted::Tables) => {
                return Err(Error::NotATable(file.path().to_owned()));
            }
            (Some(PageOwner::Index(method)), _) => {
                (kind, access_method) = (Some(Kind::Index), Some(method));
            }
            (_, Wanted::Indexes) => {
                // Either this is not an index, and `scan_index` returns an error, or its first page
                // is damaged.
                let scan = scan_index(file, &job.scan)?;
                (kind, fork) = (Some(Kind::Index), Err(self.judge("", false, scan.findings)));
                self.add_io(scan.io);
            }
            (Some(PageOwner::Sequence), _) => kind = Some(Kind::Sequence),
            (Some(_), _) | (None, Wanted::Tables) => kind = Some(Kind::Table),
            (None, Wanted::All) => {}
        }
        let path = file.relative_path().unwrap_or(file.path()).to_owned();
        let subject = Subject::File { path, database: None, kind, access_method };
        self.targets.push(Target { size: file.fork().size(), ..Target::new(subject, fork) });
        Ok(())
    }
}
