//! Sequential scans and index scans of one table.

use std::cell::Cell;
use std::ops::{Bound, ControlFlow, RangeBounds};
use std::sync::Arc;

use btree_stats::{Btree, Key, PageAccesses};
use datadir::{Columns, DataDir, Entry};
use heapscan::{Row, Table, UnknownRows};
use pagefile::readstream::StreamOptions;
use pagefile::{Direction, Findings, Fork, IndexDescriptor, IoReport, ReadError};

use super::lookup;
use crate::job::Opened;
use crate::keys::KeyParser;
use crate::plan::{Plan, Survey, Target, Wanted};
use crate::{Error, Job, Pattern, Report, Status, WarningKind};

/// The pool for index pages only has to hold the leaves that are read ahead, because a scan never
/// visits a leaf twice.
const INDEX_POOL_BYTES: u64 = 4 << 20;

/// Defines which rows [`Job::scan`] returns, and in which order. The default is a sequential scan
/// of all rows.
#[derive(Clone, Debug)]
#[must_use]
pub struct Query {
    index: Option<Pattern>,
    from: Bound<String>,
    to: Bound<String>,
    direction: Direction,
    limit: Option<u64>,
    prefetch: bool,
    pool_size: u64,
}

impl Query {
    /// Returns a query for a sequential scan.
    pub fn new() -> Self {
        Self {
            index: None,
            from: Bound::Unbounded,
            to: Bound::Unbounded,
            direction: Direction::Forward,
            limit: None,
            prefetch: true,
            pool_size: 128 << 20,
        }
    }

    /// Returns a query for an index scan with this B-tree of the table. It covers the keys within
    /// `bounds`, such as `"100"..="199"`, or `..` for all keys.
    ///
    /// Write a bound as the server prints the value. Separate several columns with commas, and
    /// quote them as in CSV. They are compared like a row constructor in SQL.
    pub fn by_index<'a>(index: Pattern, bounds: impl RangeBounds<&'a str>) -> Self {
        let [from, to] =
            [bounds.start_bound(), bounds.end_bound()].map(|it| it.map(|&text| text.into()));
        Self { index: Some(index), from, to, ..Self::new() }
    }

    /// Sets the direction of the scan. The default is forward.
    pub fn direction(self, direction: Direction) -> Self {
        Self { direction, ..self }
    }

    /// Stops after this many rows.
    pub fn limit(self, rows: u64) -> Self {
        Self { limit: Some(rows), ..self }
    }

    /// Sets whether to read ahead, which is the default. Otherwise each block is read separately,
    /// when it is needed.
    pub fn prefetch(self, prefetch: bool) -> Self {
        Self { prefetch, ..self }
    }

    /// Sets the size of the buffer pool for table pages in an index scan. The default is 128 MiB,
    /// the same as for `shared_buffers`.
    pub fn pool_size(self, bytes: u64) -> Self {
        Self { pool_size: bytes, ..self }
    }

    fn has_bounds(&self) -> bool {
        self.from != Bound::Unbounded || self.to != Bound::Unbounded
    }
}

impl Default for Query {
    fn default() -> Self {
        Self::new()
    }
}

/// The result of [`Job::scan`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Scanned {
    /// The number of visible rows, up to the limit.
    pub rows: u64,
    /// The number of table blocks that were read, including those that were read ahead but not
    /// needed.
    pub table_reads: u64,
    /// The number of accesses to table pages that needed no read.
    pub table_hits: u64,
    /// The accesses to index pages, for an index scan.
    pub index: Option<PageAccesses>,
    /// The number of scanned rows that belong to transactions whose outcome is unknown.
    pub unknown_rows: u64,
}

