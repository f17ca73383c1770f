//! Finds bloat and damage in PostgreSQL's files, without a server. This library runs the jobs of
//! the `pgscan` command.
//!
//! An [`Input`] is a data directory, a backup, or the file of one relation. A [`Job`] reads it and
//! returns a [`Report`], which has a row for each relation, and warnings.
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
//! If you only need the statistics of one index file, [`btree_stats::index_stats`] is simpler.
//!
//! | Cargo feature | Adds | On by default |
//! |---|---|---|
//! | `brotli`, `bzip2`, `gzip`, `lz4`, `lzma`, `snappy`, `xz`, `zstd` | files and archives with that compression | yes |
//! | `encryption` | encrypted repositories | yes |
//! | `s3`, `azure`, `gcs` | reading from S3, Azure and Google Cloud Storage | no |
//! | `icu` | loading ICU at run time, to compare keys under its collations | yes |
//! | `io-uring` | the I/O method io_uring | yes |
//! | `baseline` | writing the command's JSON, and comparing a report with an earlier one's | yes |
//! | `cli` | the command, which a library does not need | yes |

#![forbid(unsafe_code)]

mod bloat;
mod cluster_path;
mod collations;
mod error;
#[cfg(fuzzing)]
pub mod fuzzing;

mod job;
mod jobs;
#[cfg(feature = "baseline")]
pub mod json;
mod keys;
mod pattern;
mod plan;
mod psql;
mod report;
mod selection;
mod totals;
mod verify;
mod warnings;

#[cfg(all(doctest, feature = "zstd"))]
#[doc = include_str!("../docs/embedding.md")]
struct Embedding;

pub use btree_stats::CollationLibraries;
pub use datadir::{OpenOptions, Recoverable};
pub use pagefile::{Trust, Unverified, Warning, WarningKind};
pub use {btree_stats, datadir, heapscan, pagefile};

#[cfg(feature = "baseline")]
pub use crate::bloat::Baseline;
pub use crate::bloat::{Action, Advice, IndexGain, ReportOptions, TableSpace, WasteCause};
pub use crate::bloat::{Change, Statement, StatementKind, TableGain};
pub use crate::cluster_path::belongs_to_cluster;
pub use crate::collations::{CollationImpact, CollationReport, CollationVerdict};
pub use crate::error::Error;
pub use crate::job::{Input, Job};
pub use crate::jobs::{DecodedPage, HeapItem, PageBody, Prewarmed};
pub use crate::jobs::{Estimates, Lookups, Query, Replay, Scanned};
pub use crate::keys::{KeyFormat, KeyList};
pub use crate::pattern::{Pattern, PatternError};
pub use crate::report::{Report, Row, Status, Subject, printable};
pub use crate::selection::Selection;
pub use crate::totals::Totals;
pub use crate::totals::{AdviceTotals, GinTotals, IndexTotals};
pub use crate::verify::{CheckStatus, Checks, Duplicates, Omission, OmittedCheck};
pub use crate::verify::{Verification, Verified, VerifyOptions};
