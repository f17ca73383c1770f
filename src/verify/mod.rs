//! The job behind [`Job::verify`](crate::Job::verify), and all checks that it makes.
//!
//! One reading checks every fork (`fold.rs`, `heap.rs`, `visibility_map.rs`, `index/`). A deep check adds its own folds
//! to that reading (`deep/`). For a cluster without damage, that is usually all. If a fold notices
//! an inconsistency, the fork is read again to find the blocks that cause it. The other files
//! are compared with the manifest (`manifest.rs`), and checked as a starting server would (`startup/`).
//! `all.rs` repeats the job for each backup of a repository, without what they share (`shared.rs`).

mod all;
mod deep;
mod fold;
pub(crate) mod heap;
pub(crate) mod index;
mod manifest;
mod shared;
mod startup;
mod verdict;
mod verifier;
mod visibility_map;

pub use self::index::Duplicates;
pub use self::verdict::{CheckStatus, Checks, Omission, OmittedCheck, Verification, Verified};
pub(crate) use self::verifier::Verifier;
pub use self::verifier::VerifyOptions;
