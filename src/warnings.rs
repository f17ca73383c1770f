//! The warnings about a cluster's transactions and its damage.

use heapscan::Transactions;
use pagefile::{Problem, Problems, Warning, WarningKind as Kind};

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
            self.warn(Kind::TransactionsAssumed, message);
        }
        if transactions.has_assumed() {
            let message = "there is no pg_xact to read, so transactions without hint bits are \
                           assumed to have committed; for exact figures, name the data directory";
            self.warn(Kind::TransactionsAssumed, message);
        }
        if unknown_rows > 0 {
            let rows = if unknown_rows == 1 { "row belongs" } else { "rows belong" };
            let message = format!(
                "{unknown_rows} {rows} to transactions that had not ended when their status was \
                 copied; without the WAL their outcome is unknown, so they are assumed to have \
                 rolled back{effect}"
            );
            self.warn(Kind::UnknownRows, message);
        }
    }
}

/// Returns a warning for each doubt. `prefix` is empty, or the name of a relation and a colon.
pub(crate) fn of_doubts(prefix: &str, doubts: &Problems) -> Vec<Warning> {
    let warning =
        |doubt: &Problem| Warning::new(Kind::Doubt(doubt.kind), format!("{prefix}{doubt}"));
    let mut warnings: Vec<_> = doubts.listed().iter().take(MAX_DOUBTS).map(warning).collect();
    if let (more @ 1.., Some(last)) = (doubts.count() - warnings.len() as u64, warnings.last_mut())
    {
        last.message.push_str(&format!(" (and {more} more)"));
    }
    warnings
}

/// Returns one warning for all `problems`, with the kind of the first. `prefix` says how the damage
/// affects the job.
pub(crate) fn of_damage(prefix: &str, problems: &Problems) -> Option<Warning> {
    let kind = Kind::Damage(problems.listed().first()?.kind);
    Some(Warning::new(kind, format!("{prefix}{problems}")))
}
