//! The job behind [`Job::report`](crate::Job::report). It estimates the bloat of indexes and tables,
//! and advises what to do about it.
//!
//! `estimator` lists the folds and assembles the result. `advisor` and `redundant` turn the
//! estimates into `advice`, and `loss` says where advice could do harm. `statement`, `script` and
//! `repack` write the SQL for that advice, and `baseline` compares it with an earlier report.

mod advice;
mod advisor;
#[cfg(feature = "baseline")]
mod baseline;
mod estimator;
mod key;
mod loss;
mod redundant;
mod repack;
mod script;
pub(crate) mod statement;
mod table;

pub use self::advice::{
    Action, Advice, Change, IndexGain, ReportOptions, TableGain, TableSpace, WasteCause,
};
#[cfg(feature = "baseline")]
pub use self::baseline::Baseline;
pub(crate) use self::estimator::Estimator;
pub use self::statement::{Statement, StatementKind};
