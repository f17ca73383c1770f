//! How `index` shows its figures.

use btree_stats::IndexStats;

use crate::output::{Column, Fields, Figures, Section, Total, fields_of};

impl Figures for IndexStats {
    const NAMES: &[&str] = &[
        "version",
        "tree_level",
        "index_size",
        "root_block_no",
        "internal_pages",
        "leaf_pages",
        "empty_pages",
        "deleted_pages",
        "avg_leaf_density",
        "leaf_fragmentation",
        "zero_pages",
        "bucket_pages",
        "overflow_pages",
        "bitmap_pages",
        "unused_pages",
        "live_items",
        "dead_items",
        "free_percent",
        "pending_pages",
        "pending_tuples",
    ];

    const TOTALS: &[(&str, Total)] = &[
        ("index_size", Total::Sum),
        ("internal_pages", Total::Sum),
        ("leaf_pages", Total::Sum),
        ("empty_pages", Total::Sum),
        ("deleted_pages", Total::Sum),
        ("avg_leaf_density", Total::MeanBy(&["leaf_pages"])),
        ("leaf_fragmentation", Total::MeanBy(&["leaf_pages"])),
        ("zero_pages", Total::Sum),
        ("bucket_pages", Total::Sum),
        ("overflow_pages", Total::Sum),
        ("bitmap_pages", Total::Sum),
        ("unused_pages", Total::Sum),
        ("live_items", Total::Sum),
        ("dead_items", Total::Sum),
        ("free_percent", Total::MeanBy(&["bucket_pages", "overflow_pages", "unused_pages"])),
        ("pending_pages", Total::Sum),
        ("pending_tuples", Total::Sum),
    ];

    const SECTIONS: &[Section] = &[
        Section {
            title: "B-tree",
            having: "leaf_pages",
            columns: &[
                Column::bytes("size", "size"),
                Column::number("level", "tree_level").optional(),
                Column::number("internal", "internal_pages").optional(),
                Column::number("leaves", "leaf_pages"),
                Column::number("empty", "empty_pages").optional(),
                Column::number("deleted", "deleted_pages"),
                Column::percent("density", "avg_leaf_density"),
                Column::percent("fragmented", "leaf_fragmentation"),
            ],
        },
        Section {
            title: "Hash",
            having: "bucket_pages",
            columns: &[
                Column::bytes("size", "size"),
                Column::number("buckets", "bucket_pages"),
                Column::number("overflow", "overflow_pages"),
                Column::number("unused", "unused_pages").optional(),
                Column::number("live", "live_items"),
                Column::number("dead", "dead_items").optional(),
                Column::percent("free", "free_percent"),
            ],
        },
        Section {
            title: "GIN",
            having: "pending_pages",
            columns: &[
                Column::bytes("size", "size"),
                Column::number("pending pages", "pending_pages"),
                Column::number("pending tuples", "pending_tuples"),
            ],
        },
    ];

    fn fields(&self) -> Fields {
        match self {
            Self::Btree(stats) => fields_of!(stats =>
                version, tree_level, index_size, root_block_no, internal_pages, leaf_pages,
                empty_pages, deleted_pages, avg_leaf_density, leaf_fragmentation, zero_pages
            ),
            Self::Hash(stats) => fields_of!(stats =>
                version, bucket_pages, overflow_pages, bitmap_pages, unused_pages, live_items,
                dead_items, free_percent, zero_pages
            ),
            Self::Gin(stats) => fields_of!(stats => version, pending_pages, pending_tuples),
            _ => Fields::new(),
        }
    }
}
