//! `table`.

use std::num::NonZeroU64;

use clap::Args;
use heapscan::{SampleOptions, TableStats};

use crate::args::Relations;
use crate::exit::Outcome;
use crate::output::{Column, Fields, Figures, Section, Total, fields_of};
use crate::run::Run;

#[derive(Args)]
pub struct TableArgs {
    #[command(flatten)]
    relations: Relations,

    /// Only estimate the rows, from as many blocks as ANALYZE reads for this many (it takes 30000)
    #[arg(long, value_name = "ROWS")]
    sample: Option<NonZeroU64>,

    /// Take another sample; the same seed gives the same one [default: 0]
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
    ];

    const TOTALS: &[(&str, Total)] = &[
        ("table_len", Total::Sum),
        ("tuple_count", Total::Sum),
        ("tuple_len", Total::Sum),
        ("tuple_percent", Total::Share("tuple_len", "table_len")),
        ("dead_tuple_count", Total::Sum),
        ("dead_tuple_len", Total::Sum),
        ("dead_tuple_percent", Total::Share("dead_tuple_len", "table_len")),
        ("free_space", Total::Sum),
        ("free_percent", Total::Share("free_space", "table_len")),
        ("dead_line_pointers", Total::Sum),
        ("zero_pages", Total::Sum),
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

    fn fields(&self) -> Fields {
        fields_of!(self =>
            table_len, tuple_count, tuple_len, tuple_percent, dead_tuple_count, dead_tuple_len,
            dead_tuple_percent, free_space, free_percent, dead_line_pointers, zero_pages
        )
    }
}