type Visitor<'v> = &'v mut dyn FnMut(Row<'_>) -> ControlFlow<()>;

/// The state of a running scan.
struct RunningScan<'a, 'v> {
    plan: &'a Plan<'a>,
    query: &'a Query,
    visit: Option<Visitor<'v>>,
    survey: Survey,
    findings: Findings,
    rows: u64,
    is_stopped: bool,
}

impl Job<'_> {
    /// Counts the visible rows of the selected table. A forward sequential scan with prefetching
    /// and without a limit uses several threads.
    ///
    /// # Errors
    /// Returns the errors of [every job](Job), and also [`Error::NotOne`], [`Error::WrongKind`]
    /// and, with an index, [`Error::NoIndex`], [`Error::NoCatalogs`], [`Error::Unsearchable`],
    /// [`Error::BadKey`], [`Error::PoolSize`] and [`Error::PoolMemory`].
    pub fn scan(&self, query: &Query) -> Result<Report<Scanned>, Error> {
        self.run(|plan| plan.scan_rows(query, None))
    }

    /// Like [`scan`](Self::scan), but also calls `visit` for each row in order, until it returns
    /// [`ControlFlow::Break`]. After a damaged table page, the scan continues with the rows that it
    /// can still reach.
    ///
    /// # Errors
    /// See [`scan`](Self::scan).
    pub fn scan_rows(
        &self,
        query: &Query,
        mut visit: impl FnMut(Row<'_>) -> ControlFlow<()>,
    ) -> Result<Report<Scanned>, Error> {
        self.run(|plan| plan.scan_rows(query, Some(&mut visit)))
    }
}

impl Plan<'_> {
    fn scan_rows(
        &self,
        query: &Query,
        visit: Option<Visitor<'_>>,
    ) -> Result<Report<Scanned>, Error> {
        let columns = if query.has_bounds() { Columns::OfIndexes } else { Columns::None };
        let (survey, mut target) = Survey::of_one(self, Wanted::Tables, columns)?;
        if let Some(reason) = target.subject.why_not_heap() {
            target.fork = Err(Status::skipped(reason));
        }
        let index = match (&query.index, &self.input.opened, target.subject.entry()) {
            (Some(_), Opened::File(file), _) => return Err(Error::NoCatalogs(file.path().into())),
            (Some(name), Opened::Cluster(dir), Some(table)) => {
                Some((dir, lookup::find(&survey.selected, table, name)?))
            }
            _ => None,
        };
        let (findings, is_stopped) = (Findings::default(), query.limit == Some(0));
        let mut run =
            RunningScan { plan: self, query, visit, survey, findings, rows: 0, is_stopped };
        let transactions = self.input.transactions();
        let figures = match (target.fork.clone(), index) {
            (Err(_), _) => None,
            (Ok(fork), None) => {
                Some(run.sequential(&Table::new(fork.clone(), &transactions), &fork)?)
            }
            (Ok(fork), Some((dir, index))) => match Target::of(dir, &index).fork {
                Ok(index_fork) => run.by_index(dir, &index, &index_fork, &fork)?,
                Err(status) => {
                    target.fork = Err(status);
                    None
                }
            },
        };
        let RunningScan { mut survey, findings, .. } = run;
        survey.report.warn_about_rows(&transactions, figures.map_or(0, |it| it.unknown_rows), "");
        target.is_read = true;
        target.is_read_whole = query.index.is_none() && query.limit.is_none();
        survey.inquiry.needs_index = target.is_read_whole;
        survey.finish_one(self, target, figures, findings)
    }
}

impl RunningScan<'_, '_> {
    fn stream_options(&self) -> StreamOptions {
        let options = self.plan.scan.per_stream().clone();
        if self.query.prefetch { options } else { options.without_look_ahead() }
    }

    /// Handles the next result of a scan. Returns `false` at the end of the scan.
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
            let (count, io) = table.count(&self.plan.scan)?;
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

    /// Returns `None` if damage in the index has ended the scan early.
    fn by_index(
        &mut self,
        dir: &DataDir,
        entry: &Arc<Entry>,
        index: &Arc<Fork>,
        table: &Arc<Fork>,
    ) -> Result<Option<Scanned>, Error> {
        let (descriptor, bounds) = self.bounds(dir, entry, index)?;
        if descriptor.partial {
            let warning = format!(
                "{entry} is a partial index, so the scan finds only the rows that satisfy its \
                 WHERE clause"
            );
            self.survey.report.warn(WarningKind::PartialIndex, warning);
        }
        [table, index].iter().for_each(|fork| self.findings.append(fork.findings().clone()));
        let table = Table::new(lookup::pool(table, self.query.pool_size)?, dir.transactions());
        let (index, options) = (lookup::pool(index, INDEX_POOL_BYTES)?, self.stream_options());
        let mut tree =
            match Btree::open_with(index.clone(), &descriptor, self.plan.libraries, &options) {
                Ok(tree) => tree,
                Err(error) => return self.take(Err(error)).map(|_| None),
            };
        let leaves = tree.range(bounds, self.query.direction);
        let leaves = leaves.map_err(|why| lookup::cannot_search(entry, why))?;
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

    /// Parses the bounds. The sort order of the keys is only looked up if there are any.
    fn bounds(
        &mut self,
        dir: &DataDir,
        entry: &Arc<Entry>,
        index: &Arc<Fork>,
    ) -> Result<(IndexDescriptor, Bounds), Error> {
        if !self.query.has_bounds() {
            return Ok((lookup::check(entry)?.clone(), (Bound::Unbounded, Bound::Unbounded)));
        }
        let (descriptor, encoding) = self.plan.describe_keys(dir, entry, index)?;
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
        self.survey.report.warnings.extend(parser.warnings);
        Ok((descriptor, bounds))
    }
}

type Bounds = (Bound<Key>, Bound<Key>);
