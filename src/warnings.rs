//! The warnings about a cluster's transactions and its damage.

use heapscan::Transactions;
use std::sync::Arc;

use btree_stats::CollationLibraries;
use itertools::Itertools;
use pagefile::{Collation, IndexDescriptor};
use pagefile::{Problem, ProblemKind, Problems, Warning, WarningKind as Kind};

use crate::Report;

/// The maximum number of warnings for one relation. More would hide those about other relations.
const MAX_DOUBTS: usize = 10;

impl<T> Report<T> {
    /// Adds the warnings of a job that has checked the visibility of tuples. `unknown_rows` were
    /// written by transactions whose outcome is unknown, and `effect` ends the warning about them.
    pub(crate) fn warn_about_rows(
        &mut self,
        transactions: &Transactions,
        unknown_rows: u64,
        effect: &str,
    ) {
        for problem in transactions.problems() {
            let message =
                format!("{problem}; rows that prepared transactions inserted may count as dead");
            self.warnings.push(Warning::new(Kind::TransactionsAssumed, message).not_verified());
        }
        if transactions.has_assumed() {
            let message = "there is no pg_xact to read, so transactions without hint bits are \
                           assumed to have committed; for exact figures, name the data directory";
            self.warnings.push(Warning::new(Kind::TransactionsAssumed, message).not_verified());
        }
        if unknown_rows > 0 {
            let rows = if unknown_rows == 1 { "row belongs" } else { "rows belong" };
            let message = format!(
                "{unknown_rows} {rows} to transactions whose outcome the copy does not record, so \
                 they are assumed to have rolled back{effect}"
            );
            self.warn(Kind::UnknownRows, message);
        }
    }
}

/// Returns a warning for each doubt. `prefix` is empty, or the name of a relation and a colon.
pub(crate) fn of_doubts(
    prefix: &str,
    doubts: &Problems,
    are_checksums_unknown: bool,
) -> Vec<Warning> {
    let warning = |doubt: &Problem| {
        let message = format!("{prefix}{doubt}");
        // The figures leave out a page that could not be read, and no option accepts that.
        match doubt.kind {
            ProblemKind::PageChecksum if are_checksums_unknown => {
                let why = "no control file says whether the cluster has checksums turned on";
                Warning::new(Kind::ChecksumsUnknown, format!("{message}, but {why}")).not_verified()
            }
            ProblemKind::TornPage => Warning::new(Kind::Doubt(doubt.kind), message).not_verified(),
            kind => Warning::new(Kind::Doubt(kind), message),
        }
    };
    // One warning for the whole copy stands for all pages that are too new.
    let own = doubts.listed().iter().filter(|it| it.kind != ProblemKind::NewerPage);
    let mut warnings: Vec<_> = own.take(MAX_DOUBTS).map(warning).collect();
    if let (more @ 1.., Some(last)) = (doubts.count() - warnings.len() as u64, warnings.last_mut())
    {
        last.message.push_str(&format!(" (and {more} more)"));
    }
    warnings
}

/// Returns the warning for a copy that has a page from after the end of its WAL.
pub(crate) fn of_newer_page(doubts: &Problems) -> Warning {
    let example = doubts.listed().iter().find(|it| it.kind == ProblemKind::NewerPage);
    let message = format!(
        "{}some pages are newer than the end of the WAL, so a server could not recover this copy \
         correctly",
        example.map(|it| format!("{it}; ")).unwrap_or_default()
    );
    Warning::new(Kind::WalTooShort, message).not_verified()
}

/// Returns one warning for all `problems`, with the kind of the first. `prefix` says how the damage
/// affects the job.
pub(crate) fn of_damage(prefix: &str, problems: &Problems) -> Option<Warning> {
    let kind = Kind::Damage(problems.listed().first()?.kind);
    Some(Warning::new(kind, format!("{prefix}{problems}")))
}

/// Describes each collation of the index for which the server may have had another library.
pub(crate) fn other_libraries(
    index: &IndexDescriptor,
    libraries: &CollationLibraries,
) -> Vec<String> {
    let collations = index.keys.iter().flat_map(|key| key.order.collations());
    let describe = |collation: &Arc<Collation>| {
        let [recorded, own] = [collation.version.clone(), libraries.version(collation)]
            .map(|it| it.map_or("no version".to_owned(), |it| format!("version {it}")));
        format!(
            "for {collation} ({}), the cluster records {recorded} and this machine has {own}",
            collation.provider
        )
    };
    collations.filter(|it| !libraries.is_recorded_version(it)).unique().map(describe).collect()
}
