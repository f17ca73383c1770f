//! The `scan` command.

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

    /// The table, as [[database.]schema.]name. Leave it out if PATH is a table's file
    table: Option<Pattern>,

    /// Run an index scan with this B-tree index of the table
    #[arg(long, value_name = "NAME")]
    index: Option<Pattern>,

    /// Only rows whose key is at least KEY. This is always the lower bound, even with a DESC index
    /// or --backward. Put commas between the columns of a key
    #[arg(long, value_name = "KEY", requires = "index", allow_hyphen_values = true)]
    from: Option<String>,

    /// Only rows whose key is at most this value
    #[arg(long, value_name = "KEY", requires = "index", allow_hyphen_values = true)]
    to: Option<String>,

    /// Scan in reverse order
    #[arg(long)]
    backward: bool,

    /// Stop after this many rows
    #[arg(long, value_name = "N")]
    limit: Option<u64>,

    /// Do not read ahead: read each block only when it is needed
    #[arg(long)]
    no_prefetch: bool,

    /// The size of the cache for table pages in an index scan [default: 128MB]
    #[arg(long, value_name = "SIZE", requires = "index", value_parser = bytes)]
    pool_size: Option<u64>,

    /// Print the ctid of each row, one per line, instead of the statistics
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
