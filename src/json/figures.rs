//! The fields of each job's figures.

use btree_stats::{IndexItem, IndexPage, IndexStats, PageItems};
use heapscan::TableStats;
use pagefile::{BlockNumber, two_decimals};
use serde_json::{Value, json};

use super::{Fields, Figures, fields_of, names};
use crate::{
    Advice, AdviceTotals, CollationImpact, CollationVerdict, DecodedPage, Estimates, HeapItem,
    IndexGain, IndexTotals, Lookups, PageBody, Prewarmed, Replay, Scanned, Verified,
};

/// Implements [`Figures`] for a struct of counters, whose totals are their sums.
macro_rules! counters {
    ($figures:ty => $($field:ident),+) => {
        impl Figures for $figures {
            const COLUMNS: &[&str] = &names!($($field)+);

            fn totals(all: &[&Self]) -> Fields {
                let sum = |field: fn(&Self) -> u64| all.iter().map(|it| field(it)).sum::<u64>();
                vec![$((stringify!($field), sum(|it| it.$field.into()).into())),+]
            }

            fn fields(&self) -> Fields {
                fields_of!(self => $($field),+)
            }
        }
    };
}

counters!(Estimates =>
    sampled_blocks, estimated_live_rows, estimated_dead_rows, estimated_unknown_rows
);
counters!(Verified => forks, blocks, zero_pages, doubts);
counters!(Prewarmed => blocks);

/// Makes [`Fields`] from fields of an on-disk layout, without `$prefix` in their names.
macro_rules! stored_fields {
    ($from:expr, $prefix:literal => $($field:ident),+) => {
        vec![$((stringify!($field).trim_start_matches($prefix), $from.$field.get().into())),+]
    };
}

/// [`Job::list`](crate::Job::list) has no figures.
impl Figures for () {
    fn fields(&self) -> Fields {
        Fields::new()
    }
}

impl Figures for CollationImpact {
    const COLUMNS: &[&str] = &names!(collations verdict duplicate_rows duplicates);

    fn totals(all: &[&Self]) -> Fields {
        use CollationVerdict::{NotChecked, Rebuild, Unchanged};
        let count = |verdict| all.iter().filter(|it| it.verdict == verdict).count();
        [Unchanged, Rebuild, NotChecked].map(|it| (it.name(), count(it).into())).into()
    }

    fn reason(&self) -> Option<&str> {
        Some(&self.reason)
    }

    fn fields(&self) -> Fields {
        let collations = self.collations.iter().map(|(it, current_version)| {
            json!({
                "name": it.name,
                "provider": it.provider.to_string(),
                "locale": it.locale,
                "recorded_version": it.version,
                "current_version": current_version,
            })
        });
        let pairs =
            self.duplicates.examples.iter().map(|rows| json!(rows.map(|it| it.to_string())));
        vec![
            ("collations", collations.collect()),
            ("verdict", self.verdict.name().into()),
            ("duplicate_rows", self.duplicates.count.into()),
            ("duplicates", pairs.collect()),
        ]
    }
}

impl Figures for IndexStats {
    const COLUMNS: &[&str] = &names!(
        version tree_level index_size root_block_no internal_pages leaf_pages empty_pages
        deleted_pages avg_leaf_density leaf_fragmentation zero_pages bucket_pages overflow_pages
        bitmap_pages unused_pages live_items dead_items free_percent pending_pages pending_tuples
    );

