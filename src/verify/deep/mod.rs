//! The deep check, which checks every tuple and compares each index with its table.
//!
//! The pass over a table records which TIDs have a live row (the row map). For each index, it also
//! sums a hash of the TID and key of every live row (`sums.rs`). The pass over an index sums
//! the same hash for every entry that points to a live row. If the sums are equal, every live row
//! has exactly one entry, with the right key. Otherwise, the table and the index are read again to
//! find the rows that differ (`mismatch.rs`). `check.rs` orders these steps.
//!
//! This corresponds to the `heapallindexed` option of amcheck's `bt_index_check`, which uses a
//! Bloom filter instead of sums. GIN indexes (`gin.rs`) and TOAST tables (`toast.rs`) have their own
//! comparisons in the same passes.

mod check;
mod gin;
mod keys;
mod mismatch;
mod plan;
mod sums;
mod toast;

pub(super) use self::check::{DeepCheck, DeepFold, DeepOutcome, DeepStep};
