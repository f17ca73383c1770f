//! A relation's fields in JSON and CSV.

use btree_stats::IndexStats;
use heapscan::TableStats;
use pgscan::{Action, Advice, AdviceTotals, IndexGain, Report, Row};
use serde_json::Value;

use super::baseline::Baseline;
use super::sql;
use crate::output::{Fields, Figures, fields_of};

/// The advice on a relation, and what the command adds to it.
pub struct Finding {
    pub advice: Advice,
    sql: Option<String>,
    /// Since the baseline, if that has the relation.
    pub size_change: Option<i128>,
    pub reclaimable_change: Option<i128>,
}

impl Finding {
    pub fn of_all(report: Report<Advice>, baseline: Option<&Baseline>) -> Report<Self> {
        report.map(|subject, size, advice| {
            let advice = advice?;
            let earlier = baseline.and_then(|baseline| baseline.get(subject));
            let gains = advice.index.as_ref().zip(earlier.and_then(|it| it.reclaimable_bytes));
            let change = |now: u64, then: u64| i128::from(now) - i128::from(then);
            Some(Self {
                sql: subject.entry().and_then(|entry| sql::for_index(entry, &advice)),
                size_change: earlier.map(|earlier| change(size, earlier.size)),
                reclaimable_change: gains.map(|(now, then)| change(now.reclaimable_bytes, then)),
                advice,
            })
        })
    }

    /// The gain, if it is worth a rebuild.
    pub fn recommended(&self) -> u64 {
        let worthwhile = self.advice.index.as_ref().filter(|index| index.is_worthwhile);
        worthwhile.map_or(0, |index| index.reclaimable_bytes)
    }
}

pub fn action(row: &Row<Finding>) -> Action {
    row.figures.as_ref().map_or(Action::None, |finding| finding.advice.action)
}

pub fn gain(row: &Row<Finding>) -> Option<&IndexGain> {
    row.figures.as_ref()?.advice.index.as_ref()
}

const OWN_NAMES: [&str; 14] = [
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

impl Figures for Finding {
    fn names() -> Vec<&'static str> {
        let of_tables = TableStats::NAMES.iter().filter(|name| !IndexStats::NAMES.contains(name));
        OWN_NAMES.iter().chain(IndexStats::NAMES).chain(of_tables).copied().collect()
    }

    fn totals(all: &[&Self]) -> Fields {
        let totals = AdviceTotals::of(all.iter().map(|it| &it.advice));
        let mut fields = fields_of!(totals => rebuilt_size, reclaimable_bytes, recommended_bytes);
        fields.extend([
            ("size_with_toast", totals.with_toast.size.into()),
            ("dead_bytes_with_toast", totals.with_toast.dead_bytes.into()),
            ("free_bytes_with_toast", totals.with_toast.free_bytes.into()),
        ]);
        fields
    }

    fn fields(&self) -> Fields {
        let Advice { action, index, table, with_toast, .. } = &self.advice;
        let index = index.as_ref();
        let signed = |change: Option<i128>| change.and_then(|it| i64::try_from(it).ok());
        let own: [Value; OWN_NAMES.len()] = [
            index.map(|it| it.rebuilt_size).into(),
            index.map(|it| it.reclaimable_bytes).into(),
            index.map(|it| it.reclaimable_percent).into(),
            index.is_some_and(|it| it.approximate).into(),
            index.and_then(|it| it.cause).map(|cause| cause.to_string()).into(),
            action.to_string().into(),
            self.sql.as_deref().into(),
            index.map(|_| self.recommended()).into(),
            index.is_some_and(|it| it.grows_back).into(),
            with_toast.map(|it| it.size).into(),
            with_toast.map(|it| it.dead_bytes).into(),
            with_toast.map(|it| it.free_bytes).into(),
            signed(self.size_change).into(),
            signed(self.reclaimable_change).into(),
        ];
        let mut fields: Fields = OWN_NAMES.into_iter().zip(own).collect();
        fields.extend(index.iter().flat_map(|index| index.stats.fields()));
        fields.extend(table.iter().flat_map(TableStats::fields));
        fields
    }
}
