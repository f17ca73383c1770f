//! `scan`.

use std::ops::{Bound, ControlFlow};

use clap::Args;
use pagefile::Direction;
use pgscan::{Pattern, Query, Scanned, Status};

use crate::args::CommonArgs;
use crate::exit::{Exit, Outcome};
use crate::messages;
use crate::output::{self, Fields, Figures, fields_of};
use crate::run::Run;
use crate::size::bytes;

#[derive(Args)]
pub struct ScanArgs {
    #[command(flatten)]
    common: CommonArgs,

    /// [[database.]schema.]name of one table, if PATH is a data directory
    table: Option<Pattern>,

    /// Go in the order of this B-tree of the table
    #[arg(long, value_name = "NAME")]
    index: Option<Pattern>,

    /// Only keys from this value up, even in a DESC index; put commas between columns
    #[arg(long, value_name = "KEY", requires = "index", allow_hyphen_values = true)]
    from: Option<String>,

    /// Only keys up to this value, which is included
    #[arg(long, value_name = "KEY", requires = "index", allow_hyphen_values = true)]
    to: Option<String>,

    /// Go from the last row to the first
    #[arg(long)]
    backward: bool,

    /// Stop after this many rows
    #[arg(long, value_name = "N")]
    limit: Option<u64>,

    /// Read each block alone, when it is needed
    #[arg(long)]
    no_prefetch: bool,

    /// The memory in which a scan by index keeps the table's pages [default: 128MB]
    #[arg(long, value_name = "SIZE", requires = "index", value_parser = bytes)]
    pool_size: Option<u64>,

    /// Print each row's ctid, one a line, in place of the figures
    #[arg(long)]
    tids: bool,
}

impl ScanArgs {
    pub fn run(&self) -> Outcome {
        let run = Run::new(&self.common, self.table.as_slice()).random_access();
        if self.tids { self.print_tids(&run) } else { run.show(|job| job.scan(&self.query())) }
    }

    fn print_tids(&self, run: &Run<'_>) -> Outcome {
        let mut outcome = None;
        output::to_stdout(|out| {
            let mut written = Ok(());
            let print = |row: heapscan::Row<'_>| {
                written = writeln!(out, "{}", row.tid);
                if written.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
            };
            outcome = Some(run.report(|job| job.scan_rows(&self.query(), print)));
            written
        })?;
        let report = outcome.expect("the scan has run")?;
        for row in &report.rows {
            if let Status::Skipped { reason, .. } = &row.status {
                messages::warning(format_args!("{} is skipped: {reason}", row.subject));
            }
        }
        if self.common.io_stats {
            messages::io_stats(&report);
        }
        Ok(Exit::of(&report))
    }

    fn query(&self) -> Query {
        let [from, to] = [&self.from, &self.to]
            .map(|it| it.as_deref().map_or(Bound::Unbounded, Bound::Included));
        let by_index = |index| Query::by_index(index, (from, to));
        let direction = if self.backward { Direction::Backward } else { Direction::Forward };
        let query = self.index.clone().map_or_else(Query::new, by_index);
        let query = self.limit.into_iter().fold(query, Query::limit);
        let query = self.pool_size.into_iter().fold(query, Query::pool_size);
        query.direction(direction).prefetch(!self.no_prefetch)
    }
}

impl Figures for Scanned {
    const NAMES: &[&str] = &[
        "rows",
        "table_hits",
        "table_reads",
        "leaf_hits",
        "leaf_reads",
        "internal_hits",
        "internal_reads",
        "unknown_rows",
    ];

    fn fields(&self) -> Fields {
        let mut fields = fields_of!(self => rows, table_hits, table_reads);
        if let Some(index) = self.index {
            fields
                .extend(fields_of!(index => leaf_hits, leaf_reads, internal_hits, internal_reads));
        }
        fields.extend(fields_of!(self => unknown_rows));
        fields
    }
}
