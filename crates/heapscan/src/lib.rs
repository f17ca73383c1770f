#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

mod chains;
mod error;
mod page;
pub mod rewrite;
mod scan;
mod stats;
mod visibility;
mod xact;

pub use pagefile;
pub use pagefile::format::heap::HeapTuple;
pub use pagefile::format::xact::Xid;

pub use crate::chains::{Chains, RowError, RowState};
pub use crate::error::{HeapPageError, StatusError};
pub use crate::page::{HeapPage, PlainPage};
pub use crate::scan::{Row, RowCount, RowReader, Sample, SampleOptions, SeqScan, Table, TidScan};
pub use crate::stats::{TableFold, TableStats};
pub use crate::visibility::{UnknownRows, Verdict, Visibility};
pub use crate::xact::Transactions;
