//! Incremental backups of PostgreSQL 17 and later, read in place.
//!
//! Such a backup has a file `INCREMENTAL.16402` with only the changed blocks where a full one has
//! `16402`. `order` finds the chain back to a full backup, and `files` shows that chain as the
//! directory that `pg_combinebackup` would write.

mod files;
mod header;
mod order;

pub(crate) use self::files::Chain;
pub(crate) use self::order::{Link, chain_order};
