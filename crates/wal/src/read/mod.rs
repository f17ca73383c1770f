//! Finds the WAL that a copy needs, and reads its records in order.

mod plan;
mod records;
mod segments;

pub(crate) use self::plan::{CONTROL_FILE, RecoveryPlan};
pub(crate) use self::records::{NoRecord, RecordReader};
pub(crate) use self::segments::WalSegments;
pub use self::segments::{SEGMENT_HEAD_BYTES, WalDirectory, WalSource, segment_start};
