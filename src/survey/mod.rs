//! The driver that all jobs share. A job takes three steps:
//!
//! 1. It finds its [`Target`]s: the selected relations with their files (`start.rs`).
//! 2. It reads them, in as many scans as it needs (`read.rs`). Each target collects its findings.
//! 3. It turns each target into a row of the report (`rows.rs`).

mod read;
mod rows;
mod start;
mod target;

pub(crate) use self::read::Task;
pub(crate) use self::rows::Survey;
pub(crate) use self::start::Wanted;
pub(crate) use self::target::{Target, is_shorter_than_expected, target};
