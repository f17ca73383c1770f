//! The commands that print a table of many relations: `index`, `table`, `list` and `prewarm`.

use std::io::{self, Write};
use std::num::NonZeroU64;

use btree_stats::IndexStats;
use clap::Args;
use heapscan::{SampleOptions, TableStats};
use pgscan::{Estimates, Prewarmed, Report};

use crate::args::Relations;
use crate::args::Runner;
use crate::output::{self, Section, Tabular, TextColumn};
use crate::process::Outcome;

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
        let run = Runner::of(&self.relations);
        let Some(rows) = self.sample else { return run.show(|job| job.table()) };
        let options = SampleOptions::new(rows.get()).seed(self.seed.unwrap_or(0));
        run.random_access().show(|job| job.sample(&options))
    }
}

pub fn prewarm(args: &Relations) -> Outcome {
    if args.common.io.direct {
        return Err(
            "--direct bypasses the kernel's page cache, so prewarm would load nothing".into()
        );
    }
    Runner::of(args).random_access().show(|job| job.prewarm())
}

impl Tabular for IndexStats {
    const SECTIONS: &[Section] = &[
        Section {
            title: "B-tree",
            having: "leaf_pages",
            columns: &[
                TextColumn::bytes("size", "size"),
                TextColumn::number("level", "tree_level").optional(),
                TextColumn::number("internal", "internal_pages").optional(),
                TextColumn::number("leaves", "leaf_pages"),
                TextColumn::number("empty", "empty_pages").optional(),
                TextColumn::number("deleted", "deleted_pages"),
                TextColumn::percent("density", "avg_leaf_density"),
                TextColumn::percent("fragmented", "leaf_fragmentation"),
            ],
        },
        Section {
            title: "Hash",
            having: "bucket_pages",
            columns: &[
                TextColumn::bytes("size", "size"),
                TextColumn::number("buckets", "bucket_pages"),
                TextColumn::number("overflow", "overflow_pages"),
                TextColumn::number("unused", "unused_pages").optional(),
                TextColumn::number("live", "live_items"),
                TextColumn::number("dead", "dead_items").optional(),
                TextColumn::percent("free", "free_percent"),
            ],
        },
        Section {
            title: "GIN",
            having: "pending_pages",
            columns: &[
                TextColumn::bytes("size", "size"),
                TextColumn::number("pending pages", "pending_pages"),
                TextColumn::number("pending tuples", "pending_tuples"),
            ],
        },
    ];
}

impl Tabular for TableStats {
    const SECTIONS: &[Section] = &[Section {
        title: "Table",
        having: "table_len",
        columns: &[
            TextColumn::bytes("size", "size"),
            TextColumn::number("rows", "tuple_count"),
            TextColumn::percent("live", "tuple_percent").optional(),
            TextColumn::number("dead rows", "dead_tuple_count"),
            TextColumn::percent("dead", "dead_tuple_percent"),
            TextColumn::number("dead pointers", "dead_line_pointers").optional(),
            TextColumn::percent("free", "free_percent"),
            TextColumn::number("zero pages", "zero_pages").optional(),
        ],
    }];
}

impl Tabular for Estimates {
    const SECTIONS: &[Section] = &[Section {
        title: "Table",
        having: "sampled_blocks",
        columns: &[
            TextColumn::bytes("size", "size"),
            TextColumn::number("sampled blocks", "sampled_blocks").optional(),
            TextColumn::number("estimated rows", "estimated_live_rows"),
            TextColumn::number("dead rows", "estimated_dead_rows"),
        ],
    }];
}

impl Tabular for () {
    const SECTIONS: &[Section] = &[Section {
        title: "Relation",
        having: "size",
        columns: &[
            TextColumn::text("kind", "kind"),
            TextColumn::text("method", "access_method").optional(),
            TextColumn::bytes("size", "size"),
            TextColumn::text("file", "path").optional(),
        ],
    }];

    fn table(report: &Report<Self>, out: &mut dyn Write) -> io::Result<()> {
        output::table::sections(report, out)
    }
}

impl Tabular for Prewarmed {
    const SECTIONS: &[Section] = &[Section {
        title: "Loaded",
        having: "blocks",
        columns: &[TextColumn::bytes("size", "size"), TextColumn::number("blocks", "blocks")],
    }];
}
