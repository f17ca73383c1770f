//! How `list` and `prewarm` show their relations.

use std::io::{self, Write};

use pgscan::{Prewarmed, Report};

use crate::output::{self, Column, Fields, Figures, Section, Total, fields_of};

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

impl Figures for Prewarmed {
    const NAMES: &[&str] = &["blocks"];
    const TOTALS: &[(&str, Total)] = &[("blocks", Total::Sum)];
    const SECTIONS: &[Section] = &[Section {
        title: "Loaded",
        having: "blocks",
        columns: &[Column::bytes("size", "size"), Column::number("blocks", "blocks")],
    }];

    fn fields(&self) -> Fields {
        fields_of!(self => blocks)
    }
}
