//! One file for each job.

mod index;
mod list;
mod lookup;
mod page;
mod prewarm;
mod query;
mod report;
mod sample;
mod scan;
mod searchable;
mod table;
mod verify;

pub use self::lookup::{Lookups, Replay};
pub use self::page::{DecodedPage, HeapItem, PageBody};
pub use self::prewarm::Prewarmed;
pub use self::query::Query;
#[cfg(feature = "baseline")]
pub use self::report::Baseline;
pub use self::report::{Action, Advice, IndexGain, ReportOptions, TableSpace, WasteCause};
pub use self::report::{Change, Statement, StatementKind, TableGain};
pub use self::sample::Estimates;
pub use self::scan::Scanned;
pub use self::verify::{
    CheckStatus, Checks, Omission, OmittedCheck, Verification, Verified, VerifyOptions,
};
