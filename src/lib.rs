//! Exact statistics from PostgreSQL's files, without a server: the jobs of the `pgscan` command.
//!
//! A job returns a [`Report`], with a row for each relation and the warnings that go with it.
//!
//! ```
//! use pgscan::pagefile::{Relation, ScanOptions};
//! use pgscan::{Status, index_report};
//!
//! # let path = testkit::fixtures::for_major(18).path("ordered");
//! let report = index_report(&Relation::open(path)?, &ScanOptions::new())?;
//! assert!(matches!(report.relations[0].status, Status::Ok(_)));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! For the figures of one index, [`btree_stats::index_stats`] is shorter.

#![forbid(unsafe_code)]

mod index;
mod report;

pub use btree_stats;
pub use pagefile;

pub use crate::index::index_report;
pub use crate::report::{RelationReport, Report, Status};
