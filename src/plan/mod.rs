//! What all jobs share. A job takes three steps:
//!
//! 1. It finds its targets: the selected relations with their forks (`target.rs`, `survey.rs`).
//! 2. It lists the folds that it wants on those forks, and which of them need the result of
//!    another. The plan reads the bytes (`read.rs`). Several jobs can share one reading.
//! 3. It turns each target into a row of its report (`survey.rs`), after it has compared the files
//!    with the manifest (`manifest.rs`) and looked for lost pages (`lost_pages.rs`).
//!
//! A table passes a map of its rows to its indexes (`row_fold.rs`, `row_map.rs`). What does not fit
//! in memory goes to a temporary file (`scratch.rs`, `sorter.rs`).

pub(crate) mod lost_pages;
pub(crate) mod manifest;
pub(crate) mod prepared;
mod read;
pub(crate) mod row_fold;
pub(crate) mod row_map;
pub(crate) mod scratch;
pub(crate) mod sorter;
mod survey;
mod target;
mod witness;

pub(crate) use self::read::{Either, Handover, Plan, Results, Step};
pub(crate) use self::survey::{Survey, Wanted};
pub(crate) use self::target::{Target, index_fold};
