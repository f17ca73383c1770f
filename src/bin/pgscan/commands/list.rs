//! The output of the `list` command.

use std::io::{self, Write};

use pgscan::Report;

use crate::output::{self, Column, Fields, Figures, Section};

impl Figures for () {
    const SECTIONS: &[Section] = &[Section {
        title: "Relation",
        having: "size",
        columns: &[
            Column::text("kind", "kind"),
            Column::text("method", "access_method").optional(),
            Column::bytes("size", "size"),
            Column::text("file", "path").optional(),
        ],
    }];

    fn fields(&self) -> Fields {
        Fields::new()
    }

    fn table(report: &Report<Self>, out: &mut dyn Write) -> io::Result<()> {
        output::table::sections(report, out)
    }
}
