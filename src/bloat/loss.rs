//! Finds the signs that a table may have lost rows.
//!
//! Lost rows look like bloat. A rewrite would make their loss final, and a rebuild would remove the
//! index entries that may be their only record. So a table with such a sign gets no advice, and
//! neither do its indexes. Most signs also occur in sound tables, so a sign alone is not damage.

use std::collections::{HashMap, HashSet};

use btree_stats::AccessMethod;
use datadir::Entry;
use pagefile::MajorVersion;
use pagefile::release::Release;

use super::key::{RelationId, is_invalid, key, key_of, owning_table};
use super::table::ScannedTable;
use crate::plan::Target;
use crate::plan::lost_pages::shortfall;
use crate::{CheckStatus, OmittedCheck, Row, Status, Subject, Verification, Verified};

/// `COPY` leaves up to this many unused pages at the end of a table (`RelationAddBlocks`).
const MAX_ZERO_TAIL: u64 = 64;

/// A sign that a table or its TOAST table may have lost rows. The strongest comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum LossSign {
    DamagedTable,
    DamagedIndex,
    UnknownRows,
    ShortFile,
    Doubt,
    ZeroPages,
}

impl LossSign {
    /// Returns the name for JSON and CSV. These names never change.
    #[cfg(feature = "baseline")]
    pub fn name(self) -> &'static str {
        match self {
            Self::DamagedTable => "damaged_table",
            Self::DamagedIndex => "damaged_index",
            Self::UnknownRows => "unknown_rows",
            Self::ShortFile => "short_file",
            Self::Doubt => "doubt",
            Self::ZeroPages => "zero_pages",
        }
    }

    /// A sign that a sound table can have is described without any word of loss or damage.
    pub fn description(self) -> &'static str {
        match self {
            Self::DamagedTable => "the table or its TOAST table is damaged",
            Self::DamagedIndex => "an index of the table is damaged",
            Self::UnknownRows => "the table has rows of unknown status",
            Self::ShortFile => "the table is shorter than pg_class says",
            Self::Doubt => "there is a warning about the table's files",
            Self::ZeroPages => "the table has all-zero pages",
        }
    }
}

/// The strongest sign of each table that has one.
pub(super) struct LossSigns(HashMap<RelationId, LossSign>);

impl LossSigns {
    /// `tables` has the tables that were read and are not damaged. `checked` can show that zero
    /// pages and a short file are harmless.
    pub fn find(
        targets: &[Target],
        tables: &HashMap<RelationId, Box<ScannedTable>>,
        version: MajorVersion,
        checked: Option<&Verification>,
    ) -> Self {
        let (slack, mut signs) =
            (Release::nearest(version).max_extension_blocks.into(), HashMap::new());
        let compared = checked.map(compared_with_an_index).unwrap_or_default();
        for target @ Target { subject, .. } in targets {
            let is_damaged = target.is_damaged();
            let sign = match subject.kind() {
                Some(kind) if kind.is_index() => is_damaged.then_some(LossSign::DamagedIndex),
                Some(kind) if kind.is_table() && is_damaged => Some(LossSign::DamagedTable),
                Some(kind) if kind.is_table() => {
                    let own = key_of(subject);
                    let table = tables.get(&own).map(|it| &**it);
                    sign_of_table(target, table, slack, compared.contains(&own))
                }
                _ => None,
            };
            if let Some(sign) = sign {
                let strongest = signs.entry(main_table(subject)).or_insert(sign);
                *strongest = sign.min(*strongest);
            }
        }
        Self(signs)
    }

    /// Returns the sign of the table that this table, TOAST table or index belongs to.
    pub fn of(&self, subject: &Subject) -> Option<LossSign> {
        self.0.get(&main_table(subject)).copied()
    }
}

fn main_table(subject: &Subject) -> RelationId {
    subject.entry().and_then(|it| owning_table(it)).unwrap_or_else(|| key_of(subject))
}

/// `slack` is [`Release::max_extension_blocks`]. If the table `is_compared` with an index, no entry
/// points to a page that it lacks.
fn sign_of_table(
    Target { subject, fork, findings, .. }: &Target,
    table: Option<&ScannedTable>,
    slack: u64,
    is_compared: bool,
) -> Option<LossSign> {
    let is_short = fork.as_ref().is_ok_and(|fork| u64::from(shortfall(subject, fork)) > slack);
    let has_zero_pages =
        |it: &ScannedTable| it.inner_zero_pages() > 0 || it.zero_tail > MAX_ZERO_TAIL;
    if table.is_some_and(|it| it.trust.is_exact() && it.stats.unknown.total() > 0) {
        Some(LossSign::UnknownRows)
    } else if is_short && !is_compared {
        Some(LossSign::ShortFile)
    } else if !findings.doubts.is_empty() {
        Some(LossSign::Doubt)
    } else {
        (table.is_some_and(has_zero_pages) && !is_compared).then_some(LossSign::ZeroPages)
    }
}

/// Returns the tables and TOAST tables that a deep check has found to agree with a B-tree that has
/// an entry for every row.
fn compared_with_an_index(checked: &Verification) -> HashSet<RelationId> {
    if !matches!(checked.checks.deep, CheckStatus::Passed | CheckStatus::Failed) {
        return HashSet::new();
    }
    let omitted = checked.omissions.iter();
    let omitted =
        omitted.filter(|it| matches!(it.check, OmittedCheck::IndexEntries | OmittedCheck::Tuples));
    let omitted: HashSet<_> = omitted.map(|it| key_of(&it.subject)).collect();
    let is_evidence = |Row { subject, status, trust, .. }: &&Row<Verified>| {
        (status, subject.index_method()) == (&Status::Ok, Some(AccessMethod::Btree))
            && trust.is_exact()
            && !is_invalid(subject)
            && !omitted.contains(&key_of(subject))
    };
    let indexes = checked.report.rows.iter().filter(is_evidence);
    let indexes = indexes.filter_map(|row| row.subject.entry().filter(|it| it.index.is_some()));
    let tables = indexes.filter_map(|it| Entry::table(it)).map(|it| key(it));
    tables.filter(|it| !omitted.contains(it)).collect()
}
