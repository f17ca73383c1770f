//! `table`'s arguments, and how it shows a sample.

use std::num::NonZeroU64;

use clap::Args;
use heapscan::SampleOptions;
use pgscan::Estimates;

use super::Relations;
use crate::Failure;
use crate::output::{Column, Fields, Figures, Section, Total, fields_of};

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
    pub fn run(&self) -> Result<u8, Failure> {
        let Some(rows) = self.sample else { return self.relations.show(|job| job.table()) };
        let options = SampleOptions::new(rows.get()).seed(self.seed.unwrap_or(0));
        self.relations.show_at_random(|job| job.sample(&options))
    }
}

impl Figures for Estimates {
    const NAMES: &[&str] = &["sampled_blocks", "estimated_live_rows", "estimated_dead_rows"];

    const TOTALS: &[(&str, Total)] = &[
        ("sampled_blocks", Total::Sum),
        ("estimated_live_rows", Total::Sum),
        ("estimated_dead_rows", Total::Sum),
    ];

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

    fn fields(&self) -> Fields {
        fields_of!(self => sampled_blocks, estimated_live_rows, estimated_dead_rows)
    }
}
