#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

mod chains;
mod page;
pub mod rewrite;
mod scan;
mod stats;
mod visibility;
mod xact;

pub use pagefile;
pub use pagefile::format::heap::HeapTuple;
pub use pagefile::format::xact::Xid;

pub use crate::chains::{Chains, RowState};

pub use crate::page::{HeapPage, HeapPageError, PlainPage};
pub use crate::scan::fetch::{RowReader, TidScan};
pub use crate::scan::sample::{Sample, SampleOptions};
pub use crate::scan::sequential::{RowCount, SeqScan};
pub use crate::scan::{Row, Table};
pub use crate::stats::{TableFold, TableStats};
pub use crate::visibility::{UnknownRows, Verdict, Visibility};
pub use crate::xact::{StatusError, Transactions};
