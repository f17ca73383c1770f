//! How `table --sample` shows its figures.

use pgscan::Estimates;

use crate::output::{Column, Fields, Figures, Section, fields_of, sums_of};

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
        sums_of!(all => sampled_blocks, estimated_live_rows, estimated_dead_rows, estimated_unknown_rows)
    }

    fn fields(&self) -> Fields {
        fields_of!(self => sampled_blocks, estimated_live_rows, estimated_dead_rows, estimated_unknown_rows)
    }
}
