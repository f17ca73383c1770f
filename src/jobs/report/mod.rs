//! `report`: what to rebuild, the script that does it, and what has changed since an earlier run.

mod advice;
#[cfg(feature = "baseline")]
mod baseline;
mod evidence;
mod job;
mod options;
mod read;
mod redundant;
mod script;
mod statement;
mod task;

pub use self::advice::{Action, Advice, Change, IndexGain, TableGain, TableSpace, WasteCause};
#[cfg(feature = "baseline")]
pub use self::baseline::Baseline;
pub use self::options::ReportOptions;
pub use self::statement::{Statement, StatementKind};
