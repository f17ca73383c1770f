//! Reads the incremental backups of PostgreSQL 17 and later in place.
//!
//! Where a full backup has the file `16402`, an incremental one has `INCREMENTAL.16402`, which
//! holds only the changed blocks. The module `order` finds the chain back to a full backup. The
//! module `files` presents that chain as the directory that `pg_combinebackup` would write.

mod files;
mod header;
mod order;

pub(crate) use self::files::Chain;
pub(crate) use self::order::{Link, chain_order};
