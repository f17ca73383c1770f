//! Real PostgreSQL servers and their recorded answers, for tests and benchmarks.
//!
//! [`fixtures`] loads files that servers wrote earlier and needs no PostgreSQL:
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
//! Whatever goes wrong panics with the cause, so that no test passes for want of a server.

#![forbid(unsafe_code)]
#![allow(clippy::missing_panics_doc, reason = "every function panics, as said above")]

mod account;
mod answers;
mod backup_protocol;
mod census;
mod cluster;
pub mod cluster_fixtures;
mod copies;
mod counters;
pub mod fixtures;
mod inspect;
mod installation;
mod page_states;
mod process;
mod relation;
mod session;
pub mod shop;

pub use census::{Census, Described, differences};
pub use cluster::{Cluster, ClusterBuilder};
pub use copies::Copied;
pub use counters::Counters;
pub use inspect::Inspected;
pub use installation::{Installation, MAJORS, is_selected};
pub use relation::{AccessMethod, Relation, Stats};
pub use session::Session;
