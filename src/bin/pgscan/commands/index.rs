//! The output of the `index` command.

use btree_stats::IndexStats;
use pgscan::IndexTotals;

use crate::output::{Column, Fields, Figures, Section, fields_of};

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

    fn totals(all: &[&Self]) -> Fields {
        let IndexTotals { btree, hash, gin, .. } = IndexTotals::of(all.iter().copied());
        let mut fields = Fields::new();
        if let Some(btree) = btree {
            fields.extend(fields_of!(btree =>
                index_size, internal_pages, leaf_pages, empty_pages, deleted_pages,
                avg_leaf_density, leaf_fragmentation
            ));
        }
        // B-trees and hash indexes share this field.
        let zero_pages =
            btree.map(|it| it.zero_pages).into_iter().chain(hash.map(|it| it.zero_pages));
        fields.extend(zero_pages.reduce(|a, b| a + b).map(|sum| ("zero_pages", sum.into())));
        if let Some(hash) = hash {
            fields.extend(fields_of!(hash =>
                bucket_pages, overflow_pages, bitmap_pages, unused_pages, live_items, dead_items,
                free_percent
            ));
        }
        fields.extend(
            gin.into_iter().flat_map(|gin| fields_of!(gin => pending_pages, pending_tuples)),
        );
        fields
    }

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
