//! The jobs, each in its own module. They are methods of [`Job`](crate::Job).

mod index;
mod list;
mod lookup;
mod page;
mod prewarm;
mod report;
mod sample;
mod scan;
mod searchable;
mod table;
mod verify;

pub use self::lookup::{Lookups, Replay};
pub use self::page::{DecodedPage, HeapItem, PageBody};
pub use self::prewarm::Prewarmed;
#[cfg(feature = "baseline")]
pub use self::report::Baseline;
pub use self::report::{Action, Advice, IndexGain, ReportOptions, TableSpace, WasteCause};
pub use self::report::{Change, Statement, StatementKind, TableGain};
pub use self::sample::Estimates;
pub use self::scan::{Query, Scanned};
pub use self::verify::{
    CheckStatus, Checks, Omission, OmittedCheck, Verification, Verified, VerifyOptions,
};
