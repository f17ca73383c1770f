//! `scan`.

use std::cell::Cell;
use std::ops::{Bound, ControlFlow};
use std::sync::Arc;

use btree_stats::{Btree, Key, PageAccesses};
use datadir::{Columns, DataDir, Entry};
use heapscan::{Row, Table, UnknownRows};
use pagefile::readstream::StreamOptions;
use pagefile::{Direction, Findings, Fork, IndexDescriptor, IoReport, ReadError};

use super::{Query, searchable};
use crate::input::Source;
use crate::keys::KeyParser;
use crate::survey::{self, Survey, Wanted};
use crate::{Error, Job, Report, Status, WarningKind, warnings};

/// Enough for the look-ahead among leaves. A scan comes to none twice.
const INDEX_POOL_BYTES: u64 = 4 << 20;

/// What [`Job::scan`] found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Scanned {
    /// The visible rows, up to the limit.
    pub rows: u64,
    /// The table's blocks that were read, with those that were read ahead in vain.
    pub table_reads: u64,
    /// The accesses to the table that needed no read.
    pub table_hits: u64,
    /// The accesses to the index, if there is one.
    pub index: Option<PageAccesses>,
    /// The rows that it met whose transaction's outcome the copy does not know.
    pub unknown_rows: u64,
}

