//! Real PostgreSQL servers and their recorded answers, for tests and benchmarks.
//!
//! [`fixtures`] loads files that servers wrote earlier, so it works without PostgreSQL:
//!
//! ```no_run
//! let fixture = testkit::fixtures::for_major(18);
//! let index = fixture.relation("ordered");
//! println!("{}: {:?}", fixture.path_of(index).display(), index.stats);
//! ```
//!
//! A [`Cluster`] runs a server, on a Unix socket only, until it is dropped:
//!
//! ```no_run
//! let mut cluster = testkit::Cluster::builder(18).checksums(true).start();
//! cluster.sql("CREATE EXTENSION pgstattuple; CREATE TABLE t (k int PRIMARY KEY);");
//! let index = cluster.relation("t_pkey");
//! cluster.stop();
//! assert!(cluster.data_dir().join(&index.path).is_file());
//! ```
//!
//! [`runner`] runs the `pgscan` command, [`process`] runs other programs, and [`mock_s3`] serves a
//! folder as S3.
//!
//! Every function panics if something goes wrong, so that a test cannot pass just because its
//! server is missing.

#![forbid(unsafe_code)]
#![allow(clippy::missing_panics_doc, reason = "every function panics, as said above")]

mod census;
mod cluster;
pub mod cluster_fixtures;
mod copies;
mod counters;
pub mod fixtures;
pub mod hot_backup;
mod inspect;
mod installation;
mod locales;
pub mod mock_s3;
mod page_states;
pub mod process;
mod relation;
mod restore;
pub mod runner;
pub mod shop;

pub use census::{Census, Described, differences};
pub use cluster::{Cluster, ClusterBuilder, Session};
pub use copies::Copied;
pub use counters::Counters;
pub use inspect::Inspected;
pub use installation::{Installation, MAJORS, is_selected, skip};
pub use locales::{APPLICATION, Locales};
pub use relation::{AccessMethod, Relation, Stats};
