//! The ways to read a table's rows: counting, scanning, sampling and fetching by TID.

mod fetch;
mod sample;
mod sequential;
mod table;
mod tid_queue;

pub use self::fetch::{RowReader, TidScan};
pub use self::sample::{Sample, SampleOptions};
pub use self::sequential::{RowCount, SeqScan};
pub use self::table::{Row, Table};
