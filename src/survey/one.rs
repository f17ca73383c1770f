//! Surveys of one relation: a single file, or the one that a pattern names.

use std::sync::Arc;

use btree_stats::{PageOwner, scan_index};
use datadir::{Columns, DataDir, Entry, Kind};
use pagefile::Relation;

use super::{Survey, Target, Wanted, target};
use crate::input::Source;
use crate::{Error, Job, Subject};

impl<T> Survey<T> {
    /// For a job on one relation, which a pattern must match by its own name.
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
        self.report.warnings.extend(dir.archive_problems().iter().map(ToString::to_string));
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
                Some(visit) => return Ok(self.unread_database(visit)),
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
                // It is something else, which is an error, or its first page is lost.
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
        self.targets.push(Target { subject, size: file.fork().size(), fork });
        Ok(())
    }
}
