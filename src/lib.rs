//! Exact statistics from PostgreSQL's files, without a server: the jobs of the `pgscan` command.
//!
//! An [`Input`] is a data directory, an archive of one, or one relation's file. A [`Job`] on it
//! returns a [`Report`], with a row for each relation and the warnings that go with them.
//!
//! ```
//! use pgscan::btree_stats::IndexStats;
//! use pgscan::{Input, Job, Selection};
//!
//! # let (copy, _) = testkit::cluster_fixtures::unpack(18);
//! # let path = &copy.path;
//! let input = Input::open(path)?; // such as /backup/pgdata
//! let shop = Selection::new().include("shop.public.*".parse()?);
//! for row in Job::new(&input).selection(shop).index()?.rows {
//!     if let Some(IndexStats::Btree(stats)) = row.figures {
//!         println!("{}: {}% full", row.subject, stats.avg_leaf_density);
//!     }
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! For the figures of one index's file, [`btree_stats::index_stats`] is shorter.
//!
//! The features `gzip`, `lz4` and `zstd` add compressed archives, `io-uring` that I/O method,
//! `baseline` the comparison with an earlier report's JSON, and `cli` the command. All are on by
//! default; a library has no use for the last.

#![forbid(unsafe_code)]

mod cluster_path;
mod error;
#[cfg(fuzzing)]
pub mod fuzzing;
mod input;
mod job;
mod jobs;
mod keys;
mod pattern;
mod printable;
mod report;
mod selection;
mod subject;
mod survey;
mod totals;
mod warning;
mod warnings;

#[cfg(all(doctest, feature = "zstd"))]
#[doc = include_str!("../docs/embedding.md")]
struct Embedding;

pub use {btree_stats, datadir, heapscan, pagefile};

pub use crate::cluster_path::belongs_to_cluster;
pub use crate::error::Error;
pub use crate::input::{Input, OpenOptions};
pub use crate::job::Job;
#[cfg(feature = "baseline")]
pub use crate::jobs::Baseline;
pub use crate::jobs::{Action, Advice, IndexGain, ReportOptions, TableSpace, WasteCause};
pub use crate::jobs::{Change, Statement, StatementKind, TableGain};
pub use crate::jobs::{CheckStatus, Checks, Omission, OmittedCheck, Verification, VerifyOptions};
pub use crate::jobs::{DecodedPage, HeapItem, PageBody, Prewarmed, Verified};
pub use crate::jobs::{Estimates, Lookups, Query, Replay, Scanned};
pub use crate::keys::{KeyFormat, KeyList};
pub use crate::pattern::{Pattern, PatternError};
pub use crate::printable::printable;
pub use crate::report::{Report, Row, Status};
pub use crate::selection::Selection;
pub use crate::subject::Subject;
pub use crate::totals::{AdviceTotals, BtreeTotals, GinTotals, HashTotals, IndexTotals};
pub use crate::totals::{TableTotals, Totals};
pub use crate::warning::{Warning, WarningKind};
