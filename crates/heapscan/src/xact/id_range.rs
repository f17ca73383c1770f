//! Decides which transactions and multixacts a copy must have a record of.
//!
//! A cluster that was shut down has a record of all of them. A copy of a running server may not,
//! because a backup copies `pg_xact` and the tables at different times, and `pg_control` last. A
//! table can therefore contain transactions that began after `pg_xact` was copied, and these can be
//! any number of segments past its end. A table can also contain old transactions that `VACUUM`
//! froze and removed from `pg_xact` after the table was copied.

use pagefile::format::xact::precedes;

/// Where a missing entry should have been. This decides whether the activity of a running server
/// can explain why it is missing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Gap {
    /// The page exists, but the entry is not valid. The server may have been about to write it.
    Blank,
    /// The entry is past the end of its file, or past the last file. The server may not have
    /// written it yet.
    Unwritten,
    /// The entry is before the first file. `VACUUM` may have removed it with `SimpleLruTruncate`.
    BeforeFirst,
    /// The entry is before the first file, and the manifest shows that the backup never had its
    /// file.
    Truncated,
    /// The directory has no files at all.
    NoFiles,
    /// The entry's file is missing between two others, or is missing although the manifest lists
    /// it, or cannot be read.
    Lost,
}

/// When `pg_xact` and `pg_multixact` were copied, relative to the control file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum CopyTime {
    /// After the server was shut down. No ID from `next` on has been assigned.
    AfterShutdown,
    /// The WAL was replayed to its end, but a tool such as `cp` may have copied the WAL before the
    /// other files. The status of IDs before `next` is final, and later IDs can occur.
    AfterEndOfWal,
    /// After the checkpoint in the control file. That checkpoint wrote the pages of all IDs before
    /// `next`.
    AfterCheckpoint,
    /// At an unknown time, possibly before that checkpoint.
    Unknown,
}

/// The range of transaction IDs or multixact IDs that are in use according to the control file.
#[derive(Clone, Copy, Debug)]
pub(super) struct IdRange {
    pub oldest: u32,
    pub next: u32,
    pub copy_time: CopyTime,
}

impl IdRange {
    /// Whether the copy must have a record of the ID, and that record can no longer change.
    pub fn is_final(&self, id: u32) -> bool {
        match self.copy_time {
            CopyTime::AfterShutdown => true,
            CopyTime::AfterEndOfWal => precedes(id, self.next),
            CopyTime::AfterCheckpoint | CopyTime::Unknown => false,
        }
    }

    /// Whether the server cannot have assigned the ID.
    pub fn is_impossible(&self, id: u32) -> bool {
        self.is_final(id) && !precedes(id, self.next)
    }

    /// Whether an undamaged copy can lack the record of `id`, given where the record is missing.
    pub fn can_be_missing(&self, id: u32, gap: Gap) -> bool {
        let is_new = !precedes(id, self.next);
        !self.is_final(id)
            && match gap {
                Gap::Unwritten => is_new || self.copy_time == CopyTime::Unknown,
                Gap::BeforeFirst => is_new || precedes(id, self.oldest),
                Gap::Blank | Gap::Truncated => true,
                Gap::NoFiles => is_new,
                Gap::Lost => false,
            }
    }
}
