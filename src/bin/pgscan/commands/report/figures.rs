//! Accessors for the advice in a row, and its fields in JSON and CSV.

use btree_stats::IndexStats;
use datadir::Entry;
use heapscan::TableStats;
use pgscan::{Action, Advice, AdviceTotals, IndexGain, Row, StatementKind, Status, TableGain};
use serde_json::Value;

use crate::output::{Fields, Figures, fields_of};

pub fn action(row: &Row<Advice>) -> Action {
    row.figures.as_ref().map_or(Action::None, |advice| advice.action)
}

pub fn index_estimate(row: &Row<Advice>) -> Option<&IndexGain> {
    row.figures.as_ref()?.index.as_ref()
}

pub fn table_estimate(row: &Row<Advice>) -> Option<&TableGain> {
    row.figures.as_ref()?.rewrite.as_ref()
}

pub fn is_invalid(row: &Row<Advice>) -> bool {
    action(row) == Action::Review
}

pub fn is_damaged(row: &Row<Advice>) -> bool {
    matches!(row.status, Status::Damaged(_))
}

pub fn duplicate_of(row: &Row<Advice>) -> Option<&Entry> {
    row.figures.as_ref()?.duplicate_of.as_deref()
}

/// The fields that were added after release 0.1.0. They come last, so that no CSV column moves.
const LATER_NAMES: [&str; 8] = [
    "rewritten_size",
    "rewrite_reclaimable_bytes",
    "duplicate_of",
    "rewritten_size_with_toast",
    "rewrite_recommended_bytes",
    "rewrite_other_index_bytes",
    "rewrite_sql",
    "rewrite_approximate",
];

/// The fields that come before the statistics of an index or a table.
const LEADING_NAMES: [&str; 14] = [
    "rebuilt_size",
    "reclaimable_bytes",
    "reclaimable_percent",
    "approximate",
    "cause",
    "action",
    "sql",
    "recommended_bytes",
    "grows_back",
    "size_with_toast",
    "dead_bytes_with_toast",
    "free_bytes_with_toast",
    "size_change",
    "reclaimable_change",
];

impl Figures for Advice {
    fn names() -> Vec<&'static str> {
        let of_tables = TableStats::NAMES.iter().filter(|name| !IndexStats::NAMES.contains(name));
        LEADING_NAMES
            .iter()
            .chain(IndexStats::NAMES)
            .chain(of_tables)
            .chain(&LATER_NAMES)
            .copied()
            .collect()
    }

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
        let Advice { action, index, table, with_toast, statements, change, .. } = self;
        let (index, rewrite) = (index.as_ref(), self.rewrite.as_ref());
        // Scripts can rely on `sql` being null if the action is `none`, as it is for an index that
        // is only redundant.
        let for_action = statements.iter().filter(|it| it.kind != StatementKind::DropRedundant);
        let sql = Vec::from_iter(for_action.map(|it| it.sql.as_str())).join(" ");
        let leading: [Value; LEADING_NAMES.len()] = [
            index.map(|it| it.rebuilt_size).into(),
            index.map(|it| it.reclaimable_bytes).into(),
            index.map(|it| it.reclaimable_percent).into(),
            index.is_some_and(|it| it.approximate).into(),
            index.and_then(|it| it.cause).map(|cause| cause.to_string()).into(),
            action.to_string().into(),
            Some(sql).filter(|it| !it.is_empty()).into(),
            index.map(IndexGain::recommended_bytes).into(),
            index.is_some_and(|it| it.grows_back).into(),
            with_toast.map(|it| it.size).into(),
            with_toast.map(|it| it.dead_bytes).into(),
            with_toast.map(|it| it.free_bytes).into(),
            change.map(|it| it.size).into(),
            change.and_then(|it| it.reclaimable_bytes).into(),
        ];
        let mut fields: Fields = LEADING_NAMES.into_iter().zip(leading).collect();
        fields.extend(index.iter().flat_map(|index| index.stats.fields()));
        fields.extend(table.iter().flat_map(TableStats::fields));
        let later: [Value; LATER_NAMES.len()] = [
            rewrite.map(|it| it.rewritten_size).into(),
            rewrite.map(|it| it.reclaimable_bytes).into(),
            self.duplicate_of.as_ref().map(|it| it.qualified_name()).into(),
            rewrite.and_then(|it| it.rewritten_size_with_toast).into(),
            rewrite.map(|it| it.recommended_bytes).into(),
            rewrite.map(|it| it.other_index_bytes).into(),
            rewrite.and_then(|it| Some(it.statement.as_ref()?.sql.as_str())).into(),
            rewrite.map(|it| it.approximate).into(),
        ];
        fields.extend(LATER_NAMES.into_iter().zip(later));
        fields
    }
}
