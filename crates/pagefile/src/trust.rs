//! How far the pages of a fork can be trusted.

use std::fmt;

/// Whether the pages of a fork, or all files of a cluster, are those that a server would see.
///
/// The stage that knows sets this value: the control file and the backup label, then WAL replay,
/// and last a scan that meets a page from after the end of the WAL. Verdicts and advice follow from
/// it. In particular, pages that contradict each other are damage only if they are exact.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Trust {
    /// The cluster was shut down cleanly, or its WAL was replayed.
    #[default]
    Exact,
    /// The pages may be from different moments, for this reason.
    NotVerified(Unverified),
}

/// The reason why pages are not known to be [exact](Trust::Exact).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Unverified {
    /// A server was running during the copy, and its WAL was not replayed.
    NotReplayed,
    /// The WAL was replayed, but some page is newer than its end. This happens when `cp` copies
    /// `pg_wal` before the other files.
    WalTooShort,
    /// An extension's own WAL records changed the relation, and were not replayed.
    ExtensionNotReplayed,
    /// The fork is a free space map after replay. Its changes are not logged, and a server zeroes a
    /// torn page when it reads it.
    MapNotReplayed,
}

impl Trust {
    /// Whether this is [`Trust::Exact`].
    pub fn is_exact(self) -> bool {
        self == Self::Exact
    }

    /// Returns `self` if it is not exact, and otherwise `other`.
    #[must_use]
    pub fn and(self, other: Self) -> Self {
        if self.is_exact() { other } else { self }
    }
}

impl fmt::Display for Unverified {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::NotReplayed => "the WAL was not replayed",
            Self::WalTooShort => "some pages are newer than the end of the WAL",
            Self::ExtensionNotReplayed => "an extension's records were not replayed",
            Self::MapNotReplayed => "the WAL does not have the changes of a free space map",
        })
    }
}
