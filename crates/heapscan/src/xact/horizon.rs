//! Which transactions and multixacts a copy must have a record of.
//!
//! A cluster that was shut down has all of them. A copy of a running server need not: a backup
//! copies `pg_xact` at one time, the tables at others, and `pg_control` last. So a table can name
//! transactions that began after `pg_xact` was copied, however many segments later. It can also name
//! old ones that `VACUUM` froze, and removed from `pg_xact`, after the table was copied.

use super::slru::Gap;

/// What is known of the time at which the files of status were copied.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Timing {
    /// The server was shut down, so no id from `next` on was given out.
    AfterShutdown,
    /// The WAL was replayed to its end, but `cp` may have copied it before the other files. So the
    /// ids before `next` are settled, and later ones are possible.
    AfterEndOfWal,
    /// After the checkpoint in the control file, which wrote out all ids before `next`.
    AfterCheckpoint,
    /// Possibly before that checkpoint.
    Unknown,
}

/// The range of ids, of transactions or of multixacts, that the control file gives.
#[derive(Clone, Copy, Debug)]
pub(super) struct Horizon {
    pub oldest: u32,
    pub next: u32,
    pub timing: Timing,
}

impl Horizon {
    /// Whether the copy must have a record of the id, and that record can no longer change.
    pub fn is_final(&self, id: u32) -> bool {
        match self.timing {
            Timing::AfterShutdown => true,
            Timing::AfterEndOfWal => precedes(id, self.next),
            Timing::AfterCheckpoint | Timing::Unknown => false,
        }
    }

    /// Whether the id cannot have been given out.
    pub fn is_impossible(&self, id: u32) -> bool {
        self.is_final(id) && !precedes(id, self.next)
    }

    /// Whether a sound copy can lack the record of `id` in this way.
    pub fn explains(&self, id: u32, gap: Gap) -> bool {
        let is_new = !precedes(id, self.next);
        !self.is_final(id)
            && match gap {
                Gap::Unwritten => is_new || self.timing == Timing::Unknown,
                Gap::BeforeFirst => is_new || precedes(id, self.oldest),
                Gap::Blank | Gap::Truncated => true,
                Gap::NoFiles => is_new,
                Gap::Lost => false,
            }
    }
}

/// Follows `TransactionIdPrecedes`.
fn precedes(a: u32, b: u32) -> bool {
    (a.wrapping_sub(b) as i32) < 0
}