type Visitor<'v> = &'v mut dyn FnMut(Row<'_>) -> ControlFlow<()>;

/// A scan under way.
struct Run<'a, 'v> {
    job: &'a Job<'a>,
    query: &'a Query,
    visit: Option<Visitor<'v>>,
    survey: Survey<Scanned>,
    findings: Findings,
    rows: u64,
    is_stopped: bool,
}

impl Job<'_> {
    /// Counts the rows of the one table that is selected. Without an index, a limit or a direction
    /// it does so on several threads.
    ///
    /// # Errors
    /// As for [any job](Job); also [`Error::NotOne`], [`Error::WrongKind`] and, with an index,
    /// [`Error::NoIndex`], [`Error::NoCatalogs`], [`Error::Unsearchable`], [`Error::BadKey`],
    /// [`Error::PoolSize`] and [`Error::PoolMemory`].
    pub fn scan(&self, query: &Query) -> Result<Report<Scanned>, Error> {
        self.run_scan(query, None)
    }

    /// Like [`scan`](Self::scan), but shows `visit` each row in order, until it breaks off. Damage
    /// costs only the rows that it hides.
    ///
    /// # Errors
    /// As for [`scan`](Self::scan).
    pub fn scan_rows(
        &self,
        query: &Query,
        mut visit: impl FnMut(Row<'_>) -> ControlFlow<()>,
    ) -> Result<Report<Scanned>, Error> {
        self.run_scan(query, Some(&mut visit))
    }

    fn run_scan(
        &self,
        query: &Query,
        visit: Option<Visitor<'_>>,
    ) -> Result<Report<Scanned>, Error> {
        let columns = if query.has_bounds() { Columns::OfIndexes } else { Columns::None };
        let (survey, mut target) = Survey::of_one(self, Wanted::Tables, columns)?;
        if let Some(reason) = target.subject.why_not_heap() {
            target.fork = Err(Status::skipped(reason));
        }
        let index = match (&query.index, &self.input.source, target.subject.entry()) {
            (Some(_), Source::File(file), _) => return Err(Error::NoCatalogs(file.path().into())),
            (Some(name), Source::Cluster(dir), Some(table)) => {
                Some((dir, searchable::find(&survey.selected, table, name)?))
            }
            _ => None,
        };
        let (findings, is_stopped) = (Findings::default(), query.limit == Some(0));
        let mut run = Run { job: self, query, visit, survey, findings, rows: 0, is_stopped };
        let transactions = self.input.transactions();
        let figures = match (target.fork.clone(), index) {
            (Err(_), _) => None,
            (Ok(fork), None) => {
                Some(run.sequential(&Table::new(fork.clone(), &transactions), &fork)?)
            }
            (Ok(fork), Some((dir, index))) => match survey::target(dir, &index).fork {
                Ok(index_fork) => run.by_index(dir, &index, &index_fork, &fork)?,
                Err(status) => {
                    target.fork = Err(status);
                    None
                }
            },
        };
        let Run { mut survey, findings, .. } = run;
        survey.report.add_warnings(warnings::of_transactions(&transactions));
        survey
            .report
            .add_warnings(figures.and_then(|it| warnings::of_unknown_rows(it.unknown_rows)));
        survey.add_row(target, figures.filter(|_| findings.problems.is_empty()), findings);
        self.input.check_storage()?;
        Ok(survey.finish())
    }
}

impl Run<'_, '_> {
    fn stream_options(&self) -> StreamOptions {
        let options = self.job.scan.per_stream().clone();
        if self.query.prefetch { options } else { options.without_look_ahead() }
    }

    /// Takes a scan's answer. `false` if that was its last.
    #[inline]
    fn take(&mut self, answer: Result<Option<Row<'_>>, ReadError>) -> Result<bool, Error> {
        match answer {
            Ok(Some(row)) => {
                self.rows += 1;
                self.is_stopped = self.visit.as_mut().is_some_and(|visit| visit(row).is_break())
                    || self.query.limit == Some(self.rows);
            }
            Ok(None) => return Ok(false),
            Err(error) => error.record(&mut self.findings)?,
        }
        Ok(true)
    }

    fn figures(
        &mut self,
        table: IoReport,
        index: Option<PageAccesses>,
        unknown: UnknownRows,
    ) -> Scanned {
        let counters = table.counters;
        self.survey.add_io(Some(table));
        Scanned {
            rows: self.rows,
            table_reads: counters.blocks,
            table_hits: counters.hits,
            index,
            unknown_rows: unknown.total(),
        }
    }

    fn sequential(&mut self, table: &Table, fork: &Fork) -> Result<Scanned, Error> {
        let &Query { direction, limit, prefetch, .. } = self.query;
        let is_whole_forward = limit.is_none() && direction == Direction::Forward;
        if is_whole_forward && prefetch && self.visit.is_none() {
            let (count, io) = table.count(&self.job.scan)?;
            (self.rows, self.findings) = (count.fold.rows(), count.findings);
            return Ok(self.figures(io, None, count.fold.unknown()));
        }
        self.findings = fork.findings().clone();
        let options = self.stream_options().full_scan(limit.is_none());
        let mut scan = table.scan(&options.sequential(is_whole_forward && prefetch))?;
        while !self.is_stopped && self.take(scan.next_row(direction))? {}
        let unknown = scan.unknown();
        Ok(self.figures(scan.finish(), None, unknown))
    }

    /// `None` if a fault of the index has ended it.
    fn by_index(
        &mut self,
        dir: &DataDir,
        entry: &Arc<Entry>,
        index: &Arc<Fork>,
        table: &Arc<Fork>,
    ) -> Result<Option<Scanned>, Error> {
        let (descriptor, bounds) = self.bounds(dir, entry)?;
        if descriptor.partial {
            let warning = format!("{entry} is partial, so it leads only to the rows of its WHERE");
            self.survey.report.warn(WarningKind::PartialIndex, warning);
        }
        [table, index].iter().for_each(|fork| self.findings.append(fork.findings().clone()));
        let table = Table::new(searchable::pool(table, self.query.pool_size)?, dir.transactions());
        let (index, options) = (searchable::pool(index, INDEX_POOL_BYTES)?, self.stream_options());
        let mut tree = match Btree::open(index.clone(), &descriptor, &options) {
            Ok(tree) => tree,
            Err(error) => return self.take(Err(error)).map(|_| None),
        };
        let leaves = tree.range(bounds, self.query.direction);
        let leaves = leaves.map_err(|why| searchable::refusal(entry, why))?;
        let leaves = leaves.prefetch(self.query.prefetch);

        let has_failed = Cell::new(false);
        let mut scan =
            table.fetch(leaves.inspect(|leaf| has_failed.set(leaf.is_err())), &options)?;
        while !self.is_stopped && self.take(scan.next_row())? {}
        let (unknown, io) = (scan.unknown(), scan.finish());
        let figures = self.figures(io, index.pool().map(PageAccesses::of), unknown);
        self.survey.add_io(Some(tree.io()));
        Ok(Some(figures).filter(|_| self.is_stopped || !has_failed.get()))
    }

    /// Only a scan with bounds needs to know how the keys compare.
    fn bounds(
        &mut self,
        dir: &DataDir,
        entry: &Arc<Entry>,
    ) -> Result<(IndexDescriptor, Bounds), Error> {
        if !self.query.has_bounds() {
            return Ok((searchable::check(entry)?.clone(), (Bound::Unbounded, Bound::Unbounded)));
        }
        let (descriptor, encoding) = self.job.describe_keys(dir, entry)?;
        let mut parser = KeyParser::new(&descriptor, encoding);
        let mut bound = |name, text: &Bound<String>| match text {
            Bound::Included(text) => parser.bound(name, text).map(Bound::Included),
            Bound::Excluded(text) => parser.bound(name, text).map(Bound::Excluded),
            Bound::Unbounded => Ok(Bound::Unbounded),
        };
        let bounds = (
            bound("the lower bound", &self.query.from)?,
            bound("the upper bound", &self.query.to)?,
        );
        self.survey.report.add_warnings(parser.warnings);
        Ok((descriptor, bounds))
    }
}

type Bounds = (Bound<Key>, Bound<Key>);
