#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

#[doc(hidden)]
pub mod check;
mod error;
mod page;
mod plain;
#[doc(hidden)]
pub mod rewrite;
mod scan;
mod stats;
mod tuple;
mod visibility;
mod xact;

pub use pagefile;

pub use crate::error::{HeapPageError, StatusError};
pub use crate::page::HeapPage;
pub use crate::scan::{Row, RowCount, RowReader, Sample, SampleOptions, SeqScan, Table, TidScan};
pub use crate::stats::{TableFold, TableStats};
pub use crate::tuple::HeapTuple;
pub use crate::visibility::{UnknownRows, Verdict, Visibility};
pub use crate::xact::{Transactions, Xid};
