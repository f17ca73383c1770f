//! The `prewarm` command.

use pgscan::Prewarmed;

use crate::args::Relations;
use crate::exit::Outcome;
use crate::output::{Column, Fields, Figures, Section, fields_of, sums_of};
use crate::run::Run;

pub fn run(args: &Relations) -> Outcome {
    if args.common.io.direct {
        return Err(
            "--direct bypasses the kernel's page cache, so prewarm would load nothing".into()
        );
    }
    Run::of(args).random_access().show(|job| job.prewarm())
}

impl Figures for Prewarmed {
    const NAMES: &[&str] = &["blocks"];
    const SECTIONS: &[Section] = &[Section {
        title: "Loaded",
        having: "blocks",
        columns: &[Column::bytes("size", "size"), Column::number("blocks", "blocks")],
    }];

    fn totals(all: &[&Self]) -> Fields {
        sums_of!(all => blocks)
    }

    fn fields(&self) -> Fields {
        fields_of!(self => blocks)
    }
}
