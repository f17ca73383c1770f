//! The `lookup` command.

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};

use clap::{Args, ValueEnum};
use pgscan::{KeyFormat, KeyList, Lookups, Pattern, Replay, Report};
use serde_json::Value;

use crate::args::CommonArgs;
use crate::exit::{Failure, Outcome};
use crate::limits;
use crate::output::{Fields, Figures, Grid, count, fields_of, table};
use crate::run::Run;
use crate::size::{bytes, human};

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
    #[arg(long, value_name = "FORMAT", value_enum, default_value_t = Format::Auto)]
    keys_format: Format,

    /// The cache sizes to simulate, such as 16MB 64MB 1GB. For each size, all keys are looked up,
    /// starting with an empty cache
    #[arg(long, value_name = "SIZE", required = true, num_args = 1..)]
    #[arg(value_delimiter = ',', value_parser = bytes)]
    pool_size: Vec<u64>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Auto,
    Csv,
    Text,
}

impl LookupArgs {
    pub fn run(&self) -> Outcome {
        let (name, bytes) = self.read_keys()?;
        let keys = KeyList::new(&name, &bytes).format(match self.keys_format {
            Format::Auto => KeyFormat::Auto,
            Format::Csv => KeyFormat::Csv,
            Format::Text => KeyFormat::Text,
        });
        let run = Run::new(&self.common, std::slice::from_ref(&self.index)).random_access();
        run.show(|job| job.lookup(&keys, &self.pool_size))
    }

    fn read_keys(&self) -> Result<(String, Vec<u8>), Failure> {
        let (name, bytes) = match self.keys.as_deref() {
            None if io::stdin().is_terminal() => {
                return Err("there are no keys: give --keys FILE, or pipe them in".into());
            }
            Some(path) if path != Path::new("-") => {
                (path.display().to_string(), File::open(path).and_then(limits::read_keys))
            }
            _ => ("stdin".to_owned(), limits::read_keys(io::stdin())),
        };
        let bytes = bytes.map_err(|error| format!("{name}: {error}"))?;
        Ok((name, bytes))
    }
}

/// Rounds a percentage, so that JSON and CSV show the same number as the table.
fn two_decimals(percent: f64) -> Option<f64> {
    format!("{percent:.2}").parse().ok()
}

fn pool_fields(replay: &Replay) -> Fields {
    let (mut fields, seen) = (fields_of!(replay => pool_size, found), replay.accesses);
    fields.extend(fields_of!(seen => leaf_hits, leaf_reads, internal_hits, internal_reads));
    fields.push(("hit_ratio", two_decimals(seen.hit_ratio()).into()));
    fields.push(("leaf_hit_ratio", two_decimals(seen.leaf_hit_ratio()).into()));
    fields
}

impl Figures for Lookups {
    const NAMES: &[&str] = &[
        "keys",
        "pool_size",
        "found",
        "leaf_hits",
        "leaf_reads",
        "internal_hits",
        "internal_reads",
        "hit_ratio",
        "leaf_hit_ratio",
    ];

    fn fields(&self) -> Fields {
        let pools = self.pools.iter().map(|replay| Value::from_iter(pool_fields(replay)));
        vec![("keys", self.keys.into()), ("pools", pools.collect())]
    }

    fn csv_lines(&self) -> Vec<Fields> {
        self.pools.iter().map(pool_fields).collect()
    }

    fn table(report: &Report<Self>, out: &mut dyn Write) -> io::Result<()> {
        for row in &report.rows {
            table::heading(report, row, out)?;
            let Some(Self { keys, pools, .. }) = &row.figures else { continue };
            let (keys, found) = (count(*keys, "key"), pools.first().map_or(0, |it| it.found));
            writeln!(out, "  {keys}, {found} found; the index size is {}", human(row.size))?;
            grid(pools).write(out)?;
        }
        Ok(())
    }
}

fn grid(pools: &[Replay]) -> Grid {
    let titles = ["pool", "hit ratio", "leaf hit ratio", "leaf hits", "leaf reads"];
    let columns = titles.map(|title| (title.to_owned(), true, false));
    let optional = ["internal hits", "internal reads"].map(|title| (title.to_owned(), true, true));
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
