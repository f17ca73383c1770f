#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

// Replay has two phases.
//
// 1. `read` reads the WAL once. `history` and `transactions` track the effect of each record on
//    files and directories, and pass the changes to pages on to `store`, which sorts them by block.
//    Page images stay in their segment if that is a local file, and are copied to the store
//    otherwise.
// 2. `overlay` presents the resulting files. When blocks are read, it fetches their changes from
//    the store, and `redo` applies them.
//
// `archive` uses `read` to check the WAL that follows a backup, and applies nothing.

mod archive;
mod edit;
mod error;
mod fields;
mod format;
mod history;
pub mod inspect;
mod overlay;
mod point;
mod read;
mod record;
mod redo;
mod replay;
mod store;
mod transactions;

pub use pagefile;

pub use crate::archive::{ArchiveCheck, TimelineProblem, check_archive};
pub use crate::error::{ReplayError, WalProblem};
pub use crate::point::RecoveryPoint;
pub use crate::read::{SEGMENT_HEAD_BYTES, WalDirectory, WalSource, segment_start};
pub use crate::replay::{Replayed, check_checkpoint, replay};
