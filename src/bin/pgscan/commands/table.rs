//! The `table` command, and its output with and without `--sample`.

use std::num::NonZeroU64;

use clap::Args;
use heapscan::{SampleOptions, TableStats};
use pgscan::Estimates;

use crate::args::Relations;
use crate::exit::Outcome;
use crate::output::{Column, Fields, Figures, Section, fields_of, sums_of};
use crate::run::Run;

#[derive(Args)]
pub struct TableArgs {
    #[command(flatten)]
    relations: Relations,

    /// Estimate the row counts from N random blocks, instead of reading the whole table. ANALYZE
    /// normally reads 30000
    #[arg(long, value_name = "N")]
    sample: Option<NonZeroU64>,

    /// The seed of the random sample; the same seed gives the same sample [default: 0]
    #[arg(long, value_name = "N", requires = "sample")]
    seed: Option<u64>,
}

impl TableArgs {
    pub fn run(&self) -> Outcome {
        let run = Run::of(&self.relations);
        let Some(rows) = self.sample else { return run.show(|job| job.table()) };
        let options = SampleOptions::new(rows.get()).seed(self.seed.unwrap_or(0));
        run.random_access().show(|job| job.sample(&options))
    }
}

impl Figures for TableStats {
    const NAMES: &[&str] = &[
        "table_len",
        "tuple_count",
        "tuple_len",
        "tuple_percent",
        "dead_tuple_count",
        "dead_tuple_len",
        "dead_tuple_percent",
        "free_space",
        "free_percent",
        "dead_line_pointers",
        "zero_pages",
        "unknown_rows",
    ];

    const SECTIONS: &[Section] = &[Section {
        title: "Table",
        having: "table_len",
        columns: &[
            Column::bytes("size", "size"),
            Column::number("rows", "tuple_count"),
            Column::percent("live", "tuple_percent").optional(),
            Column::number("dead rows", "dead_tuple_count"),
            Column::percent("dead", "dead_tuple_percent"),
            Column::number("dead pointers", "dead_line_pointers").optional(),
            Column::percent("free", "free_percent"),
            Column::number("zero pages", "zero_pages").optional(),
        ],
    }];

    fn totals(all: &[&Self]) -> Fields {
        let totals: Self = all.iter().copied().sum();
        fields_of!(totals =>
            table_len, tuple_count, tuple_len, tuple_percent, dead_tuple_count, dead_tuple_len,
            dead_tuple_percent, free_space, free_percent, dead_line_pointers, zero_pages
        )
    }

    fn fields(&self) -> Fields {
        let mut fields = fields_of!(self =>
            table_len, tuple_count, tuple_len, tuple_percent, dead_tuple_count, dead_tuple_len,
            dead_tuple_percent, free_space, free_percent, dead_line_pointers, zero_pages
        );
        fields.push(("unknown_rows", self.unknown.total().into()));
        fields
    }
}

impl Figures for Estimates {
    const NAMES: &[&str] =
        &["sampled_blocks", "estimated_live_rows", "estimated_dead_rows", "estimated_unknown_rows"];

    const SECTIONS: &[Section] = &[Section {
        title: "Table",
        having: "sampled_blocks",
        columns: &[
            Column::bytes("size", "size"),
            Column::number("sampled blocks", "sampled_blocks").optional(),
            Column::number("estimated rows", "estimated_live_rows"),
            Column::number("dead rows", "estimated_dead_rows"),
        ],
    }];

    fn totals(all: &[&Self]) -> Fields {
        sums_of!(all =>
            sampled_blocks, estimated_live_rows, estimated_dead_rows, estimated_unknown_rows
        )
    }

    fn fields(&self) -> Fields {
        fields_of!(self =>
            sampled_blocks, estimated_live_rows, estimated_dead_rows, estimated_unknown_rows
        )
    }
}
