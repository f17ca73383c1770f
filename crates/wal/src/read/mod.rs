//! Finds the WAL that a copy needs, and reads its records in order.

mod input;
mod plan;
pub(crate) mod records;
mod segments;
pub(crate) mod timelines;

pub(crate) use self::input::ReplayInput;
pub(crate) use self::plan::{CONTROL_FILE, RecoveryPlan};
pub(crate) use self::records::{NoRecord, RecordReader};
pub(crate) use self::segments::{Geometry, WalSegments};
pub use self::segments::{SEGMENT_HEAD_BYTES, WalDirectory, WalSource, segment_start};