    fn totals(all: &[&Self]) -> Fields {
        let IndexTotals { btree, hash, gin, .. } = IndexTotals::of(all.iter().copied());
        // B-trees and hash indexes share this field.
        let zero_pages =
            btree.map(|it| it.zero_pages).into_iter().chain(hash.map(|it| it.zero_pages));
        let parts = [
btree.map(|it| fields_of!(it =>
                index_size, internal_pages, leaf_pages, empty_pages, deleted_pages,
                avg_leaf_density, leaf_fragmentation
            )),
zero_pages.reduce(|a, b| a + b).map(|sum| vec![("zero_pages", sum.into())]),
hash.map(|it| fields_of!(it =>
                bucket_pages, overflow_pages, bitmap_pages, unused_pages, live_items, dead_items,
                free_percent
            )),
gin.map(|it| fields_of!(it => pending_pages, pending_tuples)),
];
        parts.into_iter().flatten().flatten().collect()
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

impl Figures for TableStats {
    const COLUMNS: &[&str] = &names!(
        table_len tuple_count tuple_len tuple_percent dead_tuple_count dead_tuple_len
        dead_tuple_percent free_space free_percent dead_line_pointers zero_pages unknown_rows
    );

    fn totals(all: &[&Self]) -> Fields {
        table_fields(&all.iter().copied().sum())
    }

    fn fields(&self) -> Fields {
        let mut fields = table_fields(self);
        fields.push(("unknown_rows", self.unknown.total().into()));
        fields
    }
}

fn table_fields(stats: &TableStats) -> Fields {
    fields_of!(stats =>
        table_len, tuple_count, tuple_len, tuple_percent, dead_tuple_count, dead_tuple_len,
        dead_tuple_percent, free_space, free_percent, dead_line_pointers, zero_pages
    )
}

impl Figures for Advice {
    const COLUMNS: &[&str] = &names!(
        rebuilt_size reclaimable_bytes reclaimable_percent approximate cause action sql
        recommended_bytes grows_back size_with_toast dead_bytes_with_toast free_bytes_with_toast
        size_change reclaimable_change version tree_level index_size root_block_no internal_pages
        leaf_pages empty_pages deleted_pages avg_leaf_density leaf_fragmentation zero_pages
        bucket_pages overflow_pages bitmap_pages unused_pages live_items dead_items free_percent
        pending_pages pending_tuples table_len tuple_count tuple_len tuple_percent dead_tuple_count
        dead_tuple_len dead_tuple_percent free_space dead_line_pointers unknown_rows rewritten_size
        rewrite_reclaimable_bytes duplicate_of rewritten_size_with_toast rewrite_recommended_bytes
        rewrite_other_index_bytes rewrite_sql rewrite_approximate withheld withheld_note
    );

    fn totals(all: &[&Self]) -> Fields {
        let totals = AdviceTotals::of(all.iter().copied());
        let mut fields = fields_of!(totals => rebuilt_size, reclaimable_bytes, recommended_bytes);
        fields.extend([
            ("size_with_toast", totals.with_toast.size.into()),
            ("dead_bytes_with_toast", totals.with_toast.dead_bytes.into()),
            ("free_bytes_with_toast", totals.with_toast.free_bytes.into()),
        ]);
        fields.extend(fields_of!(totals =>
            rewritten_size, rewrite_reclaimable_bytes, rewrite_recommended_bytes,
            rewrite_other_index_bytes));
        fields
    }

    fn fields(&self) -> Fields {
        let Self { action, index, table, with_toast, statements, change, .. } = self;
        let (index, rewrite) = (index.as_ref(), self.rewrite.as_ref());
        // A job may run every `sql` unattended, so it never has a rewrite, which locks its table.
        let sql = Vec::from_iter(statements.iter().map(|it| it.sql.as_str())).join(" ");
        let note = self.why_withheld().map(|why| format!("{why}; run pgscan verify --deep"));
        let new_size = rewrite.and_then(|it| it.rewritten_size_with_toast);
        let rewrite_sql = rewrite.and_then(|it| Some(it.statement.as_ref()?.sql.as_str()));
        let mut fields = vec![
            ("rebuilt_size", index.map(|it| it.rebuilt_size).into()),
            ("reclaimable_bytes", index.map(|it| it.reclaimable_bytes).into()),
            ("reclaimable_percent", index.map(|it| it.reclaimable_percent).into()),
            ("approximate", index.is_some_and(|it| it.approximate).into()),
            ("cause", index.and_then(|it| it.cause).map(|cause| cause.to_string()).into()),
            ("action", action.to_string().into()),
            ("sql", Some(sql).filter(|it| !it.is_empty()).into()),
            ("recommended_bytes", index.map(IndexGain::recommended_bytes).into()),
            ("grows_back", index.is_some_and(|it| it.grows_back).into()),
            ("size_with_toast", with_toast.map(|it| it.size).into()),
            ("dead_bytes_with_toast", with_toast.map(|it| it.dead_bytes).into()),
            ("free_bytes_with_toast", with_toast.map(|it| it.free_bytes).into()),
            ("size_change", change.map(|it| it.size).into()),
            ("reclaimable_change", change.and_then(|it| it.reclaimable_bytes).into()),
        ];
        fields.extend(index.iter().flat_map(|index| index.stats.fields()));
        fields.extend(table.iter().flat_map(TableStats::fields));
        fields.extend([
            ("rewritten_size", rewrite.map(|it| it.rewritten_size).into()),
            ("rewrite_reclaimable_bytes", rewrite.map(|it| it.reclaimable_bytes).into()),
            ("duplicate_of", self.duplicate_of.as_ref().map(|it| it.qualified_name()).into()),
            ("rewritten_size_with_toast", new_size.into()),
            ("rewrite_recommended_bytes", rewrite.map(|it| it.recommended_bytes).into()),
            ("rewrite_other_index_bytes", rewrite.map(|it| it.other_index_bytes).into()),
            ("rewrite_sql", rewrite_sql.into()),
            ("rewrite_approximate", rewrite.map(|it| it.approximate).into()),
            ("withheld", self.withheld.map(|it| it.name()).into()),
            ("withheld_note", note.into()),
        ]);
        fields
    }
}

impl Figures for Scanned {
    const COLUMNS: &[&str] = &names!(
        rows table_hits table_reads leaf_hits leaf_reads internal_hits internal_reads unknown_rows
    );

    fn fields(&self) -> Fields {
        let mut fields = fields_of!(self => rows, table_hits, table_reads);
        if let Some(index) = self.index {
            fields
                .extend(fields_of!(index => leaf_hits, leaf_reads, internal_hits, internal_reads));
        }
        fields.extend(fields_of!(self => unknown_rows));
        fields
    }
}

impl Figures for Lookups {
    const COLUMNS: &[&str] = &names!(
        keys pool_size found leaf_hits leaf_reads internal_hits internal_reads hit_ratio
        leaf_hit_ratio
    );

    fn fields(&self) -> Fields {
        let pools = self.pools.iter().map(|replay| Value::from_iter(pool_fields(replay)));
        vec![("keys", self.keys.into()), ("pools", pools.collect())]
    }

    fn lines(&self) -> Vec<Fields> {
        self.pools.iter().map(pool_fields).collect()
    }
}

fn pool_fields(replay: &Replay) -> Fields {
    let (mut fields, seen) = (fields_of!(replay => pool_size, found), replay.accesses);
    fields.extend(fields_of!(seen => leaf_hits, leaf_reads, internal_hits, internal_reads));
    fields.push(("hit_ratio", two_decimals(seen.hit_ratio()).into()));
    fields.push(("leaf_hit_ratio", two_decimals(seen.leaf_hit_ratio()).into()));
    fields
}

/// The fields are grouped under the names of pageinspect's functions, because some of those
/// functions have columns with the same name.
impl Figures for DecodedPage {
    const COLUMNS: &[&str] = &names!(
        block page_header bt_metap bt_page_stats hash_metapage_info hash_page_stats pgstatginindex
        items
    );

    fn fields(&self) -> Fields {
        let header = &self.header;
        // The server shows the checksum as a smallint.
        let mut columns = vec![
            ("lsn", json!(header.lsn.to_string())),
            ("checksum", json!(header.checksum as i16)),
        ];
        columns.extend(
            fields_of!(header => flags, lower, upper, special, pagesize, version, prune_xid),
        );
        let mut fields =
            vec![("block", json!(self.block)), ("page_header", Value::from_iter(columns))];
        match &self.body {
            Some(PageBody::Heap(items)) => {
                fields.push(("items", items.iter().map(heap_item).collect()))
            }
            Some(PageBody::Index(page)) => fields.extend(index_page(self.block, page)),
            _ => {}
        }
        fields
    }
}

fn heap_item(item: &HeapItem) -> Value {
    let mut fields = fields_of!(item => lp, lp_off);
    fields.push(("lp_flags", json!(item.lp_flags as u8)));
    fields.extend(fields_of!(item => lp_len, t_xmin, t_xmax));
    fields.push(("t_ctid", json!(item.t_ctid.map(|tid| tid.to_string()))));
    fields.extend(fields_of!(item => t_infomask2, t_infomask, visible));
    Value::from_iter(fields)
}

fn index_item(item: &IndexItem) -> Value {
    let data: Vec<_> = item.data.iter().map(|byte| format!("{byte:02x}")).collect();
    let mut fields =
        vec![("itemoffset", json!(item.itemoffset)), ("ctid", json!(item.ctid.to_string()))];
    fields.extend(fields_of!(item => itemlen, nulls, vars, dead));
    fields.push(("data", json!(data.join(" "))));
    Value::from_iter(fields)
}

fn index_page(block: BlockNumber, page: &IndexPage) -> Fields {
    let with_items = |function, columns: Fields, items: &PageItems| {
        vec![
            (function, Value::from_iter(columns)),
            ("items", items.items.iter().map(index_item).collect()),
        ]
    };
    let (function, columns) = match page {
        IndexPage::Btree { kind, links, items, .. } => {
            let mut columns = vec![("blkno", json!(block)), ("type", json!(kind))];
            columns.extend(
                fields_of!(items => live_items, dead_items, avg_item_size, page_size, free_size),
            );
            columns
                .extend(stored_fields!(links, "" => btpo_prev, btpo_next, btpo_level, btpo_flags));
            return with_items("bt_page_stats", columns, items);
        }
        IndexPage::Hash { links, items, .. } => {
            let mut columns = fields_of!(items => live_items, dead_items, page_size, free_size);
            columns.extend(stored_fields!(links, "" =>
                hasho_prevblkno, hasho_nextblkno, hasho_bucket, hasho_flag, hasho_page_id
            ));
            return with_items("hash_page_stats", columns, items);
        }
        IndexPage::BtreeMeta(meta) => (
            "bt_metap",
            fields_of!(meta =>
                magic, version, root, level, fastroot, fastlevel, last_cleanup_num_delpages,
                last_cleanup_num_tuples, allequalimage
            ),
        ),
        IndexPage::HashMeta(meta) => (
            "hash_metapage_info",
            stored_fields!(meta, "hashm_" =>
                hashm_magic, hashm_version, hashm_ntuples, hashm_ffactor, hashm_bsize,
                hashm_maxbucket, hashm_ovflpoint, hashm_firstfree, hashm_nmaps
            ),
        ),
        IndexPage::GinMeta(meta) => {
            ("pgstatginindex", fields_of!(meta => version, pending_pages, pending_tuples))
        }
        _ => return Fields::new(),
    };
    vec![(function, Value::from_iter(columns))]
}
