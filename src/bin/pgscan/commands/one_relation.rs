//! The commands that read parts of one relation: `page`, `scan` and `lookup`.

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::ops::{Bound, ControlFlow};
use std::path::{Path, PathBuf};

use clap::{Args, ValueEnum};
use pagefile::{BlockNumber, Direction};
use pgscan::json::Figures;
use pgscan::{
    DecodedPage, KeyFormat, KeyList, Lookups, Pattern, Query, Replay, Report, Scanned, Status,
};
use serde_json::Value;

use crate::args::{CommonArgs, IcuArgs, Runner};
use crate::output::{self, Grid, Tabular, count, table, text};
use crate::process::{Exit, Failure, Outcome};
use crate::size::{bytes, human};
use crate::{messages, process};

#[derive(Args)]
pub struct PageArgs {
    #[command(flatten)]
    common: CommonArgs,

    /// The table or index, as [[database.]schema.]name. Leave it out if PATH is a relation's file
    name: Option<Pattern>,

    /// The block number, counted from 0 across all segment files of the relation
    #[arg(long, value_name = "N")]
    block: BlockNumber,
}

impl PageArgs {
    pub fn run(&self) -> Outcome {
        let run = Runner::new(&self.common, self.name.as_slice()).random_access();
        run.show(|job| job.page(self.block))
    }
}

impl Tabular for DecodedPage {
    fn table(report: &Report<Self>, out: &mut dyn Write) -> io::Result<()> {
        for row in &report.rows {
            table::heading(report, row, out)?;
            for (name, value) in row.figures.iter().flat_map(Self::fields) {
                match value {
                    Value::Object(columns) => {
                        writeln!(out, "\n{name}")?;
                        table::lines(columns.iter().map(|(name, value)| (&**name, value)), out)?;
                    }
                    Value::Array(items) if !items.is_empty() => items_grid(&items).write(out)?,
                    _ => {}
                }
            }
        }
        Ok(())
    }
}

fn items_grid(items: &[Value]) -> Grid {
    let items = || items.iter().filter_map(Value::as_object);
    let names = items().next().into_iter().flat_map(|first| first.keys());
    let mut grid =
        Grid::new(names.map(|name| (name.clone(), name != "data", false))).after_blank_line();
    items().for_each(|item| grid.push(item.values().map(|value| text(value, "").into_owned())));
    grid
}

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

    #[command(flatten)]
    icu: IcuArgs,
}

impl ScanArgs {
    pub fn run(&self) -> Outcome {
        let run = Runner::new(&self.common, self.table.as_slice()).icu(&self.icu).random_access();
        if self.tids { self.print_tids(&run) } else { run.show(|job| job.scan(&self.query())) }
    }

    fn print_tids(&self, run: &Runner<'_>) -> Outcome {
        let mut outcome = None;
        output::to_stdout(|out| {
            let mut written = Ok(());
            let print = |row: heapscan::Row<'_>| {
                written = writeln!(out, "{}", row.tid);
                if written.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
            };
            let scanned = run.job(|job| job.scan_rows(&self.query(), print));
            outcome = Some(scanned.map(|mut report| {
                messages::announce(&mut report, &[]);
                report
            }));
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

impl Tabular for Scanned {}

#[derive(Args)]
pub struct LookupArgs {
    #[command(flatten)]
    common: CommonArgs,

    /// The B-tree index to search, as [[database.]schema.]name
    index: Pattern,

    /// A file with one key per line, with commas or tabs between the columns of a key [default:
    /// standard input, also written -]
    #[arg(long, value_name = "FILE")]
    keys: Option<PathBuf>,

    /// The format of the key file: CSV, or the text format of COPY. It only matters for text keys
    /// that contain backslashes or quotes
    #[arg(long, value_name = "FORMAT", value_enum, default_value_t = KeysFormat::Auto)]
    keys_format: KeysFormat,

    /// The cache sizes to simulate, such as 16MB 64MB 1GB. For each size, all keys are looked up,
    /// starting with an empty cache
    #[arg(long, value_name = "SIZE", required = true, num_args = 1..)]
    #[arg(value_delimiter = ',', value_parser = bytes)]
    pool_size: Vec<u64>,

    #[command(flatten)]
    icu: IcuArgs,
}

#[derive(Clone, Copy, ValueEnum)]
enum KeysFormat {
    Auto,
    Csv,
    Text,
}

impl LookupArgs {
    pub fn run(&self) -> Outcome {
        let (name, bytes) = self.read_keys()?;
        let keys = KeyList::new(&name, &bytes).format(match self.keys_format {
            KeysFormat::Auto => KeyFormat::Auto,
            KeysFormat::Csv => KeyFormat::Csv,
            KeysFormat::Text => KeyFormat::Text,
        });
        let run = Runner::new(&self.common, std::slice::from_ref(&self.index))
            .icu(&self.icu)
            .random_access();
        run.show(|job| job.lookup(&keys, &self.pool_size))
    }

    fn read_keys(&self) -> Result<(String, Vec<u8>), Failure> {
        let (name, bytes) = match self.keys.as_deref() {
            None if io::stdin().is_terminal() => {
                return Err("there are no keys: give --keys FILE, or pipe them in".into());
            }
            Some(path) if path != Path::new("-") => {
                (path.display().to_string(), File::open(path).and_then(process::read_keys))
            }
            _ => ("stdin".to_owned(), process::read_keys(io::stdin())),
        };
        let bytes = bytes.map_err(|error| format!("{name}: {error}"))?;
        Ok((name, bytes))
    }
}

impl Tabular for Lookups {
    fn table(report: &Report<Self>, out: &mut dyn Write) -> io::Result<()> {
        for row in &report.rows {
            table::heading(report, row, out)?;
            let Some(Self { keys, pools, .. }) = &row.figures else { continue };
            let (keys, found) = (count(*keys, "key"), pools.first().map_or(0, |it| it.found));
            writeln!(out, "  {keys}, {found} found; the index size is {}", human(row.size))?;
            pools_grid(pools).write(out)?;
        }
        Ok(())
    }
}

fn pools_grid(pools: &[Replay]) -> Grid {
    let titles = ["pool", "hit ratio", "leaf hit ratio", "leaf hits", "leaf reads"];
    let columns = titles.map(|title| (title, true, false));
    let optional = ["internal hits", "internal reads"].map(|title| (title, true, true));
    let mut grid = Grid::new(columns.into_iter().chain(optional)).after_blank_line();
    for &Replay { pool_size, accesses: seen, .. } in pools {
        let ratios = [seen.hit_ratio(), seen.leaf_hit_ratio()]
            .map(|ratio| if ratio.is_nan() { String::new() } else { format!("{ratio:.2}%") });
        let counts = [seen.leaf_hits, seen.leaf_reads, seen.internal_hits, seen.internal_reads];
        grid.push(
            [human(pool_size)].into_iter().chain(ratios).chain(counts.map(|it| it.to_string())),
        );
    }
    grid
}
